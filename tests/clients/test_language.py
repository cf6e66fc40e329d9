"""Tests each endpoint through its official client library, with models that are split over two nodes."""

import base64
import io
import json
import socket
import subprocess
import sys
from pathlib import Path

import anthropic
import msgspec
import numpy as np
import ollama
import openai
import pytest
import yaml

from coordinator.api import reference
from coordinator.models.hub import client
from coordinator.models.source import HubSource
from coordinator.serving import sse
from tests.support import tiny_models
from tests.support.client_helpers import (
    LONG_HEARTBEAT_TIMEOUTS,
    build_chat_request,
    get_client,
    get_error_after_fault,
    get_shard_nodes,
    get_warnings,
    join_deltas,
    start_long_stream,
)
from tests.support.harness import fetch_smollm
from tests.support.media_models import convert_to_gguf, fetch_llama_source

pytestmark = pytest.mark.full

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"The {name} in a city", "parameters": CITY_SCHEMA}}
    for name in ("weather", "time")
]
QUESTION = "What is the weather in Paris?"


@pytest.fixture(scope="module")
def server(shared_harness):
    def read_template(name):
        return (fetch_llama_source() / "models" / "templates" / f"{name}.jinja").read_text()

    vlm = "HuggingFaceTB/SmolVLM-256M-Instruct"
    models = {
        "chat": (fetch_smollm("360M"), {}),
        "terse": (fetch_smollm("135M"), {"stopwords": ["."], "system_prompt": "Be brief. " * 20}),
        "tools": (fetch_smollm("360M"), {"chat_template": read_template("Qwen-Qwen2.5-7B-Instruct")}),
        "thinks": (fetch_smollm("135M"), {"chat_template": read_template("Qwen-QwQ-32B")}),
        "bare": (tiny_models.write_model(shared_harness.directory / "bare.gguf", template=None), {}),
        "embed": (convert_to_gguf(MINILM), {}),
        "rank": (convert_to_gguf("cross-encoder/ms-marco-MiniLM-L6-v2"), {"reranking": True}),
        "sees": (convert_to_gguf(vlm), {"mmproj": str(convert_to_gguf(vlm, "f16", "--mmproj"))}),
    }
    for name, (path, settings) in models.items():
        config = {"name": name, "parameters": {"model": str(path)}, **settings}
        (shared_harness.directory / "models" / f"{name}.yaml").write_text(yaml.safe_dump(config))
    server = shared_harness.start_coordinator("--tensor-split", "1,1", "--context-size", 2048)
    shared_harness.start_worker("a")
    server.wait_live("a")
    yield server
    assert all(nodes == ["main", "a"] for nodes in get_shard_nodes(server))


@pytest.fixture
def chat(server):
    return lambda model, prompt=QUESTION, tokens=48, **options: get_client(server).chat.completions.create(
        **build_chat_request(prompt, tokens, model, **options)
    )


