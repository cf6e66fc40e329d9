"""Tensor parallelism: each node has a slice of every layer, and the shard proxies perform the all-reduce."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import prompts, tiny_models
from tests.support.client_helpers import (
    LONG_HEARTBEAT_TIMEOUTS,
    NO_LOAD_EXTRAPOLATION,
    SHORT_WATCHDOG_TIMEOUT,
    SMALL_CONTEXT_FLAGS,
    build_chat_request,
    complete_chat,
    get_error_after_fault,
    get_reservations,
    get_warnings,
    list_child_processes,
    start_long_stream,
    start_split_cluster,
    stream_chat,
    wait_for_exit,
)
from tests.support.harness import wait_until
from tests.support.oracle import (
    REFERENCE_FLAGS,
    compute_max_error,
    fetch_logprobs,
    get_shards,
    register_model,
    unload_model,
)

TOLERANCE = 0.02
"""The logprob tolerance. The summation order differs from one device's, and the KV cache rounds to 16 bits."""
TOKEN_ID = 270
PROMPTS = [prompts.build_document(n, size) for n, size in enumerate((5, 60, 700))]
"""The last prompt needs a two-round all-reduce."""
TENSOR_SPLIT_FLAGS = ("--split-mode", "tensor")


def write_model(directory, architecture):
    """Write a model that is wide enough for each of four ranks to get a slice of every tensor."""
    return tiny_models.write_model(
        directory / f"{architecture}.gguf", architecture, layers=4, width=256, hidden=1024, state=8
    )


def run_conversation(server, prompt, model=""):
    """Return the logprobs of three turns. The last edits the second, so a hybrid model restores a checkpoint."""
    return [
        step
        for suffix in ("", " and then", " and so")
        for step in fetch_logprobs(server, prompt + suffix, 3, model, TOKEN_ID)
    ]


def count_reducing_ranks(server):
    return sum(part["passed_on"] > 0 for part in server.get_cluster_status()["deployments"][0]["parts"])


@pytest.fixture(scope="module")
def four_nodes(shared_harness):
    shared_harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = shared_harness.start_coordinator(*SMALL_CONTEXT_FLAGS, *TENSOR_SPLIT_FLAGS)
    for name in "abc":
        shared_harness.start_worker(name)
    server.wait_live(*"abc")
    return server


@pytest.mark.parametrize(
    ("architecture", "splits"),
    [
        ("dense", ["1,1,1,1", "2,1,1"]),
        pytest.param("dense", ["0,1,1", "9,1,1,1"], marks=pytest.mark.full),
        pytest.param("dense", ["1,1", "1,3", "1,1,1"], marks=pytest.mark.exhaustive),
        pytest.param("experts", ["2,1,1"], marks=pytest.mark.full),
        pytest.param("experts", ["1,1", "1,1,1,1"], marks=pytest.mark.exhaustive),
        pytest.param("delta", ["3,1"], marks=pytest.mark.full),
        pytest.param("delta", ["1,1,1", "1,1,1,1"], marks=pytest.mark.exhaustive),
        pytest.param("hybrid", ["1,1,2"], marks=pytest.mark.full),
        pytest.param("sliding", ["1,2,1"], marks=pytest.mark.full),
    ],
)
def test_logprobs_match_reference(shared_harness, four_nodes, architecture, splits):
    """With 9,1,1,1 some ranks get no attention head, and llama.cpp performs the all-reduce through the head."""
    path = write_model(shared_harness.directory, architecture)
    reference = shared_harness.start_llama_server(path, "-c", 8192, *REFERENCE_FLAGS)
    expected = [run_conversation(reference, prompt) for prompt in PROMPTS]
    reference.kill()
    assert compute_max_error(expected[0], expected[1]) > 10 * TOLERANCE, "the logprobs depend on the prompt"
    start_time = time.time()
    for shares in splits:
        register_model(shared_harness, name := f"{architecture}{shares}", path, tensor_split=shares)
        actual = [run_conversation(four_nodes, prompt, name) for prompt in PROMPTS]
        with ThreadPoolExecutor(3) as pool:
            actual += pool.map(run_conversation, [four_nodes] * 3, PROMPTS, [name] * 3)
        max_distance = max(map(compute_max_error, actual, expected * 2, strict=True))
        print(f"{name}: the logprobs differ by at most {max_distance:.4f}")
        assert max_distance < TOLERANCE
        parts = [int(share) for share in shares.split(",") if share != "0"]
        assert [
            (shard["first_layer"], shard["last_layer"], shard["share"]) for shard in get_shards(four_nodes, name)
        ] == [(0, 3, part / sum(parts)) for part in parts]
        reducing_rank_count = 0 if shares == "9,1,1,1" else len(parts)
        wait_until(lambda: count_reducing_ranks(four_nodes) == reducing_rank_count)  # noqa: B023
        unload_model(four_nodes, name)
    assert get_warnings(four_nodes, start_time) == []


def test_engine_threads_keep_normal_priority(shared_harness, four_nodes):
    """The threads that send every command would starve under SCHED_IDLE. benchmarks/contention.py measures this."""
    register_model(shared_harness, "scheduled", write_model(shared_harness.directory, "dense"), tensor_split="1,1")
    complete_chat(four_nodes, tokens=2, model="scheduled")
    engine = max(four_nodes.list_children("llama-server"), key=lambda process: process.create_time())
    priorities = {(os.sched_getscheduler(t.id), os.getpriority(os.PRIO_PROCESS, t.id)) for t in engine.threads()}
    assert priorities == {(os.SCHED_OTHER, os.nice(0))}
    unload_model(four_nodes, "scheduled")


