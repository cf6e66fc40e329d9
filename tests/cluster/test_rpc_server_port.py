"""No other process can impersonate a worker's ggml-rpc-server, or be served by it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from p2p.errors import unwrap_exception_group
from rpc.protocol import wire
from rpc.protocol.wire import RpcCommand
from worker.common.errors import ClusterError
from worker.engines.llama.rpc_server import open_rpc_server
from worker.processes import private_server
from worker.runtime import build

OTHER_UID = 65534
HELLO = wire.REQUEST_HEADER.pack(RpcCommand.HELLO, len(wire.NO_CAPABILITIES)) + wire.NO_CAPABILITIES
accounts = pytest.mark.parametrize(
    "uid", [pytest.param(None, id="same-account"), pytest.param(OTHER_UID, id="other-account", marks=pytest.mark.full)]
)

# This script reports its port, and starts the real server when the test opens the gate.
GATED_SERVER = """#!/bin/sh
echo "$4" > {directory}/port
read _ < {directory}/gate
exec {runtime}/ggml-rpc-server "$@"
"""

# This script prints a line after each step, and exits when its standard input closes.
OTHER_PROCESS = """
import os, socket, sys, time
role, port, uid, hello = sys.argv[1:]
address = ("127.0.0.1".encode("idna").decode(), int(port))
if uid != "None":
    os.setuid(int(uid))
if role == "listen":
    listener = socket.create_server(address)
    print("listening", flush=True)
    connection = listener.accept()[0]
    print("accepted", flush=True)
    print("received", len(connection.recv(1)), flush=True)
elif role == "probe":
    print("refused" if socket.socket().connect_ex(address) else "connected", flush=True)
else:
    while (connection := socket.socket()).connect_ex(address):
        time.sleep(0.005)
    connection.sendall(bytes.fromhex(hello))
    connection.recv(1)
    if role == "visit":
        connection.close()
    print("served", flush=True)
