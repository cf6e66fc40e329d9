"""Fetching of the parts of a model's files that the head itself uses.

The engine reads every tensor of its files, including the shards'. So it gets a sparse file in the cache, with holes
where those tensors are. A file that this node already has is used in place if it would have no holes, or if the cache
has no space for the copy.
"""

import contextlib
import functools
import glob
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import trio

from p2p.errors import get_primary_error
from rpc.protocol.weight_refs import ChunkRef
from rpc.shard.proxy import ShardStats
from worker.common.errors import ClusterError
from worker.common.units import format_size
from worker.protocol.messages import ModelFile
from worker.storage.cache import SPARSE_SUFFIX, PinSet, WeightCache, get_stored_bytes, remove_entry
from worker.storage.chunk_index import ChunkIndex
from worker.storage.chunk_server import ChunkServer
from worker.storage.deferred_verifier import DeferredVerifier, select_deferred_chunks
from worker.storage.sparse_file import SparseFile, supports_holes
from worker.storage.weights import StreamFactory, WeightSource, read_chunk

log = logging.getLogger(__name__)

_BATCH_SIZE = 16
_PREFETCH_BATCHES = 8
_MAX_CANDIDATES = 3


def find_local_copy(directory: Path | None, file: ModelFile) -> Path | None:
    """Return a file in `directory` with the name and size of `file`. Its content is not verified."""
    with contextlib.suppress(OSError, ValueError):
        for path in directory.rglob(glob.escape(Path(file.name).name)) if directory else ():
            if path.stat().st_size == file.size:
                return path
    return None


def _split_batches(refs: Sequence[ChunkRef]) -> Iterator[Sequence[ChunkRef]]:
    return itertools.batched(refs, _BATCH_SIZE, strict=False)


class _StorageError(ClusterError):
    """The cache cannot store a sparse file."""


@dataclass(eq=False)
class _FileRequest:
    """One of the engine's files, and the local data from which it can be built."""

    file: ModelFile
    refs: Sequence[ChunkRef]
    """The chunks that the head uses."""
    served_path: Path | None
    """The coordinator's own file, if this is its worker. The coordinator detects changes to it."""
    local_path: Path | None
    """`served_path`, or else an unverified copy in this worker's models directory."""
    candidates: list[Path] = field(default_factory=list)
    """The local files that may have the same content, best first."""
    path: Path | None = None
    """The file that the engine gets."""

    @property
    def required_bytes(self) -> int:
        return sum(ref.size for ref in self.refs)

    @property
    def has_holes(self) -> bool:
        return self.required_bytes < self.file.size


