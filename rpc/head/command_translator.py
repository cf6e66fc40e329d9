"""Translates the engine's RPC commands into operations for one shard.

Activations go directly from shard to shard, with no patch to llama.cpp. At a stage boundary, the engine's GET_TENSOR
immediately returns a placeholder, and the shard sends the real data to the next shard. When the engine sets the
placeholder on that shard, the shard waits for the data. The engine must never compute on a placeholder, so no real
tensor data is returned while one is outstanding.
"""

import functools
import math
import re
import time
from collections.abc import Iterator

from rpc.head.checkpoints import CheckpointTracker, MemorySearch, TensorRegion
from rpc.head.engine_socket import EngineSocket
from rpc.head.pipeline_state import ShardActivity
from rpc.head.shard_connection import ShardConnection
from rpc.head.slot_transfer import SlotRestore, SlotSave
from rpc.head.weight_resolver import WeightResolver
from rpc.protocol import operations, wire
from rpc.protocol.ggml import OUTPUT_FLAG
from rpc.protocol.graph import ComputeGraph
from rpc.protocol.operations import ProxyOp
from rpc.protocol.weight_refs import compute_digest
from rpc.protocol.wire import CHUNK_BYTES, REQUEST_HEADER, ROWS, SET_HEADER_BYTES, TENSOR, U64, RpcCommand, RpcError
from rpc.shard.step_times import MIN_PREFILL_TOKENS
from rpc.transport.server_connection import get_static_response

_PREFILL_BYTES = 64 << 10  # more input than this indicates a prefill batch
_MAX_ALLOC_SIZE_ENTRIES = 50_000
_PASSTHROUGH_FRAMES = [
    re.escape(REQUEST_HEADER.pack(command, size)) + b".{%d}" % size
    for command in (RpcCommand.GRAPH_RECOMPUTE, RpcCommand.COMM_ALLREDUCE)
    for size in wire.BODY_SIZES[command]
]
_PASSTHROUGH_PATTERN = re.compile(b"(?:%s)*" % b"|".join(_PASSTHROUGH_FRAMES), re.DOTALL)
"""Frames that are forwarded without parsing. A decode step under tensor parallelism has hundreds of them."""


