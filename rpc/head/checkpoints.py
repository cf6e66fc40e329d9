"""Keeps context checkpoints on the shard that produced them.

A hybrid or sliding-window model cannot roll back to an earlier token, so its engine saves a conversation's state up to
three times per turn and restores it once. The state is often hundreds of megabytes, and the engine never inspects it.
The shard therefore stores the bytes, and the engine receives handles to them. Every row has a handle, because the
engine may restore rows in different groups than it saved them in.

The engine does not report when it drops a checkpoint. When a shard's capacity is exhausted, the engine's memory is
searched for handles, and checkpoints without any are freed. If that is not enough, the state crosses the network.
"""

import functools
import re
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rpc.head.engine_socket import EngineSocket
from rpc.protocol import wire
from rpc.protocol.operations import CHECKPOINT_ROWS, ProxyOp
from rpc.protocol.paged import get_restore_id
from rpc.protocol.wire import CHUNK_BYTES, ROWS, TENSOR, U64, U64_PAIR, RpcCommand, RpcError

CHECKPOINT_HANDLE = struct.Struct("<16sIIQ")
"""The proxy's secret, a checkpoint ID, a part index and a row index."""
MAX_SHARD_COUNT = 16
"""A checkpoint ID, modulo this number, is the index of the shard that has the checkpoint."""
_MIN_ROW_BYTES = 3 * CHECKPOINT_HANDLE.size
_MAX_ROW_BYTES = 64 << 10  # the widest row of a KV cache, summed over all ranks
_MIN_SEARCH_STEP_BYTES = 64 << 10

MemorySearch = Callable[[int, int], Iterator[bytes]]
"""A function that yields `size` bytes at every `step` bytes of the engine's memory, or raises OSError."""
EnqueueOperation = Callable[[int, bytes], None]


