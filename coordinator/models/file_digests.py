"""Per-chunk digests of a model file, and detection of changes to its content.

All methods block, and are thread-safe.
"""

import contextlib
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec
from blake3 import blake3

from coordinator.models.file_signature import read_cached
from coordinator.models.gguf.header import read_header
from p2p.auth.secrets import write_private_file
from rpc.protocol import weight_refs
from rpc.protocol.wire import CHUNK_BYTES
from worker.common.errors import ClusterError
from worker.storage.fingerprint import FULL_READ_BYTES, compute_fingerprint

_MIN_FILE_AGE_SECONDS = 0.02
_SAVE_INTERVAL_SECONDS = 30
_CHUNKS_PER_STEP = 64
_FileSummary = tuple[int, list[int], bytes, bytes]
"""A file's header size, chunk boundaries, sampled fingerprint and header digest."""


class _FileStat(msgspec.Struct, frozen=True):
    """The `stat` fields that reveal a change to a file. The encoded field names are a stored format."""

    inode: int
    size: int
    mtime_ns: int = msgspec.field(name="written")
    ctime_ns: int = msgspec.field(name="changed")
    attributes: tuple[int, ...]

    def is_unmodified_at(self, later: _FileStat) -> bool:
        """Return whether the file was not written between this stat and `later`.

        A writer can restore the mtime, but not the ctime. A new ctime is therefore accepted only if a change of mode,
        owner or link count explains it.
        """
        same = (self.inode, self.size, self.mtime_ns) == (later.inode, later.size, later.mtime_ns)
        return same and (self.ctime_ns == later.ctime_ns or self.attributes != later.attributes)

    def is_remount_of(self, earlier: _FileStat) -> bool:
        """Return whether the stats differ only in fields that a remount can change. No copy preserves the ctime."""
        return (self.size, self.mtime_ns, self.ctime_ns) == (earlier.size, earlier.mtime_ns, earlier.ctime_ns)


class _DigestRecord(msgspec.Struct, frozen=True):
    """The JSON record of one file in the digests directory. The encoded field names are a stored format."""

    key: str
    stat: _FileStat = msgspec.field(name="stamp")
    digests: dict[int, bytes]
    path_digests: frozenset[bytes] = frozenset()
    """Digests of the file's paths, which identify it on a file system that assigns new inode numbers at each mount."""


def _hash_path(path: Path) -> bytes:
    return blake3(os.fsencode(path.absolute())).digest(16)


def _read_stat(file: BinaryIO) -> _FileStat:
    """Stat `file`, and sleep if it has just changed: a second write in the same clock tick would be undetectable."""
    stat = os.fstat(file.fileno())
    if 0 <= time.time() - stat.st_ctime < _MIN_FILE_AGE_SECONDS:
        time.sleep(_MIN_FILE_AGE_SECONDS)
    attributes = (stat.st_mode, stat.st_nlink, stat.st_uid, stat.st_gid)
    return _FileStat(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, attributes)


def get_file_id(file: BinaryIO | Path) -> tuple[int, int]:
    stat = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    return stat.st_dev, stat.st_ino


def _read_chunk_boundaries(path: Path, size: int) -> tuple[int, list[int]]:
    """Return the GGUF header size, and the offsets that no chunk may span: the start and end of each tensor."""
    with contextlib.suppress(ClusterError):
        tensors = read_header(path).tensors
        boundaries = {offset for tensor in tensors for offset in (tensor.offset, tensor.offset + tensor.size)}
        return min(boundaries, default=size), sorted(offset for offset in boundaries | {0, size} if offset <= size)
    return 0, [0, size]


