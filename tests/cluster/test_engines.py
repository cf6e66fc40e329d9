"""Several engines on one layer split, chosen by the real planner for three hosts."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.differential.checked_chats import CheckedChats
from tests.support import tiny_models
from tests.support.client_helpers import (
    NO_LOAD_EXTRAPOLATION,
    SHORT_WATCHDOG_TIMEOUT,
    get_deployment_ids,
    get_reservations,
    join_deltas,
    list_child_processes,
    stream_chat,
    wait_for_exit,
)
from tests.support.harness import wait_until
from tests.support.memory import measure_used_bytes
from tests.support.oracle import register_model, unload_model
from tests.support.prompts import make_text

pytestmark = pytest.mark.full


def get_deployment(server):
    (deployment,) = server.get_cluster_status()["deployments"]
    return deployment


def start_cluster(create_lab_harness, *options, workers="ab", **model_options):
    """Return a cluster whose hosts seem slow, so that the planner gives each an engine, and a checker of chats."""
    harness = create_lab_harness(1 + len(workers))
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION | SHORT_WATCHDOG_TIMEOUT)
    tiny_models.simulate_slow_machines(harness, 1e8)
    path = tiny_models.write_model(harness.directory / "m.gguf", "experts", stable_routing=True, **model_options)
    register_model(harness, "m", path, tensor_split=",".join("1" * (1 + len(workers))))
    server = harness.start_coordinator("--context-size", 2048, "--no-speculation", *options)
    for host, name in enumerate(workers, 1):
        harness.start_worker(name, host=host)
    server.wait_live(*workers)
    server.http.post("/api/models/load", json={"model": "m"}).raise_for_status()
    wait_until(lambda: get_deployment(server)["ready_engines"] == 1 + len(workers), 120)
    return harness, server, CheckedChats(harness, server, {"m": path})


def send_concurrent_chats(chats, seed, count, length=200):
    conversations = [(("user", make_text(f"{seed} {index}", length)),) for index in range(count)]
    with ThreadPoolExecutor(count) as pool:
        responses = list(pool.map(lambda messages: chats.send_unchecked("m", messages), conversations))
    for messages, response in zip(conversations, responses, strict=True):
        chats.check_response("m", messages, response)


def read_outcome(chunks):
    try:
        return join_deltas(chunks)
    except openai.APIError as error:
        return str(error)


def test_crashed_engine_fails_only_its_own_requests(create_lab_harness):
    harness, server, chats = start_cluster(create_lab_harness, "--recovery-timeout", 0, layers=3)
    deployment_ids, rpc_servers = get_deployment_ids(server), harness.processes["a"].list_children("rpc-server")
    engines = sorted(server.list_children("llama-server"), key=lambda process: process.create_time())
    expected = join_deltas(stream_chat(server, "a", 150, "m"))
    for victim, signal_number, cause in ((0, signal.SIGKILL, "Killed"), (2, signal.SIGSTOP, "made no progress")):
        streams = [stream_chat(server, "a", 150, "m") for _ in engines]  # each goes to an idle engine
        engines[victim].send_signal(signal_number)  # engine 0 has loaded the weights
        outcomes = list(map(read_outcome, streams))
        assert outcomes.count(expected) == 2 and any(cause in outcome for outcome in outcomes), outcomes
        wait_until(lambda: get_deployment(server)["ready_engines"] == 3, 60)
        send_concurrent_chats(chats, cause, 6)
    assert get_deployment_ids(server) == deployment_ids
    assert harness.processes["a"].list_children("rpc-server") == rpc_servers
    unload_model(server, "m")
    wait_for_exit([*engines, *rpc_servers])
    wait_until(lambda: not get_reservations(server) and not list_child_processes(harness))


def test_streams_of_every_engine_survive_a_lost_shard(create_lab_harness):
    harness, server, chats = start_cluster(create_lab_harness, layers=3)
    prompts = [make_text(index, 50) for index in range(3)]
    expected = [join_deltas(stream_chat(server, prompt, 150, "m")) for prompt in prompts]
    streams = [stream_chat(server, prompt, 150, "m") for prompt in prompts]
    received = [[next(chunks) for _ in range(3)] for chunks in streams]
    deployment_ids = get_deployment_ids(server)
    harness.processes["a"].list_children("rpc-server")[0].kill()
    assert [join_deltas([*first, *rest]) for first, rest in zip(received, streams, strict=True)] == expected
    assert get_deployment_ids(server) != deployment_ids
    send_concurrent_chats(chats, "after a loss", 3)


def test_concurrency_follows_memory(create_lab_harness):
    _, server, chats = start_cluster(create_lab_harness, workers="abc", layers=4)

    def start_stream(max_tokens):
        next(chunks := stream_chat(server, "a", max_tokens, "m"))
        return chunks

    for max_tokens, expected_count in ((250, 16), (1900, 4)):
        with ThreadPoolExecutor(expected_count) as pool:
            streams = list(pool.map(start_stream, [max_tokens] * expected_count))
            extra = pool.submit(start_stream, 1900)
            wait_until(lambda: server.get_cluster_status()["queue"] == 1, 10)
            assert get_deployment(server)["active_requests"] == expected_count
            for chunks in streams:
                chunks.close()
            extra.result().close()
        wait_until(lambda: not get_deployment(server)["active_requests"])
    send_concurrent_chats(chats, "long", 6, length=1900)  # each fills an engine's cache


def test_shards_hold_weights_once(create_lab_harness):
    harness, server, chats = start_cluster(create_lab_harness, workers="abc", layers=8, width=256, experts=64)
    send_concurrent_chats(chats, "memory", 4, length=1900)
    status = server.get_cluster_status()
    parts = {part["node"]: part for part in status["deployments"][0]["parts"]}
    for node in status["nodes"]:
        used_bytes = sum(map(measure_used_bytes, harness.processes[node["name"]].list_children()))
        reserved_bytes, weight_bytes = node["devices"][0]["claims"][0]["bytes"], parts[node["name"]]["weight_bytes"]
        print(
            f"{node['name']} uses {used_bytes >> 20} of {reserved_bytes >> 20} MiB, for {weight_bytes >> 20} of weights"
        )
        assert weight_bytes < used_bytes <= reserved_bytes
        assert node["name"] == "main" or used_bytes < 2 * weight_bytes
