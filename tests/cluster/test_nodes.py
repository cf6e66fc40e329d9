"""The commands and routes that manage the token and the nodes."""

import importlib.metadata
import json
import os
import shlex
import signal
import stat
import sys

import pytest

from p2p.address import Address
from p2p.auth.token import Token
from tests.support import tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    complete_chat,
    complete_reference_chat,
    get_error_after_fault,
    list_child_processes,
    run_cli,
    start_long_stream,
    wait_for_exit,
)
from tests.support.harness import TOKEN, ManagedProcess, wait_until
from tests.support.ports import allocate_address

pytestmark = pytest.mark.full

ADMIN_KEY = "an-admin-key-that-was-given"


@pytest.fixture(scope="module")
def server(shared_harness):
    """Return a coordinator with an explicit token and admin key, whose model is split with the worker `a`."""
    model = tiny_models.write_model(shared_harness.directory / "models" / "m.gguf", hidden=2000)
    (shared_harness.directory / "models" / "broken.yaml").write_text(
        "name: other\nparameters:\n  model: missing.gguf\n"
    )
    server = shared_harness.start_coordinator(
        model, "--tensor-split", "1,1", *SMALL_CONTEXT_FLAGS, "--admin-key", ADMIN_KEY
    )
    shared_harness.start_worker("a", "--memory", "700MiB", "--listen", allocate_address())
    return server.wait_ready()


def run_on_node(harness, name, command, *arguments):
    """Run `command` with the data directory of the node `name`."""
    return run_cli(command, *arguments, "--data-dir", harness.directory / name)


def run_on_coordinator(harness, *arguments):
    return run_on_node(harness, "main", "coordinator", *arguments)


def is_refused(result, expected_message):
    return (result.returncode, result.stdout) == (1, "") and expected_message in result.stderr


def test_token_comes_from_running_coordinator(shared_harness, server, tmp_path):
    expected = Token(TOKEN, (shared_harness.address,))
    result = run_on_coordinator(shared_harness, "token", "--token", "some other secret of twenty")
    assert Token.parse(result.stdout) == expected

    (tmp_path / "token").write_text("a stale secret from another day")
    remote_arguments = ("token", "--data-dir", tmp_path, "--address", server.url)
    options = server.get_cluster_status()["coordinator"]["commands"]["options"]
    assert is_refused(run_cli("coordinator", *remote_arguments), f"Add `{options}`")
    assert Token.parse(run_cli("coordinator", "token", *shlex.split(options)).stdout) == expected
    result = run_cli("coordinator", *remote_arguments, env=os.environ | {"LOCALAI_ADMIN_KEY": ADMIN_KEY})
    assert Token.parse(result.stdout) == expected


def test_explicit_token_cannot_be_rotated(shared_harness, server):
    assert is_refused(run_on_coordinator(shared_harness, "token", "--new"), "comes from --token")
    assert server.get_node_states()["a"] == "live" and not (shared_harness.directory / "main" / "token").exists()


def test_coordinator_status_output(shared_harness, server):
    lines = run_on_coordinator(shared_harness, "status").stdout.splitlines()
    assert any(line.startswith("a ") and "of 700 MiB" in line for line in lines)
    assert any(line.split()[:3] == ["a", "live", importlib.metadata.version("localai-cluster")] for line in lines)
    (broken,) = (model for model in server.get_cluster_status()["models"] if model["state"] == "unavailable")
    assert any(line.startswith(f"! {broken['name']}") and broken["problem"] in line for line in lines)


def test_worker_status_output(shared_harness, server):
    output = run_on_node(shared_harness, "a", "worker", "status").stdout
    assert f"to main at {shared_harness.address}" in output and "free of 700 MiB" in output and "for m.gguf" in output
    (status,) = json.loads(run_on_node(shared_harness, "a", "worker", "status", "--json").stdout)
    assert status["id"] in [node["id"] for node in server.get_cluster_status()["nodes"]]


