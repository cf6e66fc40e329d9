"""A node's encrypted snapshot entries on disk. Methods block, and may run in several threads and processes at once.

An entry is a file of named parts, each sealed with AES-256-GCM. A sealed index and its length follow the parts. The
file's name and the part's name are authenticated, so no entry or part can pass for another.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rpc.protocol.wire import U32
from rpc.transport.buffered_socket import BytesLike
from worker.common.errors import ClusterError
from worker.common.units import ByteSize
from worker.protocol.snapshots import SnapshotKey
from worker.snapshots.maintenance import list_namespace_dirs, scan_snapshot_files

DEFAULT_SNAPSHOT_QUOTA = ByteSize(0.1, is_fraction=True)
MAX_AGE_SECONDS = 7 * 24 * 3600
_STALE_TEMP_SECONDS = 3600
_MIN_FREE_BYTES = 2 << 30  # more than the weight cache leaves, so that conversations are the first to give way
_NONCE_BYTES, _TAG_BYTES = 12, 16
_INDEX_PART = ""
_SCRATCH_BYTES = 2 << 20
_thread_state = threading.local()


class SnapshotError(ClusterError):
    """A snapshot cannot be saved or restored. This is a cache miss, and never an error of a request."""


class _EntryIndex(msgspec.Struct, frozen=True):
    header: bytes
    parts: dict[str, tuple[int, int]]
    """The offset and plaintext size of each part."""


class StoredEntry:
    """An entry that is open for reading. A missing or damaged file raises SnapshotError, and is deleted."""

    def __init__(self, path: Path, key: SnapshotKey) -> None:
        self._path, self._cipher = path, AESGCM(key.secret)
        try:
            with path.open("rb") as file:
                end = file.seek(-U32.size, os.SEEK_END)
                (size,) = U32.unpack(file.read())
        except OSError as error:
            raise self.discard(f"it is unreadable: {error.strerror}") from None
        self._unseal(_INDEX_PART, end - size - _NONCE_BYTES - _TAG_BYTES, data := bytearray(min(size, end)))
        index = msgspec.msgpack.decode(data, type=_EntryIndex)
        self.header, self._parts = index.header, index.parts
        self.part_sizes = {name: size for name, (_, size) in index.parts.items()}

    def read_part(self, name: str) -> bytes:
        self.read_part_into(name, data := bytearray(self.part_sizes.get(name, 0)))
        return bytes(data)

    def read_part_into(self, name: str, output: bytearray | memoryview) -> None:
        """Fill `output`, which must have the part's size. After an error its content must not be used."""
        if name not in self._parts:
            raise self.discard(f"it has no part {name}")
        self._unseal(name, self._parts[name][0], output)

    def discard(self, reason: str) -> SnapshotError:
        """Delete the file, and return an error to raise."""
        with contextlib.suppress(OSError):
            self._path.unlink()
        return SnapshotError(f"the snapshot entry {self._path.name} was discarded, because {reason}")

    def _unseal(self, part: str, offset: int, output: bytearray | memoryview) -> None:
        sealed = _get_scratch_buffer(_NONCE_BYTES + len(output) + _TAG_BYTES)
        try:
            with open(self._path, "rb", buffering=0) as file:
                sealed = sealed[: os.preadv(file.fileno(), [sealed], offset)]
            self._cipher.decrypt_into(
                sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], _bind_part(self._path, part), output
            )
        except OSError, InvalidTag, ValueError:
            raise self.discard("it is damaged") from None


def _get_scratch_buffer(size: int) -> memoryview:
    """Return a buffer that is valid until this thread's next call. Clearing a new one costs half as much as AES."""
    if size > _SCRATCH_BYTES:
        return memoryview(bytearray(size))
    if not hasattr(_thread_state, "scratch"):
        _thread_state.scratch = memoryview(bytearray(_SCRATCH_BYTES))
    scratch: memoryview = _thread_state.scratch
    return scratch[:size]


def _bind_part(path: Path, part: str) -> bytes:
    return f"{path.name}/{part}".encode()


