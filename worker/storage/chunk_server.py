"""The coordinator's server for the chunks of registered model files, and for their digests."""

import contextlib
import os
import weakref
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

import trio

from p2p.channel import Channel
from rpc.protocol import wire
from rpc.protocol.weight_refs import CHUNK_REF, ChunkRef, unpack_refs
from rpc.transport.frame_reader import FrameReader
from worker.common.errors import ClusterError
from worker.protocol.messages import FetchRequest, ModelFile

FILE_CHANGED_MESSAGE = "the model file changed while it was loading"
PENDING_DIGEST = bytes(32)
"""Placeholder for the digest of a chunk that the coordinator has not hashed yet."""


class ServableFile(Protocol):
    """A model file that `ChunkServer` can serve. Its methods block, and raise ClusterError if the content changed."""

    key: str
    size: int

    def mark_served(self) -> None: ...

    def find_path(self) -> Path: ...

    def get_chunk_table(self) -> list[tuple[int, int, bytes | None]]:
        """Return the offset, size and digest of every chunk, in order. An unknown digest is None."""

    def get_digest(self, offset: int) -> bytes: ...


class ChunkServer:
    """A server for chunks of model files. Only files passed to `register_file` can be fetched."""

    def __init__(self, wait_for_storage: Callable[[Sequence[str]], Awaitable[bool]] | None = None) -> None:
        """Create a server. `wait_for_storage(keys)` waits for an outage to end, and returns whether there was one."""
        self._wait_for_storage = wait_for_storage
        self._files: weakref.WeakValueDictionary[str, ServableFile] = weakref.WeakValueDictionary()

    async def register_file(self, file: ServableFile, name: str) -> ModelFile:
        await trio.to_thread.run_sync(file.mark_served)
        self._files[key := file.key] = file
        return ModelFile(key, name, file.size)

    def find_path(self, key: str) -> Path | None:
        """Return the local path of the registered file with `key`, or None. This method blocks."""
        return file.find_path() if (file := self._files.get(key)) else None

    async def serve_stream(self, stream: trio.abc.Stream) -> None:
        """Serve one client's requests. Each response is an error flag byte, followed by the result or the message."""

        async def send_response(build_body: Callable[[], bytes]) -> None:
            try:
                await stream.send_all(
                    b"\0" + wire.add_length_prefix(await self._read_with_retry(build_body, request.keys))
                )
            except ClusterError as error:
                await stream.send_all(b"\1" + wire.add_length_prefix(str(error).encode()))

        request, reader = await Channel(stream).receive(FetchRequest), FrameReader(stream)
        with contextlib.suppress(wire.RpcError):
            if request.content == "digests":
                await send_response(lambda: self._pack_chunk_index(request.keys))
                while True:
                    refs = unpack_refs(await reader.read_prefixed())
                    await send_response(lambda: self._pack_digests(request.keys, refs))  # noqa: B023
            while True:
                (ref,) = unpack_refs(await reader.read(CHUNK_REF.size))
                await send_response(lambda: self._read_chunk(request.keys, ref))  # noqa: B023

    async def _read_with_retry(self, read: Callable[[], bytes], keys: Sequence[str]) -> bytes:
        """Call `read`, and retry after a storage outage, so that remounting a share does not fail an hour-long load."""
        while self._wait_for_storage:
            with contextlib.suppress(ClusterError):
                return await trio.to_thread.run_sync(read, abandon_on_cancel=True)
            if not await self._wait_for_storage(keys):
                break  # one more attempt, because the outage may have ended before it was checked
        return await trio.to_thread.run_sync(read, abandon_on_cancel=True)

    def _get_file(self, keys: Sequence[str], part: int) -> ServableFile:
        if part >= len(keys) or (file := self._files.get(keys[part])) is None:
            raise ClusterError("the coordinator no longer has the model's file")
        return file

    def _pack_chunk_index(self, keys: Sequence[str]) -> bytes:
        return b"".join(
            ChunkRef(digest or PENDING_DIGEST, part, offset, size).pack()
            for part in range(len(keys))
            for offset, size, digest in self._get_file(keys, part).get_chunk_table()
        )

    def _pack_digests(self, keys: Sequence[str], refs: Sequence[ChunkRef]) -> bytes:
        return b"".join(
            ref._replace(digest=self._get_file(keys, ref.part).get_digest(ref.offset)).pack() for ref in refs
        )

    def _read_chunk(self, keys: Sequence[str], ref: ChunkRef) -> bytes:
        path = self._get_file(keys, ref.part).find_path()
        try:
            with path.open("rb") as file:
                chunk = os.pread(file.fileno(), min(ref.size, wire.CHUNK_BYTES), ref.offset)
        except (OSError, OverflowError) as error:
            raise ClusterError(f"the coordinator cannot read {path.name}: {error}") from None
        if not (ref.is_whole or ref.matches_digest(chunk)):  # a node that receives only a slice cannot verify it
            raise ClusterError(FILE_CHANGED_MESSAGE)
        return ref.extract_slice(chunk)


async def receive_response(reader: FrameReader) -> bytes:
    """Read one response from `ChunkServer.serve_stream` and return its body. Raise ClusterError for an error."""
    failed, body = await reader.read(1) != b"\0", await reader.read_prefixed()
    if failed:
        raise ClusterError(body.decode(errors="replace"))
    return body
