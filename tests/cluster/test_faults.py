"""When a node is lost and cannot be replaced, every request fails quickly with an error that names the cause."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client_helpers import (
    LONG_HEARTBEAT_TIMEOUTS,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_error_after_fault,
    get_reservations,
    get_shard_nodes,
    get_warnings,
    list_child_processes,
    start_long_stream,
    start_split_cluster,
    wait_for_exit,
)
from tests.support.harness import is_running, wait_until


def test_killed_worker_fails_requests_then_rejoins(harness, streaming_model):
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = start_split_cluster(harness, streaming_model, "1,1,1", "--no-speculation", "--recovery-timeout", 600)
    expected = complete_chat(server)
    node_ids = {node["name"]: node["id"] for node in server.get_cluster_status()["nodes"]}
    with ThreadPoolExecutor() as pool:
        unstreamed = pool.submit(
            server.http.post, "/v1/chat/completions", json=build_chat_request(tokens=1900, ignore_eos=True)
        )
        chunks, native_processes = start_long_stream(server), list_child_processes(harness)
        error, _ = get_error_after_fault(harness.processes["a"].kill, chunks)
        response = unstreamed.result(30)
    assert "node a was lost" in error.message
    assert response.status_code == 503 and response.headers["retry-after"]
    assert "node a" in response.json()["error"]["message"]
    wait_for_exit(native_processes)
    wait_until(lambda: not get_reservations(server))
    assert server.get_node_states()["a"] == "lost"
    assert server.http.get("/healthz").status_code == 200 and server.http.get("/readyz").status_code == 503

    harness.processes["a"].start()
    server.wait_ready()
    assert complete_chat(server) == expected
    assert {node["name"]: node["id"] for node in server.get_cluster_status()["nodes"]} == node_ids
    assert len(server.get_cluster_status()["nodes"]) == 3


@pytest.mark.full
def test_frozen_worker_fails_request_without_reload(harness, streaming_model):
    server = start_split_cluster(harness, streaming_model, "1,1,1", "--no-speculation", "--recovery-timeout", 0)
    expected, native_processes, worker = complete_chat(server), list_child_processes(harness), harness.processes["b"]
    error, _ = get_error_after_fault(
        lambda: worker.send_signal(signal.SIGSTOP, include_children=True), start_long_stream(server)
    )
    assert "node b stopped answering" in error.message
    assert server.get_node_states()["b"] == "silent"
    worker.send_signal(signal.SIGCONT, include_children=True)
    server.wait_live("b")
    wait_until(lambda: get_shard_nodes(server))
    assert complete_chat(server) == expected
    assert list_child_processes(harness) == native_processes


@pytest.mark.parametrize("options", [(), ("--no-worker",)])
@pytest.mark.full
def test_killed_coordinator_leaks_no_process(harness, tiny_model, options):
    server = start_split_cluster(harness, tiny_model, "1,1,1", *options, workers="abc" if options else "ab")
    expected, native_processes = complete_chat(server), list_child_processes(harness)
    assert len(native_processes) == 3
    server.kill()
    wait_for_exit(native_processes)
    server.start()
    assert complete_chat(server.wait_ready()) == expected


def test_error_names_killed_head(harness, streaming_model):
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = start_split_cluster(
        harness, streaming_model, "1,1", "--no-speculation", "--no-worker", "--recovery-timeout", 600
    )
    chunks, native_processes = start_long_stream(server), list_child_processes(harness)
    error, _ = get_error_after_fault(harness.processes["a"].kill, chunks)
    assert "node a was lost" in error.message
    wait_for_exit(native_processes)


@pytest.mark.full
def test_coordinator_suspend_loses_no_worker(harness, tiny_model):
    server = start_split_cluster(harness, tiny_model, "1,1,1")
    expected = complete_reference_chat(harness, tiny_model)
    native_processes, start_time = list_child_processes(harness), time.time()
    server.send_signal(signal.SIGSTOP, include_children=True)
    time.sleep(6)
    server.send_signal(signal.SIGCONT, include_children=True)
    time.sleep(1.5)
    assert complete_chat(server) == expected
    assert {"asleep or frozen" in text for text in get_warnings(server, start_time)} == {True}
    assert list_child_processes(harness) == native_processes


def test_sigint_leaks_no_process(harness, tiny_model):
    start_split_cluster(harness, tiny_model, "1,1,1")
    native_processes = list_child_processes(harness)
    for process in harness.processes.values():
        process.send_signal(signal.SIGINT)
    assert [process.popen.wait(60) for process in harness.processes.values()] == [0, 0, 0]
    assert not any(map(is_running, native_processes))
