"""A head's part in snapshots: it serves the coordinator's requests, and directs the engine and the shards."""

import contextlib
import logging
import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from p2p.channel import Channel
from p2p.errors import get_primary_error
from p2p.network_errors import NETWORK_ERRORS, STREAM_ERRORS, describe_network_error
from rpc.protocol.paged import get_restore_id
from worker.protocol.snapshots import (
    MAX_MESSAGE_BYTES,
    CommitRequest,
    EraseRequest,
    LoadEntriesRequest,
    LookupRequest,
    RestoreRequest,
    SaveProgress,
    SaveRequest,
    ShardResult,
    SnapshotConfig,
    SnapshotKey,
    SnapshotResponse,
    StoreEntriesResponse,
)
from worker.snapshots.engine_slots import EngineSlots, SlotChangedError
from worker.snapshots.entries import HEAD_SUFFIX, TOKEN_BYTES
from worker.snapshots.lookup import SnapshotMatch, find_longest_match, find_present
from worker.snapshots.shard_group import ShardGroup, open_shard_group
from worker.snapshots.staging import StagingFile
from worker.snapshots.store import SnapshotError, SnapshotStore
from worker.storage.weights import StreamFactory

if TYPE_CHECKING:
    from worker.snapshots.splitter import PlannedEntry, SlotSplitter

log = logging.getLogger(__name__)

_LOOKUP_TIMEOUT_SECONDS = 10
_BASE_TIMEOUT_SECONDS = 60
_MIN_BYTES_PER_SECOND = 20e6
_MAX_RESTORE_ATTEMPTS = 3  # a node deletes its damaged entries when it finds one, and a shorter prefix may be intact


