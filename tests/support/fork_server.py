"""Starts the product's commands by forking a process that has already imported them.

Imports take about 2 s of CPU time for each node, and the tests start hundreds. A forked node is a separate process that
runs the command's own `main`. Benchmarks do not use this, because shared pages would distort their memory figures.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from tests.support import launch

_PRELOADED_MODULES = ("coordinator.daemon", "worker.daemon", "worker.common.command", "worker.common.settings_sources")
_RUN_TIME_VARIABLES = ("LOCALAI_", "LLAMA_", "GGML_", "GOMP_", "CMAKE_ARGS", "PYTEST_")
"""Prefixes of the variables that nothing reads during import. A command that changes any other is not forked."""
_MAX_REQUEST_BYTES = 1 << 17
_MS_RDONLY, _MS_REC, _MS_SLAVE = 1, 1 << 14, 1 << 19


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use. The process is killed when `connection` closes."""

    def __init__(self, connection: socket.socket, args: Sequence[str]) -> None:
        self.args = args
        self.returncode: int | None = None
        self._connection = connection
        self._lock = threading.Lock()
        self.pid = int(connection.recv(32))

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            poller = select.poll()
            with contextlib.suppress(ValueError):  # another thread has read the status and closed the connection
                poller.register(self._connection, select.POLLIN)
                if not poller.poll(None if timeout is None else timeout * 1000):
                    raise subprocess.TimeoutExpired(self.args, timeout or 0)
        with self._lock:
            if self.returncode is None:
                with self._connection:
                    self.returncode = int(self._connection.recv(32))
            return self.returncode

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def communicate(self) -> None:
        self.wait()

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _select_import_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_RUN_TIME_VARIABLES)}


class ForkServer:
    """The client of one server process, which starts on first use and exits with this process."""

    def __init__(self) -> None:
        self._env = _select_import_variables(os.environ)
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def fork(
        self, argv: Sequence[str], env: Mapping[str, str], files: Sequence[IO[Any]], cwd: Path | None = None
    ) -> ForkedProcess | None:
        """Start `argv` in a new process group, with `files` as its standard input, output and error.

        Returns None unless `argv` is `[ip netns exec NAME] python -m COMMAND ...` and a fork is equivalent to running
        it. The caller must then execute it.
        """
        namespace = argv[3] if tuple(argv[:3]) == ("ip", "netns", "exec") else None
        command = argv[4:] if namespace else argv
        is_command = tuple(command[:3]) in [(sys.executable, "-m", module) for module in launch.COMMANDS]
        if sys.platform != "linux" or not is_command or _select_import_variables(env) != self._env:
            return None
        request = {"command": command[2:], "env": dict(env), "cwd": str(cwd or Path.cwd()), "namespace": namespace}
        connection, remote_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with remote_end, open(f"/run/netns/{namespace}" if namespace else "/proc/thread-self/ns/net") as network:
            descriptors = [remote_end.fileno(), network.fileno(), *(file.fileno() for file in files)]
            socket.send_fds(self._connect(), [json.dumps(request).encode()], descriptors)
        return ForkedProcess(connection, argv)

    def _connect(self) -> socket.socket:
        with self._lock:
            if self._socket is None:
                self._socket, remote_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with remote_end:
                    self._server = subprocess.Popen(
                        [sys.executable, "-m", __name__],
                        stdin=remote_end.fileno(),
                        stdout=subprocess.DEVNULL,
                        cwd=Path(__file__).parents[2],
                        env=self._env,
                        process_group=0,
                    )
            return self._socket


def _enter_network(descriptor: int, namespace: str | None) -> None:
    """Do what `ip netns exec` does: a named namespace also gets a /sys that lists its own interfaces."""
    if not os.path.samestat(os.fstat(descriptor), os.stat("/proc/self/ns/net")):
        os.setns(descriptor, os.CLONE_NEWNET)
    if namespace:
        libc = ctypes.CDLL(None, use_errno=True)
        os.unshare(os.CLONE_NEWNS)
        flags = _MS_RDONLY if os.statvfs("/sys").f_flag & os.ST_RDONLY else 0
        for arguments in ((b"", b"/", b"none", _MS_SLAVE | _MS_REC), (namespace.encode(), b"/sys", b"sysfs", flags)):
            if libc.mount(*arguments, None):
                raise OSError(ctypes.get_errno(), f"cannot mount {arguments[1]!r} for namespace {namespace}")


def _monitor_child(pid: int, connection: socket.socket) -> NoReturn:
    """Report the child's ID and exit status. Its process group is killed when it exits or `connection` closes."""

    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    def kill_on_close() -> None:
        with contextlib.suppress(OSError):
            connection.recv(1)
        kill_group()

    os.setpgid(pid, pid)
    with contextlib.suppress(OSError):
        connection.send(b"%d" % pid)
    threading.Thread(target=kill_on_close, daemon=True).start()
    status = os.waitpid(pid, 0)[1]
    kill_group()
    with contextlib.suppress(OSError):
        connection.send(b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def _serve_requests() -> tuple[bytes, list[int]]:
    """Fork a monitor for each request, and return the request only in that monitor."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            message, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 5)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not message:
                os._exit(0)
            if os.fork() == 0:
                return message, descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def main() -> None:
    for module in _PRELOADED_MODULES:
        importlib.import_module(module)
    gc.freeze()  # a collection would write to every shared page
    message, (connection, network, *files) = _serve_requests()
    for target, descriptor in enumerate(files):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if pid := os.fork():
        _monitor_child(pid, socket.socket(fileno=connection))
    request = json.loads(message)
    os.setpgid(0, 0)
    _enter_network(network, request["namespace"])
    os.close(network)
    os.close(connection)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    launch.run_command(request["command"][0], request["command"][1:])


if __name__ == "__main__":
    main()