class TensorRegion(NamedTuple):
    """`row_count` rows of `width` bytes in a tensor, `stride` bytes apart."""

    offset: int
    width: int
    row_count: int
    stride: int

    @classmethod
    def from_contiguous(cls, tensor: bytes, offset: int, size: int) -> TensorRegion | None:
        """Return the region of a GET_TENSOR or SET_TENSOR, or None unless it is whole rows or part of one row."""
        width = min(size, wire.get_row_bytes(tensor))
        return cls(offset, width, size // width, width) if width and not size % width else None


@functools.lru_cache(maxsize=16)
def _compile_handle_pattern(secret: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"%b(.{8}).{8}(?:%b\1.{8})*+" % ((re.escape(secret),) * 2), re.DOTALL)


def find_checkpoint_parts(data: bytes, secret: bytes) -> Iterator[tuple[int, int]]:
    """Yield the checkpoint ID and part index of each run of handles in `data`. A row can hold thousands of handles."""
    for match in _compile_handle_pattern(secret).finditer(data):
        yield CHECKPOINT_HANDLE.unpack_from(data, match.start())[1:3]


@dataclass
class _CheckpointRecord:
    row_widths: list[int] = field(default_factory=list)
    """The row width of each part, in bytes."""
    size_bytes: int = 0
    span_bytes: int = 0
    """The length of the checkpoint's largest contiguous part in the engine's memory, which bounds the search step."""
    sample_bytes: int = _MIN_ROW_BYTES
    """The number of bytes that a search must read at each step to be sure of finding a handle."""


class CheckpointTracker:
    """The head's record of the checkpoints that one shard stores."""

    def __init__(
        self,
        secret: bytes,
        shard_index: int,
        tensors: Collection[bytes],
        capacity_bytes: int,
        enqueue: EnqueueOperation,
        search_memory: MemorySearch,
    ) -> None:
        """Track up to `capacity_bytes` of the named `tensors`. `enqueue` queues an operation for the shard."""
        self._tensors = tensors
        self._secret, self._capacity_bytes = secret, capacity_bytes
        self._enqueue, self._search_memory = enqueue, search_memory
        self._records: dict[int, _CheckpointRecord] = {}
        self._current_id = shard_index
        self._used_bytes = self._last_search_id = 0
        self._saved_names: list[bytes] = []
        self.restore_nonce = secret
        """The value that takes the secret's place in the handles of the latest snapshot to be restored."""

    def is_state_tensor(self, tensor: bytes) -> bool:
        """Return whether `tensor` is a tracked cache, or the 2D view through which the engine saves one.

        The views that graphs compute on have more dimensions.
        """
        name = wire.get_tensor_name(tensor)
        return name in self._tensors or (
            name.removesuffix(b" (view)") in self._tensors and wire.get_tensor_shape(tensor)[2] == 1
        )

    def save_state(self, command: int, body: bytes) -> bytes | None:
        """Return handles as the response to a GET_TENSOR or GET_TENSOR_2D, or None if the real data is needed."""
        if not self.is_state_tensor(body):
            return None
        name = wire.get_tensor_name(body)
        if command == RpcCommand.GET_TENSOR:
            region = TensorRegion.from_contiguous(body, *U64_PAIR.unpack_from(body, TENSOR.size))
        else:
            region = TensorRegion(*ROWS.unpack_from(body, TENSOR.size))
        if not self._saved_names or name in self._saved_names[:-1]:  # a checkpoint visits each tensor once
            self._current_id, self._saved_names = self._current_id + MAX_SHARD_COUNT, []
        if self._saved_names[-1:] != [name]:
            self._saved_names.append(name)
        if region is None or region.width < _MIN_ROW_BYTES:
            return None
        if not self._ensure_capacity(size := region.width * region.row_count):
            return None
        checkpoint = self._records.setdefault(self._current_id, _CheckpointRecord())
        part = len(checkpoint.row_widths)
        checkpoint.row_widths.append(region.width)
        checkpoint.size_bytes, checkpoint.span_bytes = checkpoint.size_bytes + size, max(checkpoint.span_bytes, size)
        if command == RpcCommand.GET_TENSOR_2D:  # the other ranks' parts of each row lie in between
            checkpoint.sample_bytes = _MAX_ROW_BYTES
        self._used_bytes += size
        self._enqueue(ProxyOp.SAVE_CHECKPOINT, U64_PAIR.pack(self._current_id, part) + bytes([command]) + body)
        repeat_count, padding_bytes = divmod(region.width, CHECKPOINT_HANDLE.size)
        handles = (CHECKPOINT_HANDLE.pack(self._secret, self._current_id, part, row) for row in range(region.row_count))
        return b"".join([handle * repeat_count + bytes(padding_bytes) for handle in handles])

    def end_checkpoint(self) -> None:
        """End the current checkpoint, so that the next saved tensor starts a new one."""
        self._saved_names = []

    def restore_state(self, tensor: bytes, region: TensorRegion, engine: EngineSocket) -> None:
        """Read the data of a SET_TENSOR or SET_TENSOR_2D from `engine`. Each row holds handles or literal data."""
        row = 0
        while row < region.row_count:
            offset, row_count = region.offset + row * region.stride, 1
            engine.fill_buffer(min(region.width, CHECKPOINT_HANDLE.size))
            if region.width < _MIN_ROW_BYTES or not engine.buffer.startswith((self._secret, self.restore_nonce)):
                self._restore_literal_row(tensor, offset, region.width, engine)
            else:
                secret, checkpoint_id, part, first_row = CHECKPOINT_HANDLE.unpack_from(engine.buffer)
                record, is_live = self._records.get(checkpoint_id), secret == self._secret
                if is_live and (record is None or record.row_widths[part : part + 1] != [region.width]):
                    raise RpcError(f"the shard does not have part {part} of checkpoint {checkpoint_id} for {region}")
                engine.skip_bytes(region.width)
                while row + row_count < region.row_count:
                    engine.fill_buffer(CHECKPOINT_HANDLE.size)
                    next_handle = CHECKPOINT_HANDLE.pack(secret, checkpoint_id, part, first_row + row_count)
                    if not engine.buffer.startswith(next_handle):
                        break
                    engine.skip_bytes(region.width)
                    row_count += 1
                header = tensor[: TENSOR.size] + ROWS.pack(offset, region.width, row_count, region.stride)
                source_id = checkpoint_id if is_live else get_restore_id(secret)
                self._enqueue(ProxyOp.RESTORE_CHECKPOINT, header + CHECKPOINT_ROWS.pack(source_id, part, first_row))
            row += row_count

    def _restore_literal_row(self, tensor: bytes, offset: int, size: int, engine: EngineSocket) -> None:
        for position in range(0, size, CHUNK_BYTES):
            if self._secret in (data := engine.read(min(CHUNK_BYTES, size - position))):
                raise RpcError(f"a restored row of {size} bytes contains a misaligned checkpoint handle")
            self._enqueue(RpcCommand.SET_TENSOR, wire.pack_set_header(tensor, offset + position) + data)

    def _ensure_capacity(self, size: int) -> bool:
        if self._used_bytes + size > self._capacity_bytes and self._last_search_id != self._current_id:
            self._last_search_id = self._current_id
            self._free_unreferenced()
        return self._used_bytes + size <= self._capacity_bytes

    def _free_unreferenced(self) -> None:
        """Free the checkpoints that have no handle left in the engine's memory.

        Finding small checkpoints requires reading all of that memory, so they are skipped until they fill a quarter of
        the capacity.
        """
        older = {id: record for id, record in self._records.items() if id != self._current_id}
        sample = max((record.sample_bytes for record in older.values()), default=0)
        min_span = sample + max(sample, _MIN_SEARCH_STEP_BYTES)
        large = {id: record for id, record in older.items() if record.span_bytes >= min_span}
        if sum(record.size_bytes for id, record in older.items() if id not in large) > self._capacity_bytes / 4:
            candidates, step, sample = older, CHUNK_BYTES, CHUNK_BYTES + CHECKPOINT_HANDLE.size
        elif large:
            candidates, step = large, min(record.span_bytes - sample for record in large.values())
        else:
            return
        try:
            samples = self._search_memory(step, sample)
            live_ids = {id for data in samples for id, _ in find_checkpoint_parts(data, self._secret)}
        except OSError:
            return
        for checkpoint_id in candidates.keys() - live_ids:
            self._used_bytes -= self._records.pop(checkpoint_id).size_bytes
            self._enqueue(ProxyOp.FREE_CHECKPOINT, U64.pack(checkpoint_id))
