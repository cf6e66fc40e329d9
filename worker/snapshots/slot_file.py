"""Parses the file in which llama-server saves a slot. This depends on llama.cpp's version.

The file has the slot's tokens, the model's state, and two optional appendices: the checkpoints, and the draft's state.
A state starts with the sections of its full-attention caches, which have a row for each token. The rest, its tail, is
opaque: sliding windows and recurrent states. A checkpoint is the tail of an earlier state.
"""

import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from rpc.protocol.paged import PAGED_MARKER
from rpc.protocol.wire import U32, U64
from worker.snapshots.store import SnapshotError

FILE_HEADER = struct.Struct("<IIIiII")
"""The magic, the version, the number of packed values, a null token, the tokens' format and the token count."""
FILE_MAGIC, FILE_VERSION, NULL_TOKEN, TOKENS_VERSION = 0x67677371, 4, -1, 1
CHECKPOINTS_MAGIC, DRAFT_MAGIC = b"SCKP" + U32.pack(1), b"SDFT" + U32.pack(1)
SECTION_HEADER = struct.Struct("<II")
"""The stream count and the cell count."""
STATE_PREFIX_BYTES = 8
"""The magic and the sequence ID that precede a checkpoint or a draft's state."""
_CELL_SIZES = (12, 24)  # a position, a sequence count and a sequence ID; some models add three more values
_DATA_HEADER = struct.Struct("<IIII")  # whether V is transposed, the layer count, and two rotation sizes
_ROWS_HEADER = struct.Struct("<iQ")  # the type and the row size
_COLUMNS_HEADER = struct.Struct("<iII")  # the type, the element size and the column count
_CHECKPOINT_HEADER = struct.Struct("<qii")  # the token count and two positions
_MAX_TYPE, _MAX_ROW_BYTES, _MAX_LAYERS = 256, 1 << 20, 1024
_SEARCH_BYTES = 4 << 20


class SlotFileSource(Protocol):
    @property
    def size(self) -> int: ...
    def wait_for_size(self, size: int | None) -> None: ...
    def read(self, offset: int, size: int) -> bytes: ...
    def punch_hole(self, offset: int, size: int) -> None: ...


class TensorLayout(msgspec.Struct, frozen=True, array_like=True):
    header: bytes
    row_bytes: int
    column_count: int
    """The number of columns if the tensor is transposed, or else 0."""
    is_on_shards: bool


class SectionLayout(msgspec.Struct, frozen=True):
    """The part of a section that is the same for any tokens."""

    cell_bytes: int = 0
    header: bytes = b""
    tensors: tuple[TensorLayout, ...] = ()


@dataclass
class CacheSection:
    layout: SectionLayout = field(default_factory=SectionLayout)
    cells: bytes = b""
    """The metadata of each cell, in the order of the rows. Each starts with the token's position."""
    offsets: list[int] = field(default_factory=list)
    """The offset in the file of each tensor's data."""
    markers: list[tuple[int, int]] = field(default_factory=list)
    """The shard index and the tensor index in each marker."""


class ByteRange(NamedTuple):
    offset: int = 0
    size: int = 0

    def skip(self, size: int) -> ByteRange:
        return ByteRange(self.offset + size, max(0, self.size - size))


class ResumePoint(NamedTuple):
    """The state, besides the sections, with which a conversation continues after `token_count` tokens."""

    token_count: int
    tail: ByteRange
    draft_tail: ByteRange
    speculative_state: ByteRange


@dataclass
class SavedSlot:
    tokens: bytes
    """The 32-bit token IDs. An image or a sound is a run of NULL_TOKEN."""
    sections: list[CacheSection]
    draft_sections: list[CacheSection]
    draft_prefix: bytes
    """The first STATE_PREFIX_BYTES of the draft's state, or b"" if that state is absent or unusable."""
    final_point: ResumePoint
    checkpoints: list[ResumePoint]


class _FormatError(Exception):
    """The bytes at an offset are not the structure that was tried."""


