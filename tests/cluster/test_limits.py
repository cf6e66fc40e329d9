"""Tests that large requests and many connections neither block the coordinator nor use unbounded memory."""

import contextlib
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    forbid_warnings,
)
from tests.support.harness import ServerProcess, wait_until
from tests.support.memory import measure_memory_growth

LARGE_TEXT = b"the quick brown fox jumps over it. " * 1_150_000  # 40 MB
USER = b'[{"role":"user","content":"%s"}]'
TURN = b'{"role":"user","content":"a"}'
TOOL = b'{"type":"function","function":{"name":"f"}}'


def make_json_array(item, size=59 << 20):
    return b"[" + (item + b",") * (size // (len(item) + 1)) + item + b"]"


OVERLONG_PROMPTS = {
    "chat": ("chat/completions", lambda: b'"messages":' + USER % LARGE_TEXT),
    "short messages": ("chat/completions", lambda: b'"messages":' + make_json_array(TURN)),
    "spaces": ("chat/completions", lambda: b'"messages":' + USER % (b" " * len(LARGE_TEXT))),
    "chinese": ("chat/completions", lambda: b'"messages":' + USER % ("你好".encode() * 6_600_000)),
    "tools": ("chat/completions", lambda: b'"messages":' + USER % b"a" + b',"tools":' + make_json_array(TOOL)),
    "completion": ("completions", lambda: b'"prompt":["a","%s"]' % LARGE_TEXT),
    "token ids": ("completions", lambda: b'"prompt":' + make_json_array(b"270")),
    "responses": ("responses", lambda: b'"input":"%s"' % LARGE_TEXT),
    "messages": (
        "messages",
        lambda: b'"messages":[{"role":"user","content":[{"type":"text","text":"%s"}]}]' % LARGE_TEXT,
    ),
    "count": ("messages/count_tokens", lambda: b'"messages":' + USER % LARGE_TEXT),
    "embeddings": ("embeddings", lambda: b'"input":"%s"' % LARGE_TEXT),
    "rerank": ("rerank", lambda: b'"query":"a","documents":["b","%s"]' % LARGE_TEXT),
}


@pytest.fixture(scope="module")
def server(shared_harness, tiny_model):
    models = shared_harness.directory / "models"
    (models / "ranker.yaml").write_text(f"name: ranker\nreranking: true\nparameters:\n  model: {tiny_model}\n")
    tiny_models.write_model(models / "forgetful.gguf", template="{{ messages[-1].content | trim }}")
    server = shared_harness.start_coordinator(tiny_model, *SMALL_CONTEXT_FLAGS)
    shared_harness.start_worker("a")
    server.wait_ready().wait_live("a")
    return server


def post_fields(server, path, fields):
    model = b"ranker" if path in ("embeddings", "rerank") else b"tiny"
    response = server.http.post(f"/v1/{path}", content=b'{%s,"model":"%s"}' % (fields, model))
    return response.status_code, response.json().get("error", {}).get("code")


@contextlib.contextmanager
def assert_bounded_memory(harness):
    engines = [child for process in harness.processes.values() for child in process.list_children()]
    server = harness.processes["main"]
    with (
        forbid_warnings(server),
        measure_memory_growth([server.process]) as coordinator,
        measure_memory_growth(engines) as engine,
    ):
        yield
    assert coordinator.bytes < 300 << 20
    assert engines and engine.bytes < 8 << 20, "the engine's memory grew, so it received the request"


@pytest.mark.full
@pytest.mark.parametrize("case", OVERLONG_PROMPTS)
def test_overlong_prompt_is_rejected_before_engine(shared_harness, server, case):
    path, fields = OVERLONG_PROMPTS[case]
    with assert_bounded_memory(shared_harness):
        assert post_fields(server, path, fields()) == (400, "context_length_exceeded")


@pytest.mark.full
@pytest.mark.parametrize(
    ("path", "fields", "outcome"),
    [
        ("chat/completions", lambda: b'"messages":' + USER % b"a" + b',"junk":' + make_json_array(b"[]"), 413),
        ("chat/completions", lambda: b'"messages":' + make_json_array(b"1", 4_000_000), 400),
        ("audio/speech", lambda: b'"input":"a","junk":' + make_json_array(b"[]"), 413),
        ("images/generations", lambda: b'"prompt":"%s"' % LARGE_TEXT, 413),
    ],
    ids=["unknown field", "two million errors", "speech", "image"],
)
def test_huge_body_uses_bounded_memory(shared_harness, server, path, fields, outcome):
    with assert_bounded_memory(shared_harness):
        assert post_fields(server, path, fields())[0] == outcome


@pytest.mark.full
def test_large_form_is_read_completely(shared_harness, server):
    with assert_bounded_memory(shared_harness):
        response = server.http.post("/v1/audio/transcriptions", data={"model": "tiny"}, files={"file": LARGE_TEXT})
    assert "tiny is a model for text, not for transcription" in response.text


@pytest.mark.full
def test_large_bodies_are_parsed_serially(shared_harness, server):
    fields = OVERLONG_PROMPTS["chat"][1]()
    with assert_bounded_memory(shared_harness), ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda _: post_fields(server, "chat/completions", fields), range(8)))
    assert outcomes == [(400, "context_length_exceeded")] * 8


