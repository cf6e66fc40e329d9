"""The encrypted store: its integrity checks, quota and expiry."""

import os
import random
import shutil
import time

import pytest

from worker.common.units import ByteSize, parse_quota
from worker.protocol.snapshots import SnapshotKey
from worker.snapshots import store as stores
from worker.snapshots.maintenance import scan_snapshot_files
from worker.snapshots.store import SnapshotError, SnapshotStore

KEY = SnapshotKey("a" * 32, bytes(32))
PARTS = {"first": b"private text " * 20, "second": b"more"}


@pytest.fixture
def store(tmp_path):
    return SnapshotStore(tmp_path / "prefix-cache", ByteSize(100_000))


def write_entry(store, name, parts=PARTS, start_time=None, key=KEY):
    store.write_entry(key, name, b"private header", parts.items(), start_time or time.time() + 1).commit()
    return store.directory / key.namespace / name


def read_entry(store, name, key=KEY):
    entry = store.open_entry(key, name)
    return entry.header, {part: entry.read_part(part) for part in entry.part_sizes}


def test_entry_is_private(store):
    path = write_entry(store, "entry")
    assert read_entry(store, "entry") == (b"private header", PARTS)
    assert b"private" not in path.read_bytes() and not path.stat().st_mode & 0o077
    with pytest.raises(SnapshotError):
        read_entry(store, "entry", SnapshotKey(KEY.namespace, b"x" * 32))


def test_any_flipped_byte_or_truncation_is_detected(store):
    original = (path := write_entry(store, "entry")).read_bytes()
    for index in range(len(original)):
        for damaged in (original[:index], original[:index] + bytes([original[index] ^ 128]) + original[index + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(SnapshotError):
                read_entry(store, "entry")
            assert not path.exists()


def test_entry_cannot_pass_for_another(store):
    shutil.copy(write_entry(store, "entry"), store.directory / KEY.namespace / "other")
    with pytest.raises(SnapshotError):
        read_entry(store, "other")


def test_uncommitted_entry_is_invisible(store):
    pending = store.write_entry(KEY, "entry", b"", PARTS.items(), time.time())
    assert store.touch_entries(KEY, ["entry"]) == [False]
    pending.discard()
    assert store.list_files(KEY) == []


@pytest.mark.parametrize("seed", range(5))
def test_quota_holds_and_evicts_lru_first(store, seed):
    generator, names_by_use = random.Random(seed), []
    for index in range(60):
        name = generator.choice(names_by_use) if names_by_use and generator.random() < 0.3 else str(index)
        path = store.directory / KEY.namespace / name
        if name in names_by_use:
            names_by_use.remove(name)
        else:
            write_entry(store, name, {"rows": bytes(generator.randrange(20_000))})
        os.utime(path, (index, index))
        present = set(store.list_files(KEY))
        names_by_use = [*names_by_use, name][-len(present) :]
        assert present == set(names_by_use)
        assert sum(file.size for file in scan_snapshot_files(store.directory)) <= store.quota


def test_oversized_snapshot_keeps_its_first_blocks(store):
    start_time = time.time() - 1
    with pytest.raises(SnapshotError, match="--prefix-cache-size"):
        for index in range(10):
            write_entry(store, str(index), {"rows": bytes(30_000)}, start_time)
    assert sorted(store.list_files(KEY)) == ["0", "1", "2"]


def test_later_blocks_are_evicted_first(store):
    for name in "abc":
        write_entry(store, name, {"rows": bytes(28_000)})
    store.touch_entries(KEY, "abc")
    write_entry(store, "d", {"rows": bytes(28_000)})
    assert sorted(store.list_files(KEY)) == ["a", "b", "d"]


def test_old_entries_expire(store):
    for name, age in (("old", stores.MAX_AGE_SECONDS + 60), ("recent", 2 * 3600), ("tmp1", 2 * 3600)):
        os.utime(write_entry(store, name), (0, time.time() - age))
    store.remove_expired()
    assert store.list_files(KEY) == ["recent"]


def test_lowered_quota_applies_to_stored_entries(store):
    write_entry(store, "entry")
    SnapshotStore(store.directory, parse_quota("0")).remove_expired()
    assert store.list_files(KEY) == []


def test_only_listed_namespaces_are_retained(store):
    paths = [write_entry(store, "entry", key=SnapshotKey(digit * 32, bytes(32))) for digit in "ab"]
    (unrelated := store.directory / "photos").mkdir()
    store.retain_namespaces(["a" * 32])
    assert [path.exists() for path in (*paths, unrelated)] == [True, False, True]


@pytest.mark.parametrize("text", ["0", " 0GB ", "0%", "0.0 MiB"])
def test_quota_may_be_zero(text):
    assert parse_quota(text).to_bytes(1000) == 0
