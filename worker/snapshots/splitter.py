"""Splits a saved slot into snapshot entries: the head's own files, and the requests with which shards write theirs."""

import functools
import operator
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from rpc.head.checkpoints import MAX_SHARD_COUNT, find_checkpoint_parts
from rpc.head.slot_transfer import PagedAccess, SlotSave
from rpc.protocol.paged import PagedTensor
from rpc.protocol.wire import CHUNK_BYTES, get_tensor_name
from rpc.shard.paged_rows import RowGather, transpose_elements
from rpc.transport.buffered_socket import BytesLike
from worker.protocol.snapshots import BLOCK_TOKENS, ShardEntry, SnapshotKey, StoreEntriesRequest
from worker.snapshots.entries import TOKEN_BYTES, EntryChain, EntryHeader, StoredSection, get_rows_part
from worker.snapshots.slot_file import (
    NULL_TOKEN,
    ByteRange,
    CacheSection,
    ResumePoint,
    SavedSlot,
    SlotFileSource,
    TensorLayout,
)
from worker.snapshots.store import SnapshotError

_MAX_GAP_ROWS = 256
RowIndices = NDArray[np.intp]


class PlannedEntry(NamedTuple):
    name: str
    start: int
    end: int
    resume_point: ResumePoint | None = None
    version: bytes = b""


