"""The coordinator waits for an unresponsive node, and keeps its model loaded."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client_helpers import (
    COUNT_PROMPT,
    NO_LOAD_EXTRAPOLATION,
    PREFER_TCP,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_client,
    get_deployment_ids,
    get_error_after_fault,
    get_shard_nodes,
    join_deltas,
    list_child_processes,
    start_long_stream,
    start_split_cluster,
    stream_chat,
)
from tests.support.harness import wait_until

pytestmark = pytest.mark.full

SEEDED = {"seed": 7, "temperature": 1, "extra_body": {"ignore_eos": True}}
"""Sampling options with which a stream cannot fail over to another deployment."""


@pytest.mark.parametrize("workers", ["ab", "abc"])
def test_transient_outage_causes_no_reload(create_lab_harness, model, workers):
    harness = create_lab_harness(1 + len(workers))
    harness.set_timeouts(PREFER_TCP)
    server = start_split_cluster(harness, model, "1,1,1", workers=workers)
    server.wait_live(*workers)
    name, before, deployment_ids = (
        get_shard_nodes(server)[0][-1],
        list_child_processes(harness),
        get_deployment_ids(server),
    )
    create = get_client(server).chat.completions.create
    with ThreadPoolExecutor() as pool:
        non_streaming = pool.submit(create, **build_chat_request(STORY_PROMPT, 60, extra_body={"ignore_eos": True}))
        chunks = stream_chat(server, STORY_PROMPT, 60, stream_options={"include_usage": True}, **SEEDED)
        next(chunks), next(chunks)
        harness.lab.set_cable(1 + workers.index(name), plugged=False)
        start_time = time.monotonic()
        wait_until(lambda: server.get_node_states()[name] == "silent")
        queued = pool.submit(complete_chat, server)
        time.sleep(max(0, 5 - (time.monotonic() - start_time)))
        harness.lab.set_cable(1 + workers.index(name), plugged=True)
        assert list(chunks)[-1].usage.completion_tokens == 60
        assert non_streaming.result().usage.completion_tokens == 60
        assert queued.result() == complete_reference_chat(harness, model)
    assert list_child_processes(harness) == before and get_deployment_ids(server) == deployment_ids


def test_recovery_timeout_error_names_node(harness, streaming_model):
    server = start_split_cluster(harness, streaming_model, "1,1,1", "--no-speculation", "--recovery-timeout", 4)
    expected, before, worker = complete_chat(server), list_child_processes(harness), harness.processes["b"]
    error, seconds = get_error_after_fault(
        lambda: worker.send_signal(signal.SIGSTOP, include_children=True), start_long_stream(server)
    )
    assert "node b stopped answering" in error.message and "Add a worker" not in error.message
    assert seconds > 4 and server.get_node_states()["b"] == "silent", "after the recovery timeout, and before the loss"
    worker.send_signal(signal.SIGCONT, include_children=True)
    wait_until(lambda: get_shard_nodes(server))
    assert complete_chat(server) == expected and list_child_processes(harness) == before


def test_stream_fails_over_after_recovery_timeout(harness, model):
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    server = start_split_cluster(harness, model, "1,1,1", workers="abc")
    server.wait_live(*"abc")
    expected, name = complete_chat(server, COUNT_PROMPT, 60), get_shard_nodes(server)[0][-1]
    wait_until(lambda: len(server.get_cluster_status()["links"]) == 6)
    chunks = stream_chat(server, COUNT_PROMPT, 60)
    first = [next(chunks) for _ in range(10)]
    harness.processes[name].send_signal(signal.SIGSTOP, include_children=True)
    assert join_deltas([*first, *chunks]) == expected
    assert name not in get_shard_nodes(server)[0]
