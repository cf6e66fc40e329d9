"""Clearing of the weight cache."""

import os

from worker.common.units import ByteSize
from worker.storage import maintenance
from worker.storage.cache import PinSet, WeightCache


def test_clear_removes_only_unused_entries(tmp_path):
    cache = WeightCache(tmp_path, ByteSize(1 << 30))
    pinned, idle, late, foreign = "a" * 64, "b" * 64, "e" * 64, "my-own.gguf"
    for name in (pinned, idle, late, foreign, f"{'c' * 32}.sparse"):
        (tmp_path / name).write_bytes(b"x")
        os.utime(tmp_path / name, (1, 1))
    with cache.open_sparse_file("d" * 32, 10):
        entries = maintenance.list_entries(tmp_path)
        cache.pin_entry(tmp_path / late, PinSet())
        kept = maintenance.clear_entries(tmp_path, entries, {pinned}, lambda _: None)
    assert {entry.name for entry in kept} == {pinned, late, f"{'d' * 32}.sparse"}
    assert {path.name for path in tmp_path.iterdir()} == {pinned, late, f"{'d' * 32}.sparse", foreign}
