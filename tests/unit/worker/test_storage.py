"""Tests of the weight cache, a head's sparse files, and the coordinator's file digests."""

import contextlib
import os
import shutil
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from coordinator.models import file_digests
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.digest_cache import DigestCache
from p2p.channel import Channel
from rpc.protocol.weight_refs import ChunkRef, compute_digest
from rpc.shard.proxy import ShardStats
from tests.support import tiny_models
from worker.common.errors import ClusterError
from worker.common.units import ByteSize
from worker.protocol.messages import FetchRequest
from worker.storage.cache import PinSet, WeightCache
from worker.storage.chunk_index import ChunkIndex
from worker.storage.chunk_server import ChunkServer
from worker.storage.files import FileFetcher
from worker.storage.inventory import LayerInventory


def make_chunk(number):
    data = bytes([number]) * 1000
    return ChunkRef(compute_digest(data), 0, 0, len(data)), data


def write_chunk(cache, number, pins=None):
    ref, data = make_chunk(number)
    is_cached = cache.write(ref, data, pins or PinSet())
    if is_cached:
        os.utime(cache.get_entry_path(ref.digest), (number, number))
    return is_cached


def list_cached_chunks(cache):
    return [number for number in range(9) if cache.read(make_chunk(number)[0])]


def test_lru_eviction_enforces_quota(tmp_path):
    cache = WeightCache(tmp_path, ByteSize(3500))
    for number in range(3):
        write_chunk(cache, number)
    assert cache.pin_entry(cache.get_entry_path(make_chunk(0)[0].digest), PinSet())
    write_chunk(cache, 3)
    assert list_cached_chunks(cache) == [0, 2, 3]


def test_pinned_entries_are_not_reclaimable(tmp_path, monkeypatch):
    cache = WeightCache(tmp_path, ByteSize(3500))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(1 << 30) + 5000))
    with cache.open_pin_set() as pins:
        assert [write_chunk(cache, number, pins) for number in range(5)] == [True] * 3 + [False] * 2
        assert (list_cached_chunks(cache), cache.get_available_bytes()) == ([0, 1, 2], 5000)
    assert cache.get_available_bytes() == 8000
    assert write_chunk(cache, 5)
    assert list_cached_chunks(cache) == [1, 2, 5]


def test_open_sparse_file_is_not_evicted(tmp_path):
    with WeightCache(tmp_path, ByteSize(1500)).open_sparse_file("key", 1000) as file:
        file.write(bytes([1]) * 1000)
        write_chunk(other := WeightCache(tmp_path, ByteSize(1500)), 1)
        assert other.get_sparse_path("key").exists()
    write_chunk(other, 2)
    assert not other.get_sparse_path("key").exists()


def test_full_disk_skips_write(tmp_path, monkeypatch):
    cache = WeightCache(tmp_path, ByteSize(1 << 30))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    assert not write_chunk(cache, 0)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def path(tmp_path):
    """Return the path of a model file that is too large for its fingerprint to cover every byte."""
    (tmp_path / "models").mkdir()
    return tiny_models.write_model(tmp_path / "models" / "m.gguf", layers=2, hidden=4000)


