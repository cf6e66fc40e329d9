"""A damaged, missing or interrupted snapshot is a cache miss, and never a wrong answer or a hang."""

import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.differential.checked_chats import CheckedChats, list_snapshot_files
from tests.support import tiny_models
from tests.support.client_helpers import NO_LOAD_EXTRAPOLATION, count_snapshots, get_deployment_ids, restart_node
from tests.support.harness import wait_until
from tests.support.oracle import register_model, unload_model
from tests.support.prompts import make_text

NODES = ("main", "a", "b")
MODELS = {"dense": {"layers": 3}, "hybrid": {"shape": "delta", "state": 4, "layers": 4}}


def start_cluster(harness, *worker_options):
    paths = {name: tiny_models.write_model(harness.directory / f"{name}.gguf", **MODELS[name]) for name in MODELS}
    for name, path in paths.items():
        register_model(harness, name, path, context_size=4096)
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    server = harness.start_coordinator("--tensor-split", "1,1,1")
    harness.start_worker("a", *worker_options)
    harness.start_worker("b")
    server.wait_live(*NODES)
    return server, CheckedChats(harness, server, paths)


@pytest.fixture(scope="module")
def cluster(shared_harness):
    return start_cluster(shared_harness)


def save_new_conversation(harness, cluster, model, seed):
    """Return the messages of a saved conversation, and its files on each node in order of writing."""
    (server, chats), messages = cluster, (("user", make_text(seed, 1000)),)
    for name in MODELS:
        unload_model(server, name)
    before = {node: set(list_snapshot_files(harness, node)) for node in NODES}
    chats.send_unchecked(model, messages)
    unload_model(server, model)
    new_files = {node: set(list_snapshot_files(harness, node)) - before[node] for node in NODES}
    return messages, {
        node: sorted(paths, key=lambda path: -path.stat().st_mtime_ns) for node, paths in new_files.items()
    }


def flip_byte(path, generator):
    data = bytearray(path.read_bytes())
    data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("model", "node", "damage"),
    [
        ("dense", "a", "flip"),
        ("hybrid", "main", "flip"),
        *(pytest.param(*case, marks=pytest.mark.full) for case in [("dense", "main", "flip"), ("hybrid", "b", "flip")]),
        *(pytest.param("dense", "b", damage, marks=pytest.mark.full) for damage in ("truncate", "delete", "swap")),
    ],
)
def test_damaged_entry_is_a_miss(shared_harness, cluster, model, node, damage):
    server, chats = cluster
    messages, files = save_new_conversation(shared_harness, cluster, model, seed := f"{model} {node} {damage}")
    damaged_paths = files[node][2:]  # the first two blocks stay intact
    for path in damaged_paths:
        if damage == "flip":
            flip_byte(path, random.Random(seed))
        elif damage == "truncate":
            path.write_bytes(path.read_bytes()[:-100])
        elif damage == "swap":
            shutil.copy(files[node][0], path)
        else:
            path.unlink()
    cached_fraction = chats.send_chat(model, messages)
    assert cached_fraction < 0.6 and (cached_fraction > 0.45 or model == "hybrid")
    unload_model(server, model)
    assert chats.send_chat(model, messages) > 0.99, "the snapshot was not repaired"


