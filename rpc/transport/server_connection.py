"""The single client connection to a ggml-rpc-server."""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rpc.protocol import wire
from rpc.protocol.graph import ComputeGraph
from rpc.protocol.wire import DEVICE_AND_U64, ROWS, TENSOR, U32, U64, U64_PAIR, RpcCommand, RpcError
from rpc.transport.buffered_socket import BufferedSocket, BytesLike
from rpc.transport.poller import Poller
from rpc.transport.server_lock import ServerLock

_FLUSH_BYTES = 1 << 16
_MAX_IN_FLIGHT_BYTES = 32 << 20  # more than the sockets on the way to the server can hold


class RpcDeviceInfo(NamedTuple):
    """The static properties that a server reports for a device."""

    alignment: int
    max_size: int
    free_bytes: int
    total_bytes: int
    is_cpu: bool


def get_static_response(command: int, body: bytes, devices: Sequence[RpcDeviceInfo]) -> bytes | None:
    """Return the response to a request if `devices` alone determine it, or else None."""
    if command == RpcCommand.HELLO:
        return wire.PROTOCOL_VERSION + b"\0" + wire.NO_CAPABILITIES
    if command == RpcCommand.DEVICE_COUNT:
        return U32.pack(len(devices))
    if command not in (
        RpcCommand.GET_ALIGNMENT,
        RpcCommand.GET_MAX_SIZE,
        RpcCommand.GET_DEVICE_MEMORY,
        RpcCommand.GET_ALLOC_SIZE,
    ):
        return None
    (index,) = U32.unpack_from(body)
    if index >= len(devices):
        raise RpcError(f"device index {index} is out of range for {len(devices)} devices")
    device = devices[index]
    if command == RpcCommand.GET_ALLOC_SIZE:
        # A CPU needs exactly a tensor's own size, and the engine raises any smaller value to that size.
        return U64.pack(0) if device.is_cpu else None
    if command == RpcCommand.GET_DEVICE_MEMORY:
        return U64_PAIR.pack(device.free_bytes, device.total_bytes)
    return U64.pack(device.alignment if command == RpcCommand.GET_ALIGNMENT else device.max_size)


