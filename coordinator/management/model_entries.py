"""Builds the cluster-independent part of each catalog entry. These functions block."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from coordinator.management.disk_usage import walk_files
from coordinator.management.responses import ModelEntry
from coordinator.models import drafts
from coordinator.models.auxiliary_files import get_projector_path
from coordinator.models.catalog.capabilities import get_capabilities
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.file_readers import load_entries
from coordinator.models.catalog.model_factory import resolve_source
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.gguf.size_profile import SizeProfile
from coordinator.models.hub import download_cache
from coordinator.models.model import AnyModel, MediaModel, Model
from coordinator.models.source import SEGMENT_PATTERN, YAML_SUFFIXES, HubSource, get_model_name, parse_source

# An unusable YAML file may not even parse, so its file references are extracted with a pattern.
_FILE_REFERENCE = re.compile(
    r"(?:model|mmproj|lora_adapter|filename|uri)[\"']?\s*:\s+([^,}\]\n]+)|[-\[,]\s+([^:,\]\n]+\.gguf)", re.IGNORECASE
)
_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)
_MAX_YAML_LENGTH = 1 << 20


def detect_quantisation(file: Path, profile: SizeProfile | None) -> str | None:
    """Return the quantisation label, preferring the file name: headers do not record mixes such as UD-Q4_K_XL."""
    labels = [match[0].upper() for match in drafts.QUANT_PATTERN.finditer(get_model_name(file.name))]
    return labels[-1] if labels else profile.quantisation if profile else None


class CatalogSnapshot(NamedTuple):
    """An immutable view of the catalog, which a thread can iterate while the catalog changes."""

    models: Mapping[str, AnyModel]
    problems: Mapping[str, str]
    origins: Mapping[str, Path | HubSource]

    @classmethod
    def from_catalog(cls, catalog: Catalog) -> CatalogSnapshot:
        return cls(catalog.models, catalog.problems, catalog.origins)

    def build_entries(self, name_filter: str | None = None) -> list[ModelEntry]:
        names = sorted((name for name in self.origins if name_filter in (None, name)), key=str.lower)
        return [self._build_entry(name, self.origins[name]) for name in names]

    def _build_entry(self, name: str, origin: Path | HubSource) -> ModelEntry:
        entry = ModelEntry(name, alias_of=_find_alias_target(name, origin), defined_by=str(origin))
        if model := self.models.get(name):
            _fill_entry(entry, model)
            paths = [*_list_model_files(model), *_find_disabled_draft(model, origin)]
        else:
            entry.problem = self.problems.get(name)
            entry.state, paths = "unavailable" if entry.problem else "disabled", _list_referenced_files(origin)
        # An alias owns no files. Neither does a media model that includes the whole directory of its YAML file.
        if not entry.alias_of and not (isinstance(model, MediaModel) and origin in paths):
            entry.files = list(dict.fromkeys(map(str, paths)))
        return entry


def _is_config(origin: Path | HubSource) -> bool:
    return isinstance(origin, Path) and origin.suffix.lower() in YAML_SUFFIXES


def _find_alias_target(name: str, origin: Path | HubSource) -> str | None:
    """Return the model name that `name` is an alias of, or None if it is not an alias."""
    for config in filter(None, (entry.config for entry in load_entries(origin))) if _is_config(origin) else ():
        if config.name == name:
            return None if config.model else config.alias[0]
        if config.model and name in config.alias:
            return config.name
    return None


def _fill_entry(entry: ModelEntry, model: AnyModel) -> None:
    entry.kind, entry.pinned = model.kind, model.config.pinned
    entry.capabilities = get_capabilities(model)
    entry.size_bytes = sum(file.size for files in model.file_groups for file in files)
    if isinstance(model, Model):
        profile = model.metadata.size_profile
        entry.quantisation = detect_quantisation(model.metadata.parts[0], profile)
        entry.architecture, entry.parameters = profile.architecture, profile.parameter_count
        entry.trained_context, entry.context_size = profile.trained_context, model.config.context_size or None


def _list_model_files(model: AnyModel) -> list[Path]:
    if isinstance(model, MediaModel):
        return [path for _, path in model.files]
    others = [*(model.draft.parts if model.draft else ()), *(adapter.path for adapter in model.adapters), model.mmproj]
    return [*_list_related_files(model.metadata.parts[0]), *filter(None, others)]


def _find_disabled_draft(model: AnyModel, origin: Path | HubSource) -> list[Path]:
    """Return the files of a `draft_model` that `--no-speculation` disables. They still belong to the model."""
    if not (isinstance(model, Model) and isinstance(origin, Path) and model.config.draft_model) or model.draft:
        return []
    source = resolve_source(model.config.draft_model, model.config, origin.parent)
    return list(filter(os.path.lexists, _list_source_files(source)))


def _list_related_files(weights: Path) -> list[Path]:
    """Return the parts of `weights` and any adjacent projector and draft, even if a setting disables those."""
    if match := SEGMENT_PATTERN.fullmatch(weights.name):
        return sorted(weights.parent.glob(f"{glob.escape(match['whole'])}.part*of{match['count']}"))
    auxiliary_paths = (get_projector_path(weights), drafts.get_draft_path(weights))
    return [*list_parts(weights), *filter(os.path.lexists, auxiliary_paths)]


def _list_referenced_files(origin: Path | HubSource) -> list[Path]:
    sources = _parse_file_references(Path(str(origin))) if _is_config(origin) else [origin]
    return [file for source in sources for file in _list_source_files(source)]


def _list_source_files(source: Path | HubSource) -> list[Path]:
    """Return the local files of `source`. A speech or image model may have downloaded a whole repo."""
    if isinstance(source, Path):
        return _list_related_files(source) if source.name else []
    if path := download_cache.find_download(source):
        return _list_related_files(path)
    directory = (
        None if source.file or source.quant else download_cache.find_download(replace(source, is_directory=True))
    )
    return sorted(walk_files(directory)) if directory else []


def _parse_file_references(config: Path) -> Iterator[Path | HubSource]:
    with contextlib.suppress(OSError), config.open(encoding="utf-8-sig", errors="replace") as file:
        for match in _FILE_REFERENCE.finditer(_COMMENT.sub("", file.read(_MAX_YAML_LENGTH)).replace("\0", "")):
            yield parse_source((match[1] or match[2]).strip().strip("\"'"), config.parent)
