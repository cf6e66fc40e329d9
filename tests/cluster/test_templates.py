"""Tests requests with every chat template, on all four APIs. Prompts are read from the real engine."""

import base64
import io
import json
import re
import shlex
from collections import Counter

import httpx
import pytest
from PIL import ExifTags, Image

from coordinator.serving import sse
from tests.support import oracle, scripted_model, tiny_models
from tests.support.media_models import fetch_llama_source
from tests.support.random_chats import (
    CHAT,
    MARKER,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    ROUTES,
    Conversation,
    build_request,
    generate_conversation,
)
from tests.support.tiny_projector import write_projector

TEMPLATES = {
    "qwen3.5": "Qwen3.5-4B",
    "gpt-oss": "openai-gpt-oss-120b",
    "nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "ministral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "command-r-plus": "CohereForAI-c4ai-command-r-plus-tool_use",
    "seed-oss": "ByteDance-Seed-OSS",
}
STRICT_TEMPLATE = "{% if 'forbidden' in messages[0].content %}{{ raise_exception('No such word.') }}{% endif %}"
STRICT_TEMPLATE += "{% if 'broken' in messages[0].content %}{{ missing.call() }}{% endif %}" + tiny_models.CHATML
WIDTH = 32
FORCE_EOS = {"logit_bias": {"2": 1000}, "max_tokens": 1}
"""A random model's text would break a template's syntax, so these options force its EOS token."""
PREFILL_ERROR = "The prefilled assistant turn does not fit"
SCHEMA_ERROR = "cannot apply a JSON schema with this chat template"
NO_SCHEMA_SUPPORT = r"GigaChat3-|Kimi-K[23]|functionary-medium-v3\.2|Spark2\.5"
"""The engine's parsers for these have no rule for a response format.

Spark's has one, but its generation prompt contains U+2581, which the random model's tokenizer decodes as a space.
"""
VISION_MODEL = "Owl-VL-Q4_K_M"
OUTPUT_SCHEMA = {"enum": ["saved", "failed"]}


def get_template_directory():
    return fetch_llama_source() / "models" / "templates"


def make_debug_runtime(runtime, directory):
    """Link the runtime's files, with a llama-server whose /slots has each slot's last prompt."""
    directory.mkdir()
    for path in runtime.iterdir():
        (directory / path.name).symlink_to(path)
    (wrapper := directory / "llama-server").unlink()
    wrapper.write_text(
        f'#!/bin/sh\nLLAMA_SERVER_SLOTS_DEBUG=1 exec {shlex.quote(str(runtime / "llama-server"))} "$@"\n'
    )
    wrapper.chmod(0o755)
    return str(directory)


def add_template_model(harness, name, template, seed=0):
    """Serve a random model. Files with equal templates and seeds would share one engine."""
    path = harness.directory / "models" / f"{name}.gguf"
    tiny_models.write_model(path, layers=1, width=WIDTH, hidden=WIDTH, template=template, context=16384, seed=seed)


@pytest.fixture(scope="module")
def server(shared_harness):
    for name, file_name in TEMPLATES.items():
        add_template_model(shared_harness, name, (get_template_directory() / f"{file_name}.jinja").read_text())
    template = (get_template_directory() / "CohereForAI-c4ai-command-r7b-12-2024-tool_use.jinja").read_text()
    add_template_model(shared_harness, "command-r7b", template)
    add_template_model(shared_harness, "chatml", STRICT_TEMPLATE)
    (repository := shared_harness.directory / "models/publisher/Owl-VL-GGUF").mkdir(parents=True)
    tiny_models.write_model(repository / f"{VISION_MODEL}.gguf", layers=1, width=WIDTH, hidden=WIDTH, context=1024)
    write_projector(repository / "mmproj-F16.gguf", WIDTH)
    scripted_model.add_model(
        shared_harness, "tool-caller", "qwen2.5", scripted_model.build_call_segments("qwen2.5", "save_note")
    )
    runtime = make_debug_runtime(shared_harness.runtime, shared_harness.directory / "runtime")
    options = ("--no-speculation", "--parallel", 1)
    return shared_harness.start_coordinator(*options, LOCALAI_RUNTIME_DIR=runtime).wait_ready()


def read_last_prompt(server, model):
    commands = (child.cmdline() for child in server.list_children("llama-server"))
    (command,) = (command for command in commands if any(word.endswith(f"/{model}.gguf") for word in command))
    transport = httpx.HTTPTransport(uds=command[command.index("--host") + 1], verify=False)
    with httpx.Client(transport=transport) as client:
        slots = client.get("http://engine/slots").raise_for_status().json()
    return max(slots, key=lambda slot: slot.get("id_task", -1))["prompt"]


