"""Creates models from their configs and files. All functions block."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from coordinator.models import auxiliary_files, drafts
from coordinator.models.catalog.digest_cache import DigestCache
from coordinator.models.catalog.file_readers import load_auxiliary_kind, load_entries, load_metadata
from coordinator.models.catalog.projectors import ProjectorFinder
from coordinator.models.config.resolution import resolve_config
from coordinator.models.config.schema import ModelConfig
from coordinator.models.file_signature import read_signature
from coordinator.models.gguf.lora import read_adapter
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.hub.download_progress import DownloadContext
from coordinator.models.model import AnyModel, MediaModel, Model
from coordinator.models.source import YAML_SUFFIXES, HubSource, parse_source
from worker.common.errors import ClusterError
from worker.protocol import backends

log = logging.getLogger(__name__)

_MAX_MEDIA_FILES = 1000
SourceLocator = Callable[[HubSource], Path]
"""Returns the local path of a hub source, or raises ClusterError."""


def download_model(source: HubSource, context: DownloadContext | None = None, *, with_draft: bool = True) -> Path:
    from coordinator.models.hub import client  # slow to import

    return client.fetch_model(source, context, with_draft=with_draft)


def get_auxiliary_kind(path: Path) -> str | None:
    """Return the file's auxiliary kind, or None for a model. An unreadable file is classified by name only."""
    with contextlib.suppress(ClusterError):
        return auxiliary_files.classify_by_name(path.name) or load_auxiliary_kind(
            path, read_signature(list_parts(path))
        )
    return None


