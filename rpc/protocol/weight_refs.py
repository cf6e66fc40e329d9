"""References to weights: a chunk of a model file, or the slice of a chunk that one tensor-parallel rank holds."""

import struct
from typing import NamedTuple

from blake3 import blake3

from rpc.protocol.wire import RpcError

CHUNK_REF = struct.Struct("<32sHQIqQQI")


def compute_digest(data: bytes) -> bytes:
    return blake3(data).digest()


class StridedRange(NamedTuple):
    """`row_count` byte ranges of `width` bytes, `stride` bytes apart, such as a column slice of a tensor."""

    start: int
    width: int
    stride: int
    row_count: int

    @property
    def end(self) -> int:
        return self.start + (self.row_count - 1) * self.stride + self.width

    def count_bytes_before(self, position: int) -> int:
        """Return the number of bytes in the range that lie before `position`."""
        full_rows, remainder = divmod(max(0, min(position, self.end) - self.start), self.stride)
        return full_rows * self.width + min(remainder, self.width)


_WHOLE_CHUNK = StridedRange(0, 0, 0, 0)


class ChunkRef(NamedTuple):
    """A chunk of weights: its digest, its location in the model's files, and the selected bytes."""

    digest: bytes
    part: int
    offset: int
    size: int
    byte_range: StridedRange = _WHOLE_CHUNK
    """The selected bytes, relative to the chunk's start. The first and last rows may extend beyond the chunk."""

    def pack(self) -> bytes:
        return CHUNK_REF.pack(*self[:4], *self.byte_range)

    def matches_digest(self, data: bytes) -> bool:
        """Return whether `data` is the whole chunk."""
        return compute_digest(data) == self.digest

    @property
    def is_whole(self) -> bool:
        return not self.byte_range.row_count

    @property
    def length(self) -> int:
        """The number of selected bytes."""
        return (
            self.size
            if self.is_whole
            else self.byte_range.count_bytes_before(self.size) - self.byte_range.count_bytes_before(0)
        )

    @property
    def content_id(self) -> bytes:
        """An ID that is equal for two references only if they select the same bytes."""
        return (
            self.digest
            if self.is_whole
            else compute_digest(CHUNK_REF.pack(self.digest, 0, 0, self.size, *self.byte_range))
        )

    def intersect_range(self, byte_range: StridedRange) -> ChunkRef | None:
        """Return the slice of this whole chunk that `byte_range` covers, or None if they do not overlap.

        `byte_range` is relative to the start of the file.
        """
        byte_range = byte_range._replace(start=byte_range.start - self.offset)
        skipped_bytes, length = (
            byte_range.count_bytes_before(0),
            byte_range.count_bytes_before(self.size) - byte_range.count_bytes_before(0),
        )
        if length in (0, self.size):
            return self if length else None
        first_row, last_row = skipped_bytes // byte_range.width, (skipped_bytes + length - 1) // byte_range.width
        start = byte_range.start + first_row * byte_range.stride
        if first_row == last_row:
            return self._replace(byte_range=StridedRange(max(0, start), length, length, 1))
        return self._replace(byte_range=byte_range._replace(start=start, row_count=last_row - first_row + 1))

    def extract_slice(self, chunk: bytes) -> bytes:
        """Return the selected bytes of the whole `chunk`."""
        if self.is_whole:
            return chunk
        start, width, stride, _ = self.byte_range
        return b"".join(
            [chunk[max(0, offset) : offset + width] for offset in range(start, self.byte_range.end, stride)]
        )


def unpack_refs(packed: bytes) -> list[ChunkRef]:
    if len(packed) % CHUNK_REF.size:
        raise RpcError(f"chunk reference list has {len(packed)} bytes; expected a multiple of {CHUNK_REF.size}")
    refs = [
        ChunkRef(digest, part, offset, size, StridedRange(*byte_range))
        for digest, part, offset, size, *byte_range in CHUNK_REF.iter_unpack(packed)
    ]
    for ref in refs:
        if not (ref.is_whole or _overlaps_chunk(ref.byte_range, ref.size)):
            raise RpcError(f"{ref.byte_range} is not a valid slice of a chunk of {ref.size} bytes")
    return refs


def _overlaps_chunk(byte_range: StridedRange, size: int) -> bool:
    return (
        0 < byte_range.width <= byte_range.stride
        and byte_range.start + byte_range.width > 0
        and byte_range.end - byte_range.width < size
    )
