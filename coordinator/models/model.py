"""The immutable model types that the catalog creates and the rest of the coordinator reads."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

from coordinator.models.config import rope
from coordinator.models.config.schema import ModelConfig
from coordinator.models.file_digests import HashedFile
from coordinator.models.gguf.lora import LoraAdapter
from coordinator.models.gguf.metadata import ModelMetadata
from worker.protocol import backends
from worker.protocol.speculative import SpeculativeConfig
from worker.storage.fingerprint import compute_weights_key

_MAX_EMBEDDING_CONTEXT = 8192
FileParts = tuple[HashedFile, ...]


@dataclass(frozen=True)
class _CatalogModel:
    """Base class of catalog models. Two are equal if their configs, paths and file contents are equal."""

    config: ModelConfig
    file_groups: tuple[FileParts, ...]
    """One group per path in the config: a single file, or all the parts of a multi-part file."""
    file_keys: tuple[tuple[str, ...], ...] = field(init=False)
    """A snapshot of the keys in `file_groups`. A file's key changes when it is found to duplicate another file."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "file_keys", tuple(tuple(file.key for file in files) for files in self.file_groups))

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def mapped_files(self) -> FileParts:
        """The files that an engine memory-maps, so that overwriting them changes its output."""
        return ()

    def is_overwritten(self) -> bool:
        """Return whether a mapped file has been overwritten. Blocking; async callers use `Catalog.is_intact`."""
        return not all(file.is_intact() for file in self.mapped_files)

    @property
    def created(self) -> int:
        return self.file_groups[0][0].created if self.file_groups else 0


@dataclass(frozen=True)
class Model(_CatalogModel):
    """A GGUF language model. `file_groups` holds the weights, then any draft, adapters and projector."""

    metadata: ModelMetadata
    draft: ModelMetadata | None = None
    mmproj: Path | None = None
    speculative_config: SpeculativeConfig | None = None
    """The speculative decoding config, which uses `draft` if set and otherwise the model's own MTP layers."""
    adapters: tuple[LoraAdapter, ...] = ()

    @property
    def adapter_files(self) -> FileParts:
        return tuple(files[0] for files in self.file_groups[1 + bool(self.draft) :][: len(self.adapters)])

    def without_draft(self) -> Model:
        file_groups = (self.file_groups[0], *self.file_groups[2:]) if self.draft else self.file_groups
        return replace(self, file_groups=file_groups, draft=None, speculative_config=None)

    @property
    def mapped_files(self) -> FileParts:
        return self.file_groups[0] + (self.file_groups[1] if self.draft else ())

    @functools.cached_property
    def weights_key(self) -> str:
        """The weights' ID in worker status messages. It is computed from samples, so use it only for estimates."""
        return compute_weights_key(file.sample for file in self.file_groups[0])

    @functools.cached_property
    def engine_key(self) -> Hashable:
        """A key that is equal for two models if one deployment can serve both."""
        config = self.config
        return (
            self.file_keys,
            self.speculative_config and (self.speculative_config, bool(config.draft_model)),
            (config.context_size or None, config.parallel, config.tensor_split, config.split_mode),
            (self.is_embedding, self.is_embedding and self.is_reranker, config.chat_template),
            (config.flash_attention, config.cache_types),
            (config.engine_args, tuple(adapter.scale for adapter in self.adapters), frozenset(config.nodes)),
        )

    @functools.cached_property
    def max_context(self) -> int:
        """The longest context that a plan may give the model, in tokens."""
        limit = rope.get_context_limit(self.config, self.metadata)
        return min(limit, _MAX_EMBEDDING_CONTEXT if self.is_embedding else 1 << 30)

    @property
    def template(self) -> str:
        """The chat template that the engine uses."""
        return self.config.chat_template or self.metadata.template

    @property
    def is_embedding(self) -> bool:
        """Whether the model serves embeddings or reranking, which excludes generation."""
        return self.metadata.is_embedding or self.config.embeddings or self.config.reranking

    @property
    def is_reranker(self) -> bool:
        """Whether the model returns scores instead of vectors. Meaningful only if `is_embedding`."""
        return self.config.reranking or self.metadata.is_reranker

    @property
    def kind(self) -> str:
        return "embedding" if self.is_embedding else "text"


@dataclass(frozen=True)
class MediaModel(_CatalogModel):
    entry_path: str
    """The file or directory passed to the backend or, if `files` is empty, a model name for an external backend."""
    files: tuple[tuple[str, Path], ...]

    @property
    def kind(self) -> str:
        backend = backends.BUILTIN_BACKENDS.get(self.config.backend)
        return backend.kind if backend else "media"

    @property
    def size(self) -> int:
        return sum(file.size for (file,) in self.file_groups)

    @functools.cached_property
    def weights_key(self) -> str:
        """The files' ID in worker status messages. It is computed from samples, so use it only for estimates."""
        return compute_weights_key(file.sample for (file,) in self.file_groups)

    @functools.cached_property
    def engine_key(self) -> Hashable:
        """A key that is equal for two models if one deployment can serve both."""
        config = self.config
        names = tuple(name.removeprefix(self.entry_path) for name, _ in self.files) or self.entry_path
        options = (config.pipeline_type, config.scheduler_type, config.cfg_scale, config.options)
        return config.backend, names, self.file_keys, config.memory, options, frozenset(config.nodes)


AnyModel = Model | MediaModel
