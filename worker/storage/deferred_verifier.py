"""Verification of a sparse file while the engine reads it, for a head whose page cache cannot hold its files.

Chunks that were verified in advance would be evicted before the engine reads them, and so be read from disk twice.
"""

import itertools
from collections.abc import Awaitable, Callable, Collection, Sequence

import trio

from rpc.protocol.weight_refs import ChunkRef
from rpc.protocol.wire import CHUNK_BYTES
from worker.common.errors import ClusterError
from worker.storage.sparse_file import SparseFile

_POLL_INTERVAL_SECONDS = 0.2  # an engine reads under 1 GB meanwhile, and a poll of 100 GB takes 25,000 system calls

RepairChunks = Callable[[Sequence[ChunkRef]], Awaitable[int]]
"""A function that verifies chunks, rewrites the damaged ones, and returns how many were damaged."""


def select_deferred_chunks(refs: Sequence[ChunkRef], unwritten_offsets: Collection[int]) -> list[ChunkRef]:
    """Return the chunks that need no verification before the engine starts: those of tensors, of full size.

    The header comes first, and damage to it would crash the engine. A short chunk may lie in a block that was allocated
    for its neighbor, so it can be missing without being a hole.
    """
    tensor_refs = itertools.dropwhile(lambda ref: ref.size == CHUNK_BYTES, refs)
    return [ref for ref in tensor_refs if ref.size == CHUNK_BYTES and ref.offset not in unwritten_offsets]


class DeferredVerifier:
    """Hashes each of `refs` once the engine has read it into the page cache, and evicts the holes that it has read."""

    def __init__(self, file: SparseFile, name: str, refs: Sequence[ChunkRef], repair_chunks: RepairChunks) -> None:
        self._file, self._name, self._repair_chunks = file, name, repair_chunks
        self._pending_refs = {ref.offset: ref for ref in refs}
        self._engine_loaded, self._verified = trio.Event(), trio.Event()

    async def run(self) -> None:
        """Verify every chunk. If one was damaged, repair the file and raise ClusterError: the engine has read it."""
        damaged_count = 0
        while not (damaged_count or self._engine_loaded.is_set()):
            with trio.move_on_after(_POLL_INTERVAL_SECONDS):
                await self._engine_loaded.wait()
            await trio.to_thread.run_sync(self._file.evict_unused_pages)
            refs = await trio.to_thread.run_sync(self._file.find_resident_chunks, self._pending_refs.values())
            damaged_count = await self._repair_chunks([self._pending_refs.pop(ref.offset) for ref in refs])
        if damaged_count := damaged_count + await self._repair_chunks(list(self._pending_refs.values())):
            raise ClusterError(f"its cached copy of {self._name} had {damaged_count} damaged chunks, now repaired")
        self._verified.set()

    async def wait_until_verified(self) -> None:
        """Make `run` verify the remaining chunks, and wait for that. If one is damaged, `run` raises instead."""
        self._engine_loaded.set()
        await self._verified.wait()
