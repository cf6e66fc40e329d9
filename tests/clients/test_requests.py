"""Tests that each request field reaches the model, or is rejected or reported by name.

A scripted model outputs `TRIGGERED_TEXT` if its prompt contains `TRIGGER`, and `DEFAULT_TEXT` otherwise.
"""

import base64
import json

import anthropic
import numpy as np
import openai
import pytest

from coordinator.serving import sse
from tests.support import scripted_model, tiny_models
from tests.support.client_helpers import get_client
from tests.support.scripted_model import DEFAULT_TEXT, TEMPLATES, TRIGGER, TRIGGERED_TEXT

pytestmark = pytest.mark.full

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROOM_SCHEMA = {"type": "object", "properties": {"room": {"enum": ["hall", "attic"]}}, "required": ["room"]}
LAMP_FUNCTION = {"name": "house__lamp_on", "description": "Lights a room.", "parameters": ROOM_SCHEMA}
TOOLS = [{"type": "function", "function": LAMP_FUNCTION}]
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def make_user_turn(content="Hello."):
    return {"role": "user", "content": content}


def make_call_turn(*arguments):
    calls = [{"name": LAMP_FUNCTION["name"], "arguments": item} for item in arguments]
    calls = [{"id": f"c{n}", "type": "function", "function": item} for n, item in enumerate(calls)]
    return {"role": "assistant", "content": None, "tool_calls": calls, "name": None, "function_call": None}


def make_tool_result(index=0, content="Done."):
    return {"role": "tool", "tool_call_id": f"c{index}", "content": content}


@pytest.fixture(scope="module")
def server(shared_harness):
    harness = shared_harness
    paths = {family: scripted_model.add_model(harness, family, family) for family in TEMPLATES}
    scripted_model.add_model(
        harness, "caller", "qwen2.5", scripted_model.build_call_segments("qwen2.5", LAMP_FUNCTION["name"])
    )
    scripted_model.add_model(
        harness, "patcher", "qwen2.5", scripted_model.build_call_segments("qwen2.5", "patch", "input", "+ a line")
    )
    # The engine must receive these segments as separate tokens.
    reasoning_script = [
        "<|channel|>analysis<|message|>",
        scripted_model.REASONING_TEXT,
        "<|end|>",
    ]
    reasoning_script.append(f"<|start|>assistant<|channel|>final<|message|>{DEFAULT_TEXT}")
    # Without these control tokens, <|end|> would end the generation.
    scripted_model.add_model(harness, "reasoner", "gpt-oss", reasoning_script, control=("<|return|>", "<|call|>"))
    scripted_model.add_model(harness, "coder", "qwen2.5", control=FIM_TOKENS, chat_template=tiny_models.CHATML)
    scripted_model.write_config(
        harness, "garbled", paths["qwen2.5"], chat_template=scripted_model.read_template("gpt-oss")
    )
    random = tiny_models.write_model(harness.directory / "random.gguf", layers=1, context=1024)
    scripted_model.write_config(harness, "random", random)
    scripted_model.write_config(harness, "embed", random, embeddings=True, context_size=256)
    return harness.start_coordinator("--no-speculation", "--parallel", 1).wait_ready()


def post_request(server, route, model, status=200, **body):
    response = server.http.post(route, json={"model": model, "max_tokens": 60, **body})
    assert response.status_code == status, response.text
    return response


def get_output_text(server, route, model, **body):
    response_body = post_request(server, route, model, **body).json()
    if "choices" in response_body:
        return response_body["choices"][0].get("text") or response_body["choices"][0]["message"]["content"]
    return (response_body["output"][-1] if route == RESPONSES else response_body)["content"][-1]["text"]


def get_error(server, route, model, **body):
    return post_request(server, route, model, 400, **body).json()["error"]


