"""Classification of a missing model file as deleted or on offline storage. All functions block."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_MISSING_DIRECTORY_SECONDS = 300
_EMPTY_DIRECTORY_SECONDS = 15


class StorageOutage(NamedTuple):
    reason: str
    """A clause such as "/mnt/nas is not mounted"."""
    timeout_seconds: float
    """The time after which the file counts as deleted. Finite if the outage is indistinguishable from a deletion."""


def _is_empty(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        return all(entry.name.startswith(".") for entry in entries)


@dataclass(frozen=True)
class _DirectoryEntry:
    """A directory entry, and the file system that contained it."""

    path: Path
    """The entry's path, with symbolic links resolved in all parent directories."""
    directory_id: tuple[int, int]
    mount_point: Path

    @classmethod
    def from_path(cls, path: Path) -> _DirectoryEntry:
        directory = path.parent.resolve(strict=True)
        stat = directory.stat()
        mount_point = next(parent for parent in (directory, *directory.parents) if os.path.ismount(parent))
        return cls(directory / path.name, (stat.st_dev, stat.st_ino), mount_point)

    def find_outage(self, models_directory: Path) -> StorageOutage | None:
        """Return the outage that explains the missing entry, or None if the entry was deleted."""
        directory, mount_point, root = self.path.parent, self.mount_point, models_directory.resolve()
        # When a mount fails, an automounter leaves its own empty file system at the mount point.
        if not os.path.ismount(mount_point) or (
            mount_point.stat().st_dev != self.directory_id[0] and _is_empty(mount_point)
        ):
            return StorageOutage(f"{mount_point} is not mounted", math.inf)
        # Users delete whole subdirectories of the models directory, so only its root indicates an outage.
        top = root if directory.is_relative_to(root) and mount_point in (root, *root.parents) else directory
        if not top.is_dir():
            return StorageOutage(f"{top} is missing", _MISSING_DIRECTORY_SECONDS)
        if not _is_empty(top):
            return None
        is_replaced = top == directory and ((stat := top.stat()).st_dev, stat.st_ino) != self.directory_id
        return StorageOutage(f"{top} is empty", _MISSING_DIRECTORY_SECONDS if is_replaced else _EMPTY_DIRECTORY_SECONDS)


@dataclass(frozen=True)
class FileLocation:
    """The location of a file when it was last readable."""

    path: Path
    version: tuple[int, int]
    """The file's (size, mtime_ns)."""
    file_id: tuple[int, int]
    link: _DirectoryEntry
    target: _DirectoryEntry
    """The resolved entry. Equal to `link` unless `link` is a symbolic link."""

    @classmethod
    def from_path(cls, path: Path, previous: FileLocation | None) -> FileLocation | None:
        """Return the current location of `path`, or `previous` if the file is unreachable."""
        with contextlib.suppress(OSError, ValueError):
            stat = path.stat()
            version, file_id = (stat.st_size, stat.st_mtime_ns), (stat.st_dev, stat.st_ino)
            if previous is None or (previous.version, previous.file_id) != (version, file_id):
                link = _DirectoryEntry.from_path(path)
                target = _DirectoryEntry.from_path(path.resolve(strict=True)) if path.is_symlink() else link
                return cls(path, version, file_id, link, target)
        return previous

    def check_availability(self, models_directory: Path) -> StorageOutage | bool:
        """Return the outage that makes the file unreachable, or else whether the file exists and is unmodified."""
        try:
            try:
                stat = self.path.stat()
                return (stat.st_size, stat.st_mtime_ns) == self.version
            except FileNotFoundError, NotADirectoryError:
                if self.path.is_relative_to(models_directory) and os.path.lexists(self.link.path):
                    if not models_directory.is_dir():  # a dangling or deleted symlink
                        return StorageOutage(f"{models_directory} is missing", _MISSING_DIRECTORY_SECONDS)
                    if not os.path.lexists(self.path):  # the user removed a symlink to the file's directory
                        return False
                missing = self.target if os.path.lexists(self.link.path) else self.link
                return missing.find_outage(models_directory) or False
        except PermissionError as error:
            return StorageOutage(f"{error.filename} cannot be read: {error.strerror}", _MISSING_DIRECTORY_SECONDS)
        except OSError as error:  # such as ESTALE or EIO from a network file system
            return StorageOutage(f"{error.filename} cannot be read: {error.strerror}", math.inf)
