"""Model metadata from GGUF headers. Exact per-layer memory comes from a dry run instead."""

import functools
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from coordinator.models.gguf import infill
from coordinator.models.gguf.header import read_header
from coordinator.models.gguf.size_profile import SizeProfile, build_size_profile
from coordinator.models.gguf.speculative_metadata import SpeculativeMetadata, build_speculative_metadata
from coordinator.models.gguf.vocabulary import NULL_ESTIMATOR, TokenCountEstimator, build_token_estimator
from rpc.head.weight_resolver import TensorLocation
from worker.common.errors import ClusterError

PART_PATTERN = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_MAX_LAYERS = 4096
_POOLING_TYPES = range(1, 5)  # llama.cpp itself saves "unspecified" as -1, which reads as 4294967295


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    parts: tuple[Path, ...]
    tensor_locations: dict[str, TensorLocation]
    tied_output: bool
    embedding_length: int
    trained_context: int
    is_embedding: bool
    is_reranker: bool
    has_template: bool
    template: str = ""
    """The concatenated text of all the model's chat templates."""
    speculative: SpeculativeMetadata = field(default_factory=SpeculativeMetadata)
    size_profile: SizeProfile = field(default_factory=SizeProfile)
    rope_scaling: str = "linear"
    rope_factor: float = 1
    """The context extension factor of the file's own RoPE scaling."""
    unscaled_context: int = 0
    fim_tokens: dict[str, str] = field(default_factory=dict)
    """The fill-in-the-middle tokens by role. Empty if the model has none."""

    @functools.cached_property
    def vocabulary(self) -> TokenCountEstimator:
        """The token count estimator. Slow to build and needed only by requests, so the first access reads the file."""
        try:
            header = read_header(self.parts[0])
        except ClusterError:
            return NULL_ESTIMATOR
        return build_token_estimator(header.tokens, header.token_types, header.metadata)


def list_parts(path: Path) -> tuple[Path, ...]:
    """Return the paths of all parts of a multi-part GGUF, given the path of any part."""
    match = PART_PATTERN.search(path.name)
    if match is None:
        return (path,)
    return tuple(
        path.with_name(PART_PATTERN.sub(f"-{n:05}-of-{match[2]}", path.name)) for n in range(1, int(match[2]) + 1)
    )


def read_metadata(path: Path) -> ModelMetadata:
    parts = list_parts(path)
    headers = [read_header(part) for part in parts]
    if not headers:
        raise ClusterError(f"{path} is not a language model: its name says that it has no parts.")
    header = headers[0]
    metadata, get_count = header.metadata, header.get_count
    layer_count = get_count("block_count")
    if not 0 < layer_count <= _MAX_LAYERS:
        raise ClusterError(f"{path} is not a language model: its architecture, {header.architecture}, has no layers.")
    locations = {
        t.name: (part, t.offset, t.size) for part, part_header in enumerate(headers) for t in part_header.tensors
    }
    trained_context, factor = get_count("context_length") or 4096, header.get_architecture_value("rope.scaling.factor")
    is_bidirectional = header.get_architecture_value("attention.causal") is False
    return ModelMetadata(
        parts=parts,
        tensor_locations=locations,
        tied_output="output.weight" not in locations,
        embedding_length=get_count("embedding_length"),
        trained_context=trained_context,
        is_embedding=get_count("pooling_type") in _POOLING_TYPES or is_bidirectional,
        is_reranker=any(name.startswith("cls.") for name in locations),
        has_template=any(key.startswith("tokenizer.chat_template") for key in metadata),
        template="".join(str(text) for key, text in metadata.items() if key.startswith("tokenizer.chat_template")),
        speculative=build_speculative_metadata(header, locations),
        size_profile=build_size_profile(headers),
        rope_scaling=str(header.get_architecture_value("rope.scaling.type") or "linear"),
        rope_factor=factor if isinstance(factor, float) and 0 < factor < math.inf else 1.0,
        unscaled_context=get_count("rope.scaling.original_context_length") or trained_context,
        fim_tokens=infill.find_fim_tokens(header),
    )
