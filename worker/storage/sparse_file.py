"""File system and page cache operations on a head's sparse copy of a model file. All of them block."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from rpc.protocol.weight_refs import ChunkRef

_PROBE_BYTES = 4 << 20
_FILE_CLONE_RANGE = struct.Struct("qQQQ")  # source descriptor, source offset, length, destination offset


def supports_holes(directory: Path) -> bool:
    """Return whether holes take no space in `directory`. They do on exFAT, and on tmpfs once they are mapped."""
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(_PROBE_BYTES)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
                # Mapping a hole can raise SIGBUS on a full tmpfs. Through a system call, that is an OSError.
                os.pwrite(file.fileno(), memoryview(mapping)[-1:], 0)
            return os.fstat(file.fileno()).st_blocks * 512 <= os.fstat(file.fileno()).st_blksize
    return False


def _align_inward(start: int, end: int, alignment: int) -> tuple[int, int]:
    return -(-start // alignment) * alignment, end // alignment * alignment


class SparseFile:
    """A cache entry from `WeightCache.open_sparse_file`, of which one deployment uses the chunks `refs`."""

    def __init__(self, path: Path, file: BinaryIO, refs: Sequence[ChunkRef]) -> None:
        """`refs` must be ordered by offset."""
        self.path, self.refs = path, refs
        self._descriptor = file.fileno()
        starts = [0, *(ref.offset + ref.size for ref in refs)]
        ends = [*(ref.offset for ref in refs), self.stat().st_size]
        gaps = (_align_inward(start, end, mmap.PAGESIZE) for start, end in zip(starts, ends, strict=True))
        self._unused_ranges = [(start, end) for start, end in gaps if start < end]
        self.unwritten_offsets = self._find_unwritten_offsets()
        """The offsets of the chunks that overlapped a hole when the file was opened."""
        self.unwritten_bytes = sum(ref.size for ref in refs if ref.offset in self.unwritten_offsets)
        if sys.platform == "linux":  # readahead would cache pages that the engine has not read
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def stat(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def _find_unwritten_offsets(self) -> set[int]:
        offsets, hole_offset = set(), -1
        for ref in self.refs:
            if hole_offset < ref.offset:
                try:
                    hole_offset = os.lseek(self._descriptor, ref.offset, os.SEEK_HOLE)
                except OSError:
                    hole_offset = ref.offset
            if hole_offset < ref.offset + ref.size:
                offsets.add(ref.offset)
        return offsets

    def has_chunk(self, ref: ChunkRef) -> bool:
        with contextlib.suppress(OSError):
            return ref.matches_digest(os.pread(self._descriptor, ref.size, ref.offset))
        return False

    def write_chunk(self, offset: int, data: bytes, source: Path | None) -> None:
        """Store the verified `data`. If it came from the same `offset` of `source`, share its blocks where possible."""
        start, end = _align_inward(offset, offset + len(data), self.stat().st_blksize)
        # The comparison detects a write to `source` since `data` was read.
        if (
            source
            and start < end
            and self._clone_range(source, start, end)
            and os.pread(self._descriptor, end - start, start) == data[start - offset : end - offset]
        ):
            self._write_bytes(offset, data[: start - offset])
            self._write_bytes(end, data[end - offset :])
        else:
            self._write_bytes(offset, data)

    def _write_bytes(self, offset: int, data: bytes) -> None:
        while data:
            written_bytes = os.pwrite(self._descriptor, data, offset)
            data, offset = data[written_bytes:], offset + written_bytes

    def _clone_range(self, source: Path, start: int, end: int) -> bool:
        """Reflink a range of `source`, and return whether that succeeded. XFS and Btrfs support it."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError), source.open("rb") as file:
                argument = _FILE_CLONE_RANGE.pack(file.fileno(), start, end - start, start)
                fcntl.ioctl(self._descriptor, fcntl.FICLONERANGE, argument)
                return True
        return False

    def punch_unused_ranges(self) -> bool:
        """Deallocate everything but `refs`, unless another deployment has the file open. Return whether it changed."""
        if sys.platform == "linux" and (ranges := [span for span in self._unused_ranges if self._has_data(*span)]):
            with contextlib.suppress(OSError), self._lock_exclusively(), mmap.mmap(self._descriptor, 0) as mapping:
                for start, end in ranges:
                    mapping.madvise(mmap.MADV_REMOVE, start, end - start)
                return True
        return False

    def _has_data(self, start: int, end: int) -> bool:
        with contextlib.suppress(OSError):  # there is no data between `start` and the end of the file
            return os.lseek(self._descriptor, start, os.SEEK_DATA) < end
        return False

    @contextlib.contextmanager
    def _lock_exclusively(self) -> Iterator[None]:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # a failed conversion also releases the shared lock

    def evict_unused_pages(self) -> None:
        """Drop everything but `refs` from the page cache, which a read of a hole fills with zeros."""
        if sys.platform == "linux":
            for start, end in self._unused_ranges:
                os.posix_fadvise(self._descriptor, start, end - start, os.POSIX_FADV_DONTNEED)

    def find_resident_chunks(self, refs: Iterable[ChunkRef]) -> list[ChunkRef]:
        """Return those of `refs` that are in the page cache, going by the last page that each one fills."""
        mincore, page_state = ctypes.CDLL(None).mincore, ctypes.c_ubyte()
        mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_ubyte))
        with contextlib.suppress(OSError, ValueError), mmap.mmap(self._descriptor, 0) as mapping:
            address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            return [
                ref
                for ref in refs
                if mincore(address + ((ref.offset + ref.size) // mmap.PAGESIZE - 1) * mmap.PAGESIZE, 1, page_state) == 0
                and page_state.value & 1
            ]
        return []