sys.stdin.read()
"""


class GatedServer:
    def __init__(self, directory):
        self.directory = directory
        self.outcome = None
        self.finished = trio.Event()
        for name in ("port", "gate"):
            os.mkfifo(directory / name)
        script = directory / "ggml-rpc-server"
        script.write_text(GATED_SERVER.format(directory=directory, runtime=build.ensure_runtime()))
        script.chmod(0o755)

    async def run(self):
        """Set `outcome` to the device count, or to the error. A server that has started runs until it is cancelled."""
        try:
            with unwrap_exception_group():
                async with open_cpu_server(self.directory) as (_, device_infos, _):
                    self.outcome = len(device_infos)
                    self.finished.set()
                    await trio.sleep_forever()
        except ClusterError as error:
            self.outcome = str(error)
            self.finished.set()

    async def get_port(self):
        return int(await trio.Path(self.directory / "port").read_text())

    async def open_gate(self):
        await trio.Path(self.directory / "gate").write_text("\n")


def open_cpu_server(runtime):
    return open_rpc_server(runtime, ["CPU"], {"CPU": 1e9}, 1, os.environ)


@contextlib.contextmanager
def start_other_process(role, port, uid):
    """Yield a coroutine function that returns the process's next line."""
    command = [sys.executable, "-I", "-S", "-c", OTHER_PROCESS, role, str(port), str(uid), HELLO.hex()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield lambda: trio.to_thread.run_sync(lambda: process.stdout.readline().strip(), abandon_on_cancel=True)
        finally:
            process.kill()


@pytest.fixture
def gated_server(tmp_path):
    return GatedServer(tmp_path)


@pytest.fixture
def shared_loopback(monkeypatch):
    monkeypatch.setattr(private_server, "CAN_ISOLATE", False)


@pytest.mark.full
async def test_isolated_server_ignores_other_listener(nursery, gated_server):
    nursery.start_soon(gated_server.run)
    with start_other_process("listen", await gated_server.get_port(), OTHER_UID) as read_line:
        assert await read_line() == "listening"
        await gated_server.open_gate()
        await gated_server.finished.wait()
        assert gated_server.outcome == 1


@pytest.mark.full
async def test_isolated_server_is_unreachable(nursery, gated_server):
    nursery.start_soon(gated_server.run)
    port = await gated_server.get_port()
    await gated_server.open_gate()
    await gated_server.finished.wait()
    with start_other_process("probe", port, OTHER_UID) as read_line:
        assert (gated_server.outcome, await read_line()) == (1, "refused")


@pytest.mark.full
async def test_unprivileged_isolation_keeps_groups(monkeypatch):
    """A GPU's device files belong to a supplementary group. Here the server's own directory does."""
    group_id = 54321
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        directory = Path(name)
        for path in (*build.ensure_runtime().glob("libggml*"), build.ensure_runtime() / "ggml-rpc-server"):
            shutil.copy(path, directory, follow_symlinks=False)
        os.chown(directory, 0, group_id)
        directory.chmod(0o750)
        # The capability lets the launcher read this checkout, and has no effect in the new user namespace.
        capability = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        account = ["setpriv", f"--reuid={OTHER_UID}", f"--regid={OTHER_UID}", f"--groups={group_id}", *capability]
        monkeypatch.setattr(private_server, "LAUNCHER", (*account, *private_server.LAUNCHER))
        monkeypatch.setenv("LD_LIBRARY_PATH", name)
        async with open_cpu_server(directory) as (_, device_infos, child):
            process_directory = Path(f"/proc/{child.pid}")
            assert len(device_infos) == 1 and process_directory.stat().st_uid == OTHER_UID
            assert (process_directory / "ns/net").readlink() != Path("/proc/self/ns/net").readlink()


@pytest.mark.parametrize("launcher", [("false",), ("sh", "-c", "kill -SEGV $$")], ids=["refused", "crashed"])
async def test_failed_isolation_uses_shared_loopback(monkeypatch, launcher):
    monkeypatch.setattr(private_server, "CAN_ISOLATE", True)
    monkeypatch.setattr(private_server, "LAUNCHER", launcher)
    async with open_cpu_server(build.ensure_runtime()) as (_, device_infos, _):
        assert [device.is_cpu for device in device_infos] == [True]


@accounts
async def test_impostor_receives_nothing(nursery, gated_server, shared_loopback, uid):
    nursery.start_soon(gated_server.run)
    with start_other_process("listen", await gated_server.get_port(), uid) as read_line:
        assert [await read_line() for _ in range(3)] == ["listening", "accepted", "received 0"]
        await gated_server.finished.wait()
        assert "another process has taken port" in gated_server.outcome


@accounts
@pytest.mark.parametrize("role", ["stay", "visit"])
async def test_server_with_earlier_client_is_not_used(nursery, gated_server, shared_loopback, monkeypatch, uid, role):
    may_connect, open_tcp_stream = trio.Event(), trio.open_tcp_stream

    async def connect_second(*address):
        if not may_connect.is_set():
            raise ConnectionRefusedError
        return await open_tcp_stream(*address)

    monkeypatch.setattr(trio, "open_tcp_stream", connect_second)
    nursery.start_soon(gated_server.run)
    with start_other_process(role, await gated_server.get_port(), uid) as read_line:
        await gated_server.open_gate()
        assert await read_line() == "served"
        may_connect.set()
        await gated_server.finished.wait()
        assert "another process has connected to ggml-rpc-server" in str(gated_server.outcome)


async def test_server_is_killed_on_disconnect(shared_loopback):
    with pytest.raises(ClusterError, match="was ended by 'Killed"), unwrap_exception_group():
        async with open_cpu_server(build.ensure_runtime()) as (server, _, _):
            await server.poller.run(lambda: server.call_command(RpcCommand.GET_ALIGNMENT, wire.U32.pack(99)))
