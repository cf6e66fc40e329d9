"""The catalog distinguishes deleted files from offline ones, and keeps digests across a remount."""

import json
import shutil

import pytest
import trio
import trio.testing

from coordinator.models.catalog import storage_status
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.digest_cache import DigestCache
from p2p.channel import Channel
from rpc.protocol.weight_refs import ChunkRef
from rpc.transport.frame_reader import FrameReader
from tests.support import tiny_models
from tests.support.fake_network_share import open_share
from worker.protocol.messages import FetchRequest
from worker.storage.chunk_server import ChunkServer, receive_response

LARGE_MODEL_OPTIONS = {"layers": 2, "width": 512, "hidden": 2048}
"""Options for a model that is too large to be identified by its sampled fingerprint alone."""


@pytest.fixture
def share(tmp_path):
    with open_share(tmp_path) as share:
        yield share


def write_model(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    return tiny_models.write_model(path, **{"layers": 1, "width": 32, "hidden": 32} | options)


async def open_catalog(root):
    await (catalog := Catalog([], root)).refresh()
    return catalog


def hash_all_chunks(hashed_file):
    while hashed_file.hash_next_chunks():
        pass
    return hashed_file


@pytest.mark.parametrize("outage", ["missing", "replaced", "emptied"])
async def test_models_survive_directory_outage(tmp_path, outage):
    root, away = tmp_path / "models", tmp_path / "away"
    write_model(root / "sub" / "m.gguf")
    (root / "chat.yaml").write_text("pinned: true\nparameters: {model: sub/m.gguf}")
    catalog = await open_catalog(root)
    models = catalog.models
    moves = [(root, away)]
    if outage == "emptied":
        away.mkdir()
        moves = [(path, away / path.name) for path in root.iterdir()]
    for source, target in moves:
        source.rename(target)
    if outage == "replaced":
        root.mkdir()
    await catalog.refresh()
    assert (catalog.models, catalog.problems) == (models, {})
    assert catalog.offline == {"chat": f"{root} is {'missing' if outage == 'missing' else 'empty'}"}
    for source, target in moves:
        target.rename(source)
    await catalog.refresh()
    assert (catalog.models, catalog.offline) == (models, {})


@pytest.mark.parametrize("deleted", ["file.gguf", "sub", "link.gguf", "linked", "chat.yaml"])
async def test_deleted_model_is_removed_immediately(tmp_path, deleted):
    root = tmp_path / "models"
    write_model(root / "file.gguf"), write_model(root / "sub" / "sub.gguf")
    (root / "link.gguf").symlink_to(write_model(tmp_path / "one" / "link.gguf"))
    (root / "linked").symlink_to(write_model(tmp_path / "two" / "linked.gguf").parent)
    (root / "chat.yaml").write_text(f"parameters: {{model: {write_model(tmp_path / 'three' / 'm.gguf')}}}")
    catalog = await open_catalog(root)
    (tmp_path / "one").rename(tmp_path / "one-away"), (tmp_path / "three").rename(tmp_path / "three-away")
    shutil.rmtree(root / deleted) if deleted == "sub" else (root / deleted).unlink()
    await catalog.refresh()
    remaining = {"file", "sub", "link", "linked", "chat"} - {deleted.partition(".")[0]}
    assert (catalog.models.keys(), catalog.offline.keys()) == (remaining, remaining & {"link", "chat"})


async def test_last_model_is_removed_after_timeout(tmp_path, monkeypatch):
    path = write_model(tmp_path / "m.gguf")
    catalog = await open_catalog(tmp_path)
    path.unlink()
    await catalog.refresh()
    assert list(catalog.models) == ["m"]
    monkeypatch.setattr(storage_status, "_EMPTY_DIRECTORY_SECONDS", 0)
    await catalog.refresh()
    assert (catalog.models, catalog.offline) == ({}, {})


async def test_yaml_edit_applies_while_weights_are_offline(tmp_path):
    config, local = tmp_path / "models" / "chat.yaml", write_model(tmp_path / "models" / ".local.gguf")
    config.write_text(f"parameters: {{model: {write_model(tmp_path / 'nas' / 'm.gguf')}}}")
    catalog = await open_catalog(config.parent)
    (tmp_path / "nas").rename(tmp_path / "away")
    await catalog.refresh()
    config.write_text(f"parameters: {{model: {local}}}")
    await catalog.refresh()
    assert (list(catalog.models["chat"].metadata.parts), catalog.offline) == ([local], {})


async def test_fetch_waits_for_storage(tmp_path, nursery):
    path = write_model(tmp_path / "models" / "m.gguf")
    data, catalog = path.read_bytes(), await open_catalog(path.parent)
    server = ChunkServer(catalog.wait_for_storage)
    file = await server.register_file(catalog.models["m"].file_groups[0][0], "m.gguf")
    client_stream, server_stream = trio.testing.memory_stream_pair()
    nursery.start_soon(server.serve_stream, server_stream)
    path.parent.rename(tmp_path / "away")
    await Channel(client_stream).send(FetchRequest((file.key,), "bytes"))
    await client_stream.send_all(ChunkRef(bytes(32), 0, 0, 100).pack())
    while not catalog.offline:
        await trio.sleep(0.01)
    (tmp_path / "away").rename(path.parent)
    await catalog.refresh()
    assert await receive_response(FrameReader(client_stream)) == data[:100]


@pytest.mark.full
@pytest.mark.parametrize("hashed_fraction", [0.5, 1])
def test_remount_keeps_digests(share, hashed_fraction):
    write_model(share.export / "m.gguf", **LARGE_MODEL_OPTIONS)
    share.mount()
    digest_cache, path = DigestCache(None), share.mount_point / "m.gguf"
    hashed_file = digest_cache.get_file(path)
    hashed_file.mark_served()
    offsets = [offset for offset, _, _ in hashed_file.get_chunk_table()]
    for offset in offsets[: int(len(offsets) * hashed_fraction)]:
        hashed_file.get_digest(offset)
    table, file_id = hashed_file.get_chunk_table(), hashed_file.file_id
    with path.open("rb"):  # this keeps the old device number in use
        share.unmount()
        share.mount()
    assert digest_cache.get_file(path) is hashed_file
    assert hashed_file.file_id != file_id
    assert hashed_file.get_chunk_table() == table


@pytest.mark.parametrize(("change", "is_restored"), [("inode", True), ("path", False), ("changed", False)])
def test_stored_digests_survive_new_inode_numbers(tmp_path, change, is_restored):
    path, records = write_model(tmp_path / "m.gguf", **LARGE_MODEL_OPTIONS), tmp_path / "digests"
    hash_all_chunks(DigestCache(records).get_file(path))
    (record,) = records.iterdir()
    stored = json.loads(record.read_text())
    stored["stamp"]["inode"] += 1
    stored["stamp"]["changed"] -= change == "changed"
    if change == "path":
        del stored["path_digests"]
    record.unlink()
    record.with_name(f"{record.name}0").write_text(json.dumps(stored))
    assert DigestCache(records).get_file(path).is_hashed == is_restored
