"""The interface between a download and its caller. Unlike the hub client, this module is fast to import."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from worker.common.errors import ClusterError
from worker.common.progress import ProgressCallback, show_progress


class ChecksumError(ClusterError):
    """A download has the wrong checksum. Unlike other failures, a retry downloads the whole file again."""


@dataclass(frozen=True)
class DownloadContext:
    track_progress: Callable[[str], AbstractContextManager[ProgressCallback]] = show_progress
    """Reports the progress of one stage. If the callback raises, the download stops and its partial file is kept."""
    get_cluster_memory: Callable[[], int | None] = lambda: None
    """Returns the total usable memory of the live nodes in bytes, or None if no cluster is known."""
    hub_token: str | None = field(default=None, repr=False)
    """The caller's Hugging Face token. If None, this process's token is used."""
    set_total_bytes: Callable[[int], None] = lambda size: None
    """Receives the total byte count of the current stage."""
    record_files: Callable[[Mapping[Path, int]], None] = lambda file_sizes: None
    """Receives the final path and the size of each file, before its transfer starts."""
