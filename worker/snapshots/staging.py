"""The temporary file through which an engine saves or restores a slot.

On Linux it exists only in memory, because it holds the head's own layers unencrypted. The shards' tensors are holes in
it, so it needs memory for the head's share alone. Other systems get an ordinary file in the engine's private directory.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import sys
import time
import weakref
from pathlib import Path

from rpc.transport.buffered_socket import BytesLike
from worker.common.units import format_size
from worker.snapshots.store import SnapshotError
from worker.system import machine

_MIN_AVAILABLE_BYTES = 256 << 20
_POLL_SECONDS = 0.002
_MEMORY_CHECK_SECONDS = 0.05
# The portable builds of Python, such as uv's and conda's, have neither these constants nor `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_GROW = 1, 2, 1033, 4


def _create_memory_file() -> int:
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"slot", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class StagingFile:
    """A file that the engine opens as `path`. The reading and writing methods block."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / f"slot-{secrets.token_hex(8)}"
        self.is_complete = False
        """Whether the engine has stopped writing."""
        self._checked_at = 0.0
        if sys.platform == "linux":
            self._descriptor = _create_memory_file()
        else:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        # An abandoned thread may still use the descriptor, so its number must not be reused before the thread ends.
        weakref.finalize(self, os.close, self._descriptor)
        if sys.platform == "linux":
            self.path.symlink_to(f"/proc/{os.getpid()}/fd/{self._descriptor}")

    def close(self) -> None:
        """Free the content. A directory takes the file's name if the engine may yet try to create it."""
        self.reject_writes()
        os.ftruncate(self._descriptor, 0)
        with contextlib.suppress(OSError):
            self.path.unlink()
            if not self.is_complete:
                self.path.mkdir()
        self.is_complete = True

    def reject_writes(self) -> None:
        """Make the engine's next write fail, which ends its save at once."""
        if sys.platform == "linux":
            fcntl.fcntl(self._descriptor, _F_ADD_SEALS, _F_SEAL_GROW)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def check_memory(self, size: int = 0) -> None:
        """Raise SnapshotError if the file cannot grow by `size` bytes without exhausting the memory."""
        if sys.platform == "linux":
            limits = (machine.get_available_ram_bytes(), machine.get_cgroup_available_bytes())
            if (available := min(limit for limit in limits if limit is not None)) < size + _MIN_AVAILABLE_BYTES:
                raise SnapshotError(f"the head has only {format_size(available)} of RAM free")

    def wait_for_size(self, size: int | None) -> None:
        """Wait until the file has `size` bytes or the engine has stopped writing. None waits for the latter."""
        while not self.is_complete and (size is None or self.size < size):
            if time.monotonic() - self._checked_at > _MEMORY_CHECK_SECONDS:
                self._checked_at = time.monotonic()
                self.check_memory()
            time.sleep(_POLL_SECONDS)

    def read(self, offset: int, size: int) -> bytes:
        """Wait for `size` bytes at `offset`, and return them. The result is shorter if the file ends before that."""
        self.wait_for_size(offset + size)
        return os.pread(self._descriptor, max(0, min(size, self.size - offset)), offset)

    def write(self, offset: int, data: BytesLike) -> None:
        remaining = memoryview(data)
        while remaining:
            written = os.pwrite(self._descriptor, remaining, offset)
            remaining, offset = remaining[written:], offset + written

    def punch_hole(self, offset: int, size: int) -> None:
        """Wait for the engine to write a range, and free the pages that lie within it."""
        self.wait_for_size(offset + size)
        start, end = -(-offset // mmap.PAGESIZE) * mmap.PAGESIZE, (offset + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and start < end:
            with contextlib.suppress(ValueError), mmap.mmap(self._descriptor, end - start, offset=start) as pages:
                pages.madvise(mmap.MADV_REMOVE)