def test_doctor_passes_with_running_node(shared_harness, server, tmp_path):
    (status,) = json.loads(run_on_node(shared_harness, "a", "worker", "status", "--json").stdout)
    listen = ("--listen", Address(*status["listen"]))
    local_result = run_on_node(shared_harness, "a", "worker", "doctor", *listen)
    assert local_result.returncode == 0
    assert "in use by a" in local_result.stdout and "has joined main" in local_result.stdout
    token_result = run_cli("worker", "doctor", "--data-dir", tmp_path, "--token", TOKEN, *listen)
    assert token_result.returncode == 0 and "in use by a" in token_result.stdout
    assert run_on_coordinator(shared_harness, "doctor").returncode == 0
    assert not (shared_harness.directory / "main" / "token").exists()


def test_logs_of_any_node(shared_harness, server):
    assert "Joined main over TCP" in run_on_coordinator(shared_harness, "logs", "A").stdout
    (line,) = run_on_coordinator(shared_harness, "logs", "main", "-n", 1, "--json").stdout.splitlines()
    assert json.loads(line)["text"] in server.log
    assert is_refused(run_on_coordinator(shared_harness, "logs", "nobody\x1b[2J"), "The nodes are: a, main.")
    for query in ("", "node=a&lines=0", "node=a&lines=many", "node=a&lines=2001"):
        assert server.admin.get(f"/api/admin/nodes/logs?{query}").json()["error"]["code"] == "invalid_value"


def test_cache_clear_keeps_loaded_weights(shared_harness, server):
    weights, expected = shared_harness.directory / "a" / "weights", complete_chat(server, model="m")
    in_use = set(weights.iterdir())
    (weights / ("0" * 64)).write_bytes(b"x" * (3 << 20))
    assert "frees 3 MiB" in run_on_node(shared_harness, "a", "worker", "cache").stdout
    assert "Freed 3 MiB" in run_on_node(shared_harness, "a", "worker", "cache", "--clear").stdout
    assert in_use and set(weights.iterdir()) == in_use

    server.http.post("/api/models/unload", json={"model": "m"}).raise_for_status()
    run_on_node(shared_harness, "a", "worker", "cache", "--clear")
    assert not list(weights.iterdir()) and complete_chat(server, model="m") == expected


def test_nodes_with_same_name_stay_distinct(shared_harness, server):
    duplicates = [shared_harness.start_worker(directory_name, "--name", "pi") for directory_name in ("one", "two")]
    wait_until(lambda: sum(name.startswith("pi@") for name in server.get_node_states()) == 2, 60)
    display_names = {node["id"]: node["name"] for node in server.get_cluster_status()["nodes"]}
    ids = [
        json.loads(run_on_node(shared_harness, directory_name, "worker", "status", "--json").stdout)[0]["id"]
        for directory_name in ("one", "two")
    ]
    stopped_name, killed_name = (display_names[node_id] for node_id in ids)
    assert is_refused(run_on_coordinator(shared_harness, "logs", "pi"), ", ".join(sorted((stopped_name, killed_name))))
    assert is_refused(run_on_coordinator(shared_harness, "forget", stopped_name), "still a member")

    duplicates[0].send_signal(signal.SIGINT)
    wait_until(lambda: server.get_node_states()[stopped_name] == "left")
    wait_until(lambda: ids[0] not in (shared_harness.directory / "main" / "members.json").read_text())
    events = server.get_cluster_status()["events"]
    assert [event["level"] for event in events if event["text"] == f"{stopped_name} left."] == ["info"]
    assert server.admin.get("/api/admin/nodes/logs?node=pi").json()["name"] == killed_name
    assert server.admin.get("/api/admin/nodes/logs", params={"node": stopped_name}).status_code == 409
    duplicates[1].kill()
    wait_until(lambda: server.get_node_states()[killed_name] == "lost")

    assert run_on_coordinator(shared_harness, "forget", stopped_name).stdout == f"Forgot {stopped_name}.\n"
    assert server.get_node_states() == {"main": "live", "a": "live", "pi": "lost"}
    assert server.admin.post("/api/admin/nodes/forget", json={"node": killed_name}).json()["id"] == ids[1]
    assert list(server.get_node_states()) == ["main", "a"]