def test_tool_call_modes(server, chat):
    response = chat("tools", tools=TOOLS, tool_choice="required", parallel_tool_calls=False, tokens=200).choices[0]
    (call,) = response.message.tool_calls
    assert response.finish_reason == "tool_calls" and json.loads(call.function.arguments) == {"city": "Paris"}

    named = {"type": "function", "function": {"name": "time"}}
    with get_client(server).chat.completions.stream(
        **build_chat_request(QUESTION, 200, "tools", tools=TOOLS, tool_choice=named)
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, json.loads(streamed.function.arguments)) == ("time", {"city": "Paris"})

    # `logit_bias` bans the EOS token, so the model makes more than one call.
    parallel_options = {
        "tool_choice": "required",
        "parallel_tool_calls": True,
        "logit_bias": {"2": -100},
    }
    chunks = chat("tools", tools=TOOLS, tokens=120, stream=True, **parallel_options)
    assert len({delta.index for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()}) > 1

    body = build_chat_request(QUESTION, 40, "tools", tools=TOOLS)
    body["messages"] += [response.message, {"role": "tool", "tool_call_id": call.id, "content": "It is snowing."}]
    assert get_client(server).chat.completions.create(**body).choices[0].finish_reason


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [TOOLS[0]["function"]]}, "tools"),
        ({"extra_body": {"guided_json": CITY_SCHEMA}}, "guided_json"),
        ({"extra_body": {"lora": [{"id": 0}]}}, "lora"),
    ],
)
def test_unsupported_parameter_is_named(chat, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        chat("chat", **options)
    assert caught.value.param == param


def test_parameters_are_applied(server, chat):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}
    assert json.loads(chat("chat", response_format=schema).choices[0].message.content) == {"city": "Paris"}
    for top, count in ((3, 3), (None, 1)):
        entries = chat("chat", tokens=4, logprobs=True, top_logprobs=top).choices[0].logprobs.content
        assert [len(entry.top_logprobs) for entry in entries] == [count] * 4 and entries[0].logprob <= 0
    completion = chat("chat", tokens=12, n=3, temperature=1.5)
    assert [choice.index for choice in completion.choices] == [0, 1, 2]
    assert completion.usage.completion_tokens > 12
    seeded = [
        chat("chat", tokens=12, temperature=1.5, seed=seed).choices[0].message.content for seed in (2**40, 2**40, 1)
    ]
    assert seeded[0] == seeded[1] != seeded[2]
    full_text = chat("chat").choices[0].message.content
    word = f" {full_text.split()[3]}"
    assert chat("chat", stop=[word]).choices[0].message.content == full_text.partition(word)[0] != full_text
    assert chat("chat", tokens=None, max_completion_tokens=3).usage.completion_tokens == 3

    def chat_with_role(role, content):
        messages = [{"role": role, "content": "Answer in French."}, {"role": "user", "content": content}]
        return chat("chat", messages=messages, tokens=16).choices[0].message.content

    assert chat_with_role("developer", [{"type": "text", "text": QUESTION}]) == chat_with_role("system", QUESTION)
    batch = get_client(server).completions.create(
        model="chat", prompt=["One, two,", "A, B,"], max_tokens=1, temperature=0
    )
    assert [choice.text for choice in batch.choices] == [" three", " C"] and batch.usage.completion_tokens == 2


def test_model_config_applies_to_chat(server, chat):
    response = chat("terse", "Tell me about Paris.", 200)
    assert "." not in response.choices[0].message.content and response.usage.prompt_tokens > 60
    with pytest.raises(openai.BadRequestError, match="bare has no chat template"):
        chat("bare")
    assert get_client(server).models.retrieve("bare").id == "bare"


def test_reasoning_is_separate_from_content(chat):
    message = chat("thinks", extra_body={"reasoning_budget_tokens": 10}).choices[0].message
    assert message.reasoning_content and "think>" not in message.reasoning_content + message.content


def test_codex_request_with_built_in_tools(server):
    shell = {
        "type": "function",
        "name": "weather",
        "description": "Weather",
        "parameters": CITY_SCHEMA,
        "strict": False,
    }
    body = {
        "model": "tools",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        ],
        "tools": [shell, {"type": "web_search"}, {"type": "local_shell"}, {"type": "custom", "name": "apply_patch"}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "conversation",
        "temperature": 0,
        "max_output_tokens": 200,
    }
    last_event = list(get_client(server).responses.create(**body, stream=True))[-1]
    call = last_event.response.output[-1]
    assert (last_event.type, last_event.response.model, call.type, call.name) == (
        "response.completed",
        "tools",
        "function_call",
        "weather",
    )
    body["instructions"] = "You are a coding agent."
    body["input"] += [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"type": "function_call", "name": call.name, "arguments": call.arguments, "call_id": call.call_id},
        {"type": "function_call_output", "call_id": call.call_id, "output": "Snow."},
        {"role": "assistant", "content": "It snows."},
        {"role": "user", "content": "Thanks."},
    ]
    assert get_client(server).responses.create(**body | {"tool_choice": "auto", "max_output_tokens": 16}).output
    assert (
        "Paris"
        in get_client(server).responses.create(model="chat", input="The capital of France?", temperature=0).output_text
    )


