"""The head's connection to one shard: it batches operations into packets, and reads responses and acknowledgements."""

import math
import socket
import time
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

from rpc.head.engine_timer import EngineTimer
from rpc.head.pipeline_state import PipelineState
from rpc.protocol import operations
from rpc.protocol.operations import ProxyOp
from rpc.protocol.weight_refs import StridedRange
from rpc.protocol.wire import CHUNK_BYTES, MAX_FRAME_BYTES, REQUEST_HEADER, ConnectionClosedError, RpcError
from rpc.transport.buffered_socket import BufferedSocket, BytesLike
from rpc.transport.poller import Poller
from rpc.transport.server_connection import RpcDeviceInfo


class ShardDisconnectedError(RpcError):
    def __init__(self, index: int, report: bytes | None) -> None:
        super().__init__(f"shard {index} disconnected")
        self.index = index
        self.report = report
        """The shard's error report, or None if the connection closed without one."""


@dataclass(eq=False)
class ShardSpec:
    name: str
    shard_socket: socket.socket
    devices: Sequence[RpcDeviceInfo]
    boundary_tensors: frozenset[bytes] = frozenset()
    """The names of the activations that this shard sends directly to the next."""
    alloc_size_cache: MutableMapping[bytes, bytes] = field(default_factory=dict)
    """Responses to GET_ALLOC_SIZE, which the next deployment on the same devices may reuse."""
    slices: Mapping[bytes, Sequence[StridedRange]] = field(default_factory=dict)
    """This shard's byte ranges of each tensor that tensor parallelism partitions."""
    state_tensors: Collection[bytes] = ()
    """The names of the cache tensors whose checkpoints this shard stores."""
    checkpoint_capacity: int = 0
    paged_tensors: Mapping[bytes, bool] = field(default_factory=dict)
    """Whether each of this shard's paged tensors is transposed, by name."""
    accepts_weight_refs: bool = True
    engine_timer: EngineTimer = field(default_factory=EngineTimer)
    """The timer that records the waits for this shard. By default they count as the engine's own work."""
    returns_result: bool = False
    """Whether the engine's read from this shard ends each step."""


class ShardConnection:
    """The connection to shard `index` of `pipeline`. Create, use and close it in the thread of `poller`."""

    def __init__(self, shard: ShardSpec, index: int, pipeline: PipelineState, poller: Poller) -> None:
        self.shard, self.index, self.pipeline, self.poller = shard, index, pipeline, poller
        self.activity = pipeline.activities[index]
        self._encoder = operations.PacketEncoder()
        self._pending: list[BytesLike] = []
        self.pending_bytes = 0
        """The number of bytes that the pending operations will transfer, including those that are not in the packet."""
        self._responses: list[bytes] | None = None
        self._batch_inputs: set[bytes] = set()
        """The names of the large inputs of the current batch."""
        self._socket = BufferedSocket(shard.shard_socket, poller, read_ahead_bytes=2 * MAX_FRAME_BYTES)
        self._on_readable()
        self._socket.on_receive = self._on_readable

    def close(self) -> None:
        """Break the reference cycle with the socket, so that the buffers are freed without the garbage collector."""
        self._socket.on_receive = None

    def enqueue_frames(self, frames: BytesLike, max_pending_bytes: int) -> None:
        """Add serialized frames to the next packet, and send it if more than `max_pending_bytes` are pending."""
        self._pending.append(frames)
        self.pending_bytes += len(frames)
        if self.pending_bytes > max_pending_bytes:
            self.flush_packet()

    def enqueue_operation(self, command: int, body: bytes, indirect_bytes: int = 0) -> None:
        """Add an operation to the next packet. `indirect_bytes` is the data that it transfers in addition to `body`."""
        self._pending += (REQUEST_HEADER.pack(command, len(body)), body)
        self.pending_bytes += len(body) + indirect_bytes
        if self.pending_bytes > CHUNK_BYTES:
            self.flush_packet()

    def flush_packet(self) -> None:
        if self._pending:
            packet, self._pending, self.pending_bytes = self._encoder.encode_packet(b"".join(self._pending)), [], 0
            self._begin_wait()
            try:
                self._socket.send(packet)
            except ConnectionClosedError:
                while True:  # `_on_readable` is about to raise, with the shard's error report
                    self.poller.poll()
            self._end_wait()
            self.activity.packet_count += 1

    def _begin_wait(self) -> None:
        self.activity.blocked_until = math.inf
        self.shard.engine_timer.add_waits(1)

    def _end_wait(self) -> None:
        self.activity.blocked_until = time.monotonic()
        self.shard.engine_timer.add_waits(-1)

    def call_shard(self, command: int, body: bytes) -> bytes:
        """Send the pending operations and this request, and return the shard's response."""
        responses: list[bytes] = []
        self._responses = responses
        self.enqueue_operation(command, body)
        self.flush_packet()
        self._begin_wait()
        while not responses:
            self.poller.poll()
        self._end_wait()
        self._responses = None
        self._batch_inputs.clear()
        return responses[0]

    def apply_backpressure(self, input_name: bytes) -> None:
        """Record a large input, and block the engine if it is further ahead than is needed to keep all shards busy.

        The engine does not wait for a batch that has no output. It would queue a whole prefill at the shards, where the
        prefill could no longer be preempted or cancelled. A repeated `input_name` marks the start of a new batch.
        """
        if input_name in self._batch_inputs:
            self._batch_inputs.clear()
            self.pipeline.add_unacked_batch(self.index)
            self.enqueue_operation(ProxyOp.REQUEST_ACK, b"")
            self.flush_packet()
            # The engine waits only for placeholders, so a connection that returns them also waits for all later shards.
            indices = slice(self.index, None if self.shard.boundary_tensors else self.index + 1)
            max_unacked = 1 if self.shard.slices else max(1, len(self.pipeline.activities) - 1)
            self._begin_wait()
            self.pipeline.wait_for_acks(self.poller, indices, max_unacked)
            self._end_wait()
        self._batch_inputs.add(input_name)

    def _on_readable(self) -> None:
        buffer = self._socket.buffer
        while buffer:
            if buffer.startswith(operations.ACK):
                del buffer[:1]
                self.pipeline.record_ack(self.index)
                continue
            is_error, body = buffer.startswith(operations.ERROR), self._socket.pop_prefixed(1)
            if body is None:
                break
            if is_error:
                raise ShardDisconnectedError(self.index, body)
            if self._responses != []:
                raise RpcError(f"node {self.shard.name} sent an unsolicited response of {len(body)} bytes")
            self._responses.append(body)
        if self._socket.is_closed:
            raise ShardDisconnectedError(self.index, None)