@pytest.mark.parametrize("family", TEMPLATES)
def test_system_turn_at_any_position(server, family):
    first, assistant_turn = {"role": "system", "content": "Help."}, {"role": "assistant", "content": "Yes."}
    for text, expected in (("Nothing.", DEFAULT_TEXT), (TRIGGER, TRIGGERED_TEXT)):
        late = {"role": "system", "content": text}
        assert get_output_text(server, MESSAGES, family, system="Help.", messages=[make_user_turn(), late]) == expected
        developer = late | {"role": "developer"}
        assert (
            get_output_text(server, RESPONSES, family, instructions="Help.", input=[developer, make_user_turn()])
            == expected
        )
        for turns in (
            [make_user_turn(), assistant_turn, late, make_user_turn()],
            [make_user_turn(), make_call_turn("{}"), make_tool_result(), late],
        ):
            assert get_output_text(server, CHAT, family, messages=[first, *turns]) == expected


def test_late_system_turn_keeps_prefix_cache(server):
    turns = [{"role": "system", "content": "Be kind. " * 200}, make_user_turn()]
    before = post_request(server, CHAT, "qwen3.5", messages=turns).json()["usage"]["prompt_tokens"]
    turns += [{"role": "assistant", "content": "Yes."}, make_user_turn(), {"role": "system", "content": "It is noon."}]
    usage = post_request(server, CHAT, "qwen3.5", messages=turns).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > before - 10


@pytest.mark.parametrize("family", [*TEMPLATES, "coder"])
def test_truncated_tool_call_reaches_prompt(server, family):
    truncated = f'{{"room": "{TRIGGER}'
    assert (
        get_output_text(
            server, CHAT, family, messages=[make_user_turn(), make_call_turn(truncated), make_tool_result()]
        )
        == TRIGGERED_TEXT
    )
    assert (
        get_output_text(
            server,
            CHAT,
            family,
            messages=[make_user_turn(), make_call_turn("", truncated), make_tool_result(0), make_tool_result(1)],
        )
        == TRIGGERED_TEXT
    )
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": truncated}
    output = {"type": "function_call_output", "call_id": "c", "output": "Unreadable."}
    assert get_output_text(server, RESPONSES, family, input=[make_user_turn(), call, output]) == TRIGGERED_TEXT


def test_namespaced_tool_call(server):
    tool = {"type": "function", **LAMP_FUNCTION, "name": "lamp_on"}
    house = {"type": "namespace", "name": "house__", "description": "A house.", "tools": [tool]}
    api, body = get_client(server).responses, {"model": "caller", "input": "Light it.", "tools": [house]}
    events = list(api.create(**body, stream=True))
    items = [event.item for event in events if event.type.startswith("response.output_item")]
    for call in (*items, events[-1].response.output[-1], api.create(**body).output[-1]):
        assert (call.type, call.namespace, call.name) == ("function_call", "house__", "lamp_on")
    assert len(items) == 2 and json.loads(call.arguments) == {"room": "hall"}
    assert api.create(**body | {"tools": [house | {"description": TRIGGER}]}).output_text == TRIGGERED_TEXT


def test_custom_tool_round_trip(server):
    api, body = get_client(server).responses, {"model": "patcher", "tools": [{"type": "custom", "name": "patch"}]}
    events = list(api.create(**body, input="Edit it.", stream=True))
    call = events[-1].response.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "+ a line")
    assert [event.delta for event in events if event.type.endswith(".delta")] == ["+ a line"]
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": TRIGGER}
    assert api.create(**body, input=[make_user_turn(), call.model_dump(), output]).output_text == TRIGGERED_TEXT


def test_only_text_documents_are_accepted(server):
    encoded = base64.b64encode(f"\ufeff{TRIGGER}".encode()).decode()
    sources = [
        {"type": "text", "media_type": "text/plain", "data": TRIGGER},
        {"type": "content", "content": [{"type": "text", "text": TRIGGER}]},
        {"type": "base64", "media_type": "text/markdown", "data": encoded},
    ]
    for source in sources:
        assert (
            get_output_text(
                server, MESSAGES, "qwen2.5", messages=[make_user_turn([{"type": "document", "source": source}])]
            )
            == TRIGGERED_TEXT
        )
    file = {"type": "input_file", "filename": "a.txt", "file_data": f"data:text/plain;base64,{encoded}"}
    assert get_output_text(server, RESPONSES, "qwen2.5", input=[make_user_turn([file])]) == TRIGGERED_TEXT

    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
    error = get_error(server, MESSAGES, "qwen2.5", messages=[make_user_turn([pdf])])
    assert error["param"] == "document" and "application/pdf" in error["message"]
    for block in (IMAGE_BLOCK, {"type": "container_upload", "file_id": "f"}):
        assert get_error(server, MESSAGES, "qwen2.5", messages=[make_user_turn([block])])["param"] == block["type"]


