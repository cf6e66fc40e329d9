"""Tests Ollama's API through its Python client. Image tests are in test_language.py, which has a vision model."""

import datetime
import json

import numpy as np
import ollama
import pytest

from tests.support import scripted_model, tiny_models
from tests.support.client_helpers import get_client
from tests.support.harness import wait_until
from tests.support.scripted_model import DEFAULT_TEXT, REASONING_TEXT, TRIGGER, TRIGGERED_TEXT

pytestmark = pytest.mark.full

HELLO = [{"role": "user", "content": "Hello."}]


def lamp_on(room: str):
    """Lights a room."""


@pytest.fixture(scope="module")
def server(shared_harness):
    harness = shared_harness
    scripted_model.add_model(harness, "thinker", "qwen3.5")
    scripted_model.add_model(harness, "caller", "gpt-oss", scripted_model.build_call_segments("gpt-oss", "lamp_on"))
    scripted_model.add_model(
        harness, "coder", "qwen2.5", control=("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    )
    random = tiny_models.write_model(harness.directory / "random.gguf", layers=1)
    scripted_model.write_config(harness, "random", random, context_size=1024, stopwords=["?"], system_prompt="be brief")
    scripted_model.write_config(harness, "embed", random, embeddings=True, context_size=256)
    return harness.start_coordinator("--no-speculation", "--parallel", 1).wait_ready()


@pytest.fixture(scope="module")
def api(server):
    return ollama.Client(server.url, trust_env=False, timeout=120)


def get_loaded_models(api):
    return {item.model: item for item in api.ps().models}


def test_model_info_routes(server, api, shared_harness):
    assert server.http.get("/api/version").json()["version"] and server.http.head("/").status_code == 200
    listed = {item.model: item for item in api.list().models}
    coder = listed["coder"]
    assert listed.keys() == {"thinker", "caller", "coder", "random", "embed"}
    assert coder.size == (shared_harness.directory / "coder.gguf").stat().st_size and len(coder.digest) == 64
    assert (coder.details.family, coder.details.quantization_level) == ("llama", "F32")
    info = api.show("random:latest")
    assert info.modelinfo["llama.context_length"] == 1024 and info.modelinfo["llama.block_count"] == 1
    assert (info.template, info.capabilities) == (tiny_models.CHATML, ["completion"]) and 'stop "?"' in info.parameters
    assert api.show("coder").capabilities == ["completion", "tools", "insert"]


def test_streamed_chat_matches_non_streamed(api):
    complete, chunks = (
        api.chat("thinker", HELLO, think=True),
        list(api.chat("thinker:latest", HELLO, stream=True)),
    )
    assert "".join(item.message.content for item in chunks) == complete.message.content == DEFAULT_TEXT
    assert "".join(item.message.thinking or "" for item in chunks) == complete.message.thinking == f"{REASONING_TEXT}?"
    assert [item.done for item in chunks] == [False] * (len(chunks) - 1) + [True]
    for last in complete, chunks[-1]:
        assert (last.done_reason, last.eval_count) == ("stop", 4) and last.prompt_eval_count > 5
        assert last.total_duration > last.eval_duration > 0
    assert chunks[0].model == "thinker:latest"
    assert not api.chat("thinker", HELLO, think=False).message.thinking


@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_round_trip(api, stream):
    response = api.chat("caller", HELLO, tools=[lamp_on], think="low", stream=stream)
    (message,) = [item.message for item in (response if stream else [response]) if item.message.tool_calls]
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("lamp_on", {"room": "hall"})
    turns = [*HELLO, message, {"role": "tool", "tool_name": "lamp_on", "content": TRIGGER}]
    assert api.chat("caller", turns, tools=[lamp_on]).message.content == TRIGGERED_TEXT


def test_generate_prompt_modes(api):
    assert api.generate("thinker", "Hello.").thinking and api.generate("coder", "Hello.").response == DEFAULT_TEXT
    assert (
        "".join(item.response for item in api.generate("coder", "Hello.", system=TRIGGER, stream=True))
        == TRIGGERED_TEXT
    )
    assert api.generate("coder", "Hello", raw=True).prompt_eval_count == 1
    chunks = list(api.generate("coder", "Hello", suffix=TRIGGER, stream=True))
    assert "".join(item.response for item in chunks) == TRIGGERED_TEXT and chunks[-1].prompt_eval_count == 5


def test_generation_options_are_applied(server, api):
    def send_chat(**options):
        return api.chat("random", HELLO, options={"num_predict": 24, "temperature": 0} | options)

    greedy = send_chat()
    expected = get_client(server).chat.completions.create(model="random", messages=HELLO, max_tokens=24, temperature=0)
    text = greedy.message.content
    assert (text, greedy.done_reason, greedy.eval_count) == (expected.choices[0].message.content, "length", 24)
    assert send_chat(stop=[text[5:9]]).message.content == text.partition(text[5:9])[0]
    seeded = [send_chat(temperature=9, seed=seed, repeat_last_n=-1).message.content for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert json.loads(api.chat("random", HELLO, format={"enum": ["newt"]}).message.content) == "newt"
    for raw in (False, True):
        output = api.generate("random", "a", raw=raw, options={"num_predict": 3}, logprobs=True, top_logprobs=2)
        assert [len(item.top_logprobs) for item in output.logprobs] == [2] * 3
    assert "{" in api.generate("random", "a", raw=True, format="json", options={"num_predict": 2}).response
    body = {"model": "random", "prompt": "a", "options": {"num_predict": 1, "num_gpu": 9, "num_ctx": 8192}}
    response = server.http.post("/api/generate", json=body)
    assert response.headers["x-unused-parameters"] == "options.num_ctx, options.num_gpu"
    assert response.headers["content-type"] == "application/x-ndjson"


def test_embed_with_truncation(server, api):
    texts = ["a kettle", "a cupboard"]
    expected = [item.embedding for item in get_client(server).embeddings.create(model="embed", input=texts).data]
    assert np.allclose(api.embed("embed", texts).embeddings, expected, atol=1e-3)
    assert np.allclose(api.embeddings("embed", texts[0]).embedding, expected[0], atol=1e-3)
    assert np.shape(api.embed("embed", texts[0], dimensions=8).embeddings) == (1, 8)
    truncated = api.embed("embed", "a kettle " * 500)
    assert truncated.prompt_eval_count == 255
    assert np.allclose(truncated.embeddings, api.embed("embed", ("a kettle " * 500)[:254]).embeddings, atol=1e-3)
    assert api.embed("embed", ["a", "a" * 256]).prompt_eval_count == 2 + 255, (
        "an overflow that only the engine detects must also be truncated"
    )
    with pytest.raises(ollama.ResponseError, match="too long"):
        api.embed("embed", "a kettle " * 500, truncate=False)


def test_keep_alive_controls_model_lifetime(api):
    assert api.generate("coder", keep_alive="1h").done_reason == "load"
    coder = get_loaded_models(api)["coder"]
    remaining = coder.expires_at - datetime.datetime.now(datetime.UTC)
    assert 3500 < remaining.total_seconds() <= 3600 and coder.context_length == 4096 and coder.size > 0
    assert api.chat("coder", keep_alive=0).done_reason == "unload" and "coder" not in get_loaded_models(api)
    assert api.chat("coder", HELLO, keep_alive="200ms").message.content == DEFAULT_TEXT
    wait_until(lambda: "coder" not in get_loaded_models(api))
    api.chat("coder", HELLO, keep_alive=-1)
    assert get_loaded_models(api)["coder"].expires_at.year > 2100


@pytest.mark.parametrize(
    ("verb", "options", "status", "expected_text"),
    [
        ("chat", {"model": "nothing"}, 404, "There is no model 'nothing'"),
        ("chat", {"think": True}, 400, "does not support thinking"),
        ("chat", {"tools": [lamp_on], "stream": True}, 400, "has no tools"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"options": {"temperature": "warm"}}, 400, "temperature"),
        ("generate", {"template": "{{ .Prompt }}"}, 400, "`template`"),
        ("generate", {"images": [b"picture"]}, 400, "`images`"),
        ("pull", {}, 404, "localai-coordinator pull"),
    ],
)
def test_errors_use_ollama_format(api, verb, options, status, expected_text):
    prompt = {"chat": {"messages": HELLO}, "generate": {"prompt": "a"}}.get(verb, {})
    with pytest.raises(ollama.ResponseError) as caught:
        list(getattr(api, verb)(**{"model": "random"} | prompt | options))
    assert (
        caught.value.status_code == status
        and expected_text in caught.value.error
        and isinstance(caught.value.error, str)
    )


def test_keep_alive_never_unloads_pinned_model(api, shared_harness):
    scripted_model.write_config(
        shared_harness, "pinned", shared_harness.directory / "random.gguf", context_size=512, pinned=True
    )
    api.generate("pinned", "a", options={"num_predict": 1}, keep_alive=0)
    api.generate("pinned", keep_alive=0)
    assert get_loaded_models(api)["pinned"].expires_at.year > 2100
