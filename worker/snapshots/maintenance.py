"""Lists and deletes stored snapshots and their secrets. Commands may do so beside a running node."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from worker.common.settings import get_snapshot_secrets_dir, get_snapshots_dir

# A mistyped --data-dir may contain the user's own directories, so only names of this form count.
_HEX_NAME = re.compile(r"[0-9a-f]{32}")


class SnapshotFile(NamedTuple):
    used_at: float
    size: int
    path: str

    @property
    def is_temporary(self) -> bool:
        return os.path.basename(self.path).startswith("tmp")


def _list_hex_names(directory: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [path for path in directory.iterdir() if _HEX_NAME.fullmatch(path.name)]
    return []


def list_namespace_dirs(snapshots_dir: Path) -> list[Path]:
    return _list_hex_names(snapshots_dir)


def list_secret_files(data_dir: Path) -> list[Path]:
    return _list_hex_names(get_snapshot_secrets_dir(data_dir))


def scan_snapshot_files(snapshots_dir: Path) -> list[SnapshotFile]:
    files = []
    for directory in list_namespace_dirs(snapshots_dir):
        with contextlib.suppress(OSError):
            for entry in os.scandir(directory):
                with contextlib.suppress(OSError):
                    stat = entry.stat()
                    files.append(SnapshotFile(stat.st_mtime, stat.st_size, entry.path))
    return files


def clear_snapshots(data_dir: Path) -> None:
    """Delete this node's snapshots. On a coordinator, also delete the secrets, without which no node's can be read."""
    for path in list_secret_files(data_dir):
        path.unlink(missing_ok=True)
    for directory in list_namespace_dirs(get_snapshots_dir(data_dir)):
        shutil.rmtree(directory, ignore_errors=True)
