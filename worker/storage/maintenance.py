"""Measuring and clearing the weight cache from outside the workers that use it."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from worker.storage.cache import CacheEntry, remove_entry, scan_entries

# A mistyped --data-dir may contain the user's own `weights` directory, so only names of cache entries count.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}\.sparse")
_THREAD_COUNT = 16  # a deletion mostly waits for the disk, which can perform many concurrently
_BATCH_SIZE = 64


def list_entries(directory: Path) -> list[CacheEntry]:
    with contextlib.suppress(FileNotFoundError):
        os.scandir(directory).close()  # an unreadable directory is an error, not an empty cache
    return [entry for entry in scan_entries(directory) if _ENTRY_NAME.fullmatch(entry.name)]


def clear_entries(
    directory: Path, entries: list[CacheEntry], pinned: Collection[str], report: Callable[[float], None]
) -> list[CacheEntry]:
    """Delete the `entries` that are not `pinned`, and return the rest. `report` receives the completed fraction.

    A load that starts meanwhile updates the modification time of its chunks, which protects them. If a chunk is already
    deleted, the load fetches it again, as it does after any eviction.
    """

    def remove_or_retain(entry: CacheEntry) -> bool:
        try:
            is_used = (
                entry.name in pinned or os.stat(os.path.join(directory, entry.name)).st_mtime_ns != entry.used_at_ns
            )
        except FileNotFoundError:
            return False
        return is_used or not remove_entry(directory, entry.name)

    batches, retained = [entries[start : start + _BATCH_SIZE] for start in range(0, len(entries), _BATCH_SIZE)], []
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for done_count, remaining in enumerate(
            pool.map(lambda batch: list(filter(remove_or_retain, batch)), batches), 1
        ):
            retained += remaining
            report(done_count / len(batches))
    return retained