@pytest.mark.full
@pytest.mark.parametrize("operation", ["save", "restore"])
@pytest.mark.parametrize(
    ("model", "victim"),
    [
        ("dense", "a"),
        ("hybrid", "llama-server"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("hybrid", "b"), ("dense", "llama-server"), ("dense", "main")]
        ),
    ],
)
def test_kill_during_transfer(shared_harness, cluster, model, victim, operation):
    """A frozen RPC server holds the transfer open, and the head's slot file shows that it has started."""
    (server, chats), processes = cluster, shared_harness.processes
    messages, _ = save_new_conversation(shared_harness, cluster, model, f"{model} {victim} {operation}")
    server.http.post("/api/models/load", json={"model": model}).raise_for_status()
    if operation == "save":
        chats.send_unchecked(model, messages := (*messages, ("assistant", "yes"), ("user", make_text("more", 20))))
    (engine,), (rpc_server,) = server.list_children("llama-server"), processes["b"].list_children("rpc-server")
    directory = shared_harness.directory / engine.cmdline()[engine.cmdline().index("--slot-save-path") + 1]
    rpc_server.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            *((unload_model, server, model) if operation == "save" else (chats.send_unchecked, model, messages))
        )
        wait_until(lambda: list(directory.glob("slot-*")), interval=0.001)
        if victim == "llama-server":
            engine.kill()
        else:
            processes[victim].kill()
            processes[victim].start()
        if rpc_server.is_running():
            rpc_server.send_signal(signal.SIGCONT)
        if error := job.exception(120):  # with fixed shares, the model cannot load until the node has returned
            assert victim == "main" or (victim in NODES and "node_lost" in str(error))
        elif operation == "restore":
            chats.check_response(model, messages, job.result())
    server.wait_live(*NODES)
    assert chats.send_chat(model, messages) > 0.9, "the earlier snapshot was lost"


@pytest.mark.full
def test_conversation_survives_restart_of_each_node(shared_harness, cluster):
    (server, chats), messages = cluster, (("user", make_text("restart", 600)),)
    chats.send_chat("dense", messages)
    for node, signal_number in (("main", signal.SIGINT), ("a", signal.SIGTERM)):
        restart_node(shared_harness.processes[node], signal_number)
        server.wait_live(*NODES)
        messages = (*messages, ("assistant", "yes"), ("user", make_text(node, 60)))
        assert chats.send_chat("dense", messages) > 0.8, repr(server.log[-1500:])


@pytest.mark.full
@pytest.mark.parametrize("quota", ["0", "1KB"])
def test_node_without_space_costs_only_the_cache(harness, quota):
    server, chats = start_cluster(harness, "--prefix-cache-size", quota)
    system = ("system", make_text("no space", 1500))
    chats.send_chat("dense", (system, ("user", "one")))
    deployment_ids = get_deployment_ids(server)
    wait_until(lambda: count_snapshots(server, "dense", "save", "failed"))
    assert chats.send_chat("dense", (system, ("user", "two"))) > 0.9, "the slot itself was not reused"
    assert get_deployment_ids(server) == deployment_ids and "--prefix-cache-size" in server.log
    assert list_snapshot_files(harness, "a") == []


@pytest.mark.full
@pytest.mark.parametrize(("mode", "flash_attention"), [("layer", "auto"), ("layer", "off"), ("tensor", "auto")])
def test_state_does_not_cross_the_network(create_lab_harness, mode, flash_attention):
    harness = create_lab_harness(3)
    path = tiny_models.write_model(harness.directory / "m.gguf", layers=4, width=512, hidden=256)
    register_model(harness, "m", path, tensor_split="0,1,1", split_mode=mode, flash_attention=flash_attention)
    server = harness.start_coordinator("--context-size", 4096)
    for host, name in enumerate("ab", 1):
        harness.start_worker(name, host=host)
    wait_until(lambda: len(server.get_cluster_status()["links"]) == 3, 60, 0.2)
    chats, messages = CheckedChats(harness, server, {"m": path}), (("user", make_text("network", 2000)),)
    chats.send_unchecked("m", messages)
    byte_count = -sum(harness.lab.get_traffic(0))
    unload_model(server, "m")
    byte_count += sum(harness.lab.get_traffic(0))
    server.http.post("/api/models/load", json={"model": "m"}).raise_for_status()
    byte_count -= sum(harness.lab.get_traffic(0))
    assert chats.send_chat("m", messages) > 0.99
    byte_count += sum(harness.lab.get_traffic(0))
    state_bytes = sum(path.stat().st_size for node in "ab" for path in list_snapshot_files(harness, node))
    print(f"a save, a restore and a response moved {byte_count:,} bytes for a state of {state_bytes:,}")
    assert byte_count < 0.1 * state_bytes