class HeadSnapshotService:
    def __init__(
        self,
        store: SnapshotStore,
        engine: EngineSlots,
        shard_connectors: Sequence[StreamFactory],
        config: SnapshotConfig,
    ) -> None:
        self._store, self._engine, self._shard_connectors, self._config = store, engine, shard_connectors, config

    async def serve_stream(self, stream: trio.abc.Stream) -> None:
        channel = Channel(stream, MAX_MESSAGE_BYTES)
        response = SnapshotResponse(0)
        match await channel.receive(LookupRequest | RestoreRequest | SaveRequest | EraseRequest):
            case LookupRequest(key, tokens):
                response = SnapshotResponse(await self._look_up_prefix(key, tokens))
            case RestoreRequest() as request:
                async with self._engine.lock:
                    response = SnapshotResponse(await self._restore_or_erase(request))
            case EraseRequest(slot):
                async with self._engine.lock:
                    await self._engine.erase_slot(slot)
            case SaveRequest() as request:
                response = await self._save_until_closed(request, channel)
        await channel.send(response)
        with contextlib.suppress(*STREAM_ERRORS):
            await stream.receive_some()  # closing first could lose the response on a libp2p stream

    def _compute_timeout(self, token_count: int) -> float:
        size = token_count * self._config.token_bytes + self._config.slot_bytes
        return _BASE_TIMEOUT_SECONDS + size / _MIN_BYTES_PER_SECOND

    async def _look_up_prefix(self, key: SnapshotKey, tokens: bytes) -> int:
        try:
            with trio.fail_after(_LOOKUP_TIMEOUT_SECONDS):
                if (await find_longest_match(self._store, ShardGroup([]), key, tokens)).token_count:
                    async with open_shard_group(self._shard_connectors) as shards:
                        return (await find_longest_match(self._store, shards, key, tokens)).token_count
        except* NETWORK_ERRORS as errors:
            log.info("A conversation may be computed again, because %s.", describe_network_error(errors))
        return 0

    async def _restore_or_erase(self, request: RestoreRequest) -> int:
        """Return the number of reusable tokens. Closing the stream does not cancel this, so no slot is left wrong."""
        for _ in range(_MAX_RESTORE_ATTEMPTS):
            token_count: int | None = None
            try:
                with trio.fail_after(self._compute_timeout(len(request.tokens) // TOKEN_BYTES)):
                    token_count = await self._restore_longest(request)
            except* (SnapshotError, *NETWORK_ERRORS) as errors:
                log.info("A conversation will be computed again, because %s.", describe_network_error(errors))
            if not token_count:
                await self._engine.erase_slot(request.slot)
            if token_count is not None:
                return token_count
        return 0

    async def _restore_longest(self, request: RestoreRequest) -> int:
        async with open_shard_group(self._shard_connectors) as shards:
            match = await find_longest_match(self._store, shards, request.key, request.tokens)
            if match.token_count:
                with self._engine.create_file() as file:
                    await self._restore_match(request, match, shards, file)
        return match.token_count

    async def _restore_match(
        self, request: RestoreRequest, match: SnapshotMatch, shards: ShardGroup, file: StagingFile
    ) -> None:
        nonce = secrets.token_bytes(16)

        def write_file() -> int:
            from worker.snapshots.assembler import SlotAssembler  # numpy is large, and many workers never need it

            file_names = [name + HEAD_SUFFIX for name in match.names]
            try:
                entries = [self._store.open_entry(request.key, name) for name in file_names]
                (assembler := SlotAssembler(entries, file, nonce)).write_file()
            except SnapshotError:
                self._store.remove_damaged(request.key, file_names)
                raise
            return assembler.token_count

        async def check_shards() -> None:
            if not all(result.is_success for result in await shards.receive_all(ShardResult)):
                raise SnapshotError("a shard could not read its part of the snapshot")

        async def wait_for_shards() -> None:
            await shards.send_all(CommitRequest())
            await check_shards()

        await shards.send_all(LoadEntriesRequest(request.key, match.names, match.last_version, get_restore_id(nonce)))
        row_count = await trio.to_thread.run_sync(write_file, abandon_on_cancel=True)
        await check_shards()
        await self._engine.restore_slot(request.slot, file, nonce, row_count, wait_for_shards)

    async def _save_until_closed(self, request: SaveRequest, channel: Channel) -> SnapshotResponse:
        async def cancel_on_close() -> None:
            with contextlib.suppress(*STREAM_ERRORS):
                await channel.stream.receive_some()
            nursery.cancel_scope.cancel()

        response = SnapshotResponse(0)
        try:
            async with trio.open_nursery() as nursery, open_shard_group(self._shard_connectors) as shards:
                nursery.start_soon(cancel_on_close)
                with self._engine.create_file() as file:
                    response = SnapshotResponse(await self._save_slot(request, channel, shards, file))
                nursery.cancel_scope.cancel()
        except* (SnapshotError, *NETWORK_ERRORS) as errors:
            if not isinstance(get_primary_error(errors), SlotChangedError):
                response = SnapshotResponse(0, describe_network_error(errors))
        return response

    async def _save_slot(self, request: SaveRequest, channel: Channel, shards: ShardGroup, file: StagingFile) -> int:
        """Store the entries of the slot that some node lacks, and return the number of tokens that are now stored.

        Shards read their rows after the engine has moved on, so their entries are committed only if the slot turns out
        not to have changed. The head's own rows are in `file`, so it writes them after the slot is released.
        """
        start_time, key, engine = time.time(), request.key, self._engine
        if not self._store.quota or not (await shards.find_entries(key, [])).is_enabled:
            raise SnapshotError("a node has --prefix-cache-size 0")
        async with engine.lock:
            version = await engine.fetch_version(request.slot)
            saved, saves = await engine.save_slot(request.slot, file, self._config.paged_count)
        await channel.send(SaveProgress("engine"))

        def split_slot() -> SlotSplitter:
            from worker.snapshots.splitter import SlotSplitter  # numpy is large, and many workers never need it

            return SlotSplitter(key, file, saved, saves[: len(shards)], engine.handle_secret)

        splitter = await trio.to_thread.run_sync(split_slot, abandon_on_cancel=True)
        names = [entry.name for entry in splitter.entries]
        is_present = await find_present(self._store, shards, key, names)
        entries = [entry for entry, is_stored in zip(splitter.entries, is_present, strict=True) if not is_stored]
        requests = await trio.to_thread.run_sync(splitter.build_shard_requests, entries, abandon_on_cancel=True)
        await shards.send_each(requests)
        responses = await shards.receive_all(StoreEntriesResponse)
        if await engine.fetch_version(request.slot) != version:
            raise SlotChangedError(f"slot {request.slot} changed during its save")
        await channel.send(SaveProgress("slot"))
        await shards.send_all(CommitRequest())
        await shards.receive_all(ShardResult)
        on_shards = set(names).intersection(*(response.names for response in responses))
        for entry in entries:
            if entry.name in on_shards and not await self._write_entry(key, splitter, entry, start_time):
                break
        is_present = await find_present(self._store, shards, key, names)
        stored_ends = [entry.end for entry, is_stored in zip(splitter.entries, is_present, strict=True) if is_stored]
        if names and not stored_ends:
            raise SnapshotError("a node has no disk space for it, or too small a --prefix-cache-size")
        return max(stored_ends, default=0)

    async def _write_entry(
        self, key: SnapshotKey, splitter: SlotSplitter, entry: PlannedEntry, start_time: float
    ) -> bool:
        def write_file() -> None:
            header, parts = splitter.build_header(entry), splitter.iter_parts(entry)
            pending = self._store.write_entry(key, entry.name + HEAD_SUFFIX, header, parts, start_time)
            pending.commit()

        try:
            await trio.to_thread.run_sync(write_file, abandon_on_cancel=True)
        except SnapshotError as error:
            log.debug("A snapshot was cut short, because %s.", error)
            return False
        return True
