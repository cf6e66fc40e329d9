"""Fetches and links a model's files for its engine, and chooses whether the engine maps them or reads them."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import trio

from rpc.protocol.weight_refs import ChunkRef
from rpc.shard.proxy import ShardStats
from worker.common.errors import ClusterError
from worker.hosting.resources import HostingContext
from worker.protocol.layout import CPU, get_sparse_key
from worker.protocol.messages import HEAD_TENSORS, LlamaEngineSpec, MediaEngineSpec, ModelFile, StartEngineRequest
from worker.storage.cache import SPARSE_SUFFIX
from worker.storage.chunk_index import ChunkIndex
from worker.storage.deferred_verifier import DeferredVerifier
from worker.storage.files import FileFetcher
from worker.storage.inventory import LayerInventory


@dataclass
class LinkedModelFiles:
    links: dict[ModelFile, Path]
    """A symlink for each file. It has the file's original name, which engines use to find a model's other files."""
    chunk_index: ChunkIndex
    inodes: dict[Path, int]
    use_mmap: bool
    verifiers: Sequence[DeferredVerifier]

    async def verify_files(self) -> None:
        """Return once all that the engine has loaded is verified. Call this before it serves a request."""
        for verifier in self.verifiers:
            await verifier.wait_until_verified()
        await trio.to_thread.run_sync(self._verify_inodes)

    def _verify_inodes(self) -> None:
        for link, inode in self.inodes.items():
            if _get_inode(link) != inode:
                raise ClusterError(f"{link.name} was replaced while it was loading")


def _get_inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        raise ClusterError(f"{path.name} was removed while it was loading") from None


def _list_files(spec: LlamaEngineSpec | MediaEngineSpec) -> list[tuple[str, ModelFile]]:
    """Return (subdirectory, file) pairs. A language model's parts come first, because tensor locations index them."""
    if isinstance(spec, MediaEngineSpec):
        return [("model", file) for file in spec.files]
    auxiliary_files = [*(("draft", part) for part in spec.draft), ("projector", spec.projector)]
    auxiliary_files += [(f"adapter-{index}", file) for index, (file, _) in enumerate(spec.adapters)]
    return [("model", part) for part in spec.parts] + [
        (subdirectory, file) for subdirectory, file in auxiliary_files if file
    ]


def _find_head_chunks(
    spec: LlamaEngineSpec | MediaEngineSpec, chunk_index: ChunkIndex, file_count: int
) -> list[list[ChunkRef]]:
    """Return the chunks that the head itself uses, grouped by file."""
    shard_locations = (
        [spec.tensor_locations[name] for name in spec.shard_tensors] if isinstance(spec, LlamaEngineSpec) else []
    )
    skipped = {ref for location in shard_locations for ref in chunk_index.find_refs(location)}
    head_chunks: list[list[ChunkRef]] = [[] for _ in range(file_count)]
    for ref in chunk_index.refs:
        if ref not in skipped:
            head_chunks[ref.part].append(ref)
    return head_chunks


def _fits_page_cache(resources: HostingContext, file_bytes: int, head_chunks: Sequence[Sequence[ChunkRef]]) -> bool:
    """Return whether the engine can map files of `file_bytes` without evicting the head's weights before their use.

    llama.cpp maps with MAP_POPULATE, so even a hole takes a page of zeros. In a split, the head's weights count twice,
    because the engine may repack them into its own memory while those pages are mapped.
    """
    head_bytes = sum(ref.size for refs in head_chunks for ref in refs)
    ram = resources.memory_tracker.describe_device(CPU)
    return file_bytes + head_bytes * (head_bytes < file_bytes) <= min(ram.free_bytes, ram.limit_bytes)


def _record_head_layers(inventory: LayerInventory, request: StartEngineRequest, paths: Sequence[Path]) -> None:
    """Record which layers the head has on its disk, and which of them are in a sparse file that is ready to load."""
    key, layout = request.engine.weights_key, request.layout
    head_layers = [HEAD_TENSORS, *([] if layout.head in layout.rpc_nodes else layout.get_layers(layout.head))]
    inventory.record_layers(key, dict.fromkeys(head_layers, paths[0]))
    if layout.shards:
        sparse_path = next((path for path in paths if path.suffix == SPARSE_SUFFIX), None)
        shard_layers = dict.fromkeys(layer for node in layout.rpc_nodes for layer in layout.get_layers(node))
        inventory.record_layers(get_sparse_key(key), shard_layers | dict.fromkeys(head_layers, sparse_path))


def _link_files(
    files: Sequence[tuple[str, ModelFile]], sources: Sequence[Path], directory: Path, linked_files: LinkedModelFiles
) -> None:
    for (subdirectory, file), source in zip(files, sources, strict=True):
        link = directory / subdirectory / file.name
        if not link.resolve().is_relative_to((directory / subdirectory).resolve()):
            raise ClusterError(f"{file.name!r} cannot be the name of a model's file")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.absolute())
        linked_files.links[file], linked_files.inodes[link] = link, _get_inode(link)


@contextlib.asynccontextmanager
async def open_model_files(
    resources: HostingContext, request: StartEngineRequest, stats: ShardStats, directory: Path
) -> AsyncIterator[LinkedModelFiles]:
    """Fetch and link the engine's files in `directory`. They stay pinned in the cache until the context exits."""
    spec, coordinator = request.engine, request.peers[request.coordinator]
    entries = _list_files(spec)
    files = [file for _, file in entries]
    with contextlib.ExitStack() as stack:
        async with await resources.create_fetch_connector(coordinator, files, "digests")() as stream:
            await (chunk_index := ChunkIndex(stream)).receive_refs()
            head_chunks = await trio.to_thread.run_sync(_find_head_chunks, spec, chunk_index, len(files))
            connect = resources.create_fetch_connector(coordinator, files, "bytes")
            use_mmap = isinstance(spec, MediaEngineSpec) or _fits_page_cache(
                resources, sum(file.size for file in files), head_chunks
            )
            fetcher = FileFetcher(
                resources.chunk_server,
                resources.cache,
                resources.models_path,
                chunk_index,
                connect,
                stats,
                stack,
                defer_verification=not use_mmap,
            )
            sources = await fetcher.fetch_files(files, head_chunks)
            if sources and spec.weights_key:
                await trio.to_thread.run_sync(_record_head_layers, resources.inventory, request, sources)
            linked_files = LinkedModelFiles({}, chunk_index, {}, use_mmap, fetcher.verifiers)
            await trio.to_thread.run_sync(_link_files, entries, sources, directory, linked_files)
            async with trio.open_nursery() as nursery:
                for verifier in fetcher.verifiers:
                    nursery.start_soon(verifier.run)
                yield linked_files
                nursery.cancel_scope.cancel()