def test_stopped_worker_is_reported_as_left(shared_harness, server):
    complete_chat(server, model="m")
    shared_harness.processes["a"].send_signal(signal.SIGINT)
    wait_until(lambda: "m stopped, because node a left." in server.log)
    assert server.get_node_states()["a"] == "left"


def test_token_ignores_stale_file_after_stop(shared_harness, server):
    server.kill()
    (shared_harness.directory / "main" / "token").write_text("a stale secret from another day")
    assert is_refused(run_on_coordinator(shared_harness, "token"), "came from --token")
    result = run_on_coordinator(shared_harness, "token", "--token", TOKEN)
    assert Token.parse(result.stdout).addresses == (shared_harness.address,)


def test_rotation_revokes_old_token(harness, streaming_model):
    server = harness.start_coordinator(
        streaming_model, "--no-speculation", "--tensor-split", "1,1", *SMALL_CONTEXT_FLAGS, "--token", ""
    ).wait_ready("/healthz")
    old = run_on_coordinator(harness, "token").stdout.strip()
    worker = harness.start_worker("a", "--token", old, "--no-mdns", peer=False)
    run_id = server.wait_ready().get_cluster_status()["coordinator"]["run_id"]
    old_processes = list_child_processes(harness)

    changes = []
    error, _ = get_error_after_fault(
        lambda: changes.append(run_on_coordinator(harness, "token", "--new")), start_long_stream(server)
    )
    new = changes[0].stdout.strip()
    assert "node a was disconnected when the token was changed" in error.message
    assert Token.parse(new).secret != Token.parse(old).secret and "the new one: a." in changes[0].stderr
    assert server.get_node_states()["a"] == "left" and server.get_cluster_status()["coordinator"]["run_id"] != run_id
    assert server.admin.get("/api/join").json()["command"].endswith(new)
    wait_for_exit(old_processes)
    wait_until(lambda: "main has changed the token" in worker.log and "wrong token" in worker.log)
    assert "wrong token" in run_on_node(harness, "a", "worker", "status").stdout

    worker.kill()
    worker = harness.start_worker("a", "--token", new, "--no-mdns", peer=False)
    assert complete_chat(server.wait_ready()) == complete_reference_chat(harness, streaming_model)
    server.send_signal(signal.SIGINT)
    server.popen.wait(30)
    wait_until(lambda: "main has stopped" in worker.log)
    assert run_on_coordinator(harness, "token").stdout.strip() == new
    assert stat.S_IMODE((harness.directory / "main" / "token").stat().st_mode) == 0o600
    server.start()
    server.wait_live("a")
    assert not any(Token.parse(token).secret in server.log + worker.log for token in (old, new))


def test_worker_remembers_only_an_accepted_token(harness):
    server, token_path = harness.start_coordinator(), harness.directory / "a" / "worker-token"

    def start_worker(name, *options):
        argv = [sys.executable, "-m", "worker.cli", "start", "--name", name, "--data-dir", token_path.parent]
        argv += ["--listen", "127.0.0.1", "--peer", harness.address, "--no-mdns", *options]
        return harness.spawn(ManagedProcess, name, argv)

    worker = start_worker("first", "--token", TOKEN)
    wait_until(token_path.exists)
    worker.kill()
    assert (token_path.read_text(), stat.S_IMODE(token_path.stat().st_mode)) == (f"{TOKEN}\n", 0o600)
    worker = start_worker("mistyped", "--token", f"{TOKEN}x")
    wait_until(lambda: "token" in worker.log)
    worker.kill()
    token_path.write_text(f"\ufeff {token_path.read_text()}", newline="\r\n")  # as an editor may save it
    start_worker("later")
    server.wait_live("later")