def send_chat(server, route, model, conversation, *, stream=False, **options):
    if isinstance(conversation, list):
        conversation = Conversation(conversation)
    body = build_request(route, conversation, **{"max_tokens": 14, "temperature": 0} | options)
    return server.http.post(route, json=body | {"model": model, "stream": stream})


def parse_events(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"].startswith("text/event-stream"):
        return list(sse.iter_payloads([response.content]))
    return [json.loads(line) for line in response.text.splitlines()]


def find_values(value, keys):
    """Yield each string that is under one of `keys`, at any depth."""
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(child, dict | list):
            yield from find_values(child, keys)
        elif key in keys and isinstance(child, str):
            yield child


def get_text(response):
    """Return the text of a response or a stream, in any protocol."""
    events = parse_events(response)
    if deltas := [event["delta"] for event in events if event.get("type") == "response.output_text.delta"]:
        complete_texts = set(find_values(events, {"text"})) - {""}
        assert complete_texts == {"".join(deltas)}
        return "".join(deltas)
    return "".join(find_values(events, {"content", "text"}))


def get_error_message(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


def make_user_turn(content):
    return {"role": "user", "content": content}


def make_assistant_turn(content):
    return {"role": "assistant", "content": content}


def make_tool(**properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": "save_note", "description": "Saves a note", "parameters": parameters}


def make_exchange(call_id, result):
    function = {"name": "save_note", "arguments": {"room": "hall"}}
    call = make_assistant_turn("") | {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}
    return [make_user_turn("Note the hall."), call, {"role": "tool", "tool_call_id": call_id, "content": result}]


QUESTION = make_user_turn("What is the capital of France?")
parametrize_route = pytest.mark.parametrize("route", ROUTES)
parametrize_stream = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@parametrize_route
def test_empty_last_turn_is_ignored(server, route):
    expected = get_text(send_chat(server, route, "chatml", [QUESTION]))
    expected_prompt = read_last_prompt(server, "chatml")
    assert get_text(send_chat(server, route, "chatml", [QUESTION, make_assistant_turn("")])) == expected
    assert read_last_prompt(server, "chatml") == expected_prompt


@parametrize_stream
@parametrize_route
@pytest.mark.parametrize("texts", [["The capital of"], ["Let me see.", "It is"]], ids=["one turn", "two turns"])
def test_prefill_returns_only_continuation(server, route, stream, texts):
    text = get_text(send_chat(server, route, "chatml", [QUESTION, *map(make_assistant_turn, texts)], stream=stream))
    prompt = read_last_prompt(server, "chatml").removeprefix("<s>")
    assert prompt.endswith("<|im_start|>assistant\n" + "\n\n".join(texts))
    body = {"model": "chatml", "prompt": prompt, "max_tokens": 14, "temperature": 0}
    assert text == server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert len(text) == 14


@parametrize_route
def test_prefilled_reasoning_is_not_repeated(server, route):
    prefill = make_assistant_turn("") | {"reasoning_content": "First, I"}
    events = parse_events(
        send_chat(server, route, "qwen3.5", [QUESTION, prefill], logit_bias={"260": 1000}, max_tokens=3)
    )
    assert "".join(find_values(events, {"reasoning_content", "thinking", "text"})) == "aaa"


@parametrize_route
def test_prefill_gets_opening_tag(server, route):
    response = send_chat(
        server, route, "command-r7b", [QUESTION, make_assistant_turn("It is")], logit_bias={"260": 1000}, max_tokens=3
    )
    assert get_text(response) == "aaa"
    assert read_last_prompt(server, "command-r7b").endswith("<|START_RESPONSE|>It is")


@parametrize_route
def test_consecutive_user_turns_are_joined(server, route):
    parse_events(
        send_chat(
            server, route, "ministral", [make_user_turn("Here is my list."), make_user_turn("Sort it.")], **FORCE_EOS
        )
    )
    assert read_last_prompt(server, "ministral").endswith("[INST]Here is my list.\n\nSort it.[/INST]")


def test_deepseek_output_after_result_is_parsed(shared_harness, server):
    template = (get_template_directory() / "deepseek-ai-DeepSeek-V3.2.jinja").read_text()
    add_template_model(shared_harness, "deepseek", template)
    parse_events(send_chat(server, CHAT, "deepseek", make_exchange("call_1", "saved"), **FORCE_EOS))
    assert "Continue." in read_last_prompt(server, "deepseek").partition("<result>saved</result>")[2]


@parametrize_route
def test_chat_without_user_turn(server, route):
    parse_events(send_chat(server, route, "qwen3.5", [{"role": "system", "content": "Write a title."}], **FORCE_EOS))
    assert "system\nWrite a title.<|im_end|>\n<|im_start|>user\nBegin." in read_last_prompt(server, "qwen3.5")


def test_responses_call_id_prefix_is_removed(server):
    conversation = Conversation(make_exchange("call_a1b2c3d4e", "saved"), [make_tool(room={"type": "string"})])
    parse_events(send_chat(server, RESPONSES, "nemo", conversation, **FORCE_EOS))
    assert read_last_prompt(server, "nemo").count('"a1b2c3d4e"') == 2


@parametrize_route
@pytest.mark.parametrize(("model", "schema"), [("qwen3.5", True), ("gpt-oss", {"type": "array"})])
def test_valid_tool_schema_is_accepted(server, route, model, schema):
    parse_events(send_chat(server, route, model, Conversation([QUESTION], [make_tool(payload=schema)]), **FORCE_EOS))
    assert "payload" in read_last_prompt(server, model)


@parametrize_route
@pytest.mark.parametrize("schema", [{"type": "text"}, {"$ref": "#/missing"}, "string"])
def test_invalid_tool_schema_error_names_tool(server, route, schema):
    message = get_error_message(
        send_chat(server, route, "qwen3.5", Conversation([QUESTION], [make_tool(payload=schema)]))
    )
    assert "save_note" in message and "#/properties/payload" in message


@parametrize_route
def test_invalid_pattern_error_names_tool(server, route):
    conversation = Conversation([QUESTION], [make_tool(payload={"type": "string", "pattern": "^(a$"})])
    message = get_error_message(send_chat(server, route, "gpt-oss", conversation))
    assert message.endswith("Invalid pattern ^(a$: unbalanced parentheses. It is in the tool save_note.")


@pytest.mark.parametrize(
    "schema",
    [{"type": "integer", "minimum": -1e30, "maximum": 1e30}]
    + [{"type": "array", "maxItems": count} for count in (1997, 2000, 2003)],
)
def test_large_bounds_are_accepted(server, schema):
    parse_events(send_chat(server, CHAT, "gpt-oss", Conversation([QUESTION], [make_tool(payload=schema)]), **FORCE_EOS))
    assert "payload" in read_last_prompt(server, "gpt-oss")


@parametrize_stream
@parametrize_route
def test_schema_constrains_only_final_text(server, route, stream):
    tools = [make_tool(room={"type": "string"})]
    conversation = Conversation([make_user_turn("Note the hall.")], tools, OUTPUT_SCHEMA)
    response = send_chat(server, route, "tool-caller", conversation, stream=stream)
    assert set(find_values(parse_events(response), {"name"})) == {"save_note"}
    assert "x-unused-parameters" not in response.headers
    conversation.messages = make_exchange("call_1", scripted_model.TRIGGER)
    response = send_chat(server, route, "tool-caller", conversation, stream=stream, max_tokens=60, logit_bias={"2": 20})
    assert json.loads(get_text(response)) in OUTPUT_SCHEMA["enum"]


@parametrize_route
def test_template_error_has_no_jinja_trace(server, route):
    prefix = "The chat template of chatml cannot render this request: "
    assert (
        get_error_message(send_chat(server, route, "chatml", [make_user_turn("forbidden")])) == prefix + "No such word."
    )
    message = get_error_message(send_chat(server, route, "chatml", [make_user_turn("broken")]))
    assert message == prefix + "Callee is not a function: got Undefined (hint: 'object_property')"


@pytest.mark.parametrize("route", [*ROUTES, "/v1/messages/count_tokens", "/v1/completions", "/api/models/load"])
def test_latest_tag_is_accepted(server, route):
    prompt = {RESPONSES: {"input": "Hi"}, "/v1/completions": {"prompt": "Hi"}}.get(route, {"messages": [QUESTION]})
    body = {"model": "chatml:latest", "max_tokens": 1, **prompt}
    assert server.http.post(route, json=body | {"options": {"num_predict": 1}}).status_code == 200
    assert server.http.get("/v1/models/chatml:latest").json()["context_length"] == 16384


def make_image():
    return Image.merge("RGB", [Image.linear_gradient("L").rotate(angle).resize((64, 48)) for angle in (0, 90, 45)])


def describe_image(server, route, image, image_format, **save_options):
    image.save(file := io.BytesIO(), image_format, **save_options)
    data = base64.b64encode(file.getvalue()).decode()
    url = f"data:image/{image_format.lower()};base64,{data}"
    message = {
        CHAT: make_user_turn([{"type": "image_url", "image_url": {"url": url}}]),
        RESPONSES: make_user_turn([{"type": "input_image", "image_url": url}]),
        MESSAGES: make_user_turn(
            [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}]
        ),
        OLLAMA: make_user_turn("") | {"images": [data]},
    }[route]
    options = {"max_tokens": 24, "temperature": 0}
    body = {"input" if route == RESPONSES else "messages": [message], "options": options, **options}
    return server.http.post(route, json=body | {"model": VISION_MODEL, "stream": False})


@parametrize_route
def test_image_is_shown_upright(server, route):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sideways = make_image().transpose(Image.Transpose.ROTATE_90)
    sideways.save(file := io.BytesIO(), "JPEG")
    upright = Image.open(file).transpose(Image.Transpose.ROTATE_270)
    expected = get_text(describe_image(server, route, upright, "PNG"))
    assert get_text(describe_image(server, route, sideways, "JPEG", exif=exif)) == expected
    assert get_text(describe_image(server, route, sideways, "JPEG")) != expected


@parametrize_route
def test_webp_image_is_decoded(server, route):
    expected = get_text(describe_image(server, route, make_image(), "PNG"))
    assert get_text(describe_image(server, route, make_image(), "WEBP", lossless=True)) == expected


@parametrize_route
def test_image_over_pixel_limit_is_rejected(server, route):
    response = describe_image(server, route, Image.new("1", (9000, 8000)), "PNG")
    assert "9000x8000, which is over the limit of 64,000,000 pixels" in get_error_message(response)


def test_sibling_projector_is_used(server):
    assert "vision" in server.http.get(f"/v1/models/{VISION_MODEL}").json()["capabilities"]


def classify_outcome(server, model, conversation, response):
    """Return `200`, the expected cause of a 400, or a description of the failure that begins with FAILED."""
    if conversation.expected_error:
        is_expected = response.status_code == 400 and conversation.expected_error in response.text
        return f"400: {conversation.expected_error}" if is_expected else f"FAILED: {response.text[-300:]}"
    if PREFILL_ERROR in response.text and conversation.tools and "command-r-plus" in model:
        return f"400: {PREFILL_ERROR}"  # with tools, the engine's parser for this template accepts only a call
    if SCHEMA_ERROR in response.text and conversation.answer_schema and re.search(NO_SCHEMA_SUPPORT, model):
        return f"400: {SCHEMA_ERROR}"
    if response.status_code != 200 or any("error" in event for event in parse_events(response)):
        return f"FAILED: {response.text[-300:]}"
    missing = conversation.markers - set(MARKER.findall(read_last_prompt(server, model)))
    return f"FAILED: the prompt lacks {sorted(missing)}" if missing else "200"


def run_conversations(server, model, seeds):
    """Send each conversation on every route, and return the count of each outcome."""
    outcomes = Counter()
    for seed in seeds:
        conversation = generate_conversation(seed)
        for index, route in enumerate(ROUTES):
            response = send_chat(server, route, model, conversation, stream=(seed + index) % 3 == 0, **FORCE_EOS)
            outcome = classify_outcome(server, model, conversation, response)
            outcomes[f"{outcome} ({model}, seed {seed}, {route})" if outcome.startswith("FAILED") else outcome] += 1
    return outcomes


def list_failures(outcomes):
    return [outcome for outcome in outcomes if outcome.startswith("FAILED")]


@pytest.mark.parametrize("model", TEMPLATES)
def test_random_conversations_reach_prompt(server, model):
    first_seed = 5 * list(TEMPLATES).index(model)
    outcomes = run_conversations(server, model, range(first_seed, first_seed + 5))
    assert list_failures(outcomes) == []
    assert outcomes["200"] >= 12


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_random_conversations_with_all_templates(shared_harness, server):
    outcomes, template_count = Counter(), 0
    for index, path in enumerate(sorted(get_template_directory().glob("*.jinja")), 1):
        if "tools" not in (template := path.read_text()):
            continue
        add_template_model(shared_harness, model := f"sweep-{path.stem}", template, seed=index)
        server.http.post("/api/models/load", json={"model": model}).raise_for_status()
        if "tools" in server.http.get(f"/v1/models/{model}").json()["capabilities"]:
            outcomes += run_conversations(server, model, range(1000 * index, 1000 * index + 20))
            template_count += 1
        oracle.unload_model(server, model)
    print(f"{template_count} templates: {json.dumps(outcomes, indent=1)}")
    assert list_failures(outcomes) == []
    assert template_count >= 60
