"""Starts a ggml-rpc-server that only this process can connect to."""

import contextlib
import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import trio

from rpc.protocol.wire import ConnectionClosedError
from rpc.transport.poller import Poller
from rpc.transport.server_connection import RpcDeviceInfo, RpcServerConnection
from worker.common.errors import ClusterError
from worker.engines.llama import flags
from worker.processes.children import ChildProcess
from worker.processes.private_server import open_private_server
from worker.processes.watchdog import PendingWork, WatchdogTimeouts, compute_timeouts
from worker.protocol.layout import CPU

_START_TIMEOUT_SECONDS = 120  # a GPU's driver may compile kernels first
_EXIT_TIMEOUT_SECONDS = 30
_DISCONNECT_LINE = "Client connection closed"


@contextlib.asynccontextmanager
async def open_rpc_server(
    runtime: Path, devices: Sequence[str], speeds: Mapping[str, float], threads: int, env: Mapping[str, str]
) -> AsyncIterator[tuple[RpcServerConnection, list[RpcDeviceInfo], ChildProcess]]:
    """Run the server until the context exits. Raise if the server exits or hangs.

    Any client of the server can execute code in it. It serves one client at a time, so this function connects once,
    stays connected, and kills the server before disconnecting.

    `speeds` has the bytes per second of each device.
    """
    server: RpcServerConnection | None = None

    def build_command(port: int) -> list[str]:
        return [str(runtime / "ggml-rpc-server"), *flags.build_rpc_server_flags(port, devices, threads)]

    @functools.lru_cache(maxsize=1)
    def get_timeouts(_progress: int) -> WatchdogTimeouts:
        # Speeds are in bytes per second and costs are in multiplications. The quotient overestimates the time, because
        # a device does at least one multiplication in the time that it takes to read a byte.
        assert server is not None
        graphs = [graph for client in server.clients for graph in client.get_pending_graphs()]
        seconds = sum(graph.estimate_cost() / speeds[devices[graph.device]] for graph in graphs)
        return compute_timeouts(seconds, on_gpu=set(devices) != {CPU})

    def get_activity() -> PendingWork | None:
        if server is None or not any(client.is_waiting for client in server.clients):
            return None
        progress = sum(client.completed_wait_count for client in server.clients)
        return PendingWork(progress, functools.partial(get_timeouts, progress))

    async with (
        contextlib.AsyncExitStack() as cleanup_stack,
        open_private_server(build_command, env, _START_TIMEOUT_SECONDS) as (child, connection),
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(child.supervise, get_activity)
        try:
            with trio.move_on_after(_START_TIMEOUT_SECONDS) as start_scope:
                server = RpcServerConnection(connection, cleanup_stack.enter_context(Poller()))
                device_infos = await server.poller.run(
                    functools.partial(server.perform_handshake, [device == CPU for device in devices])
                )
            if start_scope.cancelled_caught or server is None:
                raise ClusterError(f"ggml-rpc-server did not start within {_START_TIMEOUT_SECONDS} s")
            # On the shared loopback, a client may have come and gone before the connection was verified.
            if _DISCONNECT_LINE in child.output_lines:
                raise ClusterError("another process has connected to ggml-rpc-server before its worker")
            # The server drops a client that sends an invalid request, and would then accept another.
            child.fatal_line = _DISCONNECT_LINE
            yield server, device_infos, child
        except* ConnectionClosedError:
            # The server is exiting. Wait for `supervise` to raise a better error, which quotes the server's output.
            if server is None or server.is_waiting or server.has_interrupted_client:
                await trio.sleep(_EXIT_TIMEOUT_SECONDS)
            raise
        nursery.cancel_scope.cancel()