class _SortedSection:
    """A section, with its rows in order of position. The engine saves them in order of cell index."""

    def __init__(self, section: CacheSection) -> None:
        self.section = section
        self._cells = np.frombuffer(section.cells, np.int32).reshape(-1, max(1, section.layout.cell_bytes // 4))
        self._order = np.argsort(self._cells[:, 0], kind="stable")
        self.positions = self._cells[self._order, 0]

    def select_rows(self, entry: PlannedEntry) -> RowIndices:
        return self._order[slice(*np.searchsorted(self.positions, (entry.start, entry.end)))]

    def build_stored(self, entry: PlannedEntry) -> StoredSection:
        return StoredSection(self.section.layout, self._cells[self.select_rows(entry)].tobytes())

    def read_rows(self, file: SlotFileSource, entry: PlannedEntry) -> Iterator[tuple[int, BytesLike]]:
        """Yield the index of each of the head's tensors, with the entry's rows."""
        if not len(rows := self.select_rows(entry)):
            return
        gather = RowGather(rows, _MAX_GAP_ROWS)
        for index, (tensor, offset) in enumerate(zip(self.section.layout.tensors, self.section.offsets, strict=True)):
            if not tensor.is_on_shards:
                read_span = functools.partial(self._read_span, file, offset, tensor)
                yield index, gather.read_rows(read_span, tensor.row_bytes)

    def _read_span(self, file: SlotFileSource, offset: int, tensor: TensorLayout, first_row: int, count: int) -> bytes:
        row_bytes, column_count = tensor.row_bytes, tensor.column_count
        if not column_count:
            return file.read(offset + first_row * row_bytes, count * row_bytes)
        element_bytes, cell_count = row_bytes // column_count, len(self._cells)
        columns = b"".join(
            file.read(offset + (column * cell_count + first_row) * element_bytes, count * element_bytes)
            for column in range(column_count)
        )
        return transpose_elements(columns, column_count, count)


class SlotSplitter:
    """The entries of one saved slot. Methods block, and raise SnapshotError if the slot is inconsistent."""

    def __init__(
        self, key: SnapshotKey, file: SlotFileSource, saved: SavedSlot, saves: Sequence[SlotSave], handle_secret: bytes
    ) -> None:
        self._key, self._file, self._saved, self._handle_secret = key, file, saved, handle_secret
        self._sections = list(map(_SortedSection, saved.sections))
        self._draft_sections = list(map(_SortedSection, saved.draft_sections))
        self._has_tail = saved.final_point.tail.size > 0
        token_count = self._count_usable_tokens()
        for section in self._sections:
            if not np.array_equal(section.positions[section.positions < token_count], np.arange(token_count)):
                raise SnapshotError(f"the slot's cache does not have one cell for each of {token_count} tokens")
        self._check_markers(saves)
        self._shard_groups = [self._group_accesses(index, save.accesses) for index, save in enumerate(saves)]
        chain = EntryChain(key, saved.tokens[: token_count * TOKEN_BYTES])
        self.entries = [
            PlannedEntry(name, level * BLOCK_TOKENS, (level + 1) * BLOCK_TOKENS)
            for level, name in enumerate(chain.block_names)
        ]
        for point in self._select_resume_points(token_count):
            start, name = point.token_count // BLOCK_TOKENS * BLOCK_TOKENS, chain.get_end_name(point.token_count)
            self.entries.append(PlannedEntry(name, start, point.token_count, point, secrets.token_bytes(16)))

    def _check_markers(self, saves: Sequence[SlotSave]) -> None:
        """Raise SnapshotError unless the sections have every tensor for which the engine received zeros."""
        names = (Counter(get_tensor_name(access.tensor.descriptor) for access in save.accesses) for save in saves)
        expected_count = functools.reduce(operator.or_, names, Counter[bytes]()).total()
        if (marker_count := sum(len(section.markers) for section in self._saved.sections)) != expected_count:
            raise SnapshotError(f"the slot file has {marker_count} of the shards' tensors; expected {expected_count}")

    def _count_usable_tokens(self) -> int:
        """Return the length of the prefix that has no media, and for which the draft has state too.

        An EAGLE-3 draft is one token behind. The engine fails a request whose slot was restored with that gap.
        """
        tokens = np.frombuffer(self._saved.tokens, np.int32)
        counts = [len(tokens), *np.flatnonzero(tokens == NULL_TOKEN)[:1]]
        if not self._saved.final_point.speculative_state.size:
            counts += [section.positions[-1] + 1 for section in self._draft_sections if len(section.positions)]
        return int(min(counts))

    def _select_resume_points(self, token_count: int) -> list[ResumePoint]:
        final = self._saved.final_point
        if not self._has_tail:
            return [final._replace(token_count=token_count)] if token_count % BLOCK_TOKENS else []
        points = {point.token_count: point for point in (*self._saved.checkpoints, final)}
        return [point for count, point in points.items() if BLOCK_TOKENS <= count <= token_count]

    def _group_accesses(
        self, shard_index: int, accesses: Sequence[PagedAccess]
    ) -> list[tuple[_SortedSection, list[PagedTensor], NDArray[np.uint32]]]:
        """Return, for each section that a shard has tensors of, those tensors and the cell index of each row.

        With tensor parallelism a tensor starts with one rank's marker, but every rank has a part. Such a model has only
        one section.
        """
        groups, remaining = [], list(accesses)
        for section in self._sections:
            marker_count = sum(shard == shard_index for shard, _ in section.section.markers)
            count = marker_count if len(self._sections) > 1 else len(remaining)
            group, remaining = remaining[:count], remaining[count:]
            if group:
                cells = np.concatenate([np.arange(first, first + size) for first, size in group[0].cell_runs])
                if len(cells) != len(section.positions) or any(item.cell_runs != group[0].cell_runs for item in group):
                    raise SnapshotError(f"shard {shard_index} was asked for other cells than the slot file has")
                groups.append((section, [access.tensor for access in group], cells.astype(np.uint32)))
        if remaining:
            raise SnapshotError(f"{len(remaining)} paged tensors of shard {shard_index} are not in the slot file")
        return groups

    def build_shard_requests(self, entries: Sequence[PlannedEntry]) -> list[StoreEntriesRequest]:
        """Return each shard's request to store its part of `entries`."""
        handles = [self._find_handles(entry.resume_point) for entry in entries]
        return [
            StoreEntriesRequest(
                self._key,
                [tensors for _, tensors, _ in groups],
                [
                    ShardEntry(
                        entry.name,
                        entry.version,
                        [cells[section.select_rows(entry)].tobytes() for section, _, cells in groups],
                        *entry_handles.get(shard_index, (0, [])),
                    )
                    for entry, entry_handles in zip(entries, handles, strict=True)
                ],
            )
            for shard_index, groups in enumerate(self._shard_groups)
        ]

    def _find_handles(self, point: ResumePoint | None) -> dict[int, tuple[int, list[int]]]:
        """Return the checkpoint ID and the part indices that the tail of `point` refers to, by shard index."""
        parts = defaultdict[int, set[int]](set)
        for chunk in self._read_chunks(point.tail) if point else ():
            for checkpoint_id, part in find_checkpoint_parts(chunk, self._handle_secret):
                parts[checkpoint_id].add(part)
        handles = {id % MAX_SHARD_COUNT: (id, sorted(indices)) for id, indices in parts.items()}
        if len(handles) < len(parts):
            raise SnapshotError("a tail refers to several checkpoints on one shard")
        return handles

    def build_header(self, entry: PlannedEntry) -> bytes:
        point = entry.resume_point
        header = EntryHeader(
            self._saved.tokens[entry.start * TOKEN_BYTES : entry.end * TOKEN_BYTES],
            [section.build_stored(entry) for section in self._sections],
            [section.build_stored(entry) for section in self._draft_sections],
            self._saved.draft_prefix,
            self._has_tail,
            entry.version,
            self._handle_secret if point else b"",
            self._file.read(*point.speculative_state) if point else b"",
        )
        return msgspec.msgpack.encode(header)

    def iter_parts(self, entry: PlannedEntry) -> Iterator[tuple[str, BytesLike]]:
        """Yield the named parts of the head's file for `entry`."""
        for is_draft, sections in ((False, self._sections), (True, self._draft_sections)):
            for section_index, section in enumerate(sections):
                for index, rows in section.read_rows(self._file, entry):
                    yield get_rows_part(section_index, index, is_draft=is_draft), rows
        if point := entry.resume_point:
            for name, byte_range in (("tail", point.tail), ("draft-tail", point.draft_tail)):
                for index, chunk in enumerate(self._read_chunks(byte_range)):
                    yield f"{name}/{index}", zstandard.compress(chunk, -1)  # handles compress to almost nothing

    def _read_chunks(self, byte_range: ByteRange) -> Iterator[bytes]:
        for position in range(0, byte_range.size, CHUNK_BYTES):
            yield self._file.read(byte_range.offset + position, min(CHUNK_BYTES, byte_range.size - position))