class RpcServerConnection:
    """An RPC client that batches a step's requests into one write. Use it only in its poller's thread.

    Clients that have the same `lock` share a socket. Each has it from its first write until it calls `release`.
    """

    def __init__(self, sock: socket.socket, poller: Poller, lock: ServerLock | None = None) -> None:
        self.poller = poller
        self._lock, self._has_lock = lock, lock is None
        self._socket = BufferedSocket(sock, poller, read_ahead_bytes=0 if lock else _FLUSH_BYTES)
        self.clients = [self]
        """This client, and those that `share_socket` has opened."""
        self.has_interrupted_client = False
        """Whether one of the latter has ended during a request, which leaves the connection unusable."""
        self._pending: list[BytesLike] = []
        self._pending_bytes = 0
        self._graphs: deque[tuple[int, ComputeGraph]] = deque()
        """The graphs that the server may still be computing, each with the number of bytes sent before it."""
        self.is_waiting = False
        """Whether a write to the server or a read from it is in progress. It stays true if the server disconnects."""
        self.completed_wait_count = 0
        """The number of such waits that have completed."""
        self.sent_bytes = 0
        self.lock_wait_seconds = 0.0
        """The time for which `acquire` has waited for other clients, since the proxy last reset it."""

    @contextlib.contextmanager
    def share_socket(self, lock: ServerLock) -> Iterator[RpcServerConnection]:
        """Yield another client for a new thread. This one must no longer be used."""
        with Poller() as poller:
            self.clients.append(client := RpcServerConnection(self._socket.socket, poller, lock))
            try:
                yield client
            finally:
                self.clients.remove(client)
                self.has_interrupted_client |= client.is_waiting
                if not client.is_waiting:
                    lock.release(poller)

    @property
    def is_shared(self) -> bool:
        return self._lock is not None

    def acquire(self, *, is_prefill: bool = False) -> None:
        if self._lock and not self._has_lock:
            start_time = time.perf_counter()
            self._lock.acquire(self.poller, is_prefill=is_prefill)
            self.lock_wait_seconds += time.perf_counter() - start_time
            self._has_lock = True
            self._socket.set_read_ahead(_FLUSH_BYTES)

    def release(self) -> None:
        """Send the queued frames and let other clients use the socket. Frames that never had the lock stay queued."""
        if self._has_lock:
            self.flush()
            if self._lock:
                self._socket.set_read_ahead(0)
                self._has_lock = False
                self._lock.release(self.poller)

    def send_frames(self, frames: BytesLike) -> None:
        """Queue serialized frames. One frame may be divided among several calls."""
        if len(frames) > _FLUSH_BYTES:  # a large buffer is sent separately, so that joining does not copy it
            self.flush()
        self._pending.append(frames)
        self._pending_bytes += len(frames)
        if self._pending_bytes > _FLUSH_BYTES:
            self.flush()

    def send_command(self, command: int, body: bytes, data: BytesLike = b"") -> None:
        self.send_frames(wire.REQUEST_HEADER.pack(command, len(body) + len(data)) + body)
        if data:
            self.send_frames(data)

    def set_rows(
        self, tensor: bytes, offset: int, width: int, stride: int, data: BytesLike, filled_bytes: int = 0
    ) -> None:
        """Write `data` to the rows that start at `offset`, after the `filled_bytes` that they already hold."""
        remaining = memoryview(data)
        while remaining:
            row, column = divmod(filled_bytes, width)
            position, row_count = offset + row * stride + column, len(remaining) // width
            if stride != width and not column and row_count > 1:
                size = row_count * width
                self.send_command(
                    RpcCommand.SET_TENSOR_2D,
                    tensor[: TENSOR.size] + ROWS.pack(position, width, row_count, stride),
                    remaining[:size],
                )
            else:
                size = len(remaining) if stride == width else width - column
                self.send_command(RpcCommand.SET_TENSOR, wire.pack_set_header(tensor, position), remaining[:size])
            remaining, filled_bytes = remaining[size:], filled_bytes + size

    def compute_graph(self, graph: ComputeGraph, server_id: int, *, is_cached: bool) -> None:
        """Queue `graph` for computation under `server_id`. If `is_cached`, send only the ID."""
        while self._graphs and self._graphs[0][0] < self.sent_bytes - _MAX_IN_FLIGHT_BYTES:
            self._graphs.popleft()
        self._graphs.append((self.sent_bytes, graph))
        header = DEVICE_AND_U64.pack(graph.device, server_id)
        if is_cached:
            self.send_command(RpcCommand.GRAPH_RECOMPUTE, header)
        else:
            self.send_command(RpcCommand.GRAPH_COMPUTE, header + graph.body[len(header) :])

    def fetch_tensor(self, command: int, body: bytes) -> bytearray:
        """Read a tensor's data. The server first completes all pending graphs."""
        data = self._call_command(command, body)
        self._graphs.clear()
        return data

    def get_pending_graphs(self) -> list[ComputeGraph]:
        """Return the graphs that the server may still be computing. This method is thread-safe."""
        return [graph for _, graph in self._graphs.copy()]

    def flush(self) -> None:
        if pending := self._pending:
            self.acquire()
            self.is_waiting = True
            self._socket.send(b"".join(pending) if len(pending) > 1 else pending[0])
            self.is_waiting = False
            self.completed_wait_count += 1
            self.sent_bytes += self._pending_bytes
            self._pending, self._pending_bytes = [], 0

    def call_command(self, command: int, body: bytes = b"") -> bytes:
        return bytes(self._call_command(command, body))

    def _call_command(self, command: int, body: bytes) -> bytearray:
        self.send_command(command, body)
        self.flush()
        self.is_waiting = True
        response = self._socket.read_prefixed()
        self.is_waiting = False
        self.completed_wait_count += 1
        return response

    def perform_handshake(self, is_cpu: Sequence[bool]) -> list[RpcDeviceInfo]:
        version = self.call_command(RpcCommand.HELLO, wire.NO_CAPABILITIES)[:3]
        if version[:2] != wire.PROTOCOL_VERSION[:2]:
            raise RpcError(f"ggml-rpc-server speaks protocol {'.'.join(map(str, version))}, not the pinned one")
        device_infos = []
        for index, cpu in enumerate(is_cpu):
            (alignment,) = U64.unpack(self.call_command(RpcCommand.GET_ALIGNMENT, U32.pack(index)))
            (max_size,) = U64.unpack(self.call_command(RpcCommand.GET_MAX_SIZE, U32.pack(index)))
            free, total = U64_PAIR.unpack(self.call_command(RpcCommand.GET_DEVICE_MEMORY, U32.pack(index)))
            device_infos.append(RpcDeviceInfo(alignment, max_size, free, total, cpu))
        return device_infos
