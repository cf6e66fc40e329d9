"""Recursive discovery of model files in the models directory. All functions block."""

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from coordinator.models.gguf.metadata import PART_PATTERN
from coordinator.models.source import SEGMENT_PATTERN, YAML_SUFFIXES

MAX_DEPTH = 6
MAX_DIRECTORIES = 2000


@dataclass
class DiscoveredFiles:
    """The model files under a directory. Each list is sorted by depth, then by name."""

    configs: list[Path] = field(default_factory=list)
    weights: list[Path] = field(default_factory=list)
    """GGUF files. A multi-part model is represented by its first part, even if that part is missing."""
    segments: dict[Path, list[str]] = field(default_factory=dict)
    """The segment names, such as `m.gguf.part1of2`, of each GGUF that exists only as segments."""
    first_skipped: Path | None = None
    """The first directory that was skipped because of `MAX_DIRECTORIES`."""


def discover_files(root: Path) -> DiscoveredFiles:
    """Search `root` breadth-first. Follow symlinks, visit each directory once, and skip hidden entries."""
    files, visited, pending = DiscoveredFiles(), set[tuple[int, int]](), deque([(root, 0)])
    while pending:
        directory, depth = pending.popleft()
        if len(visited) == MAX_DIRECTORIES:
            files.first_skipped = directory
            break
        try:
            stat = directory.stat()
            if (stat.st_dev, stat.st_ino) in visited:
                continue
            visited.add((stat.st_dev, stat.st_ino))
            entries = {entry.name: entry for entry in os.scandir(directory) if not entry.name.startswith(".")}
        except OSError:
            continue
        names = []
        for name in sorted(entries):
            if _is_directory(entries[name]):
                pending += [(directory / name, depth + 1)] * (depth < MAX_DEPTH)
            else:
                names.append(name)
        _classify_files(directory, names, files)
    return files


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symlink loop
        return False


def _classify_files(directory: Path, names: list[str], files: DiscoveredFiles) -> None:
    files.configs += [directory / name for name in names if name.lower().endswith(YAML_SUFFIXES)]
    first_parts = (PART_PATTERN.sub(r"-00001-of-\2", name) for name in names if name.lower().endswith(".gguf"))
    files.weights += [directory / name for name in dict.fromkeys(first_parts)]
    for match in filter(None, map(SEGMENT_PATTERN.fullmatch, names)):
        if match["whole"] not in names:
            files.segments.setdefault(directory / match["whole"], []).append(match[0])
