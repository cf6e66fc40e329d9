"""An ordinary user installs the wheel alone, on a Debian that has no compiler, make or GMP headers."""

import time
from pathlib import Path

import pytest

from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, complete_chat, complete_reference_chat
from tests.support.harness import TOKEN, ManagedProcess
from tests.support.minimal_root import HOME, USER_ID, MinimalRoot
from tests.support.release_server import ReleaseServer, pack_archive
from worker.runtime import release

pytestmark = pytest.mark.exhaustive  # debootstrap takes over a minute

BIN = HOME / "venv" / "bin"


@pytest.fixture(scope="module")
def root(tmp_path_factory: pytest.TempPathFactory, wheel_path: Path) -> MinimalRoot:
    """Return a root in which the wheel is installed."""
    root = MinimalRoot(tmp_path_factory.mktemp("minimal-root"))
    root.run(root.python, "-m", "venv", BIN.parent)
    root.run(BIN / "pip", "install", "--no-compile", root.copy_to_home(wheel_path))
    return root


def test_root_has_no_build_tools(root):
    assert root.run("id", "--user") == f"{USER_ID}\n"
    names = {path.name for name in ("usr/bin", "usr/include") for path in (root.directory / name).rglob("*")}
    assert "bash" in names and not names & {"cc", "c++", "gcc", "clang", "make", "gmp.h"}


@pytest.mark.parametrize("program", ["localai-worker", "localai-coordinator"])
def test_installed_command_prints_help(root, program):
    assert root.run(BIN / program, "--help").startswith(f"Usage: {program}")


def test_worker_downloads_runtime_and_serves(root, harness, tiny_model):
    """The worker is a shard of the coordinator's engine, and then the head of a coordinator that holds no layers."""
    expected = complete_reference_chat(harness, tiny_model)
    server = harness.start_coordinator(tiny_model, "--tensor-split", "1,1", *SMALL_CONTEXT_FLAGS)
    server.wait_ready("/healthz")
    with ReleaseServer() as mirror:
        mirror.add_archive(release.find_program_release().archives[0], pack_archive(sorted(harness.runtime.iterdir())))
        argv = [BIN / "localai-worker", "start", "--name", "new", "--listen", "127.0.0.1", "--no-mdns", "--threads", 1]
        env = {"LOCALAI_RUNTIME_URL": mirror.url, "LOCALAI_TOKEN": TOKEN}
        start_time = time.monotonic()
        harness.spawn(ManagedProcess, "new", root.build_command(*argv, "--peer", harness.address, env=env))
        server.wait_live("new")
        print(f"The worker joined after {time.monotonic() - start_time:.1f} s.")
    assert complete_chat(server.wait_ready()) == expected
    assert get_layout(server) == ("main", ["new"])

    server.kill()
    server = harness.start_coordinator(tiny_model, "--no-worker", *SMALL_CONTEXT_FLAGS)
    assert complete_chat(server.wait_ready()) == expected
    assert get_layout(server) == ("new", [])


def get_layout(server):
    """Return the names of the only deployment's head and of its other nodes."""
    (deployment,) = server.get_cluster_status()["deployments"]
    return deployment["head"], [shard["node"] for shard in deployment["shards"] if shard["node"] != deployment["head"]]
