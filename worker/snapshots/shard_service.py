"""A shard's part in snapshots: it stores and restores its own layers' state when its head asks."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Iterable, Sequence

import trio

from p2p.channel import Channel
from p2p.network_errors import STREAM_ERRORS
from rpc.shard.state import PendingRestore, ShardState
from rpc.transport.buffered_socket import BytesLike
from worker.protocol.snapshots import (
    BLOCK_TOKENS,
    MAX_MESSAGE_BYTES,
    CommitRequest,
    FindEntriesRequest,
    FindEntriesResponse,
    LoadEntriesRequest,
    ShardEntry,
    ShardResult,
    StoreEntriesRequest,
    StoreEntriesResponse,
)
from worker.snapshots.store import PendingEntry, SnapshotError, SnapshotStore, StoredEntry

log = logging.getLogger(__name__)

_BATCH_BYTES = 8 << 20  # a decode step waits for at most one batch, which takes a few milliseconds
_DISK_TIMEOUT_SECONDS = 30


class ShardSnapshotService:
    def __init__(self, store: SnapshotStore, state: ShardState, rank: int) -> None:
        self._store, self._state = store, state
        self._suffix = f".{rank}"  # nodes that share a data directory share a store

    async def serve_stream(self, stream: trio.abc.Stream) -> None:
        """Serve the requests of one save, lookup or restore. The head ends it, at any time, by closing `stream`."""
        channel, start_time = Channel(stream, MAX_MESSAGE_BYTES), time.time()
        sender, receiver = trio.open_memory_channel[object](1)

        async def receive_requests() -> None:
            request_types = FindEntriesRequest | StoreEntriesRequest | LoadEntriesRequest | CommitRequest
            with contextlib.suppress(*STREAM_ERRORS):
                while True:
                    await sender.send(await channel.receive(request_types))
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(receive_requests)
            async for request in receiver:
                match request:
                    case FindEntriesRequest(key, names):
                        file_names = [name + self._suffix for name in names]
                        is_present = await trio.to_thread.run_sync(
                            self._store.touch_entries, key, file_names, abandon_on_cancel=True
                        )
                        await channel.send(FindEntriesResponse(is_present, self._store.quota > 0))
                    case StoreEntriesRequest():
                        await self._store_entries(request, channel, receiver, start_time)
                    case LoadEntriesRequest():
                        await channel.send(ShardResult(await self._load_entries(request, channel, receiver)))

    async def _store_entries(
        self,
        request: StoreEntriesRequest,
        channel: Channel,
        requests: trio.MemoryReceiveChannel[object],
        start_time: float,
    ) -> None:
        pending: dict[str, PendingEntry] = {}
        row_bytes = sum(tensor.row_bytes for tensors in request.tensor_groups for tensor in tensors)
        try:
            try:
                batch_size = max(1, _BATCH_BYTES // max(1, row_bytes * BLOCK_TOKENS))
                for entries in itertools.batched(request.entries, batch_size, strict=False):
                    for entry, parts in await self._read_parts(request, entries):
                        arguments = (request.key, entry.name + self._suffix, entry.version, parts, start_time)
                        pending[entry.name] = await trio.to_thread.run_sync(
                            self._store.write_entry, *arguments, abandon_on_cancel=True
                        )
            except SnapshotError as error:
                log.debug("A snapshot was cut short, because %s.", error)
            await channel.send(StoreEntriesResponse(list(pending)))
            if isinstance(await requests.receive(), CommitRequest):
                await trio.to_thread.run_sync(_commit_entries, list(pending.values()), abandon_on_cancel=True)
                pending.clear()
                await channel.send(ShardResult(is_success=True))
        finally:
            if pending:
                trio.lowlevel.start_thread_soon(lambda: _discard_entries(pending.values()), lambda _: None)

    async def _read_parts(
        self, request: StoreEntriesRequest, entries: Sequence[ShardEntry]
    ) -> list[tuple[ShardEntry, list[tuple[str, BytesLike]]]]:
        """Return the named parts of each of `entries`, except those whose checkpoint has been freed."""
        groups = [
            await self._state.read_rows(tensors, [entry.cells[index] for entry in entries])
            for index, tensors in enumerate(request.tensor_groups)
        ]
        results = []
        for position, entry in enumerate(entries):
            rows = (data for group in groups for data in group[position])
            parts = [(f"rows/{index}", data) for index, data in enumerate(rows)]
            if indices := entry.checkpoint_parts:
                if (checkpoint := await self._state.read_checkpoint(entry.checkpoint_id, indices)) is None:
                    continue
                parts += [(f"tail/{index}", data) for index, data in zip(indices, checkpoint, strict=True)]
            results.append((entry, parts))
        return results

    async def _load_entries(
        self, request: LoadEntriesRequest, channel: Channel, requests: trio.MemoryReceiveChannel[object]
    ) -> bool:
        """Report readiness, and feed the proxy until the slot is filled. Return whether every byte was written."""
        try:
            entries, tail = await _read_from_disk(functools.partial(self._open_entries, request))
        except SnapshotError as error:
            await self._handle_damage(request, error)
            return False
        sender, receiver = trio.open_memory_channel[memoryview](0)
        total_bytes = sum(size for entry in entries for size in entry.part_sizes.values())
        restore = PendingRestore(request.restore_id, receiver, tail, total_bytes)
        with self._state.expect_restore(restore), sender:
            await channel.send(ShardResult(is_success=True))
            try:
                batches = _list_row_batches(entries)
                size = max((_sum_part_sizes(*batch) for batch in batches), default=0)
                # The proxy has finished with one buffer by the time that it takes the other.
                for buffer, batch in zip(itertools.cycle([bytearray(size), bytearray(size)]), batches, strict=False):
                    await sender.send(await _read_from_disk(functools.partial(_read_part_of_each, *batch, buffer)))
                await restore.is_complete.wait()
            except SnapshotError as error:
                sender.close()
                await self._handle_damage(request, error)
        await requests.receive()
        return restore.is_complete.is_set()

    async def _handle_damage(self, request: LoadEntriesRequest, error: SnapshotError) -> None:
        log.info("A conversation will be computed again, because %s.", error)
        file_names = [name + self._suffix for name in request.names]
        with contextlib.suppress(SnapshotError):
            await _read_from_disk(functools.partial(self._store.remove_damaged, request.key, file_names))

    def _open_entries(self, request: LoadEntriesRequest) -> tuple[list[StoredEntry], dict[int, bytes]]:
        entries = [self._store.open_entry(request.key, name + self._suffix) for name in request.names]
        if (last := entries[-1]).header != request.last_version:
            raise last.discard("the head has another version of it")
        names = [name for name in last.part_sizes if name.startswith("tail/")]
        return entries, {int(name.removeprefix("tail/")): last.read_part(name) for name in names}


async def _read_from_disk[T](function: functools.partial[T]) -> T:
    with trio.move_on_after(_DISK_TIMEOUT_SECONDS):
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True)
    raise SnapshotError(f"the disk did not respond within {_DISK_TIMEOUT_SECONDS} s")


def _commit_entries(entries: Sequence[PendingEntry]) -> None:
    for entry in entries:
        entry.commit()


def _discard_entries(entries: Iterable[PendingEntry]) -> None:
    for entry in entries:
        entry.discard()


def _list_row_batches(entries: Sequence[StoredEntry]) -> list[tuple[str, tuple[StoredEntry, ...]]]:
    """Return each part name with a batch of the entries that have it, in the order in which the engine restores."""
    return [
        (part, batch)
        for part, size in entries[0].part_sizes.items()
        if part.startswith("rows/")
        for batch in itertools.batched(
            (entry for entry in entries if part in entry.part_sizes), max(1, _BATCH_BYTES // size), strict=False
        )
    ]


def _sum_part_sizes(part: str, entries: Sequence[StoredEntry]) -> int:
    return sum(entry.part_sizes[part] for entry in entries)


def _read_part_of_each(part: str, entries: Sequence[StoredEntry], buffer: bytearray) -> memoryview:
    """Return the concatenated parts, as a view of `buffer`."""
    view, end = memoryview(buffer), 0
    for entry in entries:
        start, end = end, end + entry.part_sizes[part]
        entry.read_part_into(part, view[start:end])
    return view[:end]