def test_truncated_output_is_reported(server, chat):
    api, body = get_client(server), {"model": "chat", "input": "Tell a long story.", "max_output_tokens": 4}
    assert api.responses.create(**body).status == "incomplete"
    assert list(api.responses.create(**body, stream=True))[-1].type == "response.incomplete"
    for options in ({}, {"stream": True}):
        with pytest.raises(openai.APIError, match="before it called a tool"):
            list(chat("tools", tokens=2, tools=TOOLS, tool_choice="required", **options))


def test_open_webui_requests(server):
    assert "chat" in [model["id"] for model in server.http.get("/v1/models").json()["data"]]
    body = build_chat_request(QUESTION, 8, "chat", stream=True, stream_options={"include_usage": True})
    body |= {"user": "someone", "stop": None, "seed": None, "frequency_penalty": 0, "tools": [], "metadata": {"a": "b"}}
    content = server.http.post("/v1/chat/completions", json=body).content
    assert list(sse.iter_payloads([content]))[-1]["usage"]["completion_tokens"] == 8 and content.endswith(
        b"data: [DONE]\n\n"
    )


def test_anthropic_client(server):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    body = {"max_tokens": 200, "messages": [{"role": "user", "content": QUESTION}], "extra_body": {"temperature": 0}}
    complete = messages.create(model="chat", **body | {"max_tokens": 12})
    with messages.stream(model="chat", **body | {"max_tokens": 12}) as events:
        streamed = events.get_final_message()
    assert streamed.content[0].text == complete.content[0].text
    assert (streamed.model, streamed.stop_reason, streamed.usage.output_tokens) == ("chat", "max_tokens", 12)
    assert messages.count_tokens(model="chat", messages=body["messages"]).input_tokens > 20

    tools = [{"name": name, "input_schema": CITY_SCHEMA} for name in ("weather", "time")]
    tool_use = messages.create(
        model="tools", tools=tools, tool_choice={"type": "tool", "name": "time"}, **body
    ).content[-1]
    assert (tool_use.type, tool_use.name, tool_use.input) == ("tool_use", "time", {"city": "Paris"})
    with pytest.raises(anthropic.NotFoundError):
        messages.create(model="claude", **body)


def test_langchain(server):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    connection = {"base_url": f"{server.url}/v1", "api_key": "none"}
    model = ChatOpenAI(model="tools", temperature=0, max_tokens=200, **connection)
    assert model.with_structured_output({"title": "city", **CITY_SCHEMA}).invoke(QUESTION) == {"city": "Paris"}
    assert model.bind_tools(TOOLS, tool_choice="time").invoke(QUESTION).tool_calls[0]["args"] == {"city": "Paris"}
    assert "Paris" in "".join(chunk.content for chunk in model.stream("The capital of France?"))
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **connection)
    assert len(embeddings.embed_query("Paris")) == 384


def test_encoder_models_match_reference(server):
    import transformers

    texts = ["The cat sat on the mat.", "Préférez-vous le café?", "Interest rates rose again. " * 30]
    directory = client.fetch_model(HubSource(MINILM, is_directory=True))
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(directory),
        transformers.AutoModel.from_pretrained(directory),
    )
    for options in ({}, {"encoding_format": "float"}):  # the client's default is base64
        response = get_client(server).embeddings.create(model="embed", input=texts, **options)
        for text, item in zip(texts, response.data, strict=True):
            expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach().numpy()
            cosine = np.dot(expected, item.embedding) / np.linalg.norm(expected)
            print(f"cosine {cosine:.5f}")
            assert cosine >= 0.99
    with pytest.raises(openai.BadRequestError) as caught:
        get_client(server).embeddings.create(model="embed", input="word " * 600)
    assert caught.value.code == "context_length_exceeded"

    documents = ["Bananas are yellow.", "Paris is the capital of France.", "Rome is in Italy."]
    body = {"model": "rank", "query": "What is the capital of France?", "documents": documents}
    (best,) = server.http.post("/v1/rerank", json=body | {"top_n": 1, "return_documents": True}).json()["results"]
    assert (best["index"], best["document"]["text"]) == (1, documents[1])


def make_image_content(url):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What colour is the circle?"}]