def test_unsupported_tool_result_part_is_omitted(server):
    tool_use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
    tool_result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [IMAGE_BLOCK, {"type": "text", "text": TRIGGER}],
    }
    response = post_request(
        server, MESSAGES, "qwen2.5", messages=[make_user_turn(), tool_use, make_user_turn([tool_result])]
    )
    assert (
        response.json()["content"][0]["text"] == TRIGGERED_TEXT and response.headers["x-unused-parameters"] == "image"
    )


def test_tool_reference_reaches_prompt(server):
    tool_use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": TRIGGER}]}
    tools = [{"name": "later", "input_schema": ROOM_SCHEMA, "defer_loading": True}]
    assert (
        get_output_text(
            server, MESSAGES, "qwen3.5", tools=tools, messages=[make_user_turn(), tool_use, make_user_turn([result])]
        )
        == TRIGGERED_TEXT
    )


def test_legacy_function_call_round_trip(server):
    api, body = (
        get_client(server).chat.completions,
        {"model": "caller", "messages": [make_user_turn()], "functions": [LAMP_FUNCTION]},
    )
    choice = api.create(**body, function_call="auto").choices[0]
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls, call.name) == (
        "function_call",
        None,
        LAMP_FUNCTION["name"],
    )
    chunks = [chunk.choices[0] for chunk in api.create(**body, function_call={"name": call.name}, stream=True)]
    deltas = [item.delta.function_call.arguments or "" for item in chunks if item.delta.function_call]
    assert json.loads("".join(deltas)) == json.loads(call.arguments) == {"room": "hall"}
    assert chunks[-1].finish_reason == "function_call"
    body["messages"] += [choice.message, {"role": "function", "name": call.name, "content": TRIGGER}]
    assert api.create(**body).choices[0].message.content == TRIGGERED_TEXT


def test_embedding_dimensions(server):
    def get_embedding(**options):
        return get_client(server).embeddings.create(model="embed", input=["a kettle"], **options).data[0].embedding

    vector = get_embedding()
    assert get_embedding(dimensions=tiny_models.WIDTH) == vector and len(vector) == tiny_models.WIDTH
    for encoding in ({}, {"encoding_format": "float"}):
        assert np.allclose(
            get_embedding(dimensions=16, **encoding), vector[:16] / np.linalg.norm(vector[:16]), atol=1e-6
        )
    with pytest.raises(openai.BadRequestError, match=f"have only {tiny_models.WIDTH}"):
        get_embedding(dimensions=tiny_models.WIDTH + 1)
    error = get_error(server, "/v1/embeddings", "embed", input=["a"] * 3000)
    assert error["param"] == "input" and "at most 2048 items, not 3000" in error["message"]


def test_response_format_schema_locations(server):
    schema = {"enum": ["newt", "yak"]}
    variants = [
        {"type": "json_object", "json_schema": {"name": "pet", "strict": True, "schema": schema}},
        {"type": "json_schema", "json_schema": schema},
        {"type": "json_schema", "schema": schema},
    ]
    for variant in variants:
        assert get_output_text(
            server, CHAT, "random", messages=[make_user_turn()], response_format=variant
        ).strip() in ('"newt"', '"yak"')
    assert (
        json.loads(get_output_text(server, "/v1/completions", "random", prompt="a", response_format=variant))
        in schema["enum"]
    )
    for variant in ({"type": "text", "json_schema": {"schema": schema}}, {"type": "json_schema"}):
        assert (
            get_error(server, CHAT, "random", messages=[make_user_turn()], response_format=variant)["param"]
            == "response_format"
        )


