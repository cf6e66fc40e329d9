"""Retrieval of weight chunks from the cache, from a local copy of the model, or from the coordinator."""

import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import trio

from p2p.closing import close_all
from rpc.protocol.weight_refs import ChunkRef
from rpc.transport.frame_reader import FrameReader
from worker.common.errors import ClusterError
from worker.storage.cache import PinSet, WeightCache
from worker.storage.chunk_server import FILE_CHANGED_MESSAGE, receive_response

StreamFactory = Callable[[], Awaitable[trio.abc.Stream]]


def read_chunk(path: Path, ref: ChunkRef) -> bytes | None:
    """Return the bytes that `ref` selects, or None if the file at `path` lacks that chunk. This blocks."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if ref.matches_digest(data := os.pread(file.fileno(), ref.size, ref.offset)):
            return ref.extract_slice(data)
    return None


class WeightSource(trio.abc.AsyncResource):
    """A source of weight chunks, each verified against its digest before use, whatever its origin.

    Missing chunks are requested as soon as they are known, which keeps the link saturated.
    """

    def __init__(
        self, cache: WeightCache, copies: Sequence[Path | None], connect: StreamFactory, pins: PinSet | None
    ) -> None:
        """Create a source. With `pins`, fetched chunks are cached, and every chunk that is used is pinned."""
        self._cache = cache
        self._copies = dict(enumerate(copies))
        self._connect = connect
        self._pins = pins
        self._streams: dict[str, tuple[trio.abc.Stream, FrameReader]] = {}
        self._prefetched: deque[bool] = deque()

    async def prefetch_chunks(self, refs: Sequence[ChunkRef]) -> None:
        missing = await trio.to_thread.run_sync(lambda: [not self._may_be_local(ref) for ref in refs])
        if any(missing):
            await self._request_chunks(
                "ahead", [ref for ref, is_missing in zip(refs, missing, strict=True) if is_missing]
            )
        self._prefetched += missing

    async def get_chunk(self, ref: ChunkRef) -> tuple[bytes, Path | None]:
        """Return the bytes of `ref`, and the local file that now contains them, if any."""
        stream_name = "ahead"
        if not self._prefetched.popleft():
            if local_chunk := await trio.to_thread.run_sync(self._read_local_chunk, ref):
                return local_chunk
            stream_name = "now"
            await self._request_chunks(stream_name, [ref])
        data = await receive_response(self._streams[stream_name][1])
        return data, await trio.to_thread.run_sync(self._verify_and_cache, ref, data)

    async def _request_chunks(self, stream_name: str, refs: Sequence[ChunkRef]) -> None:
        if stream_name not in self._streams:
            stream = await self._connect()
            self._streams[stream_name] = (stream, FrameReader(stream))
        await self._streams[stream_name][0].send_all(b"".join(ref.pack() for ref in refs))

    def _may_be_local(self, ref: ChunkRef) -> bool:
        paths = map(self._cache.get_entry_path, dict.fromkeys((ref.content_id, ref.digest)))
        cached = any(self._cache.pin_entry(path, self._pins) if self._pins else path.exists() for path in paths)
        return cached or self._copies.get(ref.part) is not None

    def _read_local_chunk(self, ref: ChunkRef) -> tuple[bytes, Path] | None:
        if (copy := self._copies.get(ref.part)) and (data := read_chunk(copy, ref)):
            return data, copy
        if data := self._cache.read(ref):
            return data, self._cache.get_entry_path(ref.content_id)
        chunk_path = self._cache.get_entry_path(
            ref.digest
        )  # a layer split may have cached the whole chunk of this slice
        return (
            (data, chunk_path)
            if not ref.is_whole and (data := read_chunk(chunk_path, ref._replace(offset=0)))
            else None
        )

    def _verify_and_cache(self, ref: ChunkRef, data: bytes) -> Path | None:
        if not (ref.matches_digest(data) if ref.is_whole else len(data) == ref.length):
            raise ClusterError(FILE_CHANGED_MESSAGE)
        return (
            self._cache.get_entry_path(ref.content_id)
            if self._pins and self._cache.write(ref, data, self._pins)
            else None
        )

    async def aclose(self) -> None:
        await close_all(stream for stream, _ in self._streams.values())