class _Cursor:
    def __init__(self, file: SlotFileSource, offset: int, end: int = 1 << 62) -> None:
        self.file, self.offset, self.end = file, offset, end

    def read(self, size: int) -> bytes:
        if self.offset + size > self.end or len(data := self.file.read(self.offset, size)) < size:
            raise _FormatError
        self.offset += size
        return data

    def unpack(self, layout: struct.Struct) -> tuple[int, ...]:
        return layout.unpack(self.read(layout.size))

    def skip_buffer(self) -> ByteRange:
        """Skip a length-prefixed buffer, and return its location."""
        (size,) = self.unpack(U64)
        self.offset += size
        if self.offset > self.end:
            raise _FormatError
        return ByteRange(self.offset - size, size)

    @contextlib.contextmanager
    def try_parse(self) -> Iterator[None]:
        """Undo the block's reads if it raises _FormatError."""
        start = self.offset
        try:
            yield
        except _FormatError:
            self.offset = start


def parse_slot_file(file: SlotFileSource, paged_count: int, secret: bytes) -> SavedSlot:
    """Parse `file` while the engine writes it, and free the space of the shards' tensors. Raise SnapshotError.

    The model has `paged_count` paged tensors. Those on shards start with a marker that has `secret`.
    """
    try:
        cursor = _Cursor(file, 0)
        magic, version, packed_count, null_token, tokens_version, token_count = cursor.unpack(FILE_HEADER)
        if (magic, version, null_token, tokens_version) != (FILE_MAGIC, FILE_VERSION, NULL_TOKEN, TOKENS_VERSION):
            raise _FormatError
        tokens, cursor.offset = cursor.read(4 * token_count), 4 * (3 + packed_count)
        sections: list[CacheSection] = []
        while sum(len(section.layout.tensors) for section in sections) < paged_count:
            if not (section := _parse_section(cursor, secret)).cells:
                raise _FormatError
            sections.append(section)
        if not paged_count:  # a model whose layers all have a window still has a full-attention cache, with no layers
            with cursor.try_parse():
                if (section := _parse_section(cursor, secret)).layout.tensors or not section.cells:
                    raise _FormatError
                sections.append(section)
        file.wait_for_size(None)
        tail_end, checkpoints, draft, speculative_state = _find_appendices(file, cursor.offset)
    except _FormatError:
        raise SnapshotError("the engine's slot file has an unknown format") from None
    tail = ByteRange(cursor.offset, tail_end - cursor.offset)
    draft_sections, draft_tail = _parse_draft(file, draft, secret, has_tail=tail.size > 0)
    is_draft_usable = draft.size and (tail.size or not draft_tail.size)
    draft_prefix = file.read(draft.offset, STATE_PREFIX_BYTES) if is_draft_usable else b""
    final_point = ResumePoint(token_count, tail, draft_tail if draft_prefix else ByteRange(), speculative_state)
    return SavedSlot(tokens, sections, draft_sections if draft_prefix else [], draft_prefix, final_point, checkpoints)


def _parse_section(cursor: _Cursor, secret: bytes) -> CacheSection:
    stream_count, cell_count = cursor.unpack(SECTION_HEADER)
    if stream_count != 1:
        raise _FormatError
    if not cell_count:
        return CacheSection()
    for cell_bytes in _CELL_SIZES:
        with cursor.try_parse():
            return _parse_cells_and_tensors(cursor, cell_count, cell_bytes, secret)
    raise _FormatError


def _parse_cells_and_tensors(cursor: _Cursor, cell_count: int, cell_bytes: int, secret: bytes) -> CacheSection:
    section = CacheSection(cells=cursor.read(cell_count * cell_bytes))
    values, stride = memoryview(section.cells).cast("i"), cell_bytes // 4
    if set(values[1::stride]) != {1} or len(set(values[stride - 1 :: stride])) != 1:
        raise _FormatError
    header = cursor.read(_DATA_HEADER.size)
    is_transposed, layer_count, _, _ = _DATA_HEADER.unpack(header)
    if is_transposed > 1 or layer_count > _MAX_LAYERS:
        raise _FormatError
    tensors = [_parse_tensor(cursor, cell_count, secret, is_transposed=False) for _ in range(layer_count)]
    with cursor.try_parse():  # nothing in the file says whether the cache has V tensors
        tensors += [
            _parse_tensor(cursor, cell_count, secret, is_transposed=bool(is_transposed)) for _ in range(layer_count)
        ]
    section.layout = SectionLayout(cell_bytes, header, tuple(layout for layout, _, _ in tensors))
    section.offsets = [offset for _, offset, _ in tensors]
    section.markers = [marker for _, _, marker in tensors if marker]
    return section


