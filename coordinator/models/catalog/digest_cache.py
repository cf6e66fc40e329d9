"""The registry of model files, and the background task that hashes them."""

import contextlib
import queue
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from coordinator.models.file_digests import HashedFile, get_file_id
from worker.common.errors import ClusterError
from worker.storage.fingerprint import FULL_READ_BYTES

_RECORD_TTL_SECONDS = 90 * 24 * 3600


class DigestCache:
    """Maps paths to `HashedFile` objects. An entry is dropped when no model references it."""

    def __init__(self, records_directory: Path | None) -> None:
        """Create the cache and delete expired records. Digests are persisted in `records_directory`, if given."""
        self._records_directory = records_directory
        self._lock = threading.Lock()
        self._files: weakref.WeakSet[HashedFile] = weakref.WeakSet()
        self._hash_queue: queue.SimpleQueue[HashedFile | None] = queue.SimpleQueue()
        for record in records_directory.glob("*") if records_directory else ():
            with contextlib.suppress(OSError):
                if time.time() - record.stat().st_mtime > _RECORD_TTL_SECONDS:
                    record.unlink()

    def get_file(self, path: Path) -> HashedFile:
        """Return the file's `HashedFile`, which is shared by all its links until its content changes. Blocking."""
        try:
            with self._lock:
                return self._get_file(path)
        except OSError as error:
            raise ClusterError(f"Cannot read {path}: {error.strerror}.") from None

    def _get_file(self, path: Path) -> HashedFile:
        file_id, known_files = get_file_id(path), list(self._files)
        for file in known_files:
            # After a remount, a file may have a new inode number, or one that previously belonged to another file.
            if (file.file_id == file_id) != (path in file.paths):
                file.follow_remount()
        for file in known_files:
            if file.file_id == file_id:
                file.paths = file.paths | {path}  # copy on write: other threads may be iterating the old set
                if file.is_intact():
                    return file
        for file in known_files:
            if path in file.paths and file.file_id != file_id and file.adopt_replacement(path):
                return file
        file = HashedFile(path, self._records_directory, self._hash_queue.put)
        self._files.add(file)
        if duplicates := self._find_duplicates(file):
            for duplicate in (*duplicates, file):
                self._hash_queue.put(duplicate)
        return file

    def _find_duplicates(self, file: HashedFile) -> list[HashedFile]:
        """Return the other files with the same fingerprint. Small files are excluded: their copies have equal keys."""
        others = (other for other in self._files if other is not file and not other.overwritten)
        return [other for other in others if other.sample == file.sample and file.size > FULL_READ_BYTES]

    def evict_overwritten(self) -> bool:
        """Drop overwritten files, even those that no model name refers to now. Return whether there were any."""
        with self._lock:
            overwritten = [file for file in self._files if not file.is_intact()]
            self._files -= overwritten
        return bool(overwritten)

    async def run(self, on_hashed: Callable[[], Awaitable[None]]) -> None:
        """Hash queued files round-robin, so that no large file delays a small one. Call `on_hashed` after each file."""
        try:
            while True:
                if await trio.to_thread.run_sync(self._hash_next_file, abandon_on_cancel=True):
                    await on_hashed()
        finally:
            self._hash_queue.put(None)  # unblocks the hashing thread

    def _hash_next_file(self) -> bool:
        """Hash one batch of chunks of the next queued file. Return True if that file needs no further step."""
        if (file := self._hash_queue.get()) is None:
            return False
        if file.hash_next_chunks():
            self._hash_queue.put(file)
            return False
        with self._lock:
            for duplicate in self._find_duplicates(file):
                file.adopt_key(duplicate)
                duplicate.adopt_key(file)
        return True
