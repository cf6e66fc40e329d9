"""Faults and load on slow links."""

import sys
import time

import pytest

from tests.support import chaos
from tests.support.client_helpers import (
    COUNT_PROMPT,
    NO_LOAD_EXTRAPOLATION,
    PREFER_TCP,
    SHORT_LOSS_TIMEOUT,
    SMALL_CONTEXT_FLAGS,
    complete_chat,
    complete_reference_chat,
    forbid_warnings,
    get_error_after_fault,
    get_shard_nodes,
    join_deltas,
    list_child_processes,
    start_long_stream,
    start_split_cluster,
    stream_chat,
    wait_for_exit,
)
from tests.support.harness import ManagedProcess, fetch_smollm, wait_until
from tests.support.oracle import register_model

pytestmark = pytest.mark.full


def test_short_outage_causes_no_reload(create_lab_harness, streaming_model):
    harness = create_lab_harness(3, "wifi")
    harness.set_timeouts(PREFER_TCP)
    server = start_split_cluster(harness, streaming_model, "1,1,1", "--no-speculation", "--recovery-timeout", 0)
    expected, before = complete_chat(server), list_child_processes(harness)
    error, seconds = get_error_after_fault(lambda: harness.lab.set_cable(1, plugged=False), start_long_stream(server))
    assert "node a stopped answering" in error.message and server.get_node_states()["a"] == "silent"
    time.sleep(max(0, 10 - seconds))
    harness.lab.set_cable(1, plugged=True)
    wait_until(lambda: get_shard_nodes(server))
    assert complete_chat(server) == expected
    assert list_child_processes(harness) == before


def test_lost_node_frees_all_memory(create_lab_harness, tiny_model):
    harness = create_lab_harness(3)
    harness.set_timeouts(SHORT_LOSS_TIMEOUT)
    server = start_split_cluster(harness, tiny_model, "1,1,1")
    old_processes = list_child_processes(harness)
    harness.lab.set_cable(2, plugged=False)
    wait_for_exit(old_processes, 40)
    wait_until(lambda: server.get_node_states()["b"] == "lost")
    harness.lab.set_cable(2, plugged=True)
    assert complete_chat(server.wait_ready()) == complete_reference_chat(harness, tiny_model)


def test_partitioned_workers_use_relay(create_lab_harness, model):
    harness = create_lab_harness(3)
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    server = start_split_cluster(harness, model, "0,1,1")
    expected, chunks = complete_chat(server, COUNT_PROMPT, 60), stream_chat(server, COUNT_PROMPT, 60)
    start = [next(chunks) for _ in range(10)]
    harness.lab.set_firewall(2, "ip saddr 10.77.0.2 drop")
    assert join_deltas([*start, *chunks]) == expected
    assert server.get_node_states() == dict.fromkeys(("main", "a", "b"), "live")


@pytest.mark.parametrize("size", ["135M", pytest.param("360M", marks=pytest.mark.exhaustive)])
def test_saturating_load_drops_no_node(create_lab_harness, size):
    model, harness = fetch_smollm(size), create_lab_harness(4, "wan")
    harness.set_timeouts(PREFER_TCP)
    register_model(harness, "m", model, tensor_split="0,1,1,1")
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS)
    for host, name in enumerate("abc", 1):
        harness.start_worker(name, host=host)
    server.wait_live(*"abc")
    expected = complete_reference_chat(harness, model, COUNT_PROMPT, 4)
    busy_loops = [
        harness.spawn(ManagedProcess, f"hog{index}", [sys.executable, "-c", "while True: pass"]) for index in range(4)
    ]
    with forbid_warnings(server):
        assert complete_chat(server, COUNT_PROMPT, 4) == expected
    for process in busy_loops:
        process.kill()
    assert harness.lab.get_traffic(0)[0] > 0.75 * model.stat().st_size
    for name in "abc":
        lines = server.admin.get("/api/admin/nodes/logs", params={"node": name}).json()["lines"]
        assert {line["level"] for line in lines} == {"info"}, "no worker may find its coordinator unresponsive"


@pytest.mark.parametrize("fault_count", [8, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_short_chaos_run(create_lab_harness, fault_count):
    """`make chaos` checks the documented time limit. This timeout only distinguishes a hang from a loaded machine."""
    outcome = chaos.run_chaos(
        create_lab_harness(chaos.HOST_COUNT), fetch_smollm("135M"), fault_count, seed=1, request_timeout=180
    )
    print(outcome.format_summary())
    assert not outcome.violations and outcome.success_count >= fault_count
