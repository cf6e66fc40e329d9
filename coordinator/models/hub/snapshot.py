"""Downloads the files of one commit into the cache, reusing local copies. All functions block."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub.errors import HfHubHTTPError

from coordinator.models.hub import download_cache, transfer
from coordinator.models.hub.download_cache import get_partial_path
from coordinator.models.hub.download_progress import DownloadContext
from coordinator.models.hub.repo_listing import RepoListing, read_listing
from coordinator.models.hub.transfer import ByteProgressCallback
from worker.common.errors import ClusterError
from worker.common.units import format_size

log = logging.getLogger(__name__)

_LARGE_DOWNLOAD_BYTES = 1 << 30
_DISK_ADVICE = "Free some space, or set LOCALAI_CACHE_DIR to a directory on a larger disk."


class RepoSnapshot:
    """The cached files of one commit. The caller must hold the repo directory's lock."""

    def __init__(self, listing: RepoListing, repo_directory: Path, context: DownloadContext) -> None:
        self.listing = listing
        self.directory = repo_directory / listing.commit
        self._context = context
        self._listings_by_commit: dict[str, RepoListing | None] = {}

    def download_files(self, names: Sequence[str], title: str) -> None:
        """Ensure that each file in `names` is in `directory`, with a verified checksum. `title` labels the progress."""
        for name in names:
            if not (self.directory / name).exists():
                self._reuse_cached_file(name)
        partials = {
            name: get_partial_path(self.directory / name) for name in names if not (self.directory / name).exists()
        }
        if not partials:
            return
        self._context.record_files({self.directory / name: self.listing.get_size(name) for name in partials})
        total = sum(self.listing.get_size(name) for name in names)
        missing = sum(
            self.listing.get_size(name) - self._get_resume_offset(name, partial) for name, partial in partials.items()
        )
        self._check_capacity(title, total, missing)
        try:
            with self._track_stage(f"Downloading {title}", total, total - missing) as on_progress:
                for name, partial in partials.items():
                    transfer.download_file(self.listing, name, partial, on_progress)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise ClusterError(f"The disk of {self.directory} filled up during {title}. {_DISK_ADVICE}") from None
        with self._track_stage(f"Checking {title}", sum(map(self.listing.get_size, partials))) as on_progress:
            for name, partial in partials.items():
                transfer.verify_checksums(self.listing, name, partial, on_progress)
                partial.replace(self.directory / name)

    @contextlib.contextmanager
    def _track_stage(self, title: str, total: int, done: int = 0) -> Iterator[ByteProgressCallback]:
        with self._context.track_progress(title) as report:
            self._context.set_total_bytes(total)

            def add_progress(count: int) -> None:
                nonlocal done
                done += count
                report(done / max(1, total))

            add_progress(0)
            yield add_progress

    def _get_resume_offset(self, name: str, partial: Path) -> int:
        """Return the size of `partial`. Delete a symlink first, as appending would modify another program's file."""
        if partial.is_symlink() or (partial.exists() and partial.stat().st_size > self.listing.get_size(name)):
            partial.unlink()
        return partial.stat().st_size if partial.exists() else 0

    def _check_capacity(self, title: str, total: int, missing: int) -> None:
        """Log the size of a large download. Raises ClusterError if the `missing` bytes exceed the free disk space."""
        if total >= _LARGE_DOWNLOAD_BYTES:
            remainder = f", of which {format_size(missing)} are left to download" if missing < total else ""
            log.info("%s is %s%s. It goes to %s.", title, format_size(total), remainder, self.directory.parent)
            if (memory := self._context.get_cluster_memory()) is not None and memory < total:
                message = "%s is %s, but the running cluster has %s of memory. It needs more workers or a smaller file."
                log.warning(message, title, format_size(total), format_size(memory))
        if missing > (free := shutil.disk_usage(self.directory.parent).free):
            free_space = f"{self.directory.parent} has {format_size(free)} free"
            raise ClusterError(f"{title} needs {format_size(missing)} of disk, but {free_space}. {_DISK_ADVICE}")

    def _reuse_cached_file(self, name: str) -> None:
        """Reuse a complete or partial earlier download of `name`. Any edit to a repo creates a new commit."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # remove a dangling symlink
        cached = hf.try_to_load_from_cache(self.listing.repo, name, revision=self.listing.commit)
        if isinstance(cached, str) and self._has_valid_checksum(name, Path(cached)):
            download_cache.replace_symlink(path, Path(cached).resolve())
            return
        if not all(segment.sha256 for segment in self.listing.files[name]):
            return
        others = [directory for directory in self.directory.parent.iterdir() if directory != self.directory]
        commits = [directory for directory in others if directory.is_dir() and not directory.is_symlink()]
        for directory in commits:
            if (old := directory / name).exists():
                is_unchanged = self._is_unchanged_since(name, directory.name)
                if is_unchanged or (is_unchanged is None and self._has_valid_checksum(name, old)):
                    try:
                        os.link(old.resolve(), path)  # a hard link survives deletion of either commit
                    except OSError:
                        download_cache.replace_symlink(path, old.resolve())
                    return
        for directory in commits:
            # If the hub no longer has the commit, the file is probably unchanged; the checksum verifies that.
            partial = get_partial_path(directory / name)
            if (
                partial.exists()
                and not get_partial_path(path).exists()
                and self._is_unchanged_since(name, directory.name) is not False
            ):
                partial.replace(get_partial_path(path))

    def _is_unchanged_since(self, name: str, commit: str) -> bool | None:
        """Return whether file `name` had the same content at `commit`, or None if the hub cannot list that commit."""
        if commit not in self._listings_by_commit:
            try:
                self._listings_by_commit[commit] = read_listing(self.listing.repo, commit, self.listing.token)
            except HfHubHTTPError:
                self._listings_by_commit[commit] = None
        earlier = self._listings_by_commit[commit]
        return (
            None if earlier is None or earlier.commit != commit else earlier.files.get(name) == self.listing.files[name]
        )

    def _has_valid_checksum(self, name: str, path: Path) -> bool:
        if path.stat().st_size != self.listing.get_size(name):
            return False
        with self._track_stage(f"Checking {name}", self.listing.get_size(name)) as on_progress:
            return transfer.find_corrupt_offset(self.listing, name, path, on_progress) is None