class HashedFile:
    """One version of a model file's content. The object is never reused once the content is found to differ."""

    def __init__(
        self, path: Path, records_directory: Path | None, schedule_hashing: Callable[[HashedFile], None]
    ) -> None:
        """Read only the header and fingerprint. `schedule_hashing` must arrange for calls to `hash_next_chunks`."""
        self.paths = {path}
        """Every path that has resolved to this file."""
        self.overwritten = False
        self.is_served = False
        self._schedule_hashing = schedule_hashing
        self._lock = threading.RLock()
        with path.open("rb") as file:
            self.file_id, self._stat = get_file_id(file), _read_stat(file)
            self.size, self.created = self._stat.size, self._stat.mtime_ns // 10**9
            signature = ((self._stat.inode, self.size, self._stat.mtime_ns, self._stat.ctime_ns),)
            summary = read_cached(
                "summary",
                signature,
                _FileSummary,
                lambda: self._read_summary(path, file),
                is_cacheable=lambda summary: summary[0] > 0,
            )
            self._header_size, self._boundaries, self.sample, self._header_digest = summary
        self.key = self.sample[:16].hex() if self.size <= FULL_READ_BYTES else secrets.token_hex(16)
        """The content identifier. Two files have the same key only if their bytes are identical."""
        self._chunk_sizes: dict[int, int] = {}
        """The size of each chunk, keyed by offset. Computed lazily."""
        self._digests: dict[int, bytes] = {}
        self._unverified_digests: dict[int, bytes] = {}
        """Digests computed before the last timestamp change, and not yet verified against the current content."""
        self._is_hashing_interrupted = False
        self._saved_at = time.monotonic()
        self._record_path = (
            records_directory / f"{self.sample[:8].hex()}-{self._stat.inode}" if records_directory else None
        )
        self._load_record()

    def _read_summary(self, path: Path, file: BinaryIO) -> _FileSummary:
        self._header_size, boundaries = _read_chunk_boundaries(path, self.size)
        return self._header_size, boundaries, compute_fingerprint(file), self._hash_header(file)

    def _hash_header(self, file: BinaryIO) -> bytes:
        return blake3(os.pread(file.fileno(), self._header_size, 0)).digest()

    def _matches_summary(self, file: BinaryIO) -> bool:
        return compute_fingerprint(file) == self.sample and self._hash_header(file) == self._header_digest

    def _load_record(self) -> None:
        if self._record_path is None:
            return
        path_digests = set(map(_hash_path, self.paths))
        same_sample = self._record_path.parent.glob(f"{self.sample[:8].hex()}-*")
        for path in itertools.chain([self._record_path], same_sample):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                record = msgspec.json.decode(path.read_bytes(), type=_DigestRecord)
                has_path = bool(path_digests & record.path_digests)
                if record.stat.is_unmodified_at(self._stat) or (has_path and self._stat.is_remount_of(record.stat)):
                    self.key, self._digests, self._record_path = record.key, record.digests, path
                    return path.touch() if has_path else self._save_record()

    def _save_record(self) -> None:
        """Persist the digests. A write error is ignored, and the file is then hashed again after a restart."""
        with self._lock, contextlib.suppress(OSError):
            self._saved_at = time.monotonic()
            if self._record_path and not self.overwritten and not self._unverified_digests:
                record = _DigestRecord(self.key, self._stat, self._digests, frozenset(map(_hash_path, self.paths)))
                write_private_file(self._record_path, msgspec.json.encode(record).decode())

    def _get_chunk_sizes(self) -> dict[int, int]:
        if not self._chunk_sizes:
            spans = itertools.pairwise(self._boundaries)
            self._chunk_sizes = {
                offset: min(CHUNK_BYTES, end - offset)
                for start, end in spans
                for offset in range(start, end, CHUNK_BYTES)
            }
        return self._chunk_sizes

    @property
    def is_hashed(self) -> bool:
        return len(self._digests) == len(self._get_chunk_sizes())

    def find_path(self) -> Path:
        """Return a path that currently resolves to the file. Raises ClusterError if there is none."""
        for path in sorted(self.paths):
            with contextlib.suppress(OSError):
                if get_file_id(path) == self.file_id:
                    return path
        for path in sorted(self.paths):
            with contextlib.suppress(OSError), path.open("rb") as file, self._lock:
                if (stat := _read_stat(file)).is_remount_of(self._stat) and self._matches_summary(file):
                    self.file_id, self._stat = get_file_id(file), stat
                    return path
        raise ClusterError(f"{min(self.paths).name} was removed or replaced")

    def follow_remount(self) -> None:
        """Update the device and inode numbers if the file system has been remounted."""
        with contextlib.suppress(ClusterError):
            self.find_path()

    def is_intact(self) -> bool:
        """Return False if the file was overwritten in place.

        A deleted or replaced file is intact, because open descriptors keep its inode alive.
        """
        with contextlib.suppress(OSError, ClusterError), self.find_path().open("rb") as file:
            self._check_modification(file)
            if self._is_hashing_interrupted and not self.overwritten:
                self._is_hashing_interrupted = False
                self._schedule_hashing(self)
        return not self.overwritten

    def _check_modification(self, file: BinaryIO) -> None:
        with self._lock:
            if self.overwritten or get_file_id(file) != self.file_id or (stat := _read_stat(file)) == self._stat:
                return
            if not self._matches_summary(file) or not (
                self._stat.is_unmodified_at(stat) or self._schedule_verification()
            ):
                self.overwritten = True
                return
            self._stat = stat
            if self._digests:
                self._save_record()

    def _schedule_verification(self) -> bool:
        """Schedule re-verification of all chunks. Return False if the file is in use but was not fully hashed."""
        known_digests = self._unverified_digests | self._digests
        if self.size <= FULL_READ_BYTES or not (known_digests or self.is_served):
            return True
        if len(known_digests) < len(self._get_chunk_sizes()):
            return False
        self._unverified_digests, self._digests = known_digests, {}
        self._schedule_hashing(self)
        return True

    def adopt_replacement(self, path: Path) -> bool:
        """Rebind to the file that replaced this one at `path`, if it appears to be a copy. Return True on success."""
        with contextlib.suppress(ClusterError):
            self.find_path()
            return False  # another path still resolves to the original file
        with self._lock, path.open("rb") as file:
            stat = _read_stat(file)
            if self.overwritten or not self._matches_summary(file) or not self._schedule_verification():
                return False
            self.file_id, self._stat = get_file_id(file), stat
            self._record_path = self._record_path and self._record_path.with_name(
                f"{self.sample[:8].hex()}-{stat.inode}"
            )
            return True

    def adopt_key(self, other: HashedFile) -> None:
        """Copy the key of `other` if all digests match, unless a deployment may already use this file's key."""
        if not self.is_served and self.is_hashed and self._digests == other._digests and self.key != other.key:
            self.key = other.key
            self._save_record()

    def mark_served(self) -> None:
        """Mark the file as used by an engine. It is then fully hashed, to distinguish a `touch` from a write."""
        self.is_served = True
        if not self.is_hashed:
            self._schedule_hashing(self)

    def get_chunk_table(self) -> list[tuple[int, int, bytes | None]]:
        """Return the (offset, size, digest) of every chunk. The digest is None if it has not been computed."""
        if not self.is_intact():
            raise ClusterError(f"{min(self.paths).name} was overwritten")
        return [(offset, size, self._digests.get(offset)) for offset, size in self._get_chunk_sizes().items()]

    def get_digest(self, offset: int) -> bytes:
        """Return the digest of the chunk at `offset`. Raises ClusterError if the file's content has changed."""
        if offset not in self._get_chunk_sizes():
            raise ClusterError(f"{min(self.paths).name} has no chunk at offset {offset}")
        while not self.overwritten:
            if digest := self._digests.get(offset):
                return digest
            try:
                with self.find_path().open("rb") as file:
                    self._hash_chunk(file, offset)
            except OSError as error:
                raise ClusterError(f"{min(self.paths).name} cannot be read: {error.strerror}") from None
        raise ClusterError(f"{min(self.paths).name} changed while it was being read")

    def _hash_chunk(self, file: BinaryIO, offset: int) -> None:
        """Hash the chunk at `offset`, and discard the result if the file changed during the read.

        The read does not hold `_lock`, because requests need that lock.
        """
        initial_stat = self._stat
        digest = weight_refs.compute_digest(os.pread(file.fileno(), self._get_chunk_sizes()[offset], offset))
        with self._lock:
            self._check_modification(file)
            if self.overwritten or get_file_id(file) != self.file_id or not initial_stat.is_unmodified_at(self._stat):
                return
            if self._unverified_digests.pop(offset, digest) != digest:
                self.overwritten = True
                return
            self._digests[offset] = digest
            if self.is_hashed or time.monotonic() - self._saved_at > _SAVE_INTERVAL_SECONDS:
                self._save_record()

    def hash_next_chunks(self) -> bool:
        """Hash up to `_CHUNKS_PER_STEP` chunks, which takes a fraction of a second. Return True if more remain."""
        missing = (offset for offset in self._get_chunk_sizes() if offset not in self._digests)
        try:
            for offset in list(itertools.islice(missing, _CHUNKS_PER_STEP)):
                self.get_digest(offset)
        except ClusterError:
            self._is_hashing_interrupted = True
            return False
        return not self.is_hashed
