"""Cached readers of GGUF and YAML files, which parse a file again only after it changes. All functions block."""

import functools
import logging
from pathlib import Path

from coordinator.models import auxiliary_files
from coordinator.models.config.schema import ModelConfig
from coordinator.models.config.yaml_loader import ConfigEntry, read_entries
from coordinator.models.file_digests import HashedFile
from coordinator.models.file_signature import MAX_CACHED_FILES, FileSignature, read_cached, read_signature
from coordinator.models.gguf.metadata import ModelMetadata, list_parts, read_metadata
from coordinator.models.source import YAML_SUFFIXES, HubSource, get_model_name
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def load_metadata(path: Path, _files: tuple[HashedFile, ...]) -> ModelMetadata:
    signature = read_signature(list_parts(path))
    return read_cached(f"metadata {path}", signature, ModelMetadata, lambda: read_metadata(path))


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def load_auxiliary_kind(path: Path, signature: FileSignature) -> str | None:
    return read_cached("kind", signature, str | None, lambda: auxiliary_files.classify_by_header(path))


@functools.lru_cache(maxsize=MAX_CACHED_FILES)
def _load_yaml_entries(path: Path, signature: FileSignature) -> list[ConfigEntry]:
    entries, warning = read_cached(
        f"yaml {path}", signature, tuple[list[ConfigEntry], str | None], lambda: read_entries(path)
    )
    if warning:
        log.warning("%s", warning)
    return entries


def load_entries(source: Path | HubSource) -> list[ConfigEntry]:
    """Return the entries that `source` defines. Only a YAML file can define more than one."""
    if isinstance(source, HubSource):
        return [ConfigEntry(source.name, ModelConfig(source.name, str(source)))]
    if source.suffix.lower() not in YAML_SUFFIXES:
        return [ConfigEntry(name := get_model_name(source.name), ModelConfig(name, str(source)))]
    try:
        return _load_yaml_entries(source, read_signature([source]))
    except ClusterError as error:
        return [ConfigEntry(source.stem, problem=str(error))]