@pytest.mark.timeout(1800)  # the projector encodes each image as many tiles, which takes minutes on one busy core
def test_image_input_excludes_private_urls(shared_harness, server, chat):
    from PIL import Image, ImageDraw

    image, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), "red")
    image.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    assert "red" in join_deltas(chat("sees", make_image_content(url), stream=True)).lower()
    message = {"role": "user", "content": "What colour is the circle?", "images": [file.getvalue()]}
    response = ollama.Client(server.url, trust_env=False).chat("sees", [message], options={"temperature": 0})
    assert "red" in response.message.content.lower()

    (shared_harness.directory / "private.png").write_bytes(file.getvalue())
    with socket.create_server(("127.0.0.1", 0)) as private:
        private.setblocking(False)
        urls = [f"http://{host}:{private.getsockname()[1]}/a.png" for host in ("127.0.0.1", "localhost", "2130706433")]
        for url in (*urls, f"file://{shared_harness.directory}/private.png", f"{shared_harness.directory}/private.png"):
            with pytest.raises(openai.BadRequestError):
                chat("sees", make_image_content(url))
        with pytest.raises(BlockingIOError):
            private.accept()


def test_clients_raise_on_interrupted_stream(harness, model):
    server = harness.start_coordinator(model, "--tensor-split", "1,1", "--context-size", 2048)
    worker = harness.start_worker("a")
    server.wait_ready()
    prompt = "Write a very long story."
    responses = get_client(server).responses.create(
        model="", input=prompt, stream=True, extra_body={"ignore_eos": True}
    )
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model="",
        max_tokens=2000,
        messages=[{"role": "user", "content": prompt}],
        stream=True,
        extra_body={"temperature": 0},
    )
    lines = ollama.Client(server.url, trust_env=False).generate(
        server.http.get("/api/tags").json()["models"][0]["name"], prompt, stream=True, options={"ignore_eos": True}
    )
    next(lines)
    get_error_after_fault(worker.kill, start_long_stream(server))
    for chunks, error in ((responses, openai.APIError), (messages, anthropic.APIError), (lines, ollama.ResponseError)):
        with pytest.raises(error, match="node a"):
            list(chunks)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "options",
    [
        ("--max-examples=4", "--phases=examples,fuzzing"),
        pytest.param(("--max-examples=40",), marks=pytest.mark.exhaustive),
    ],
)
def test_schemathesis_finds_no_server_error(harness, options):
    (harness.directory / "models" / "m.yaml").write_text("parameters: {model: m.gguf, max_tokens: 2}")
    tiny_models.write_model(harness.directory / "models" / "m.gguf", context=256)
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = harness.start_coordinator("m.yaml", "--name", "main").wait_ready()
    document = server.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():  # use a valid model, so requests reach the engine
        if "model" in schema.get("properties", {}):
            schema["properties"]["model"] = {"enum": ["m"]}
    (harness.directory / "openapi.json").write_text(json.dumps(document))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url, "--seed=1"]
    command += [
        "--checks=not_a_server_error",
        *options,
        "--request-timeout=120",  # one request has 2,048 prompts
        "--suppress-health-check=all",
    ]
    result = subprocess.run(command, cwd=harness.directory, capture_output=True, text=True, check=False)
    print(result.stdout[-3000:])
    assert result.returncode == 0 and get_warnings(server) == []


def test_openapi_examples_match_response_schemas(server):
    paths, checked_count = server.http.get("/openapi.json").json()["paths"], 0
    for path, route in reference.ROUTE_DOCS.items():
        if route.model_kind in ("text", "embedding", "rerank") and path != "/infill":
            body = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
            assert body["model"] == {"text": "bare", "embedding": "embed", "rerank": "rank"}[route.model_kind]
            body["model"] = body["model"].replace("bare", "terse")
            response = server.http.post(path, json=body)
        elif "{" not in path and "get" in paths.get(path, ()):
            response = server.admin.get(path, params={"node": "a"})
        else:
            continue
        msgspec.json.decode(response.raise_for_status().content, type=route.response_type)
        checked_count += 1
    assert checked_count > 20
