"""The head's client for the chunk digests that the coordinator computes."""

import bisect
from collections.abc import Sequence

import trio

from rpc.head.weight_resolver import TensorLocation
from rpc.protocol import wire
from rpc.protocol.weight_refs import ChunkRef, unpack_refs
from rpc.transport.frame_reader import FrameReader
from worker.storage.chunk_server import PENDING_DIGEST, receive_response


class ChunkIndex:
    """The chunk boundaries of a model's files, and the digest of each chunk.

    The digests that the coordinator already has arrive in one response. It computes the others on request, so that a
    first load transfers weights from the start.
    """

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream, self._reader = stream, FrameReader(stream)
        self._request_lock = trio.StrictFIFOLock()
        self.refs: list[ChunkRef] = []
        """All chunks, ordered by file and offset. Pass them through `resolve_digests` before using their digests."""

    async def receive_refs(self) -> None:
        self.refs = await trio.to_thread.run_sync(unpack_refs, await receive_response(self._reader))

    def find_refs(self, location: TensorLocation) -> list[ChunkRef]:
        part, offset, size = location
        start, end = (
            bisect.bisect_left(self.refs, (part, position), key=lambda ref: (ref.part, ref.offset))
            for position in (offset, offset + size)
        )
        return self.refs[start:end]

    async def resolve_digests(self, refs: Sequence[ChunkRef]) -> Sequence[ChunkRef]:
        if all(ref.digest != PENDING_DIGEST for ref in refs):
            return refs
        async with self._request_lock:
            await self._stream.send_all(wire.add_length_prefix(b"".join(ref.pack() for ref in refs)))
            return unpack_refs(await receive_response(self._reader))

    async def get_tensor_refs(self, location: TensorLocation) -> Sequence[ChunkRef]:
        """Return the chunks of the tensor at `location`, with their digests."""
        return await self.resolve_digests(self.find_refs(location))
