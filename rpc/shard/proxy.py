"""The RPC proxy beside a ggml-rpc-server. It validates and executes each operation from the head."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import trio

from rpc.load_meter import LoadMeter
from rpc.protocol import operations, wire
from rpc.protocol.operations import WEIGHT_ROWS, ProxyOp
from rpc.protocol.wire import (
    SET_HEADER_BYTES,
    TENSOR,
    U64,
    U64_PAIR,
    ConnectionClosedError,
    RpcCommand,
    RpcError,
)
from rpc.shard.buffers import BufferRegistry, EngineBuffers
from rpc.shard.graph_runner import GraphRunner, GraphSchedule
from rpc.shard.operation_queue import OperationQueue
from rpc.shard.peers import PeerDisconnectedError, ShardPeerGroup
from rpc.shard.state import ShardState
from rpc.shard.step_times import MIN_PREFILL_TOKENS, StepTimes
from rpc.shard.weight_loader import WeightLoader, WeightProvider
from rpc.transport.buffered_socket import BufferedSocket, BytesLike
from rpc.transport.server_connection import RpcServerConnection

if TYPE_CHECKING:
    from rpc.shard.allreduce import AllReduce

_MAX_DECODE_INPUT_BYTES = 1 << 18
_MAX_PACKET_BYTES = wire.MAX_FRAME_BYTES + U64.size


@dataclass
class ShardStats:
    weight_bytes: int = 0
    step_times: StepTimes = field(default_factory=StepTimes)
    load_meter: LoadMeter = field(default_factory=LoadMeter)
    forwarded_count: int = 0
    """The number of tensors sent directly to other shards."""
    checkpoint_bytes: int = 0
    """The total size of the checkpoints that the proxy stores."""

    def add_checkpoint_bytes(self, size: int) -> None:
        self.checkpoint_bytes += size


@dataclass
class ShardContext:
    """What the proxies of all engines on one shard share."""

    stats: ShardStats = field(default_factory=ShardStats)
    buffers: BufferRegistry = field(default_factory=BufferRegistry)
    weights: WeightProvider | None = None
    """Its methods run on the event loop."""
    schedule: GraphSchedule = field(default_factory=GraphSchedule)


class _HeadDisconnectedError(Exception):
    """The head closed its connection, which is the normal way to stop a shard."""


def pack_error_frame(report: bytes) -> bytes:
    """Return a frame that replaces a response, and reports to the head why the shard is stopping."""
    return operations.ERROR + wire.add_length_prefix(report)


async def run_shard_proxy(
    head_socket: socket.socket,
    server: RpcServerConnection,
    context: ShardContext,
    peers: ShardPeerGroup | None = None,
    state: ShardState | None = None,
    engine_index: int = 0,
    on_disconnect: Callable[[], None] = lambda: None,
) -> None:
    """Execute one engine's operations in the thread of `server.poller`, until the head closes `head_socket`.

    A request to a shared server cannot be abandoned, so this may return much later than `on_disconnect` is called.
    """
    weight_loader = WeightLoader(context.weights, server.poller)
    peer_group = peers or ShardPeerGroup(0, 1, None, server.poller)
    shard_state = state or ShardState(server, context.stats.add_checkpoint_bytes)

    def process_operations() -> None:
        proxy = _ShardProxy(head_socket, server, context, weight_loader, peer_group, shard_state, engine_index)
        with contextlib.closing(proxy), contextlib.suppress(_HeadDisconnectedError):
            proxy.process_operations(on_disconnect)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(weight_loader.run)
        await server.poller.run(process_operations)
        nursery.cancel_scope.cancel()


class _ShardProxy:
    """The state of a shard proxy's thread: one engine's queued operations, buffers and cached graphs."""

    def __init__(
        self,
        head_socket: socket.socket,
        server: RpcServerConnection,
        context: ShardContext,
        weight_loader: WeightLoader,
        peers: ShardPeerGroup,
        state: ShardState,
        engine_index: int,
    ) -> None:
        self._server, self._poller = server, server.poller
        self._head = BufferedSocket(head_socket, server.poller, _MAX_PACKET_BYTES)
        self._weight_loader, self._peers, self._stats, self._state = weight_loader, peers, context.stats, state
        self._buffers = EngineBuffers(context.buffers, server)
        self._graphs = GraphRunner(server, context.buffers, context.schedule, engine_index)
        self._queue = OperationQueue()
        self._decoder = operations.PacketDecoder()
        self._compute_start_time = self._step_seconds = 0.0
        self._step_bytes = 0

    def close(self) -> None:
        """Free the checkpoints, and break the reference cycle with the socket, so that no memory waits for the GC."""
        self._stats.load_meter.set_busy(self, is_busy=False)
        self._state.close()
        self._head.on_receive = None

    def _build_handlers(self) -> dict[int, Callable[[bytes], BytesLike | None]]:
        """Return the handler of each command. To store this table on `self` would create a reference cycle."""
        writes = (RpcCommand.BUFFER_CLEAR, RpcCommand.INIT_TENSOR, RpcCommand.MEMSET_TENSOR, RpcCommand.SET_TENSOR_2D)
        return {
            **{command: functools.partial(self._server.send_command, command) for command in writes},
            RpcCommand.GET_TENSOR: functools.partial(self._fetch_step_result, RpcCommand.GET_TENSOR),
            RpcCommand.GET_TENSOR_2D: functools.partial(self._fetch_step_result, RpcCommand.GET_TENSOR_2D),
            ProxyOp.SMALL_SETS: self._begin_step,
            ProxyOp.SEND_ACTIVATION: self._send_activation,
            ProxyOp.RECV_ACTIVATION: self._receive_activation,
            ProxyOp.SET_COMPRESSED: self._set_compressed,
            ProxyOp.SET_WEIGHTS: self._set_weights,
            ProxyOp.COPY: self._copy_tensor,
            ProxyOp.SAVE_CHECKPOINT: self._state.save_checkpoint,
            ProxyOp.RESTORE_CHECKPOINT: self._state.restore_checkpoint,
            ProxyOp.FREE_CHECKPOINT: self._state.free_checkpoint,
            ProxyOp.RESTORE_ROWS: self._state.restore_rows,
            ProxyOp.REQUEST_ACK: self._send_ack,
            RpcCommand.SET_TENSOR: self._set_uncompressed,
            RpcCommand.GRAPH_COMPUTE: self._compute_graph,
            RpcCommand.GRAPH_RECOMPUTE: self._recompute_graph,
            RpcCommand.COMM_ALLREDUCE: self._reduce_tensor,
            RpcCommand.ALLOC_BUFFER: self._allocate_buffer,
            RpcCommand.FREE_BUFFER: self._buffers.free_buffer,
        }

    def process_operations(self, on_disconnect: Callable[[], None]) -> None:
        """Execute queued operations until the head disconnects, which raises _HeadDisconnectedError."""
        self._head.on_receive = functools.partial(self._on_readable, on_disconnect)
        try:
            self._head.on_receive()
            self._execute_queue()
        except _HeadDisconnectedError, PeerDisconnectedError:
            if self._server.is_shared:  # the server goes on serving other engines
                self._head.on_receive = None
                self._buffers.free_all()
                self._server.flush()
                self._server.release()
            raise

    def _execute_queue(self) -> None:
        queue, handlers, pending_reads = self._queue, self._build_handlers(), self._state.pending_reads
        server, head = self._server, self._head
        while not head.is_closed:
            if pending_reads:
                pending_reads.popleft()()
            if not queue:
                self._prepare_to_wait()
                server.flush()
                server.release()
                while not (queue or pending_reads or head.is_closed):
                    self._poller.poll()
                continue
            was_full, (command, body) = queue.is_full, queue.pop()
            if was_full and not queue.is_full:
                head.set_read_ahead(_MAX_PACKET_BYTES)
            response = handlers[command](body) if command in handlers else server.call_command(command, body)
            if response is not None:
                self._send_to_head(b"".join((operations.RESPONSE, U64.pack(len(response)), response)))
        raise _HeadDisconnectedError

    def _send_to_head(self, message: bytes) -> None:
        self._server.release()
        try:
            self._head.send(message)
        except ConnectionClosedError:
            raise _HeadDisconnectedError from None

    def _send_ack(self, _body: bytes) -> None:
        if self._server.get_pending_graphs():
            self._server.call_command(RpcCommand.DEVICE_COUNT)  # the server responds in order
        self._send_to_head(operations.ACK)

    def _on_readable(self, on_disconnect: Callable[[], None]) -> None:
        """Decode and queue packets ahead of execution, so that missing weights are prefetched early."""
        while (packet := self._head.pop_prefixed()) is not None:
            decoded = self._decoder.decode_packet(packet)
            weights = [body for command, body in decoded if command == ProxyOp.SET_WEIGHTS]
            if weights and self._buffers.is_loader:
                self._weight_loader.schedule_prefetch(weights)
            for command, body in decoded:
                self._queue.push(command, body)
        if self._head.is_closed:
            self._poller.call_soon(on_disconnect)
            if not (self._server.is_shared and self._server.is_waiting):
                raise _HeadDisconnectedError
        if self._queue.is_full:
            self._head.set_read_ahead(0)

    def _begin_step(self, frames: bytes) -> None:
        if self._step_seconds:  # with tensor parallelism, the engine reads no result from most ranks
            self._record_step()
        self._server.send_frames(frames)

    def _record_step(self) -> None:
        if self._step_seconds:  # a rank's graphs are parts of layers, so only its inputs show that it is a prefill
            is_large = self._step_bytes >= _MAX_DECODE_INPUT_BYTES
            token_count = self._graphs.token_count or is_large * MIN_PREFILL_TOKENS
            self._stats.step_times.record_step(token_count, self._step_seconds)
            if token_count < MIN_PREFILL_TOKENS:
                self._stats.load_meter.shard_steps.append((self._step_seconds, self._server.lock_wait_seconds))
        self._compute_start_time = self._step_seconds = self._step_bytes = self._server.lock_wait_seconds = 0

    def _prepare_to_wait(self) -> None:
        """Stop the timers before a wait for input, which is not the server's time.

        The engine reads nothing from the last stage between prefill batches, so only this shows when one has ended. A
        rank, which has `_step_seconds` from its all-reduces, needs no such read.
        """
        if self._compute_start_time and not self._step_seconds and self._graphs.token_count >= MIN_PREFILL_TOKENS:
            self._graphs.wait_for_device()
            self._stop_compute()
            self._record_step()
        self._stats.load_meter.set_busy(self, is_busy=False)

    def _set_tensor(self, header: bytes, data: BytesLike) -> None:
        self._step_bytes = max(self._step_bytes, len(data))
        self._server.send_command(RpcCommand.SET_TENSOR, header, data)

    def _set_uncompressed(self, body: bytes) -> None:
        self._set_tensor(body[:SET_HEADER_BYTES], memoryview(body)[SET_HEADER_BYTES:])

    def _set_compressed(self, body: bytes) -> None:
        self._set_tensor(body[:SET_HEADER_BYTES], operations.decompress_chunk(body[SET_HEADER_BYTES:]))

    def _set_weights(self, body: bytes) -> None:
        self._buffers.record_weights(body)
        if not self._buffers.is_loader:
            return
        self._server.flush()
        data = self._weight_loader.read_next_chunk()
        offset, width, stride, filled_bytes = WEIGHT_ROWS.unpack_from(body, TENSOR.size)
        self._server.set_rows(body, offset, max(1, width), stride, data, filled_bytes)
        self._stats.weight_bytes += len(data)

    def _compute_graph(self, body: bytes) -> None:
        if self._buffers.is_loader:
            self._weight_loader.finish_loading()
            self._buffers.finish_loading()
        self._start_compute()
        self._graphs.compute_graph(body)

    def _recompute_graph(self, body: bytes) -> None:
        self._start_compute()
        self._graphs.recompute_graph(body)

    def _start_compute(self) -> None:
        self._server.acquire()
        self._compute_start_time = self._compute_start_time or time.perf_counter()
        self._stats.load_meter.set_busy(self, is_busy=True)

    def _stop_compute(self) -> None:
        if self._compute_start_time:
            self._step_seconds += time.perf_counter() - self._compute_start_time - self._graphs.waited_seconds
            self._compute_start_time = self._graphs.waited_seconds = 0
        self._stats.load_meter.set_busy(self, is_busy=False)

    def _fetch_tensor(self, command: int, body: bytes) -> bytearray:
        self._stats.load_meter.set_busy(self, is_busy=True)  # the proxy may have waited for input since the graph
        data = self._server.fetch_tensor(command, body)
        self._stop_compute()
        return data

    def _fetch_step_result(self, command: int, body: bytes) -> bytearray:
        data = self._fetch_tensor(command, body)
        self._record_step()
        return data

    def _send_activation(self, body: bytes) -> None:
        data = self._fetch_step_result(RpcCommand.GET_TENSOR, body)
        self._server.release()
        prefix = U64.pack(len(data))
        for part in (prefix, data) if len(data) > _MAX_DECODE_INPUT_BYTES else (prefix + data,):
            self._peers.next_peer.send_later(part)
        self._stats.forwarded_count += 1

    def _receive_activation(self, body: bytes) -> None:
        self._prepare_to_wait()
        self._server.release()
        previous_peer, (expected_size,) = self._peers.previous_peer, U64.unpack_from(body, SET_HEADER_BYTES)
        (size,) = U64.unpack(previous_peer.read(U64.size))
        if size != expected_size:
            raise RpcError(f"activation from the previous shard has {size} bytes; expected {expected_size}")
        self._set_tensor(body[:SET_HEADER_BYTES], previous_peer.read(size))

    @functools.cached_property
    def _all_reduce(self) -> AllReduce:
        from rpc.shard.allreduce import AllReduce  # numpy is large, and only a tensor split needs it

        return AllReduce(self._peers.connect_all())

    def _reduce_tensor(self, body: bytes) -> None:
        get_body, header = _pack_whole_tensor_requests(body[4:])
        self._set_tensor(header, self._all_reduce.reduce_sum(self._fetch_tensor(RpcCommand.GET_TENSOR, get_body)))
        self._stats.forwarded_count += 1

    def _copy_tensor(self, body: bytes) -> None:
        """Copy a tensor on the server, or through this proxy if the two devices cannot copy directly."""
        if self._server.call_command(RpcCommand.COPY_TENSOR, body) == b"\0":
            data = self._server.call_command(RpcCommand.GET_TENSOR, _pack_whole_tensor_requests(body[: TENSOR.size])[0])
            self._server.send_command(RpcCommand.SET_TENSOR, wire.pack_set_header(body[TENSOR.size :], 0), data)

    def _allocate_buffer(self, body: bytes) -> bytes:
        response = self._buffers.allocate_buffer(body)
        self._queue.unwritten_buffers.add(response[:8])  # the engine does not have this pointer yet
        return response


@functools.lru_cache(maxsize=1024)
def _pack_whole_tensor_requests(tensor: bytes) -> tuple[bytes, bytes]:
    """Return the GET_TENSOR body and the SET_TENSOR header that cover all of `tensor`."""
    return tensor + U64_PAIR.pack(0, wire.get_unquantized_bytes(tensor) or 0), wire.pack_set_header(tensor, 0)