class ModelFactory:
    """Creates models from their configs. It caches directory listings, so an instance is valid for one scan."""

    def __init__(self, locate_source: SourceLocator, digest_cache: DigestCache) -> None:
        self._locate_source = locate_source
        self._digest_cache = digest_cache
        self._get_draft_index = functools.cache(drafts.index_directory)
        self._projector_finder = ProjectorFinder()

    def create_model(self, config: ModelConfig, source: Path | HubSource) -> AnyModel:
        """Create the model for `config`, which `source` defines. Raises ClusterError, naming the file at fault."""
        if isinstance(source, HubSource):
            source = self._locate_source(source)
            config = replace(config, model=str(source))
        if source.suffix.lower() not in YAML_SUFFIXES:
            return self._create_language_model(config, source, source)
        if config.backend != "llama-cpp":
            try:
                return self._create_media_model(config, source.parent)
            except OSError as error:  # pathlib's predicates raise for an inaccessible directory or an overlong name
                raise ClusterError(f"Cannot read {error.filename}: {error.strerror}.") from None
        model = self._create_language_model(config, source, self._resolve_path(config.model, config, source.parent))
        config = resolve_config(model.config, model.metadata, source, is_embedding=model.is_embedding)
        return replace(model, config=config)

    def create_models(self, source: Path | HubSource) -> list[AnyModel]:
        """Create the models of `source`, except aliases and disabled ones. Raises ClusterError for a bad entry."""
        entries = load_entries(source)
        if problem := next((entry.problem for entry in entries if entry.problem), None):
            raise ClusterError(problem)
        return [self.create_model(entry.config, source) for entry in entries if entry.config and entry.config.model]

    def _resolve_path(self, text: str, config: ModelConfig, base_directory: Path) -> Path:
        source = resolve_source(text, config, base_directory)
        return source if isinstance(source, Path) else self._locate_source(source)

    def _resolve_optional_path(self, text: str | None, config: ModelConfig, base_directory: Path) -> Path | None:
        return self._resolve_path(text, config, base_directory) if text and not _is_disabled(text) else None

    def _create_language_model(self, config: ModelConfig, source: Path, path: Path) -> Model:
        draft = self._resolve_optional_path(config.draft_model, config, source.parent)
        mmproj = self._resolve_optional_path(config.mmproj, config, source.parent)
        if not config.mmproj and path.name and os.path.exists(linked := auxiliary_files.get_projector_path(path)):
            mmproj = linked
        loras = []
        for text, scale in config.loras:
            # LocalAI looks for an adapter beside the weights.
            base_directory = path.parent if os.path.exists(path.parent / text) else source.parent
            loras.append((self._resolve_path(text, config, base_directory), scale))
        path_groups = [list_parts(file) for file in (path, draft, *(lora for lora, _ in loras), mmproj) if file]
        signatures = list(map(read_signature, path_groups))
        if kind := load_auxiliary_kind(path, signatures[0]):
            raise ClusterError(f"{path} is {kind}, not a model. Name the model that it belongs to.")
        weights = tuple(map(self._digest_cache.get_file, path_groups[0]))
        metadata = load_metadata(path, weights)
        adapters = tuple(read_adapter(lora, scale, metadata) for lora, scale in loras)
        file_groups = (weights, *(tuple(map(self._digest_cache.get_file, parts)) for parts in path_groups[1:]))
        draft_metadata = load_metadata(draft, file_groups[1]) if draft else None
        model = Model(config, file_groups, metadata, draft_metadata, mmproj, adapters=adapters)
        may_have_projector = not (config.mmproj or mmproj or model.is_embedding)
        if may_have_projector and (mmproj := self._projector_finder.find_projector(path, metadata.embedding_length)):
            model = replace(model, file_groups=(*file_groups, (self._digest_cache.get_file(mmproj),)), mmproj=mmproj)
        if _is_disabled(config.draft_model or "") or model.is_embedding:
            return model.without_draft()
        return self._configure_speculation(model)

    def _configure_speculation(self, model: Model) -> Model:
        """Set up speculative decoding. Prefer `draft_model`, then the model's MTP layers, then a discovered draft."""
        path, speculative = model.metadata.parts[0], model.metadata.speculative
        if model.draft and (reason := drafts.find_mismatch(speculative, model.draft.speculative)):
            raise ClusterError(f"{model.draft.parts[0]} cannot be the draft_model of {path}: {reason}.")
        if not model.draft and not speculative.mtp_layer_count:
            model = next(self._discover_drafts(model), model)
        draft = model.draft.speculative if model.draft else None
        speculative_config = drafts.build_speculative_config(speculative, draft, model.config.n_draft)
        return replace(model, speculative_config=speculative_config)

    def _discover_drafts(self, model: Model) -> Iterator[Model]:
        for path in drafts.find_draft_candidates(model.metadata.parts[0], self._get_draft_index):
            try:
                if load_auxiliary_kind(path, read_signature([path])) != auxiliary_files.DRAFT:
                    continue
                draft_files = (self._digest_cache.get_file(path),)
                draft = load_metadata(path, draft_files)
            except ClusterError:  # the file may be partly copied; the next scan retries
                continue
            reason = drafts.find_mismatch(model.metadata.speculative, draft.speculative)
            if reason or draft.speculative.kind == "simple":
                _warn_once(f"{path} is not used as a draft for {model.name}: {reason or 'it has no MTP layer'}.")
            else:
                weights, *other_groups = model.file_groups
                yield replace(model, file_groups=(weights, draft_files, *other_groups), draft=draft)

    def _create_media_model(self, config: ModelConfig, base_directory: Path) -> MediaModel:
        if config.backend in backends.BUILTIN_BACKENDS:
            path = resolve_source(config.model, config, base_directory)
        elif not (isinstance(path := parse_source(config.model, base_directory), Path) and _path_exists(path)):
            return MediaModel(config, (), config.model, ())
        if isinstance(path, HubSource):
            path = self._locate_source(replace(path, is_directory=path.file is None))
        if path.is_dir():
            paths = sorted(file for file in path.rglob("[!.]*") if file.is_file())
            if not 0 < len(paths) <= _MAX_MEDIA_FILES:
                raise ClusterError(f"{path} has {len(paths)} files; a model has from 1 to {_MAX_MEDIA_FILES}.")
        else:
            config_path = Path(f"{path}.json")
            paths = [path, config_path] if config.backend == "piper" or config_path.exists() else [path]
        files = tuple((str(file.relative_to(path.parent)), file) for file in paths)
        return MediaModel(config, tuple((self._digest_cache.get_file(file),) for file in paths), path.name, files)


def _is_disabled(text: str) -> bool:
    return text.lower() in ("none", "false", "off", "no")


def _path_exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, propagate access errors, so that they can be reported."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return True


@functools.lru_cache(maxsize=512)
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def resolve_source(text: str, config: ModelConfig, base_directory: Path) -> Path | HubSource:
    """Parse the source `text`. A missing file resolves to its `download_files` URI, which must be on Hugging Face."""
    uri = next((uri for name, uri in config.download_files if os.path.normpath(name) == os.path.normpath(text)), "")
    if uri and not os.path.exists(base_directory / text):
        if isinstance(source := parse_source(uri, base_directory), HubSource):
            return source
        raise ClusterError(
            f"{base_directory / text} is missing, and only Hugging Face is downloaded from. Fetch {uri} to there."
        )
    return parse_source(text, base_directory)


def load_model(
    source: Path | HubSource, locate_source: SourceLocator, digest_cache: DigestCache | None = None
) -> AnyModel:
    """Locate all the models of `source` and return the first. Raises ClusterError if one is not usable."""
    if not (models := ModelFactory(locate_source, digest_cache or DigestCache(None)).create_models(source)):
        raise ClusterError(f"{source} has only aliases and disabled models.")
    return models[0]