class CommandTranslator:
    def __init__(
        self, connection: ShardConnection, secret: bytes, resolver: WeightResolver, search_memory: MemorySearch
    ) -> None:
        """Create a translator for `connection`. Placeholders and checkpoint handles start with `secret`."""
        self._connection, self._secret, self._resolver = connection, secret, resolver
        self._shard = shard = connection.shard
        search = functools.partial(_search_while_blocked, search_memory, connection.activity)
        self.checkpoints = CheckpointTracker(
            secret,
            connection.index,
            shard.state_tensors,
            shard.checkpoint_capacity,
            connection.enqueue_operation,
            search,
        )
        self._buffer_bases: dict[bytes, bytes] = {}
        self._has_pending_graph = False
        self.slot_save: SlotSave | None = None
        self.slot_restore: SlotRestore | None = None
        """The transfer in progress, which the event loop sets before it asks the engine to start one."""

    def serve_engine(self, engine: EngineSocket) -> None:
        """Translate requests until `engine` closes, which raises ConnectionClosedError."""
        buffer, secret = engine.buffer, self._secret
        while True:
            engine.fill_buffer(REQUEST_HEADER.size)
            # During a load or a restore, even a small tensor may come from a hole in the engine's sparse file.
            has_holes = self._resolver.tensor_locations or self.slot_restore
            sets_end = 0 if has_holes else wire.skip_small_sets(buffer, 0, stop_pattern=secret)
            if end := _PASSTHROUGH_PATTERN.match(buffer, sets_end).end():  # type: ignore[union-attr]
                self.checkpoints.end_checkpoint()
                self._has_pending_graph |= end > sets_end
                # Send early if other ranks may wait for an all-reduce, or for a prefill batch, which has no GET_TENSOR.
                limit = 0 if end - sets_end > TENSOR.size else _PREFILL_BYTES if end > sets_end else CHUNK_BYTES
                self._connection.enqueue_frames(engine.read(end), limit)
                continue
            command, size = REQUEST_HEADER.unpack(engine.read(REQUEST_HEADER.size))
            wire.validate_request(command, size)
            if command == RpcCommand.SET_TENSOR:
                self._handle_set_tensor(engine, bytes(engine.read(SET_HEADER_BYTES)), size - SET_HEADER_BYTES)
            elif command == RpcCommand.SET_TENSOR_2D:
                header = bytes(engine.read(TENSOR.size + ROWS.size))
                self._handle_set_rows(engine, header, size - len(header))
            else:
                body = bytes(engine.read(size))
                if self.slot_save and self._answer_paged_read(self.slot_save, engine, command, body):
                    continue
                if (response := self._handle_command(command, body)) is not None:
                    engine.send_response(wire.add_length_prefix(response))

    def _answer_paged_read(self, save: SlotSave, engine: EngineSocket, command: int, body: bytes) -> bool:
        if command == RpcCommand.GET_TENSOR:
            offset, size = wire.U64_PAIR.unpack_from(body, TENSOR.size)
            return save.answer_read(body, TensorRegion(offset, size, 1, size), engine, self._connection)
        return command == RpcCommand.GET_TENSOR_2D and save.answer_read(
            body, TensorRegion(*ROWS.unpack_from(body, TENSOR.size)), engine, self._connection
        )

    def _consume_paged_write(self, engine: EngineSocket, header: bytes, region: TensorRegion) -> bool:
        restore = self.slot_restore
        return restore is not None and restore.consume_write(header, region, engine, self._connection)

    def _handle_command(self, command: int, body: bytes) -> bytes | None:
        """Handle any command but the two SET commands. Return its response, or None if it has none."""
        connection = self._connection
        match command:
            case RpcCommand.GET_TENSOR if size := self._get_activation_size(body):
                connection.pipeline.add_placeholder(connection.index + 1, size)
                connection.enqueue_operation(ProxyOp.SEND_ACTIVATION, body)
                connection.flush_packet()
                return self._secret.ljust(size, b"\0")
            case RpcCommand.GET_TENSOR | RpcCommand.GET_TENSOR_2D:
                return self.checkpoints.save_state(command, body) or self._read_result(command, body)
            case RpcCommand.GRAPH_COMPUTE | RpcCommand.GRAPH_RECOMPUTE:
                graph = ComputeGraph(body).prune_ancestors() if command == RpcCommand.GRAPH_COMPUTE else body
                connection.enqueue_operation(command, graph)
                self._has_pending_graph = True
                self.checkpoints.end_checkpoint()
                if connection.pending_bytes > _PREFILL_BYTES:
                    connection.flush_packet()
            case RpcCommand.COPY_TENSOR if wire.get_unquantized_bytes(body):
                connection.enqueue_operation(ProxyOp.COPY, body)
                return b"\1"
            case RpcCommand.COPY_TENSOR:
                return self._read_tensor(command, body)
            case RpcCommand.ALLOC_BUFFER:
                response = connection.call_shard(command, body)  # the shard proxy appends the buffer's base address
                self._buffer_bases[response[:8]] = response[16:]
                return response[:16]
            case RpcCommand.BUFFER_GET_BASE:
                return self._buffer_bases.pop(body, None) or connection.call_shard(command, body)
            case RpcCommand.COMM_INIT:  # the shard proxies perform each all-reduce, so no server needs this
                return b"\1"
            case RpcCommand.COMM_FREE:
                pass
            case _ if (static_response := get_static_response(command, body, self._shard.devices)) is not None:
                return static_response
            case RpcCommand.GET_ALLOC_SIZE:
                return self._get_alloc_size(body)
            case _:
                connection.enqueue_operation(command, body)
        return None

    def _get_activation_size(self, body: bytes) -> int:
        """Return the size of the requested tensor if it is a whole activation that only the next shard needs, or 0."""
        is_boundary = wire.get_tensor_name(body) in self._shard.boundary_tensors
        if not is_boundary or wire.get_tensor_flags(body) & OUTPUT_FLAG:
            return 0
        offset, size = wire.U64_PAIR.unpack_from(body, TENSOR.size)
        return int(size) if offset == 0 and len(self._secret) <= size == wire.get_unquantized_bytes(body) else 0

    def _handle_set_tensor(self, engine: EngineSocket, header: bytes, size: int) -> None:
        name, (offset,) = wire.get_tensor_name(header), U64.unpack_from(header, TENSOR.size + 1)
        if name in self._resolver.tensor_locations:
            return self._send_weight_refs(engine, header, TensorRegion(offset, size, 1, size))
        if self._consume_paged_write(engine, header, TensorRegion(offset, size, 1, size)):
            return None
        if self.checkpoints.is_state_tensor(header) and size:
            region = TensorRegion.from_contiguous(header, offset, size) or TensorRegion(offset, size, 1, size)
            return self.checkpoints.restore_state(header, region, engine)
        if wire.get_tensor_shape(header)[1] >= MIN_PREFILL_TOKENS:  # an activation or a mask has a row per token
            self._shard.engine_timer.is_prefill = True
        if size > _PREFILL_BYTES and not offset:
            self._connection.apply_backpressure(name.rpartition(b"#")[0] or name)  # the suffix is a copy's index
        for position in range(0, size, CHUNK_BYTES):
            data = bytes(engine.read(min(CHUNK_BYTES, size - position)))
            if position == 0 and data.startswith(self._secret):
                engine.skip_bytes(size - len(data))
                return self._receive_activation(header, size)
            chunk_header = wire.pack_set_header(header, offset + position)
            if compressed := operations.compress_chunk(data):
                self._connection.enqueue_operation(ProxyOp.SET_COMPRESSED, chunk_header + compressed, len(data))
            else:
                self._connection.enqueue_operation(RpcCommand.SET_TENSOR, chunk_header + data)

    def _handle_set_rows(self, engine: EngineSocket, header: bytes, size: int) -> None:
        offset, width, row_count, stride = region = TensorRegion(*ROWS.unpack_from(header, TENSOR.size))
        if not size or size != width * row_count:
            raise RpcError(f"SET_TENSOR_2D has {size} bytes of data for {region}")
        if wire.get_tensor_name(header) in self._resolver.tensor_locations:
            return self._send_weight_refs(engine, header, region)
        if self._consume_paged_write(engine, header, region):
            return None
        if self.checkpoints.is_state_tensor(header):
            return self.checkpoints.restore_state(header, region, engine)
        for row in range(0, row_count, max_rows := max(1, CHUNK_BYTES // width)):
            chunk_rows = min(max_rows, row_count - row)
            chunk_header = header[: TENSOR.size] + ROWS.pack(offset + row * stride, width, chunk_rows, stride)
            self._connection.enqueue_operation(RpcCommand.SET_TENSOR_2D, chunk_header + engine.read(width * chunk_rows))

    def _send_weight_refs(self, engine: EngineSocket, tensor: bytes, region: TensorRegion) -> None:
        connection = self._connection
        connection.activity.blocked_until = math.inf
        bodies = connection.poller.call_async(functools.partial(self._resolver.resolve_weights, tensor, region))
        connection.activity.blocked_until = time.monotonic()
        for body in bodies:
            connection.enqueue_operation(ProxyOp.SET_WEIGHTS, body)
        connection.flush_packet()
        engine.skip_bytes(region.width * region.row_count)

    def _receive_activation(self, header: bytes, size: int) -> None:
        if (expected_size := self._connection.pipeline.pop_placeholder(self._connection.index)) != size:
            raise RpcError(f"placeholder for node {self._shard.name} has {size} bytes; expected {expected_size}")
        self._connection.enqueue_operation(ProxyOp.RECV_ACTIVATION, header + U64.pack(size), size)

    def _read_tensor(self, command: int, body: bytes) -> bytes:
        self._connection.pipeline.wait_for_placeholders(self._connection.poller)
        return self._connection.call_shard(command, body)

    def _read_result(self, command: int, body: bytes) -> bytes:
        data = self._read_tensor(command, body)
        if self._has_pending_graph and self._shard.returns_result:
            self._shard.engine_timer.end_step()
        self._has_pending_graph = False
        return data

    def _get_alloc_size(self, body: bytes) -> bytes:
        signatures = (wire.get_tensor_signature(body[offset:]) for offset in range(4, len(body), TENSOR.size))
        key, cache = compute_digest(body[:4] + b"".join(signatures)), self._shard.alloc_size_cache
        if (response := cache.get(key)) is None:
            if len(cache) >= _MAX_ALLOC_SIZE_ENTRIES:
                cache.clear()
            cache[key] = response = self._connection.call_shard(RpcCommand.GET_ALLOC_SIZE, body)
        return response


def _search_while_blocked(search: MemorySearch, activity: ShardActivity, step: int, size: int) -> Iterator[bytes]:
    """Run `search` with the engine marked as blocked, so that its watchdog does not mistake the wait for a hang."""
    activity.blocked_until = math.inf
    try:
        yield from search(step, size)
    finally:
        activity.blocked_until = time.monotonic()
