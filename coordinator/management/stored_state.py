"""State in the data directory that lets the model commands work without a coordinator. This module imports quickly."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from coordinator.management.responses import ModelListing
from coordinator.settings import CoordinatorSettings
from p2p.auth.secrets import write_private_file
from worker.common.paths import get_cache_dir

_MODELS_DIRECTORY_FILE = "models-folder"
_LISTING_FILE = "models.json"
_FORMAT_VERSION = 1
_MAX_SIGNATURES = 20_000
PathSignatures = dict[str, tuple[int, ...]]


class _StoredListing(msgspec.Struct):
    """The contents of `models.json`. Field names are the stored format."""

    format: int
    cache: str
    listing: ModelListing
    stamps: PathSignatures
    """The signature of every file and directory that the listing depends on."""


def get_models_directory(settings: CoordinatorSettings) -> Path:
    """Return the configured models directory, or else the one that `serve` last used, or else ./models."""
    if settings.models_path is None:
        with contextlib.suppress(OSError, ValueError):
            if text := (settings.data_dir / _MODELS_DIRECTORY_FILE).read_text(encoding="utf-8-sig").strip():
                return Path(text)
    return settings.models_directory


def save_models_directory(settings: CoordinatorSettings) -> None:
    with contextlib.suppress(OSError, ValueError):
        write_private_file(settings.data_dir / _MODELS_DIRECTORY_FILE, str(settings.models_directory))


def _get_signature(path: str) -> tuple[int, ...]:
    with contextlib.suppress(OSError, ValueError):
        file_stat = os.stat(path)
        return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
    return ()


def collect_signatures(directories: Iterable[Path]) -> PathSignatures:
    """Return each path's signature. Call this before a scan, so that a concurrent change invalidates the listing."""
    signatures, seen = {}, set()
    for directory in map(str, directories):
        signatures[directory] = _get_signature(directory)
        for parent, subdirectories, files in os.walk(directory, followlinks=True):
            if len(signatures) > _MAX_SIGNATURES:
                return signatures
            subdirectories[:] = [
                name for name in subdirectories if not name.startswith(".") and signatures[parent] not in seen
            ]
            seen.add(signatures[parent])
            paths = (os.path.join(parent, name) for name in (*subdirectories, *files))
            signatures |= {path: _get_signature(path) for path in paths}
    return signatures


def save_listing(data_dir: Path, listing: ModelListing, signatures: PathSignatures) -> None:
    """Store `listing`, so that `list` can skip importing the model readers, which would take most of its time."""
    if len(signatures) > _MAX_SIGNATURES:
        return
    files = [path for entry in listing.models for path in filter(None, (entry.defined_by, *entry.files))]
    others = {
        path: _get_signature(path) for file in files for path in (file, os.path.dirname(file)) if path not in signatures
    }
    with contextlib.suppress(OSError, ValueError):
        stored = _StoredListing(_FORMAT_VERSION, str(get_cache_dir()), listing, signatures | others)
        write_private_file(data_dir / _LISTING_FILE, msgspec.json.encode(stored).decode())


def load_listing(data_dir: Path, directory: Path) -> ModelListing | None:
    """Return the stored listing of `directory`, or None if there is none or a path that it depends on has changed."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        stored = msgspec.json.decode((data_dir / _LISTING_FILE).read_bytes(), type=_StoredListing)
        expected = (_FORMAT_VERSION, str(get_cache_dir()), str(directory))
        is_match = (stored.format, stored.cache, stored.listing.folder) == expected
        if is_match and all(_get_signature(path) == signature for path, signature in stored.stamps.items()):
            return stored.listing
    return None