@dataclass
class FileFetcher:
    """A fetcher of one deployment's files. They stay pinned and open until `stack` is closed."""

    chunk_server: ChunkServer
    cache: WeightCache
    models_dir: Path | None
    chunk_index: ChunkIndex
    connect: StreamFactory
    stats: ShardStats
    stack: contextlib.ExitStack
    defer_verification: bool = False
    """Whether to leave most stored chunks to `verifiers`, which the caller must run while the engine loads."""
    verifiers: list[DeferredVerifier] = field(default_factory=list, init=False)

    async def fetch_files(self, files: Sequence[ModelFile], required_refs: Sequence[Sequence[ChunkRef]]) -> list[Path]:
        """Return a path for each of `files` that holds its `required_refs`. An interrupted fetch resumes."""
        pins = self.stack.enter_context(self.cache.open_pin_set())
        requests = await trio.to_thread.run_sync(self._build_requests, files, required_refs, pins)
        sources = [next(iter(request.candidates), None) for request in requests]
        optional = [request for request in requests if request.local_path and request.has_holes]
        # Existing local data is found and pinned before anything is evicted to make space for the rest.
        for request in requests:
            if request not in optional:
                request.path = await self._find_complete_copy(request, pins)
        await self._build_sparse_files([r for r in requests if not r.path and r not in optional], sources, pins)
        try:
            await self._build_sparse_files(optional, sources, pins, is_optional=True)
        except* _StorageError as errors:
            log.warning(
                "This node reads all of %s at each load, because %s.", optional[0].file.name, get_primary_error(errors)
            )
            await trio.to_thread.run_sync(self._remove_sparse_files, optional, pins)
            for request in optional:
                request.path = await self._find_complete_copy(request, pins)
        await self._build_sparse_files([request for request in optional if not request.path], sources, pins)
        return [request.path for request in requests if request.path]

    def _build_requests(
        self, files: Sequence[ModelFile], required_refs: Sequence[Sequence[ChunkRef]], pins: PinSet
    ) -> list[_FileRequest]:
        requests = []
        for file, refs in zip(files, required_refs, strict=True):
            served_path = self.chunk_server.find_path(file.key)
            requests.append(
                _FileRequest(file, refs, served_path, served_path or find_local_copy(self.models_dir, file))
            )
        lengths = {request.file.size for request in requests if not request.served_path}
        entries = self.cache.find_by_length(lengths) if lengths else []
        sparse_paths = {self.cache.get_sparse_path(file.key) for file in files}
        for request in requests:
            if not request.served_path or request.has_holes:
                self.cache.pin_entry(self.cache.get_sparse_path(request.file.key), pins)
            cached = [path for length, path in entries if length == request.file.size and path not in sparse_paths]
            request.candidates = [*filter(None, [request.local_path]), *cached[:_MAX_CANDIDATES]]
        return requests

    async def _find_complete_copy(self, request: _FileRequest, pins: PinSet) -> Path | None:
        """Return a candidate with the required chunks. Sparse files are skipped, since deployments write to them."""
        if request.served_path:
            self.stats.weight_bytes += request.required_bytes
            return request.served_path
        for path in request.candidates:
            if path.suffix != SPARSE_SUFFIX and await self._has_chunks(path, request.refs):
                if path.parent == self.cache.directory:
                    await trio.to_thread.run_sync(self.cache.pin_entry, path, pins)
                return path
        return None

    async def _has_chunks(self, path: Path, refs: Sequence[ChunkRef]) -> bool:
        def has_batch(batch: Sequence[ChunkRef]) -> bool:
            return all(read_chunk(path, ref) is not None for ref in batch)

        before = self.stats.weight_bytes
        for batch in _split_batches(refs):
            if not await trio.to_thread.run_sync(has_batch, await self.chunk_index.resolve_digests(batch)):
                self.stats.weight_bytes = before
                return False
            self.stats.weight_bytes += sum(ref.size for ref in batch)
        return True

    @contextlib.contextmanager
    def _convert_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _StorageError(f"it cannot write to {self.cache.directory}: {error.strerror}") from None

    async def _build_sparse_files(
        self,
        requests: Sequence[_FileRequest],
        sources: Sequence[Path | None],
        pins: PinSet,
        *,
        is_optional: bool = False,
    ) -> None:
        """Give each of `requests` a sparse file, or raise _StorageError. Unless optional, they may exceed the quota."""
        if not requests:
            return
        verifiers = []
        with contextlib.ExitStack() as stack:
            targets = await trio.to_thread.run_sync(self._allocate_sparse_files, requests, pins, stack, is_optional)
            for request, target in zip(requests, targets, strict=True):
                refs, repair_chunks = request.refs, functools.partial(self._repair_chunks, target, sources)
                if self.defer_verification:
                    deferred_refs = select_deferred_chunks(refs, target.unwritten_offsets)
                    verifiers.append(DeferredVerifier(target, request.file.name, deferred_refs, repair_chunks))
                    refs = sorted({*refs} - {*deferred_refs}, key=lambda ref: ref.offset)
                await repair_chunks(refs, is_empty=len(target.unwritten_offsets) == len(request.refs))
                if not (await trio.to_thread.run_sync(target.stat)).st_nlink:
                    raise ClusterError("its weight cache was cleared during the load")
                request.path = target.path
            self.stack.push(stack.pop_all())
        self.verifiers += verifiers

    def _allocate_sparse_files(
        self, requests: Sequence[_FileRequest], pins: PinSet, stack: contextlib.ExitStack, is_optional: bool
    ) -> list[SparseFile]:
        """Open a sparse file in `stack` for each of `requests`, and reserve disk space for its missing chunks."""
        cache, targets = self.cache, []
        with self._convert_write_errors():
            cache.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            if is_optional and not supports_holes(cache.directory):
                raise _StorageError(f"the file system of {cache.directory} has no sparse files")
            for request in requests:
                file = stack.enter_context(cache.open_sparse_file(request.file.key, request.file.size))
                targets.append(SparseFile(cache.get_sparse_path(request.file.key), file, request.refs))
        for target in targets:
            # The engine would read an earlier split's layers from disk. They are kept only to save a network transfer.
            if is_optional and target.punch_unused_ranges():
                cache.pin_entry(target.path, pins)
                cache.recount_usage()
        if size := sum(target.unwritten_bytes for target in targets):
            description = f"{format_size(size)} of {requests[0].file.name}"
            if is_optional and not cache.fits_quota(size):
                raise _StorageError(f"its --cache-size of {format_size(cache.quota)} cannot take {description}")
            if not cache.reserve_space(size):
                raise _StorageError(f"its disk cannot take {description}. Free some, or set --data-dir")
        for target in targets:
            pins.add(target.path, get_stored_bytes(target.stat()) + target.unwritten_bytes)
        return targets

    def _remove_sparse_files(self, requests: Sequence[_FileRequest], pins: PinSet) -> None:
        """Delete the incomplete sparse files of `requests`, except those that another deployment has open."""
        for request in requests:
            pins.add(path := self.cache.get_sparse_path(request.file.key), 0)
            remove_entry(self.cache.directory, path.name)
        self.cache.recount_usage()

    async def _repair_chunks(
        self, target: SparseFile, sources: Sequence[Path | None], refs: Sequence[ChunkRef], *, is_empty: bool = False
    ) -> int:
        """Write those of `refs` that `target` lacks, and return their count.

        Concurrent deployments are safe, since both write the same content.
        """
        send_channel, receive_channel = trio.open_memory_channel[Sequence[ChunkRef]](_PREFETCH_BATCHES)
        written_count = 0

        def find_missing_chunks(batch: Sequence[ChunkRef]) -> list[ChunkRef]:
            return [ref for ref in batch if is_empty or not target.has_chunk(ref)]

        async def request_chunks() -> None:
            with send_channel:
                for batch in _split_batches(refs):
                    hashed = await self.chunk_index.resolve_digests(batch)
                    missing = await trio.to_thread.run_sync(find_missing_chunks, hashed)
                    self.stats.weight_bytes += sum(ref.size for ref in batch) - sum(ref.size for ref in missing)
                    await source.prefetch_chunks(missing)
                    await send_channel.send(missing)

        async with WeightSource(self.cache, sources, self.connect, None) as source, trio.open_nursery() as nursery:
            nursery.start_soon(request_chunks)
            async for batch in receive_channel:
                for ref in batch:
                    data, path = await source.get_chunk(ref)
                    with self._convert_write_errors():
                        clone_source = path if path == sources[ref.part] else None
                        await trio.to_thread.run_sync(target.write_chunk, ref.offset, data, clone_source)
                    self.stats.weight_bytes += ref.size
                    written_count += 1
        return written_count
