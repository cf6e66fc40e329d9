"""Projector discovery for a model whose config does not set `mmproj`. All functions block."""

import functools
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from coordinator.models import auxiliary_files
from coordinator.models.catalog.file_readers import load_auxiliary_kind
from coordinator.models.drafts import QUANT_PATTERN
from coordinator.models.file_signature import MAX_CACHED_FILES, FileSignature, read_cached, read_signature
from coordinator.models.gguf.header import read_header
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.source import get_model_name
from worker.common.errors import ClusterError

_GENERIC_WORDS = ("mmproj", "model", "vision", "gguf")


class ProjectorFinder:
    """Finds projectors near model files. It caches directory listings, so an instance is valid for one scan."""

    def __init__(self) -> None:
        self._list_files = functools.cache(_list_gguf_files)

    def find_projector(self, model_path: Path, embedding_length: int) -> Path | None:
        """Return a projector named after the model, or a generic one if the directory has no other model.

        Quantisations of one model count as one model. The projector's output dimension must be `embedding_length`.
        """
        directories = [model_path.parent]
        if QUANT_PATTERN.fullmatch(model_path.parent.name):  # a repository with a subdirectory for each quantisation
            directories.append(model_path.parent.parent)
        model_words = _split_name(model_path.name)
        for directory in directories:
            projectors, other_files = self._list_files(directory)
            # The most specific name comes first, and then the more precise of the usual F16 and Q8_0.
            for projector in sorted(projectors, key=lambda path: (-len(_split_name(path.name)), path.name)):
                words = _split_name(projector.name)
                is_match = model_words[: len(words)] == words if words else _is_only_model(model_words, other_files)
                if is_match and _has_dimension(projector, embedding_length):
                    return projector
        return None


def _list_gguf_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the projectors that are not bound to one model by `get_projector_path`, and the other GGUF files."""
    try:
        names = [name for name in os.listdir(directory) if name.lower().endswith(".gguf") and not name.startswith(".")]
    except OSError:
        return [], []
    projectors = [name for name in names if "mmproj" in name.lower() and not name.endswith(".mmproj.gguf")]
    other_files = [name for name in names if "mmproj" not in name.lower()]
    return [directory / name for name in projectors], [directory / name for name in other_files]


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def _split_name(file_name: str) -> tuple[str, ...]:
    """Return the words of a file name that identify a model."""
    words = re.findall(r"[^\W\d_]+|\d+(?:\.\d+)*", QUANT_PATTERN.sub(" ", get_model_name(file_name)).lower())
    return tuple(itertools.filterfalse(_GENERIC_WORDS.__contains__, words))


def _is_only_model(model_words: tuple[str, ...], files: Iterable[Path]) -> bool:
    return all(_split_name(path.name) == model_words or _is_auxiliary(path) for path in files)


def _is_auxiliary(path: Path) -> bool:
    try:
        return bool(
            auxiliary_files.classify_by_name(path.name) or load_auxiliary_kind(path, read_signature(list_parts(path)))
        )
    except ClusterError:
        return False


def _has_dimension(projector: Path, size: int) -> bool:
    """Return whether a tensor of `projector` has a dimension of `size`. A mismatched projector makes the load fail."""
    try:
        return size in _read_dimensions(projector, read_signature([projector]))
    except ClusterError:  # the file may be partly copied; the next scan retries
        return False


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def _read_dimensions(projector: Path, signature: FileSignature) -> frozenset[int]:
    """Return every tensor dimension. The name of the output tensor differs between architectures."""

    def parse_dimensions() -> frozenset[int]:
        header = read_header(projector)
        tensors = header.tensors if header.architecture == "clip" else []
        return frozenset(size for tensor in tensors for size in tensor.shape)

    return read_cached("projector dimensions", signature, frozenset[int], parse_dimensions)