def _parse_tensor(
    cursor: _Cursor, cell_count: int, secret: bytes, *, is_transposed: bool
) -> tuple[TensorLayout, int, tuple[int, int] | None]:
    """Return a tensor's layout, the offset of its data, and the indices in its marker if it has one."""
    header = cursor.read(_ROWS_HEADER.size)
    tensor_type, row_bytes, column_count = *_ROWS_HEADER.unpack(header), 0
    if is_transposed:
        _, element_bytes, column_count = _COLUMNS_HEADER.unpack(header)
        row_bytes = element_bytes * column_count if element_bytes in (2, 4) else 0
    if not (0 <= tensor_type < _MAX_TYPE and 0 < row_bytes <= _MAX_ROW_BYTES):
        raise _FormatError
    offset, size = cursor.offset, row_bytes * cell_count
    marker = cursor.read(min(size, PAGED_MARKER.size))
    if is_on_shards := len(marker) == PAGED_MARKER.size and marker.startswith(secret):
        cursor.file.punch_hole(offset, size)
    cursor.offset = offset + size - 1
    cursor.read(1)
    layout = TensorLayout(header, row_bytes, column_count, is_on_shards)
    return layout, offset, PAGED_MARKER.unpack(marker)[1:] if is_on_shards else None


def _find_appendices(file: SlotFileSource, start: int) -> tuple[int, list[ResumePoint], ByteRange, ByteRange]:
    """Return the end of the state, the checkpoints, the draft's state and the speculative state.

    The state has no length, so its end is the first offset from which appendices parse up to the end of the file.
    """
    for offset in range(start, file.size, _SEARCH_BYTES):
        data = file.read(offset, _SEARCH_BYTES + len(DRAFT_MAGIC))
        for index in sorted(index for magic in (CHECKPOINTS_MAGIC, DRAFT_MAGIC) for index in _find_all(data, magic)):
            with contextlib.suppress(_FormatError):
                return offset + index, *_parse_appendices(_Cursor(file, offset + index, file.size))
    return file.size, [], ByteRange(), ByteRange()


def _find_all(data: bytes, pattern: bytes) -> Iterator[int]:
    index = -1
    while (index := data.find(pattern, index + 1)) >= 0:
        yield index


def _parse_appendices(cursor: _Cursor) -> tuple[list[ResumePoint], ByteRange, ByteRange]:
    checkpoints, draft, speculative_state = [], ByteRange(), ByteRange()
    if (magic := cursor.read(len(CHECKPOINTS_MAGIC))) == CHECKPOINTS_MAGIC:
        for _ in range(*cursor.unpack(U32)):
            token_count, _, _ = cursor.unpack(_CHECKPOINT_HEADER)
            tail, draft_tail = (cursor.skip_buffer().skip(STATE_PREFIX_BYTES) for _ in range(2))
            checkpoints.append(ResumePoint(token_count, tail, draft_tail, cursor.skip_buffer()))
        magic = cursor.read(len(DRAFT_MAGIC)) if cursor.offset < cursor.end else b""
    if magic == DRAFT_MAGIC:
        draft, speculative_state = cursor.skip_buffer(), cursor.skip_buffer()
    if cursor.offset != cursor.end or magic not in (b"", DRAFT_MAGIC):
        raise _FormatError
    return checkpoints, draft, speculative_state


def _parse_draft(
    file: SlotFileSource, draft: ByteRange, secret: bytes, *, has_tail: bool
) -> tuple[list[CacheSection], ByteRange]:
    """Return the draft's sections and tail. If the model has a tail, a checkpoint has all but one section."""
    state, sections = draft.skip(STATE_PREFIX_BYTES), list[CacheSection]()
    cursor = _Cursor(file, state.offset, state.offset + state.size)
    while cursor.offset < cursor.end and not (has_tail and sections):
        start = cursor.offset
        with cursor.try_parse():
            sections.append(_parse_section(cursor, secret))
        if cursor.offset == start:
            break
    return sections, ByteRange(cursor.offset, cursor.end - cursor.offset)
