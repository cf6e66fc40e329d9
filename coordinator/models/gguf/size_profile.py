"""Model sizes from GGUF headers, for estimates that cannot wait for a dry run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gguf.constants import LlamaFileType

from coordinator.models.gguf.header import GgufHeader, GgufTensor

_LAYER_TENSOR_PATTERN = re.compile(r"blk\.(\d{1,9})\.(.+)")
_MAX_LAYERS = 4096
# In each period of N layers, all but the last use a sliding window. llama.cpp hard-codes N, which these files omit.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2, "cohere2": 4}


class LayerSizeProfile(NamedTuple):
    weight_bytes: int
    expert_bytes: int
    """The part of `weight_bytes` that belongs to experts."""
    kv_values_per_token: int
    """The number of key and value elements cached per token."""
    sliding_window: int
    """The maximum number of cached tokens, or 0 for full attention."""
    state_bytes: int
    """The size of the layer's recurrent state."""


@dataclass(frozen=True, eq=False)
class SizeProfile:
    architecture: str = ""
    quantisation: str | None = None
    """The header's file type. The file name is often more specific, such as UD-Q4_K_XL."""
    parameter_count: int = 0
    trained_context: int = 0
    embedding_length: int = 0
    vocabulary_size: int = 0
    layers: tuple[LayerSizeProfile, ...] = ()
    active_expert_fraction: float = 1
    """The fraction of the experts that one token activates."""
    output_bytes: int = 0
    embedding_bytes: int = 0
    """The size of all tensors outside the layers, except the output tensor."""

    def scale_weights(self, factor: float) -> SizeProfile:
        """Approximate the profile of another quantisation of this model, whose file is `factor` times as large."""
        layers = (
            layer._replace(weight_bytes=int(layer.weight_bytes * factor), expert_bytes=int(layer.expert_bytes * factor))
            for layer in self.layers
        )
        output, embeddings = int(self.output_bytes * factor), int(self.embedding_bytes * factor)
        return replace(self, quantisation=None, layers=tuple(layers), output_bytes=output, embedding_bytes=embeddings)


def build_size_profile(headers: Sequence[GgufHeader]) -> SizeProfile:
    """Build a model's size profile from the `headers` of all its parts, in order."""
    header, tensors = headers[0], [tensor for part in headers for tensor in part.tensors]
    get_count = header.get_count
    layer_count = min(_MAX_LAYERS, get_count("block_count") - get_count("nextn_predict_layers"))
    by_layer: list[dict[str, GgufTensor]] = [{} for _ in range(layer_count)]
    other_sizes = {}
    for tensor in tensors:
        if (match := _LAYER_TENSOR_PATTERN.match(tensor.name)) is None:
            other_sizes[tensor.name] = tensor.size
        elif int(match[1]) < layer_count:
            by_layer[int(match[1])][match[2]] = tensor
    output_bytes = other_sizes.pop("output.weight", 0) or other_sizes.pop("token_embd.weight", 0)
    file_type = header.metadata.get("general.file_type")
    quantisation = next((kind.name.partition("_")[2] for kind in LlamaFileType if kind == file_type), None)
    token_count = header.metadata.get("tokenizer.ggml.tokens")
    return SizeProfile(
        architecture=header.architecture,
        quantisation=quantisation or None,
        parameter_count=sum(tensor.element_count for tensor in tensors),
        trained_context=get_count("context_length") or 4096,
        embedding_length=get_count("embedding_length"),
        vocabulary_size=token_count if isinstance(token_count, int) else 0,
        layers=tuple(_build_layer_profile(header, index, weights) for index, weights in enumerate(by_layer)),
        active_expert_fraction=min(1, get_count("expert_used_count") / (get_count("expert_count") or 1)) or 1,
        output_bytes=output_bytes,
        embedding_bytes=sum(other_sizes.values()),
    )


def _build_layer_profile(header: GgufHeader, index: int, tensors: dict[str, GgufTensor]) -> LayerSizeProfile:
    is_recurrent = any(name.startswith(("ssm_", "shortconv", "time_mix")) for name in tensors)
    # A recurrent layer may also name its input projection `attn_qkv`.
    has_attention = any(
        name.startswith(("attn_k.", "attn_kv")) or (name.startswith("attn_qkv") and not is_recurrent)
        for name in tensors
    )
    return LayerSizeProfile(
        weight_bytes=sum(tensor.size for tensor in tensors.values()),
        expert_bytes=sum(tensor.size for name, tensor in tensors.items() if "_exps" in name),
        kv_values_per_token=_count_kv_values(header, index) * has_attention,
        sliding_window=header.get_count("attention.sliding_window") * _has_sliding_window(header, index),
        state_bytes=4 * header.get_count("ssm.inner_size") * header.get_count("ssm.state_size") * is_recurrent,
    )


def _count_kv_values(header: GgufHeader, layer: int) -> int:
    if rank := header.get_count("attention.kv_lora_rank"):  # latent attention caches one vector for all heads
        return rank + header.get_count("rope.dimension_count")
    heads = header.get_count("attention.head_count", layer) or 1
    head_size = header.get_count("embedding_length") // heads
    sizes = sum(header.get_count(f"attention.{part}_length") or head_size for part in ("key", "value"))
    return (header.get_count("attention.head_count_kv", layer) or heads) * sizes


def _has_sliding_window(header: GgufHeader, layer: int) -> bool:
    key = "attention.sliding_window_pattern"
    if isinstance(header.get_architecture_value(key), list):
        return bool(header.get_count(key, layer))
    period = header.get_count(key) or _WINDOW_PERIODS.get(header.architecture, 1)
    return layer % period < period - 1
