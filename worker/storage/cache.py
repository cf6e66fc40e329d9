"""The on-disk weight cache. Its methods block, and may run concurrently in several threads and processes."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rpc.protocol.weight_refs import ChunkRef, compute_digest
from worker.common.units import ByteSize

DEFAULT_QUOTA = ByteSize(0.5, is_fraction=True)
SPARSE_SUFFIX = ".sparse"
_MIN_FREE_BYTES = 1 << 30
_STALE_TEMP_SECONDS = 3600


class PinSet:
    """The cache entries that one deployment uses, which are not evicted while it runs."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.total_bytes = 0

    def add(self, path: Path, size: int) -> None:
        self.total_bytes += size - self.sizes.get(path.name, 0)
        self.sizes[path.name] = size


class CacheEntry(NamedTuple):
    used_at_ns: int
    stored_bytes: int
    length: int
    name: str


def get_weights_dir(data_dir: Path) -> Path:
    return data_dir / "weights"


def get_stored_bytes(stat: os.stat_result) -> int:
    """Return the disk space that a file occupies, which excludes the holes of a sparse file."""
    return min(stat.st_size, stat.st_blocks * 512)


def scan_entries(directory: Path) -> list[CacheEntry]:
    entries = []
    with contextlib.suppress(OSError):
        for entry in os.scandir(directory):
            try:
                stat = entry.stat()
            except OSError:
                continue
            entries.append(CacheEntry(stat.st_mtime_ns, get_stored_bytes(stat), stat.st_size, entry.name))
    return entries


def remove_entry(directory: Path, name: str) -> bool:
    """Delete entry `name`, and return whether that succeeded. A sparse file that any worker has open is kept."""
    path = os.path.join(directory, name)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if name.endswith(SPARSE_SUFFIX):
            fcntl.flock(stack.enter_context(open(path, "rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)
        return True
    return False


def _compute_checksum(ref: ChunkRef, data: bytes) -> bytes:
    return b"" if ref.is_whole else compute_digest(ref.content_id + compute_digest(data))


class WeightCache:
    """An LRU cache of weight chunks, named by BLAKE3 digest, and of a head's sparse copies of model files.

    Release 0.1 also stored whole files here. Every reader verifies an entry against its chunk digests. A slice of a
    chunk has no such digest, so its entry ends with a checksum of its name and its bytes.
    """

    def __init__(self, directory: Path, quota: ByteSize) -> None:
        """Open the cache in `directory`. A fractional `quota` applies to the free disk space plus the cache's size."""
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        for stale in directory.glob("tmp*"):
            with contextlib.suppress(OSError):
                if time.time() - stale.stat().st_mtime > _STALE_TEMP_SECONDS:
                    stale.unlink()
        self._lock = threading.Lock()
        self._pins: tuple[PinSet, ...] = ()
        self.recount_usage()
        self.quota = quota.to_bytes(shutil.disk_usage(directory).free + self._used_bytes)

    def recount_usage(self) -> None:
        """Recompute the cache's size, which is necessary after another process has removed entries."""
        with self._lock:
            self._used_bytes: int = sum(entry.stored_bytes for entry in scan_entries(self.directory))

    def list_pinned_names(self) -> list[str]:
        return [name for pins in self._pins for name in list(pins.sizes)]

    @contextlib.contextmanager
    def open_pin_set(self) -> Iterator[PinSet]:
        """Yield a pin set that lasts until the block exits. This method does not block; call it on the event loop."""
        pins = PinSet()
        self._pins += (pins,)
        try:
            yield pins
        finally:
            self._pins = tuple(other for other in self._pins if other is not pins)

    def get_entry_path(self, name: bytes) -> Path:
        return self.directory / name.hex()

    def get_sparse_path(self, key: str) -> Path:
        return self.directory / f"{key}{SPARSE_SUFFIX}"

    def pin_entry(self, path: Path, pins: PinSet) -> bool:
        """Add the entry at `path` to `pins` and mark it as recently used. Return whether it exists."""
        try:
            os.utime(path)
            pins.add(path, get_stored_bytes(path.stat()))
        except OSError:
            return False
        return True

    def read(self, ref: ChunkRef) -> bytes | None:
        with contextlib.suppress(OSError):
            with self.get_entry_path(ref.content_id).open("rb") as file:
                data, checksum = file.read(ref.length), file.read()
            if checksum == _compute_checksum(ref, data) and (not ref.is_whole or ref.matches_digest(data)):
                return data
            self.get_entry_path(ref.content_id).unlink()
        return None

    def write(self, ref: ChunkRef, data: bytes, pins: PinSet) -> bool:
        """Store a chunk, and return whether it was stored. Without space, the load continues from the network."""
        with contextlib.suppress(OSError):
            if self.fits_quota(len(data)) and self.reserve_space(len(data)):
                descriptor, name = tempfile.mkstemp(dir=self.directory)
                try:
                    with open(descriptor, "wb") as file:
                        file.writelines((data, _compute_checksum(ref, data)))
                    pins.add(self.get_entry_path(ref.content_id), len(data))
                    os.replace(name, self.get_entry_path(ref.content_id))
                    return True
                except OSError:
                    os.unlink(name)
        return False

    def open_sparse_file(self, key: str, length: int) -> BinaryIO:
        """Open or create the sparse file for `key`. While it is open, no worker that shares the cache evicts it."""
        file = open(os.open(self.get_sparse_path(key), os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fstat(file.fileno()).st_size != length:
            file.truncate(length)
        return file

    def find_by_length(self, lengths: set[int]) -> list[tuple[int, Path]]:
        """Return the length and path of each entry whose length is in `lengths`, most recently used first."""
        entries = sorted((entry for entry in scan_entries(self.directory) if entry.length in lengths), reverse=True)
        return [(entry.length, self.directory / entry.name) for entry in entries]

    def get_available_bytes(self) -> int:
        """Return the bytes that a new deployment could pin. The quota does not apply, since a head needs its files."""
        with contextlib.suppress(OSError):
            return max(0, self._get_free_bytes() + max(0, self._used_bytes - self._get_pinned_bytes()))
        return 0

    def fits_quota(self, size: int) -> bool:
        """Return whether `size` more bytes can be pinned within the quota."""
        return self._get_pinned_bytes() + size <= self.quota

    def reserve_space(self, size: int) -> bool:
        """Evict least recently used unpinned entries, and return whether `size` more bytes fit on the disk."""
        with self._lock:
            if size > self.get_available_bytes():
                return False
            free_bytes = self._get_free_bytes()
            if self._used_bytes + size > self.quota or size > free_bytes:
                entries = sorted(scan_entries(self.directory))
                self._used_bytes = sum(entry.stored_bytes for entry in entries)
                # The margin keeps directory scans rare.
                target_bytes = min(self.quota, self._used_bytes + free_bytes) * 0.95 - size
                for entry in entries:
                    if self._used_bytes <= target_bytes:
                        break
                    if self._evict_entry(entry.name):
                        self._used_bytes -= entry.stored_bytes
            self._used_bytes += size
            return True

    def _evict_entry(self, name: str) -> bool:
        return not any(name in pins.sizes for pins in self._pins) and remove_entry(self.directory, name)

    def _get_pinned_bytes(self) -> int:
        return sum(pins.total_bytes for pins in self._pins)

    def _get_free_bytes(self) -> int:
        # Users may clear the cache by deleting its directory.
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        return shutil.disk_usage(self.directory).free - _MIN_FREE_BYTES
