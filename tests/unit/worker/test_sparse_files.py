"""A head's sparse copy of a file that its node already has, and verification while the engine reads it."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.models.catalog.digest_cache import DigestCache
from p2p.channel import Channel
from rpc.protocol.weight_refs import ChunkRef, compute_digest
from rpc.protocol.wire import CHUNK_BYTES
from rpc.shard.proxy import ShardStats
from tests.unit.worker.test_storage import flip_bit
from worker.common.errors import ClusterError
from worker.common.units import ByteSize
from worker.protocol.messages import FetchRequest
from worker.storage import files
from worker.storage.cache import WeightCache, get_stored_bytes
from worker.storage.chunk_index import ChunkIndex
from worker.storage.chunk_server import ChunkServer
from worker.storage.sparse_file import SparseFile, supports_holes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux punches holes and evicts pages")


@pytest.fixture
async def head(tmp_path, nursery):
    """Return a head and its coordinator. The file has a short first chunk, like a header, and six full chunks."""
    (tmp_path / "models").mkdir()
    (path := tmp_path / "models" / "m.gguf").write_bytes(os.urandom(5000 + 6 * CHUNK_BYTES))
    hashed_file, server = DigestCache(None).get_file(path), ChunkServer()
    hashed_file._boundaries = [0, 5000, hashed_file.size]
    file = await server.register_file(hashed_file, "m.gguf")

    async def connect(content="bytes"):
        near, far = trio.testing.memory_stream_pair()
        nursery.start_soon(server.serve_stream, far)
        await Channel(near).send(FetchRequest((file.key,), content))
        return near

    await (index := ChunkIndex(await connect("digests"))).receive_refs()

    @contextlib.asynccontextmanager
    async def open_file(chunk_indexes, *, quota=1 << 30, models_dir=None, defer=False):
        cache, refs = WeightCache(tmp_path / "weights", ByteSize(quota)), [index.refs[i] for i in chunk_indexes]
        with contextlib.ExitStack() as stack:
            local_server = ChunkServer() if models_dir else server
            fetcher = files.FileFetcher(local_server, cache, models_dir, index, connect, ShardStats(), stack, defer)
            (fetched_path,) = await fetcher.fetch_files([file], [refs])
            yield fetched_path, fetcher

    async def fetch_file(chunk_indexes, **options):
        async with open_file(chunk_indexes, **options) as (fetched_path, fetcher):
            assert all(read_range(fetched_path, i) == read_range(path, i) for i in chunk_indexes)
            assert fetcher.stats.weight_bytes >= sum(index.refs[i].size for i in chunk_indexes)
            return fetched_path

    def read_range(source, chunk_index):
        with source.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            return os.pread(opened.fileno(), index.refs[chunk_index].size, index.refs[chunk_index].offset)

    return SimpleNamespace(**locals())


def count_stored_chunks(path):
    return round(get_stored_bytes(path.stat()) / CHUNK_BYTES)


def evict_pages(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def test_unsplit_file_is_used_in_place(head, tmp_path):
    assert await head.fetch_file(range(7)) == head.path
    assert not list((tmp_path / "weights").iterdir())


async def test_earlier_split_is_removed_unless_in_use(head):
    async with head.open_file([0, 1, 2, 3]):
        assert count_stored_chunks(await head.fetch_file([0, 1])) == 3
    assert count_stored_chunks(await head.fetch_file([0, 1, 5])) == 2


@pytest.mark.parametrize("cause", ["--cache-size", "its disk", "No space left", "no sparse files"])
async def test_whole_file_is_used_without_space(head, tmp_path, monkeypatch, caplog, cause):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if cause == "its disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    elif cause == "No space left":
        monkeypatch.setattr(SparseFile, "write_chunk", fail_write)
    elif cause == "no sparse files":
        monkeypatch.setattr(files, "supports_holes", lambda _: False)
    assert await head.fetch_file([0, 1, 2], quota=CHUNK_BYTES if cause == "--cache-size" else 1 << 30) == head.path
    assert not list((tmp_path / "weights").iterdir())
    assert cause in caplog.text


def test_tmpfs_has_no_usable_holes(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        assert (supports_holes(Path(directory)), supports_holes(tmp_path)) == (False, True)


@pytest.mark.parametrize("quota", [1000, 1 << 30])
async def test_different_local_copy_is_harmless(head, tmp_path, quota):
    copies = shutil.copytree(head.path.parent, tmp_path / "copies")
    flip_bit(copies / "m.gguf", head.index.refs[2].offset)
    assert (await head.fetch_file([0, 1, 2], models_dir=copies, quota=quota)).suffix == ".sparse"


async def test_overwritten_source_fails_copy(head):
    await head.index.resolve_digests(head.index.refs)
    flip_bit(head.path, head.index.refs[2].offset + 100_000)
    with pytest.RaisesGroup(pytest.RaisesExc(ClusterError, match="changed"), flatten_subgroups=True):
        await head.fetch_file([0, 1, 2])


async def test_deferred_chunks_are_hashed_once_after_engine_reads_them(head, monkeypatch, nursery):
    evict_pages(await head.fetch_file([0, 1, 2, 3]))
    hashed_indexes, has_chunk, offsets = [], SparseFile.has_chunk, [ref.offset for ref in head.index.refs]
    monkeypatch.setattr(
        SparseFile, "has_chunk", lambda *call: hashed_indexes.append(offsets.index(call[1].offset)) or has_chunk(*call)
    )
    async with head.open_file([0, 1, 2, 3], defer=True) as (path, fetcher):
        (verifier,) = fetcher.verifiers
        nursery.start_soon(verifier.run)
        head.read_range(path, 5)  # a hole
        head.read_range(path, 3)
        with trio.fail_after(30):
            while len(hashed_indexes) < 2:
                await trio.sleep(0.01)
        assert hashed_indexes == [0, 3]
        await verifier.wait_until_verified()
        assert hashed_indexes == [0, 3, 1, 2]
        assert not verifier._file.find_resident_chunks([head.index.refs[5]])


@pytest.mark.parametrize("is_read", [True, False])
async def test_deferred_damage_fails_load_and_is_repaired(head, is_read):
    flip_bit(path := await head.fetch_file([0, 1, 2]), head.index.refs[2].offset + 7)
    evict_pages(path)
    async with head.open_file([0, 1, 2], defer=True) as (_, fetcher):
        with pytest.RaisesGroup(pytest.RaisesExc(ClusterError, match="1 damaged")), trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(fetcher.verifiers[0].run)
                if is_read:
                    head.read_range(path, 2)
                else:
                    await fetcher.verifiers[0].wait_until_verified()
                    pytest.fail("a damaged file was accepted")
    assert head.read_range(path, 2) == head.read_range(head.path, 2)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 20_000), st.booleans()), min_size=1, max_size=8))
def test_punching_preserves_required_chunks(chunks):
    with tempfile.TemporaryDirectory() as directory:
        content, refs, offset = os.urandom(sum(size for size, _ in chunks)), [], 0
        for size, is_required in chunks:
            refs += [ChunkRef(compute_digest(content[offset : offset + size]), 0, offset, size)] * is_required
            offset += size
        (path := Path(directory, "m.sparse")).write_bytes(content)
        with path.open("r+b") as file:
            SparseFile(path, file, refs).punch_unused_ranges()
            reopened = SparseFile(path, file, refs)
            assert all(map(reopened.has_chunk, refs)) and not reopened.unwritten_offsets
            assert not reopened.punch_unused_ranges()
