"""Finds which files on disk are in use, following symlinks. These functions block."""

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from coordinator.management.responses import ModelEntry
from coordinator.models.hub import download_cache


def resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def follow_symlinks(path: Path) -> list[Path]:
    """Return `path` and each existing target in its symlink chain, each with its parent directory resolved."""
    hops: list[Path] = []
    with contextlib.suppress(OSError, ValueError):
        while (
            path.name not in ("", "..")
            and (hop := resolve_path(path.parent) / path.name) not in hops
            and os.path.lexists(hop)
        ):
            hops.append(hop)
            path = hop.parent / hop.readlink()  # raises OSError at the end of the chain
    return hops


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files and file symlinks under `directory`, without following directory symlinks."""
    return (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)


def list_repo_directories() -> list[Path]:
    return sorted(
        path for path in resolve_path(download_cache.get_root()).glob("*--*") if path.is_dir() and not path.is_symlink()
    )


def map_path_users(
    entries: Iterable[ModelEntry], directory: Path, removed_paths: Collection[Path] = ()
) -> dict[Path, str]:
    """Map each symlink and file that must not be deleted to the model name or symlink that needs it.

    The users are the models in `entries`, and every symlink outside `removed_paths` that is in `directory` or that
    `pull` created in another directory.
    """
    users: dict[Path, str] = {}
    for entry in entries:
        for path in dict.fromkeys(filter(None, (entry.defined_by, *entry.files))):
            users |= dict.fromkeys(follow_symlinks(Path(path)), entry.name)
    external_links = (link for repo in list_repo_directories() for link in download_cache.read_links(repo))
    for link in dict.fromkeys((*walk_files(resolve_path(directory)), *external_links)):
        if (
            link not in users
            and os.path.islink(link)
            and (hops := follow_symlinks(link))
            and hops[0] not in removed_paths
        ):
            users |= {hop: str(link) for hop in hops if hop not in users}
    return users


def find_unused_files(repo: Path, users: Mapping[Path, str]) -> list[Path]:
    """Return the files of `repo` that are not in `users`, and the `.link` records that lead only to unused files."""
    files = [file for file in walk_files(repo) if file.parent != repo and file not in users]
    in_use = {
        parent
        for path in users
        if path.parent != repo and str(path).startswith(str(repo))
        for parent in (path, *path.parents)
    }
    return files + [record for record in repo.glob("*.link") if not in_use.intersection(follow_symlinks(record)[1:])]


def count_unused_bytes(entries: Iterable[ModelEntry], directory: Path) -> int:
    repos = list_repo_directories()
    users = map_path_users(entries, directory) if repos else {}
    return count_freed_bytes(file for repo in repos for file in find_unused_files(repo, users))


def count_freed_bytes(paths: Iterable[Path]) -> int:
    """Return the bytes that deleting `paths` would free. A file with another hard link frees nothing."""
    inode_counts: Counter[tuple[int, int, int, int]] = Counter()
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((file_stat := path.lstat()).st_mode):
                inode_counts[file_stat.st_dev, file_stat.st_ino, file_stat.st_nlink, file_stat.st_size] += 1
    return sum(size for (_, _, link_count, size), count in inode_counts.items() if count >= link_count)
