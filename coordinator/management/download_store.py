"""Stores the unfinished downloads in the data directory, so that they outlive a restart. These functions block."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from coordinator.management.responses import DownloadedFile
from coordinator.models.hub.download_cache import get_partial_path
from p2p.auth.secrets import write_private_file

log = logging.getLogger(__name__)

_DOWNLOADS_FILE = "downloads.json"


class StoredDownload(msgspec.Struct):
    """An entry of `downloads.json`. Field names are the stored format. A hub token is never stored."""

    id: str
    source: str
    state: str
    error: str | None
    file_sizes: dict[str, int]
    """The complete size of each file that the download creates in the cache, by path."""


def load_downloads(data_dir: Path) -> list[StoredDownload]:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((data_dir / _DOWNLOADS_FILE).read_bytes(), type=list[StoredDownload])
    return []


def save_downloads(data_dir: Path, downloads: Sequence[StoredDownload]) -> None:
    path = data_dir / _DOWNLOADS_FILE
    try:
        if downloads:
            write_private_file(path, msgspec.json.encode(downloads).decode())
        else:
            path.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        log.warning("Cannot write %s, so a restart will not list the unfinished downloads: %s.", path, error)


def find_downloaded_files(file_sizes: Mapping[str, int]) -> list[DownloadedFile]:
    """Return the partial and complete files that exist on disk for the paths in `file_sizes`."""
    files = []
    for name, total_bytes in file_sizes.items():
        for path in (get_partial_path(Path(name)), Path(name)):
            with contextlib.suppress(OSError, ValueError):
                files.append(DownloadedFile(str(path), path.stat().st_size, total_bytes))
    return files
