"""Startup of an unauthenticated TCP server, with a connection of which no other account can take either end."""

import contextlib
import errno
import functools
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path

import psutil
import trio

from p2p.errors import unwrap_exception_group
from worker.common.errors import ClusterError
from worker.processes.children import LLAMA_WORKING_DIRECTORY, ChildProcess, spawn_child
from worker.protocol.failures import OutOfMemoryError

log = logging.getLogger(__name__)

CAN_ISOLATE = sys.platform == "linux"
LAUNCHER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("namespace_launcher.py")))
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.005
_CONNECT_SECONDS = 0.1

type CommandBuilder = Callable[[int], Sequence[str]]


@contextlib.asynccontextmanager
async def open_private_server(
    build_command: CommandBuilder, env: Mapping[str, str], start_timeout: float
) -> AsyncIterator[tuple[ChildProcess, socket.socket]]:
    """Run the command that `build_command` returns for a loopback port, and yield its process and a connection to it.

    The server gets a private network namespace. If the system refuses one, or the server fails to start in it, the
    server runs on the shared loopback, where both ends of the connection are verified before anything is sent. The
    server is killed before the connection closes, so it never accepts a later client.

    Raises ClusterError if the server exits, takes over `start_timeout` seconds to listen, or fails that verification.
    """
    isolation_error = None
    if CAN_ISOLATE:
        async with contextlib.AsyncExitStack() as stack:
            try:
                server = await _start_isolated(stack, build_command, env, start_timeout)
            except OutOfMemoryError, _StartTimeoutError:
                raise
            except (ClusterError, OSError) as error:
                isolation_error = error
            else:
                yield server
                return
    async with contextlib.AsyncExitStack() as stack:
        child, connection = await _start_shared(stack, build_command, env, start_timeout)
        if isolation_error:
            log.info("%s uses the shared loopback, since isolation failed: %s", child.name, isolation_error)
        yield child, connection


class _StartTimeoutError(ClusterError):
    pass


def _find_free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


async def _start_isolated(
    stack: contextlib.AsyncExitStack, build_command: CommandBuilder, env: Mapping[str, str], timeout: float
) -> tuple[ChildProcess, socket.socket]:
    port, sockets = _find_free_port(), stack.enter_context(contextlib.ExitStack())
    # `bind_to_parent` overwrites descriptor 3, and the higher descriptor of a pair cannot be 3.
    channel, child_channel = sorted(socket.socketpair(), key=socket.socket.fileno)

    async def connect() -> socket.socket:
        await trio.lowlevel.wait_readable(channel)
        (descriptor,) = socket.recv_fds(channel, 1, 1)[1]
        connection = sockets.enter_context(socket.socket(fileno=descriptor))
        # This cannot block: the server's backlog is empty, because no other socket can reach it.
        while (error_number := connection.connect_ex((_LOOPBACK, port))) == errno.ECONNREFUSED:
            await trio.sleep(_POLL_SECONDS)
        if error_number:
            raise OSError(error_number, os.strerror(error_number))
        return _detach_socket(trio.SocketStream(trio.socket.from_stdlib_socket(connection)), sockets)

    with channel, child_channel:
        launcher, descriptors = [*LAUNCHER, str(child_channel.fileno()), str(port)], [child_channel.fileno()]
        child = await stack.enter_async_context(
            spawn_child(build_command(port), env, None, launcher, descriptors, LLAMA_WORKING_DIRECTORY)
        )
        return child, await _connect_supervised(child, connect, timeout)


async def _start_shared(
    stack: contextlib.AsyncExitStack, build_command: CommandBuilder, env: Mapping[str, str], timeout: float
) -> tuple[ChildProcess, socket.socket]:
    port, sockets = _find_free_port(), stack.enter_context(contextlib.ExitStack())
    child = await stack.enter_async_context(spawn_child(build_command(port), env, cwd=LLAMA_WORKING_DIRECTORY))
    return child, await _connect_supervised(child, functools.partial(_connect_verified, child, port, sockets), timeout)


def _detach_socket(stream: trio.SocketStream, sockets: contextlib.ExitStack) -> socket.socket:
    """Return the socket of `stream`, which has turned off Nagle's algorithm. It closes with `sockets`."""
    return sockets.enter_context(socket.socket(fileno=stream.socket.detach()))


async def _connect_supervised(
    child: ChildProcess, connect: Callable[[], Awaitable[socket.socket]], timeout: float
) -> socket.socket:
    connection = None
    with unwrap_exception_group(), trio.move_on_after(timeout):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child.supervise, lambda: None)
            connection = await connect()
            nursery.cancel_scope.cancel()
    if connection is None:
        raise _StartTimeoutError(f"{child.name} did not start within {timeout:g} s")
    return connection


async def _connect_verified(child: ChildProcess, port: int, sockets: contextlib.ExitStack) -> socket.socket:
    """Return a connection that `child` has accepted as its only client."""
    connection = None
    while True:
        if connection is None:
            try:
                with trio.move_on_after(_CONNECT_SECONDS):  # other clients may have filled the backlog
                    connection = _detach_socket(await trio.open_tcp_stream(_LOOPBACK, port), sockets)
            except OSError:
                await trio.sleep(_POLL_SECONDS)
                continue
        is_listening, clients = await trio.to_thread.run_sync(_inspect_port, child.pid, port)
        own_clients = {connection.getsockname()} if connection else set()
        if not is_listening:
            raise ClusterError(f"another process has taken port {port} from {child.name}")
        if clients - own_clients:
            raise ClusterError(f"another process has connected to {child.name} on port {port}")
        if connection and clients:
            return connection
        await trio.sleep(_POLL_SECONDS)


def _inspect_port(pid: int, port: int) -> tuple[bool, set[tuple[object, ...]]]:
    """Return whether process `pid` listens on `port`, and the address of each client that it has accepted there."""
    try:
        sockets = [entry for entry in psutil.Process(pid).net_connections("tcp4") if entry.laddr == (_LOOPBACK, port)]
    except psutil.Error:  # the process has exited
        sockets = []
    is_listening = any(entry.status == psutil.CONN_LISTEN for entry in sockets)
    return is_listening, {tuple(entry.raddr) for entry in sockets if entry.raddr}