def test_unsupported_architecture_is_reported(shared_harness, four_nodes):
    register_model(
        shared_harness, "jamba", tiny_models.write_model(shared_harness.directory / "jamba.gguf", "mamba", layers=2)
    )
    error = four_nodes.http.post("/v1/chat/completions", json=build_chat_request(model="jamba")).json()["error"]
    assert "can have no tensor split, because llama.cpp has none for its architecture" in error["message"]


@pytest.mark.full
def test_failed_rank_does_not_hang_others(harness):
    harness.set_timeouts(SHORT_WATCHDOG_TIMEOUT)
    path = write_model(harness.directory, "dense")
    server = start_split_cluster(harness, path, "1,1,1", *TENSOR_SPLIT_FLAGS, "--recovery-timeout", 0)
    expected, before = complete_chat(server), list_child_processes(harness)

    frozen = harness.processes["a"]
    error, _ = get_error_after_fault(
        lambda: frozen.send_signal(signal.SIGSTOP, include_children=True), start_long_stream(server)
    )
    assert "node a stopped answering" in error.message
    frozen.send_signal(signal.SIGCONT, include_children=True)
    server.wait_ready()
    assert complete_chat(server) == expected and list_child_processes(harness) == before, "a stall costs no reload"

    (stuck,) = harness.processes["b"].list_children()
    error, _ = get_error_after_fault(stuck.suspend, start_long_stream(server))
    assert "node b: ggml-rpc-server made no progress" in error.message
    wait_for_exit(before)

    assert complete_chat(server.wait_ready()) == expected
    before = list_child_processes(harness)
    error, _ = get_error_after_fault(harness.processes["b"].kill, start_long_stream(server))
    assert "node b was lost" in error.message
    wait_for_exit(before)
    wait_until(lambda: not get_reservations(server))


@pytest.mark.full
def test_stream_fails_over_to_standby_rank(harness):
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    server = start_split_cluster(
        harness,
        write_model(harness.directory, "dense"),
        "1,1,1",
        *TENSOR_SPLIT_FLAGS,
        "--recovery-timeout",
        60,
        workers="abc",
    )
    server.wait_live(*"abc")
    chunks, (_, killed_node, survivor) = (
        stream_chat(server, tokens=300),
        (shard["node"] for shard in server.get_cluster_status()["deployments"][0]["shards"]),
    )
    next(chunks), next(chunks)
    harness.processes[killed_node].kill()
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "length"
    assert server.get_cluster_status()["deployments"][0]["shards"][2]["node"] == survivor, (
        "the survivor keeps its rank and cached slices"
    )


@pytest.mark.full
@pytest.mark.parametrize("direct", [True, False])
def test_each_slice_is_transferred_once(create_lab_harness, direct):
    harness = create_lab_harness(4)
    path = tiny_models.write_model(
        harness.directory / "m.gguf", "experts", layers=4, width=512, hidden=2560 * (1 + direct)
    )
    register_model(harness, "m", path)
    for host in () if direct else (1, 2, 3):
        harness.lab.set_firewall(host, "ip saddr 10.77.0.2-10.77.0.4 drop")
    server = harness.start_coordinator(
        "--no-worker", "--tensor-split", "1,1,2", *TENSOR_SPLIT_FLAGS, *SMALL_CONTEXT_FLAGS
    )
    for host, name in enumerate("abc", 1):
        harness.start_worker(name, host=host)
    wait_until(lambda: len(server.get_cluster_status()["links"]) == 6, 90, 0.2)
    sent, size = [], path.stat().st_size
    expected = run_conversation(harness.start_llama_server(path, "-c", 2048, *REFERENCE_FLAGS), "ab")
    for _ in range(2):
        before = sum(harness.lab.get_traffic(host)[0] for host in range(4))
        server.http.post("/api/models/load", json={"model": "m"}).raise_for_status()
        sent.append((sum(harness.lab.get_traffic(host)[0] for host in range(4)) - before) / size)
        assert compute_max_error(run_conversation(server, "ab"), expected) < TOLERANCE
        unload_model(server, "m")
    print(f"of the model's {size >> 20} MiB, the first load sent {sent[0]:.3f} and the second {sent[1]:.4f}")
    assert 0.9 < sent[0] < 1.1 and sent[1] < 0.01


@pytest.mark.full
def test_automatic_tensor_split_is_preemptible(create_lab_harness):
    """Each worker has a very low fake CPU speed, so that network latency is negligible in the plan."""
    harness = create_lab_harness(3)
    harness.isolate_machine_ids = True
    tiny_models.set_fake_speed(harness, harness.directory / "slow", 2e7)
    register_model(harness, "small", write_model(harness.directory, "dense"))
    register_model(
        harness,
        "large",
        tiny_models.write_model(harness.directory / "large.gguf", layers=4, hidden=32_000),
        split_mode="layer",
    )
    server = harness.start_coordinator("--no-worker", "--context-size", 256, "--parallel", 1)
    for host, name in enumerate("ab", 1):
        harness.start_worker(
            name,
            "--memory",
            "340MiB",
            host=host,
            LOCALAI_CACHE_DIR=str(harness.directory / "slow"),
            LOCALAI_RUNTIME_DIR=str(harness.runtime),
        )
    server.wait_live("a", "b")

    def get_placements():
        return {
            d["model"]: (d["split_mode"], len(d["shards"]))
            for d in server.get_cluster_status()["deployments"]
            if d["state"] == "ready"
        }

    expected = complete_chat(server, "a", 4, "small")
    assert get_placements() == {"small": ("tensor", 2)}
    complete_chat(server, "a", 4, "large")
    wait_until(lambda: get_placements() == {"small": ("layer", 1), "large": ("layer", 2)})
    assert complete_chat(server, "a", 4, "small") == expected and len(get_placements()) == 2