@pytest.mark.parametrize("model", ["qwen3.5", "reasoner"])
def test_reasoning_can_be_disabled(server, model):
    def get_block_types(**switch):
        return [
            block["type"]
            for block in post_request(server, MESSAGES, model, messages=[make_user_turn()], **switch).json()["content"]
        ]

    assert get_block_types(thinking={"type": "adaptive"}) == get_block_types() == ["thinking", "text"]
    assert get_block_types(thinking={"type": "disabled"}, output_config={"effort": "high"}) == ["text"]
    response_body = post_request(server, CHAT, model, messages=[make_user_turn()], reasoning_effort="none").json()[
        "choices"
    ][0]["message"]
    assert not response_body.get("reasoning_content") and response_body["content"].endswith(DEFAULT_TEXT)


def test_stop_sequence_is_stop_reason(server):
    api = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    body = {"model": "qwen2.5", "max_tokens": 20, "messages": [make_user_turn()], "stop_sequences": ["no cue"]}
    with api.stream(**body) as events:
        for message in (events.get_final_message(), api.create(**body)):
            assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "no cue")


def test_infill_uses_entire_input(server):
    filler = "x = 1\n" * 300
    assert get_output_text(server, "/v1/completions", "coder", prompt=filler, suffix=filler) == DEFAULT_TEXT
    assert get_output_text(server, "/v1/completions", "coder", prompt=filler, suffix=filler + TRIGGER) == TRIGGERED_TEXT
    body = {"input_prefix": filler, "input_suffix": filler}
    for overrides in ({"input_prefix": TRIGGER + filler}, {"input_extra": [{"filename": "a.py", "text": TRIGGER}]}):
        assert post_request(server, "/infill", "coder", **body | overrides).json()["content"] == TRIGGERED_TEXT
    events = sse.iter_payloads([post_request(server, "/infill", "coder", **body, stream=True).content])
    assert "".join(event["content"] for event in events) == DEFAULT_TEXT
    short = post_request(server, "/infill", "coder", input_prefix="a", input_suffix="b", prompt="c").json()
    assert short["prompt"] == "{}ac{}b{}".format(*FIM_TOKENS)
    assert get_error(server, "/v1/completions", "qwen2.5", prompt="a", suffix="b")["param"] == "suffix"


def test_unused_parameters_are_reported(server):
    for stream in (False, True):
        body = {"input": "Hi.", "tools": [{"type": "web_search"}], "temprature": 1, "a\r\nb": 1, "stream": stream}
        header = post_request(server, RESPONSES, "qwen2.5", **body, user="me", store=False).headers[
            "x-unused-parameters"
        ]
        assert header == "a%0D%0Ab, temprature, tools.web_search"
    assert server.log.count(header) == 1
    assert (
        "x-unused-parameters"
        not in post_request(server, MESSAGES, "qwen2.5", messages=[make_user_turn()], min_p=0.1).headers
    )


def test_malformed_output_is_server_error(server):
    assert (
        post_request(server, CHAT, "garbled", 502, messages=[make_user_turn()]).json()["error"]["code"]
        == "malformed_output"
    )


def test_model_listing(server):
    listed = {item["id"]: item for item in server.http.get("/v1/models").json()["data"]}
    features = {name: (item["context_length"], item["capabilities"]) for name, item in listed.items()}
    assert features["qwen3.5"] == features["gpt-oss"] == (4096, ["completion", "tools", "thinking"])
    assert (features["coder"], features["embed"]) == ((4096, ["completion", "insert"]), (256, ["embedding"]))
    assert server.http.get("/v1/models/random").json() == listed["random"] and features["random"][0] == 1024
    assert "names no `model`. The models are" in post_request(server, CHAT, None, 404, messages=[make_user_turn()]).text
    assert (
        "ANTHROPIC_MODEL" in post_request(server, MESSAGES, "claude-haiku-4-5", 404, messages=[make_user_turn()]).text
    )


def test_context_overflow_advice(server):
    message = get_error(server, MESSAGES, "random", messages=[make_user_turn("a" * 1020)])["message"]
    assert "prompt is too long: 10" in message and "tokens > 1024 maximum" in message and "context_size" not in message
    assert "raise context_size" in get_error(server, "/v1/embeddings", "embed", input="a" * 300)["message"]