def flip_bit(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def get_unsampled_offset(path):
    return path.stat().st_size // 2


@pytest.fixture
def hashed(monkeypatch):
    """Return a list that receives the size of each chunk that the coordinator hashes."""
    sizes = []
    counting = SimpleNamespace(compute_digest=lambda data: (sizes.append(len(data)), compute_digest(data))[1])
    monkeypatch.setattr(file_digests, "weight_refs", counting)
    return sizes


def hash_all_chunks(hashed_file):
    hashed_file.mark_served()
    while hashed_file.hash_next_chunks():
        pass
    return hashed_file


def test_digests_persist_until_file_changes(path, tmp_path, hashed):
    first = hash_all_chunks(DigestCache(tmp_path / "digests").get_file(path))
    assert sum(hashed) == path.stat().st_size
    path.chmod(0o600)
    again = hash_all_chunks(DigestCache(tmp_path / "digests").get_file(path))
    assert (again.key, again.get_chunk_table(), sum(hashed)) == (
        first.key,
        first.get_chunk_table(),
        path.stat().st_size,
    )

    before = path.stat()
    flip_bit(path, get_unsampled_offset(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = hash_all_chunks(DigestCache(tmp_path / "digests").get_file(path))
    assert changed.sample == first.sample
    assert changed.key != first.key
    assert sum(hashed) == 2 * path.stat().st_size


def test_write_before_hashing_is_detected(path):
    hashed_file = DigestCache(None).get_file(path)
    hashed_file.mark_served()
    flip_bit(path, get_unsampled_offset(path))
    assert not hashed_file.is_intact()
    with pytest.raises(ClusterError, match="overwritten"):
        hashed_file.get_chunk_table()


async def get_refreshed_model(catalog, name="m"):
    await catalog.refresh()
    return catalog.models[name]


async def test_engine_key_ignores_irrelevant_changes(path):
    catalog = Catalog([], path.parent)
    model = await get_refreshed_model(catalog)
    (hashed_file,) = model.file_groups[0]

    def replace_with_copy():
        os.replace(shutil.copy(path, path.with_name("copy")), path)

    for change in (lambda: path.chmod(0o600), path.touch, replace_with_copy, lambda: os.link(path, f"{path}.link")):
        hash_all_chunks(hashed_file)
        change()
        assert await catalog.is_intact(model)
        assert await get_refreshed_model(catalog) == model

    async def get_engine_key(settings):
        path.with_name("other.yaml").write_text(f"name: other\n{settings}")
        return (await get_refreshed_model(catalog, "other")).engine_key

    assert (
        await get_engine_key("system_prompt: x\nparameters: {model: m.gguf.link, temperature: 1}") == model.engine_key
    )
    assert await get_engine_key("context_size: 512\nparameters: {model: m.gguf}") != model.engine_key


async def test_only_identical_copy_shares_key(path, nursery):
    near = shutil.copy(path, path.with_name("a-near.gguf"))
    flip_bit(near, get_unsampled_offset(path))
    shutil.copy(path, path.with_name("copy.gguf"))
    catalog = Catalog([], path.parent)
    await catalog.refresh()
    nursery.start_soon(catalog.run)
    with trio.fail_after(30):
        while len({model.engine_key for model in catalog.models.values()}) == 3:
            await trio.sleep(0.01)
    keys = {name: model.engine_key for name, model in catalog.models.items()}
    assert keys["m"] == keys["copy"] != keys["a-near"]


@pytest.mark.parametrize("where", ["header", "end", "between the samples"])
async def test_overwritten_file_is_detected(path, nursery, where):
    catalog, changed = Catalog([], path.parent), trio.Event()
    model = await get_refreshed_model(catalog)
    hash_all_chunks(model.file_groups[0][0])
    catalog.on_change = changed.set
    offsets = {"header": path.read_bytes().index(b"im_start"), "end": path.stat().st_size - 1}
    flip_bit(path, offsets.get(where, get_unsampled_offset(path)))
    assert await catalog.is_intact(model) == (where == "between the samples")
    nursery.start_soon(catalog.run)
    with trio.fail_after(30):
        await changed.wait()
    assert not await catalog.is_intact(model)
    assert catalog.models["m"].engine_key != model.engine_key


async def test_head_fetches_only_missing_chunks(path, tmp_path, nursery, hashed):
    hashed_file, server = DigestCache(None).get_file(path), ChunkServer()
    cache = WeightCache(tmp_path / "c", ByteSize(1000))
    file, content, sent = await server.register_file(hashed_file, "m.gguf"), path.read_bytes(), []

    async def connect(what="bytes"):
        near, far = trio.testing.memory_stream_pair()
        nursery.start_soon(server.serve_stream, far)
        await Channel(near).send(FetchRequest((file.key,), what))
        return near

    read = server._read_chunk
    server._read_chunk = lambda keys, ref: (sent.append(ref.offset), read(keys, ref))[1]
    await (index := ChunkIndex(await connect("digests"))).receive_refs()

    async def fetch_chunks(refs):
        sent.clear()
        with contextlib.ExitStack() as stack:
            fetcher = FileFetcher(ChunkServer(), cache, None, index, connect, ShardStats(), stack)
            (fetched_path,) = await fetcher.fetch_files([file], [refs])
        data = fetched_path.read_bytes()
        assert all(data[ref.offset :][: ref.size] == content[ref.offset :][: ref.size] for ref in refs)
        return fetched_path

    first, rest = index.refs[:5], index.refs[5:]
    sparse = await fetch_chunks(first)
    assert sum(hashed) == sum(ref.size for ref in first), "only the requested chunks must be hashed"
    assert sparse.stat().st_blocks * 512 < len(content) / 4
    flip_bit(sparse, first[1].offset)
    await fetch_chunks(index.refs)
    assert sent == [ref.offset for ref in (first[1], *rest)]


async def test_inventory_lists_local_layers(path, tmp_path):
    model = await get_refreshed_model(Catalog([], path.parent))
    assert LayerInventory(tmp_path / "cached.json", path.parent).find_local_models() == {model.weights_key: (-1, 0, 1)}
    LayerInventory(tmp_path / "cached.json", None).record_layers("key", {3: path, 4: None, 5: tmp_path / "evicted"})
    assert LayerInventory(tmp_path / "cached.json", None).get_cached_layers() == {"key": (3,)}