@pytest.mark.full
def test_large_body_with_short_prompt_is_served(shared_harness, server, tiny_model):
    filler = "a " * 1_000_000
    history = [{"role": "user", "content": filler}, {"role": "assistant", "content": filler}]
    messages = [*history, {"role": "user", "content": " " * 9000 + "hi"}]
    expected = complete_reference_chat(shared_harness, shared_harness.directory / "models" / "forgetful.gguf", "hi")
    assert complete_chat(server, model="forgetful", messages=messages) == expected
    turn, assistant_turn = json.loads(TURN), {"role": "assistant", "content": "a"}
    expected = complete_reference_chat(shared_harness, tiny_model, messages=[turn, assistant_turn, turn])
    assert (
        complete_chat(server, model="tiny", messages=[turn, assistant_turn | {"reasoning_content": filler}, turn])
        == expected
    )
    assert (
        post_fields(server, "completions", b'"max_tokens":1,"prompt":["%s","%s"]' % (b"a" * 2040, b"b" * 2040))[0]
        == 200
    )
    response = server.http.post("/v1/messages/count_tokens", json=build_chat_request("a" * 9000, model="tiny"))
    assert response.json()["input_tokens"] > 9000


def open_connection(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 10)


@pytest.mark.full
def test_connection_closes_on_client_disconnect(server):
    ports = set()
    unread = b"POST /nowhere HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9000000\r\n\r\n" + bytes(2_000_000)
    for data in (b"", b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n", unread) * 5:
        with open_connection(server) as client, contextlib.suppress(ConnectionError):
            ports.add(client.getsockname()[1])
            client.sendall(data)
            assert not data or client.recv(4096).startswith(b"HTTP/1.1")

    def get_remote_ports():
        return {connection.raddr.port for connection in server.process.net_connections("tcp") if connection.raddr}

    wait_until(lambda: not ports & get_remote_ports(), 20)


@pytest.mark.full
def test_idle_connections_do_not_block_clients(harness, tiny_model, monkeypatch):
    expected, spawn = complete_reference_chat(harness, tiny_model), harness.spawn
    limited = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh"]
    monkeypatch.setattr(
        harness, "spawn", lambda kind, name, argv, host: spawn(ServerProcess, name, [*limited, *argv], host)
    )
    server = harness.start_coordinator(tiny_model, *SMALL_CONTEXT_FLAGS).wait_ready()
    assert server.process.rlimit(resource.RLIMIT_NOFILE) == (200, 200)
    with forbid_warnings(server), contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(open_connection(server))
        assert complete_chat(server, timeout=30) == expected
    assert server.process.status() != psutil.STATUS_ZOMBIE
