"""The layout of the download cache. No function here uses the network.

Each repo has one directory. It contains a subdirectory per commit, and a record per fetched source, which is a symlink
to the file that the source resolved to. It also lists the links that `pull` has created into the repo, because several
models directories may share the cache.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from coordinator.models.auxiliary_files import classify_by_name
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.source import HubSource
from worker.common.paths import get_cache_dir

LOCK_FILE = "lock"
_LINKS_FILE = "links"


def get_root() -> Path:
    return (get_cache_dir() / "models").absolute()


def get_repo_directory(repo: str) -> Path:
    """Return the cache directory of `repo`. The lookup is case-insensitive, as repo names on the hub are."""
    directory = get_root() / repo.replace("/", "--")
    if directory.exists():
        return directory
    return next(
        (other for other in directory.parent.glob("*") if other.name.lower() == directory.name.lower()), directory
    )


def get_record_path(source: HubSource) -> Path:
    selector = "folder" if source.is_directory else source.file or (source.quant or "default").upper()
    return get_repo_directory(source.repo) / f"{quote(selector, safe='')}@{source.revision or 'main'}.link"


def get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


def find_download(source: HubSource) -> Path | None:
    """Return the cached path of `source` if all its parts exist. A draft is never returned as a repo's model."""
    with contextlib.suppress(OSError, ValueError):
        path = get_record_path(source).readlink()
        if all(part.exists() for part in list_parts(path)):
            is_selected_by_tag = source.file is None and path.name != f"{source.name}.gguf" and path.is_file()
            return None if is_selected_by_tag and classify_by_name(path.name) else path
    return None


def replace_symlink(path: Path, target: Path) -> None:
    """Create or replace the symlink `path` atomically, so that a running coordinator never finds it missing."""
    temporary = path.with_name(f".{secrets.token_hex(8)}")
    temporary.symlink_to(target)
    temporary.replace(path)


def record_links(repo_directory: Path, links: Iterable[Path]) -> None:
    recorded = read_links(repo_directory)
    with (repo_directory / _LINKS_FILE).open("ab") as file:
        file.write(b"".join(os.fsencode(link) + b"\0" for link in links if link not in recorded))


def read_links(repo_directory: Path) -> list[Path]:
    """Return the links recorded for a repo. Some may since have been deleted or retargeted."""
    with contextlib.suppress(OSError):
        return [Path(os.fsdecode(link)) for link in (repo_directory / _LINKS_FILE).read_bytes().split(b"\0") if link]
    return []
