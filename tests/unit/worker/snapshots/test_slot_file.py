"""Random slot files, split into entries and assembled again, against a simple model of llama.cpp's writer."""

import contextlib
import random
import struct
import time
from array import array

import pytest

from worker.common.units import ByteSize
from worker.protocol.snapshots import BLOCK_TOKENS, SnapshotKey
from worker.snapshots import slot_file
from worker.snapshots.assembler import SlotAssembler
from worker.snapshots.entries import HEAD_SUFFIX
from worker.snapshots.lookup import find_longest_match
from worker.snapshots.shard_group import ShardGroup
from worker.snapshots.splitter import SlotSplitter
from worker.snapshots.staging import StagingFile
from worker.snapshots.store import SnapshotError, SnapshotStore

KEY, SECRET, NONCE = SnapshotKey("a" * 32, bytes(32)), b"s" * 16, b"n" * 16
PREFIX = b"12345678"
ROW_BYTES = 8


def pack_buffer(data):
    return struct.pack("<Q", len(data)) + data


class FakeModel:
    def __init__(self, generator):
        self.layer_count, self.cell_bytes = generator.randint(1, 3), generator.choice([12, 24])
        self.has_values, self.is_transposed, self.has_tail, self.has_draft = (
            generator.random() < 0.5 for _ in range(4)
        )
        self.paged_count = self.layer_count * (1 + self.has_values)

    def pack_section(self, positions):
        data = struct.pack("<II", 1, len(positions))
        data += b"".join(
            struct.pack("<iI", p, 1) + bytes(self.cell_bytes - 12) + struct.pack("<i", 3) for p in positions
        )
        data += struct.pack("<4I", self.is_transposed, self.layer_count, 0, 0)
        for index in range(self.paged_count):
            rows = [struct.pack("<4H", index, position, position + 1, 7) for position in positions]
            if self.is_transposed and index >= self.layer_count:
                data += struct.pack("<iII", 1, 2, 4) + b"".join(row[c : c + 2] for c in (0, 2, 4, 6) for row in rows)
            else:
                data += struct.pack("<iQ", 1, ROW_BYTES) + b"".join(rows)
        return data

    def pack_tail(self, token_count):
        """Return a tail that has a handle, and the magic of an appendix."""
        return (b"tail %d" % token_count + slot_file.CHECKPOINTS_MAGIC + b"!" * 40) * self.has_tail

    def pack_file(self, tokens, positions, checkpoint_counts=()):
        count = len(tokens)
        data = slot_file.FILE_HEADER.pack(slot_file.FILE_MAGIC, slot_file.FILE_VERSION, count + 4, -1, 1, count)
        data += tokens.tobytes() + bytes(4) + self.pack_section(positions) + self.pack_tail(count)
        if checkpoint_counts:
            data += slot_file.CHECKPOINTS_MAGIC + struct.pack("<I", len(checkpoint_counts))
            for n in checkpoint_counts:
                buffers = (PREFIX + self.pack_tail(n), PREFIX * self.has_draft, b"")
                data += struct.pack("<qii", n, n - 1, n - 1) + b"".join(map(pack_buffer, buffers))
        if self.has_draft:
            data += slot_file.DRAFT_MAGIC + pack_buffer(PREFIX + self.pack_section(positions)) + pack_buffer(b"")
        return data


@contextlib.contextmanager
def open_file(directory, data=b""):
    with contextlib.closing(StagingFile(directory)) as file:
        file.path.write_bytes(data)
        file.is_complete = True
        yield file


def save_file(store, model, data):
    with open_file(store.directory.parent, data) as file:
        splitter = SlotSplitter(KEY, file, slot_file.parse_slot_file(file, model.paged_count, SECRET), [], SECRET)
        for entry in splitter.entries:
            header, parts = splitter.build_header(entry), splitter.iter_parts(entry)
            store.write_entry(KEY, entry.name + HEAD_SUFFIX, header, parts, time.time()).commit()


@pytest.fixture
def store(tmp_path):
    return SnapshotStore(tmp_path / "prefix-cache", ByteSize(1 << 30))


@pytest.mark.parametrize("seed", range(40))
async def test_any_prefix_is_restored_in_order(store, tmp_path, seed):
    generator = random.Random(seed)
    model, count = FakeModel(generator), generator.choice([256, 512, generator.randint(257, 900)])
    tokens, positions = array("i", generator.choices(range(1000), k=count)), generator.sample(range(count), count)
    checkpoint_counts = sorted(generator.sample(range(1, count), 3)) * model.has_tail
    save_file(store, model, model.pack_file(tokens, positions, checkpoint_counts))
    for shared_count in (count, *generator.sample(range(1, count), 3)):
        match = await find_longest_match(
            store, ShardGroup([]), KEY, (tokens[:shared_count] + array("i", [1000])).tobytes()
        )
        resume_counts = [n for n in (*checkpoint_counts, count) if BLOCK_TOKENS <= n <= shared_count]
        assert match.token_count == (max(resume_counts, default=0) if model.has_tail else shared_count)
        if match.token_count:
            with open_file(tmp_path) as file:
                entries = [store.open_entry(KEY, name + HEAD_SUFFIX) for name in match.names]
                (assembler := SlotAssembler(entries, file, NONCE)).write_file()
                restored_count = assembler.token_count
                assert match.token_count <= restored_count < match.token_count + BLOCK_TOKENS
                assert file.path.read_bytes()[:-1] == model.pack_file(tokens[:restored_count], range(restored_count))


async def test_tokens_after_media_are_not_stored(store):
    model = FakeModel(random.Random(0))
    model.has_tail, tokens = False, array("i", [*range(300), -1, -1, *range(300)])
    save_file(store, model, model.pack_file(tokens, range(len(tokens))))
    assert (await find_longest_match(store, ShardGroup([]), KEY, tokens.tobytes())).token_count == 300


def test_slot_that_lacks_a_cell_is_rejected(store):
    model = FakeModel(random.Random(0))
    with pytest.raises(SnapshotError, match="one cell for each"):
        save_file(store, model, model.pack_file(array("i", range(300)), range(1, 300)))


def test_truncated_file_is_rejected(store):
    model = FakeModel(random.Random(0))
    model.has_tail = model.has_draft = model.has_values = False
    model.paged_count = model.layer_count
    data = model.pack_file(array("i", range(20)), range(20))
    for size in range(0, len(data), 7):
        with pytest.raises(SnapshotError, match="unknown format"):
            save_file(store, model, data[:size])