class PendingEntry:
    """A written entry that no reader can see until it is committed."""

    def __init__(self, temp_path: Path, path: Path) -> None:
        self._temp_path, self._path = temp_path, path

    def commit(self) -> None:
        with contextlib.suppress(OSError):
            self._temp_path.replace(self._path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._temp_path.unlink()


class SnapshotStore:
    """An LRU cache of entries, in a directory for each namespace. A file's modification time is its last use."""

    def __init__(self, directory: Path, quota: ByteSize) -> None:
        """Open the store in `directory`. A fractional `quota` applies to the free disk space plus the store's size."""
        self.directory = directory
        self._lock = threading.Lock()
        self._used_bytes = sum(file.size for file in scan_snapshot_files(directory))
        self.quota = quota.to_bytes(shutil.disk_usage(directory.parent).free + self._used_bytes)

    def list_files(self, key: SnapshotKey) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self.directory / key.namespace)
        return []

    def touch_entries(self, key: SnapshotKey, file_names: Sequence[str]) -> list[bool]:
        """Mark entries as used, and return whether each exists. Later ones are evicted first, as they need the rest."""
        now_ns, is_present = time.time_ns(), []
        for index, name in enumerate(file_names):
            try:
                os.utime(self.directory / key.namespace / name, ns=(now_ns, now_ns + 1000 * (len(file_names) - index)))
                is_present.append(True)
            except OSError:
                is_present.append(False)
        return is_present

    def open_entry(self, key: SnapshotKey, file_name: str) -> StoredEntry:
        return StoredEntry(self.directory / key.namespace / file_name, key)

    def remove_damaged(self, key: SnapshotKey, file_names: Sequence[str]) -> None:
        """Read entries in full, which deletes the damaged ones. Damage seldom affects only one."""
        for name in file_names:
            with contextlib.suppress(SnapshotError):
                entry = self.open_entry(key, name)
                for part in entry.part_sizes:
                    entry.read_part(part)

    def write_entry(
        self, key: SnapshotKey, file_name: str, header: bytes, parts: Iterable[tuple[str, BytesLike]], start_time: float
    ) -> PendingEntry:
        """Write an entry, or raise SnapshotError. Entries that were used since `start_time` are not evicted for it."""
        path, cipher = self.directory / key.namespace / file_name, AESGCM(key.secret)
        locations: dict[str, tuple[int, int]] = {}
        try:
            for directory in (self.directory, path.parent):
                directory.mkdir(exist_ok=True, mode=0o700)
            descriptor, temp_name = tempfile.mkstemp(dir=path.parent)
            entry = PendingEntry(Path(temp_name), path)
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(entry.discard)
                with open(descriptor, "wb") as file:

                    def write_part(name: str, data: BytesLike) -> None:
                        self._reserve_space(_NONCE_BYTES + len(data) + _TAG_BYTES + U32.size, start_time)
                        nonce, locations[name] = secrets.token_bytes(_NONCE_BYTES), (file.tell(), len(data))
                        sealed = _get_scratch_buffer(_NONCE_BYTES + len(data) + _TAG_BYTES)
                        sealed[:_NONCE_BYTES] = nonce
                        cipher.encrypt_into(nonce, data, _bind_part(path, name), sealed[_NONCE_BYTES:])
                        file.write(sealed)

                    for part in parts:
                        write_part(*part)
                    write_part(_INDEX_PART, index := msgspec.msgpack.encode(_EntryIndex(header, locations)))
                    file.write(U32.pack(len(index)))
                cleanup.pop_all()
        except OSError as error:
            raise SnapshotError(f"{self.directory} cannot be written: {error.strerror}") from None
        return entry

    def _reserve_space(self, size: int, start_time: float) -> None:
        with self._lock:
            free_bytes = shutil.disk_usage(self.directory).free - _MIN_FREE_BYTES
            if self._used_bytes + size > self.quota or size > free_bytes:
                self._evict_entries(size, free_bytes, start_time)
            self._used_bytes += size

    def _evict_entries(self, size: int, free_bytes: int, start_time: float) -> None:
        files = sorted(scan_snapshot_files(self.directory))
        self._used_bytes = sum(file.size for file in files)
        capacity = min(self.quota, self._used_bytes + free_bytes)
        for file in (file for file in files if not file.is_temporary):
            if self._used_bytes + size <= capacity * 0.9 or file.used_at >= start_time:  # the margin keeps scans rare
                break
            with contextlib.suppress(OSError):
                os.unlink(file.path)
                self._used_bytes -= file.size
        if self._used_bytes + size > capacity:
            cause = "--prefix-cache-size" if capacity == self.quota else "the free disk space"
            raise SnapshotError(f"the snapshot exceeds {cause}")

    def remove_expired(self) -> None:
        """Delete old entries and abandoned temporary files, and the least recently used entries over the quota."""
        with self._lock:
            now, self._used_bytes = time.time(), 0
            for file in sorted(scan_snapshot_files(self.directory), reverse=True):
                max_age = _STALE_TEMP_SECONDS if file.is_temporary else MAX_AGE_SECONDS
                self._used_bytes += file.size
                if now - file.used_at > max_age or self._used_bytes > self.quota:
                    self._used_bytes -= file.size
                    with contextlib.suppress(OSError):
                        os.unlink(file.path)

    def retain_namespaces(self, namespaces: Collection[str]) -> None:
        for directory in list_namespace_dirs(self.directory):
            if directory.name not in namespaces:
                shutil.rmtree(directory, ignore_errors=True)
