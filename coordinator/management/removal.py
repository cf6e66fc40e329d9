"""Deletes models from the models directory, with their downloads and their saved conversations. These functions block.

A model's path may start a symlink chain. Each symlink and the final file is deleted only if its resolved parent is
inside the models directory or the cache, and no other model's chain includes it.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from coordinator import snapshot_secrets
from coordinator.errors import ApiError
from coordinator.management.disk_usage import (
    count_freed_bytes,
    find_unused_files,
    follow_symlinks,
    list_repo_directories,
    map_path_users,
    resolve_path,
    walk_files,
)
from coordinator.management.errors import build_not_found_error
from coordinator.management.responses import ModelEntry, RemovalResult, RetainedFile
from coordinator.models.auxiliary_files import get_projector_path
from coordinator.models.drafts import get_draft_path
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.hub import download_cache, file_selection
from coordinator.models.hub.download_cache import get_partial_path
from coordinator.models.source import HubSource, parse_source

_LOCK_TIMEOUT_SECONDS = 5  # a cancelled download releases its lock within this time


class ModelRemover:
    """One removal. The constructor computes the paths to delete, and raises ApiError if the removal is invalid."""

    def __init__(
        self,
        targets: Sequence[str],
        entries: Sequence[ModelEntry],
        directory: Path,
        data_dir: Path,
        *,
        unused: bool = False,
        cached_files: Sequence[Path] = (),
    ) -> None:
        """Plan the removal of `targets`, which are model names or pulled sources. `unused` adds unused downloads.

        `cached_files` adds those files of the download cache, except any that a model uses.
        """
        self._data_dir, self._models_directory = data_dir, resolve_path(directory)
        self._cache_directory = resolve_path(download_cache.get_root())
        self._entries = {entry.name: entry for entry in entries}
        self._removed_entries: dict[str, ModelEntry] = {}
        self._retained: dict[Path, str] = {}
        self._to_delete: dict[Path, None] = {}
        paths = [path for target in targets for path in self._resolve_target(target.strip())]
        for entry in entries:  # also remove the aliases defined in a removed model's own YAML file
            if (target := self._removed_entries.get(entry.alias_of or "")) and target.defined_by == entry.defined_by:
                self._removed_entries[entry.name] = entry
        remaining = [entry for entry in entries if entry.name not in self._removed_entries]
        for entry in self._removed_entries.values():
            self._check_removable(entry, remaining)
            paths += map(Path, (entry.defined_by or "", *entry.files))
        chains = [follow_symlinks(path) for path in paths]
        self._users = map_path_users(remaining, self._models_directory, {hop for hops in chains for hop in hops})
        for hops in chains:
            self._mark_chain(hops)
        for repo in self._list_affected_repos():
            self._mark_orphans(repo)
        locations = (hop for path in cached_files for hop in follow_symlinks(path)[:1])
        self._mark_paths(path for path in locations if path.is_relative_to(self._cache_directory))
        if unused:
            for repo in list_repo_directories():
                with contextlib.suppress(ApiError), _lock_repo(repo, 0):
                    self._mark_paths(find_unused_files(repo, self._users))

    @property
    def names(self) -> list[str]:
        return list(self._removed_entries)

    def _resolve_target(self, target: str) -> list[Path]:
        """Record the entries that `target` refers to, and return any additional files that it refers to."""
        if target in self._entries:
            self._removed_entries[target] = self._entries[target]
            return []
        source = parse_source(target, self._models_directory)
        if isinstance(source, HubSource):
            if path := download_cache.find_download(source):
                self._removed_entries |= {
                    entry.name: entry for entry in self._entries.values() if _is_link_to(entry, path)
                }
                return [*list_parts(path), get_projector_path(path), get_draft_path(path)]
            if partials := _find_partial_downloads(source):
                return partials
        raise build_not_found_error(target, self._entries)

    def _check_removable(self, entry: ModelEntry, remaining: Sequence[ModelEntry]) -> None:
        """Raise ApiError unless the file that defines `entry` can be deleted, which is the only way to remove it."""
        origin = follow_symlinks(Path(entry.defined_by or ""))[:1]
        if not origin or not origin[0].is_relative_to(self._models_directory):
            message = f"{entry.name} comes from {entry.defined_by}, which is not in the models directory, "
            message += f"{self._models_directory}."
            advice = "If it was named to `serve`, start that without it. `rm --unused` then deletes any download."
            raise ApiError(409, "not_removable", f"{message} {advice}")
        for other in remaining:
            paths = filter(None, (other.defined_by, *other.files))
            if other.defined_by == entry.defined_by:
                reason = f"{entry.defined_by} also defines {other.name}. Edit that file, or remove both at once."
            elif other.alias_of == entry.name or any(origin[0] in follow_symlinks(Path(path)) for path in paths):
                reason = f"{other.name} uses it. Remove that first, or both at once."
            else:
                continue
            raise ApiError(409, "model_in_use", f"{entry.name} was not removed, because {reason}")

    def _mark_chain(self, hops: Sequence[Path]) -> None:
        for hop in hops:
            if hop in self._users:
                self._retained.setdefault(hops[-1], f"{self._users[hop]} uses it")
                return
            if not (hop.is_relative_to(self._models_directory) or hop.is_relative_to(self._cache_directory)):
                self._retained.setdefault(hop, "it is outside the models directory and the cache")
                return
            self._mark_paths([hop])

    def _mark_paths(self, paths: Iterable[Path]) -> None:
        self._to_delete |= {
            path: None for path in paths if path not in self._users and (path.is_symlink() or path.is_file())
        }

    def _list_affected_repos(self) -> list[Path]:
        cache = self._cache_directory
        relative_paths = (path.relative_to(cache) for path in self._to_delete if path.is_relative_to(cache))
        return sorted({cache / path.parts[0] for path in relative_paths if len(path.parts) > 1})

    def _mark_orphans(self, repo: Path) -> None:
        """Mark the same files at other commits, their `.link` records, and the files that only those records need."""
        relative_paths = [path.relative_to(repo) for path in self._to_delete if path.is_relative_to(repo)]
        names = {Path(*path.parts[1:]) for path in relative_paths}
        names |= {get_partial_path(name) for name in names if name.name}
        files = list(walk_files(repo))
        self._mark_paths(
            file for file in files if file.parent != repo and Path(*file.relative_to(repo).parts[1:]) in names
        )
        records = {record: follow_symlinks(record) for record in repo.glob("*.link") if record.is_symlink()}
        for record, hops in records.items():
            is_emptied = hops[-1].is_dir() and all(file in self._to_delete for file in walk_files(hops[-1]))
            if is_emptied or any(hop in self._to_delete for hop in hops):
                self._mark_paths([record])
        if all(record in self._to_delete for record in records):
            self._mark_paths(file for file in find_unused_files(repo, self._users) if file.suffix != ".part")

    def preview_removal(self) -> RemovalResult:
        retained = [RetainedFile(str(path), reason) for path, reason in self._retained.items()]
        return RemovalResult(self.names, list(map(str, self._to_delete)), retained, count_freed_bytes(self._to_delete))

    def check_no_download(self) -> None:
        with self._lock_repos():
            pass

    @contextlib.contextmanager
    def _lock_repos(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for repo in self._list_affected_repos():
                stack.enter_context(_lock_repo(repo, _LOCK_TIMEOUT_SECONDS))
            yield

    def delete_files(self) -> RemovalResult:
        """Delete the marked paths, defining files first, so that no scan finds a model with some files missing."""
        with self._lock_repos():
            result = self.preview_removal()
            entries, roots = self._removed_entries.values(), (self._models_directory, self._cache_directory)
            origins = {hop for entry in entries for hop in follow_symlinks(Path(entry.defined_by or ""))[:1]}
            model_paths = [*self._to_delete, *(Path(path) for entry in entries for path in entry.files)]
            try:
                snapshot_secrets.delete_secrets(self._data_dir, model_paths)
                for path in sorted(self._to_delete, key=lambda path: path not in origins):
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise ApiError(409, "not_removable", f"Cannot delete {error.filename}: {error.strerror}.") from None
            for path in self._to_delete:
                with contextlib.suppress(OSError):  # stops at the first directory that is not empty
                    for parent in itertools.takewhile(lambda ancestor: ancestor not in roots, path.parents):
                        parent.rmdir()
        return result


def _find_partial_downloads(source: HubSource) -> list[Path]:
    repo = download_cache.get_repo_directory(source.repo)
    partials = (file for file in walk_files(repo) if file.suffix == ".part")
    return [
        file
        for file in partials
        if file_selection.may_match_source(source, str(file.relative_to(repo).with_suffix("")))
    ]


def _is_link_to(entry: ModelEntry, file: Path) -> bool:
    return entry.defined_by is not None and resolve_path(Path(entry.defined_by)) == resolve_path(file)


@contextlib.contextmanager
def _lock_repo(repo: Path, timeout_seconds: float) -> Iterator[None]:
    lock = filelock.FileLock(repo / download_cache.LOCK_FILE)
    try:
        lock.acquire(timeout=timeout_seconds)
    except filelock.Timeout:
        message = f"A download from {repo.name.replace('--', '/', 1)} is running, and may need these files."
        raise ApiError(409, "download_running", f"{message} Wait for it, or cancel it.") from None
    try:
        yield
    finally:
        lock.release()
