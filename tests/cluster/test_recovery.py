"""Requests survive the loss of a node, and no fault blocks a request indefinitely."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import (
    COUNT_PROMPT,
    LONG_HEARTBEAT_TIMEOUTS,
    NO_LOAD_EXTRAPOLATION,
    SHORT_WATCHDOG_TIMEOUT,
    SMALL_CONTEXT_FLAGS,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    forbid_warnings,
    get_client,
    get_error_after_fault,
    get_reservations,
    get_shard_nodes,
    join_deltas,
    list_child_processes,
    run_cli,
    start_long_stream,
    start_split_cluster,
    stream_chat,
)
from tests.support.harness import is_running, wait_until
from tests.support.media_models import convert_to_gguf

INCLUDE_USAGE = {"stream_options": {"include_usage": True}}
LONG_RECOVERY = ("--recovery-timeout", 60, "--drain-timeout", 120)
"""Long timeouts, because predicted load times depend on link speeds, which are low on a loaded machine."""


def read_with_fault(chunks, inject_fault, after=12):
    received = []
    for chunk in chunks:
        received.append(chunk)
        if len(received) == after:
            inject_fault()
    return received


@pytest.fixture
def spare_cluster(harness, model):
    """Start a three-way split on four nodes. Return the server and the worker with the last layers."""
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS | NO_LOAD_EXTRAPOLATION)
    server = start_split_cluster(harness, model, "1,1,1", *LONG_RECOVERY, workers="abc")
    server.wait_live(*"abc")
    return server, harness.processes[get_shard_nodes(server)[0][-1]]


def test_chat_stream_resumes_after_node_loss(spare_cluster):
    server, victim = spare_cluster
    baseline = list(stream_chat(server, COUNT_PROMPT, 60, **INCLUDE_USAGE))
    chunks = read_with_fault(stream_chat(server, COUNT_PROMPT, 60, **INCLUDE_USAGE), victim.kill)
    assert "stopped, because node" in server.log
    assert join_deltas(chunks) == join_deltas(baseline)
    assert [c.choices[0].finish_reason for c in chunks if c.choices and c.choices[0].finish_reason] == ["length"]
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(chunks[0].id, "chat.completion.chunk")}
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert getattr(chunks[-1].usage, count) == getattr(baseline[-1].usage, count)


@pytest.mark.full
def test_completions_survive_node_loss(harness, model, spare_cluster):
    server, victim = spare_cluster
    api = get_client(server)
    text = {"model": "", "prompt": "1 2 3 4 5 6 7 8 9 10 11 12", "max_tokens": 80, "temperature": 0}
    expected = api.completions.create(**text).choices[0].text
    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(complete_chat, server, COUNT_PROMPT, 100)
        chunks = read_with_fault(api.completions.create(**text, stream=True), victim.kill)
        assert unstreamed.result() == complete_reference_chat(harness, model, COUNT_PROMPT, 100)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason


@pytest.mark.full
def test_seeded_stream_is_not_resumed(harness, model, spare_cluster):
    server, victim = spare_cluster
    error, _ = get_error_after_fault(victim.kill, start_long_stream(server, seed=7, temperature=1))
    assert "its sampling is seeded" in error.message
    assert complete_chat(server) == complete_reference_chat(harness, model)


def test_recovery_can_be_disabled(harness, streaming_model):
    server = start_split_cluster(harness, streaming_model, "1,1", "--no-speculation", "--recovery-timeout", 0)
    server.wait_live("a", "b")
    name = get_shard_nodes(server)[0][-1]
    error, _ = get_error_after_fault(harness.processes[name].kill, start_long_stream(server))
    assert f"node {name} was lost" in error.message


@pytest.mark.full
@pytest.mark.parametrize(("node", "program"), [("a", "ggml-rpc"), ("main", "llama-server")])
def test_watchdog_replaces_hung_child(harness, model, node, program):
    harness.set_timeouts(SHORT_WATCHDOG_TIMEOUT | NO_LOAD_EXTRAPOLATION)
    server = start_split_cluster(harness, model, "1,1", *LONG_RECOVERY, workers="a")
    expected, (hung_child,) = complete_chat(server, COUNT_PROMPT, 60), harness.processes[node].list_children(program)
    assert join_deltas(read_with_fault(stream_chat(server, COUNT_PROMPT, 60), hung_child.suspend)) == expected
    assert not is_running(hung_child)
    assert f"node {node}: {program}" in server.log and "made no progress" in server.log


@pytest.mark.full
def test_worker_drains_on_sigterm_or_pause(harness, model, spare_cluster):
    server, victim = spare_cluster
    chunks = read_with_fault(
        stream_chat(server, STORY_PROMPT, 80, seed=1, temperature=0.5), lambda: victim.send_signal(signal.SIGTERM)
    )
    assert chunks[-1].choices[0].finish_reason
    assert victim.popen.wait(60) == 0
    name = wait_until(lambda: get_shard_nodes(server))[0][-1]

    assert run_cli("worker", "pause", "--data-dir", harness.directory / name).returncode == 0
    wait_until(lambda: server.get_node_states()[name] == "paused" and not harness.processes[name].list_children())
    assert "No worker has used" in run_cli("worker", "resume", "--data-dir", harness.directory / "mistyped").stderr
    assert run_cli("worker", "resume", "--data-dir", harness.directory / name).returncode == 0
    server.wait_ready()
    assert complete_chat(server) == complete_reference_chat(harness, model)


def test_engine_crash_backs_off_with_log_tail(harness, tiny_model):
    (harness.directory / "models" / "m.yaml").write_text(
        f"parameters:\n  model: {tiny_model}\nchat_template: '{{% if'\n"
    )
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS).wait_ready()
    for _ in range(12):
        with pytest.raises(openai.InternalServerError, match=r"last output.*template"):
            complete_chat(server)
    assert server.log.count("Loading m") == 2


def test_client_disconnect_frees_slot(harness, model):
    """The abandoned generation would take minutes, so an idle engine shows that it was cancelled."""

    def is_engine_idle():
        return engine.cpu_percent(0.5) < 5

    server = harness.start_coordinator(model, "--context-size", 8192, "--parallel", 1, "--no-speculation").wait_ready()
    (engine,) = server.list_children("llama-server")
    with stream_chat(server, STORY_PROMPT, 8000, extra_body={"ignore_eos": True}) as chunks:
        next(chunks), next(chunks)
    assert complete_chat(server, timeout=30) == complete_reference_chat(harness, model)
    wait_until(is_engine_idle, 30)
    assert re.search(r'localai_requests_total\{.*outcome="cancelled"\} 1.0', server.http.get("/metrics").text)


@pytest.mark.full
def test_stalled_client_blocks_no_request(harness):
    path = tiny_models.write_model(harness.directory / "one-layer.gguf", layers=1)
    server = harness.start_coordinator(path, "--context-size", 4096, "--parallel", 1, "--no-speculation").wait_ready()
    large_request = build_chat_request(tokens=3500, stream=True, logprobs=True, top_logprobs=100)
    with server.http.stream("POST", "/v1/chat/completions", json=large_request) as unread:
        assert complete_chat(server) == complete_reference_chat(harness, path)
        body = unread.read()
    assert len(body) > 16 << 20, "the body must exceed the socket buffers"
    assert body.endswith(b"data: [DONE]\n\n")


@pytest.mark.full
def test_queued_stream_gets_keep_alives(harness, model):
    harness.set_timeouts({"coordinator.api.http.streaming_response.KEEP_ALIVE_SECONDS": 1})
    server = harness.start_coordinator(model, "--context-size", 8192, "--parallel", 1).wait_ready()
    blocking_stream = stream_chat(server, STORY_PROMPT, 8000, extra_body={"ignore_eos": True})
    with server.http.stream("POST", "/v1/chat/completions", json=build_chat_request(stream=True)) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        blocking_stream.close()
        assert "data: [DONE]" in list(lines)


@pytest.mark.full
def test_restart_waits_for_stored_members(harness):
    path = tiny_models.write_model(harness.directory / "m.gguf", hidden=8192)
    fast = {"LOCALAI_CACHE_DIR": str(harness.directory / "fast"), "LOCALAI_RUNTIME_DIR": str(harness.runtime)}
    tiny_models.set_fake_speed(harness, fast["LOCALAI_CACHE_DIR"], 1e13)
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = harness.start_coordinator(path, *SMALL_CONTEXT_FLAGS, *LONG_RECOVERY).wait_ready()
    assert get_shard_nodes(server) == [["main"]]

    with forbid_warnings(server):
        chunks = stream_chat(server, STORY_PROMPT, 1200, extra_body={"ignore_eos": True})
        worker = harness.start_worker("fast", **fast)
        wait_until(lambda: get_shard_nodes(server) == [["fast"]], 120)  # a clearly faster worker is used
        assert list(chunks)[-1].choices[0].finish_reason == "length"

    for process in (server, worker):
        process.kill()
    server.start()
    wait_until(lambda: "waiting for fast" in server.http.get("/readyz").text)
    assert not list_child_processes(harness)
    worker.start()
    server.wait_ready()
    assert get_reservations(server) == [("fast", "m")]


@pytest.mark.full
def test_vision_model_stream_resumes(harness):
    repo, directory = "HuggingFaceTB/SmolVLM-256M-Instruct", harness.directory / "models"
    (directory / "m.gguf").symlink_to(convert_to_gguf(repo))
    (directory / "m.mmproj.gguf").symlink_to(convert_to_gguf(repo, "f16", "--mmproj"))
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    server = start_split_cluster(harness, "m.gguf", "1,1", *LONG_RECOVERY)
    server.wait_live("a", "b")
    victim = harness.processes[get_shard_nodes(server)[0][-1]]
    chunks = read_with_fault(
        stream_chat(server, COUNT_PROMPT, 60, extra_body={"ignore_eos": True}, **INCLUDE_USAGE), victim.kill
    )
    assert "stopped, because node" in server.log and chunks[-1].usage.completion_tokens == 60
