"""A shard's conversation state: the checkpoints that it holds, and the access to its caches that snapshots need."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import trio

from rpc.protocol import wire
from rpc.protocol.operations import CHECKPOINT_ROWS
from rpc.protocol.paged import CELL_RUN, MIN_RESTORE_ID, RESTORE_HEADER, PagedTensor
from rpc.protocol.wire import ROWS, TENSOR, U64, U64_PAIR, RpcCommand, RpcError
from rpc.transport.buffered_socket import BytesLike
from rpc.transport.server_connection import RpcServerConnection

_POLL_SECONDS = 0.01
_WRITE_BYTES = 1 << 19  # the server copies a write through a buffer, which should stay in the CPU's cache


@dataclass
class PendingRestore:
    """The data with which a shard fills a slot, once the engine has chosen the cells."""

    id: int
    rows: trio.MemoryReceiveChannel[memoryview]
    """The rows of each paged tensor in turn, in views that are valid until the next is received. None spans two
    tensors. Closing the channel abandons the restore."""
    checkpoint_parts: Mapping[int, bytes]
    remaining_bytes: int
    is_complete: trio.Event = field(default_factory=trio.Event)

    async def receive_rows(self) -> memoryview:
        with contextlib.suppress(trio.EndOfChannel, trio.ClosedResourceError):
            return await self.rows.receive()
        return memoryview(b"")


class ShardState:
    """Call the async methods and `expect_restore` on the event loop, and the others in the proxy's thread."""

    def __init__(self, server: RpcServerConnection, add_checkpoint_bytes: Callable[[int], None]) -> None:
        self._server, self._poller, self._add_checkpoint_bytes = server, server.poller, add_checkpoint_bytes
        self._checkpoints: defaultdict[int, dict[int, bytearray]] = defaultdict(dict)
        self._latest_part = (0, 0)
        """The checkpoint ID and the part index that were saved last."""
        self._restore: PendingRestore | None = None
        self.pending_reads: deque[Callable[[], None]] = deque()
        """Reads that the proxy must run between two operations. The rows that they read are not changing."""

    def close(self) -> None:
        self._add_checkpoint_bytes(-sum(len(data) for parts in self._checkpoints.values() for data in parts.values()))
        self._checkpoints.clear()

    def save_checkpoint(self, body: bytes) -> None:
        checkpoint_id, part = U64_PAIR.unpack_from(body)
        command, body = body[U64_PAIR.size], body[U64_PAIR.size + 1 :]
        if command not in (RpcCommand.GET_TENSOR, RpcCommand.GET_TENSOR_2D):
            raise RpcError(f"SAVE_CHECKPOINT has RPC command {command}; expected GET_TENSOR or GET_TENSOR_2D")
        wire.validate_request(command, len(body))
        self._checkpoints[checkpoint_id][part] = data = self._server.fetch_tensor(command, body)
        self._latest_part = checkpoint_id, part
        self._add_checkpoint_bytes(len(data))

    def restore_checkpoint(self, body: bytes) -> None:
        offset, width, row_count, stride = ROWS.unpack_from(body, TENSOR.size)
        checkpoint_id, part, first_row = CHECKPOINT_ROWS.unpack_from(body, TENSOR.size + ROWS.size)
        restore = self._get_restore(checkpoint_id)
        parts = restore.checkpoint_parts if restore else self._checkpoints.get(checkpoint_id, {})
        data = memoryview(parts.get(part, b""))[first_row * width : (first_row + row_count) * width]
        if data and len(data) == row_count * width:
            self._server.set_rows(body, offset, width, stride, data)
            if restore:
                self._record_restored(restore, len(data))
        elif checkpoint_id < MIN_RESTORE_ID:  # the head erases a slot whose restore is incomplete
            raise RpcError(f"part {part} of checkpoint {checkpoint_id} has no {row_count} rows at index {first_row}")

    def free_checkpoint(self, body: bytes) -> None:
        self._add_checkpoint_bytes(-sum(map(len, self._checkpoints.pop(U64.unpack(body)[0], {}).values())))

    def restore_rows(self, body: bytes) -> None:
        from rpc.shard.paged_rows import write_rows  # numpy is large, and only snapshots and tensor splits need it

        restore_id, is_transposed = RESTORE_HEADER.unpack_from(body, TENSOR.size)
        if not (restore := self._get_restore(restore_id)):
            return
        tensor, batch = PagedTensor(body[: TENSOR.size], is_transposed), memoryview(b"")
        row_bytes = tensor.row_bytes
        for cell, remaining_count in CELL_RUN.iter_unpack(body[TENSOR.size + RESTORE_HEADER.size :]):
            while remaining_count:
                if not batch:
                    self._server.release()  # other engines must not wait for the disk
                    batch = self._poller.call_async(restore.receive_rows)
                if not batch or len(batch) % row_bytes:
                    return
                size = min(remaining_count, max(1, _WRITE_BYTES // row_bytes)) * row_bytes
                rows, batch = batch[:size], batch[size:]
                write_rows(self._server, tensor, cell, rows)
                self._record_restored(restore, len(rows))
                cell, remaining_count = cell + len(rows) // row_bytes, remaining_count - len(rows) // row_bytes
                if not batch:
                    self._server.flush()  # a queued frame must not refer to a buffer that is about to be reused

    def _get_restore(self, restore_id: int) -> PendingRestore | None:
        restore = self._restore
        return restore if restore and restore.id == restore_id else None

    def _record_restored(self, restore: PendingRestore, size: int) -> None:
        restore.remaining_bytes -= size
        if not restore.remaining_bytes:
            self._poller.call_soon(restore.is_complete.set)

    @contextlib.contextmanager
    def expect_restore(self, restore: PendingRestore) -> Iterator[None]:
        """Accept the operations of `restore` during the block. Those of any other restore are ignored."""
        self._restore = restore
        if not restore.remaining_bytes:
            restore.is_complete.set()
        try:
            yield
        finally:
            if self._restore is restore:
                self._restore = None

    async def read_rows(self, tensors: Sequence[PagedTensor], cell_groups: Sequence[bytes]) -> list[list[BytesLike]]:
        """Return the rows of each of `tensors`, for each array of 32-bit cell indices in `cell_groups`."""
        from rpc.shard.paged_rows import read_rows

        results: list[list[BytesLike]] = []
        is_done = trio.Event()

        def read_groups() -> None:
            results.extend(read_rows(self._server, tensors, cells) if cells else [] for cells in cell_groups)
            self._poller.call_soon(is_done.set)

        self.pending_reads.append(read_groups)
        self._poller.wake()
        await is_done.wait()
        return results

    async def read_checkpoint(self, checkpoint_id: int, part_indices: Sequence[int]) -> list[BytesLike] | None:
        """Return parts of a checkpoint whose operations the head has sent, or None if it has since been freed."""
        while self._latest_part < (checkpoint_id, max(part_indices)):
            await trio.sleep(_POLL_SECONDS)
        parts = self._checkpoints.get(checkpoint_id, {})
        return [parts[index] for index in part_indices] if parts.keys() >= set(part_indices) else None
