"""LoRA adapter parsing and validation. llama.cpp validates an adapter only after loading all the model's weights."""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from coordinator.models.file_signature import FileSignature, read_cached, read_signature
from coordinator.models.gguf.header import read_header
from coordinator.models.gguf.metadata import ModelMetadata
from worker.common.errors import ClusterError

_LORA_MATRIX_PATTERN = re.compile(r"(.+)\.lora_[ab]")
_ALIGNMENT = 256  # the maximum padding that a device adds to a tensor


@dataclass(frozen=True)
class LoraWeights:
    """The low-rank A and B matrices that adapt the tensor `target`. They are placed on that tensor's device."""

    target: str
    size: int
    activation_count: int
    """The number of activation values that the two matrix products produce per token."""


@dataclass(frozen=True)
class LoraAdapter:
    path: Path
    scale: float
    weights: tuple[LoraWeights, ...]


def read_adapter(path: Path, scale: float, metadata: ModelMetadata) -> LoraAdapter:
    """Read the adapter at `path`. Blocking; raises ClusterError unless it is a LoRA for the model in `metadata`."""
    return LoraAdapter(
        path, scale, _load_lora_weights(path, metadata.parts, read_signature([path]) + read_signature(metadata.parts))
    )


@functools.lru_cache(maxsize=256)
def _load_lora_weights(path: Path, parts: tuple[Path, ...], signature: FileSignature) -> tuple[LoraWeights, ...]:
    return read_cached("adapter", signature, tuple[LoraWeights, ...], lambda: _read_lora_weights(path, parts))


def _read_lora_weights(path: Path, parts: tuple[Path, ...]) -> tuple[LoraWeights, ...]:
    if path.suffix.lower() in (".safetensors", ".bin") or path.is_dir():
        raise ClusterError(f"{path} is not a GGUF file. Convert it with llama.cpp's convert_lora_to_gguf.py.")
    adapter, headers = read_header(path), [read_header(part) for part in parts]
    if (adapter.metadata.get("general.type"), adapter.metadata.get("adapter.type")) != ("adapter", "lora"):
        raise ClusterError(f"{path} is not a LoRA adapter. Name one that llama.cpp's convert_lora_to_gguf.py has made.")

    def build_mismatch_error(reason: str) -> ClusterError:
        return ClusterError(f"{path} is not a LoRA of {parts[0].name}: {reason}. Name the model that it was made for.")

    lora_architecture, architecture = adapter.architecture, headers[0].architecture
    if lora_architecture != architecture:
        raise build_mismatch_error(f"its architecture is {lora_architecture}, and the model's is {architecture}")
    shapes = {tensor.name: tensor.shape for header in headers for tensor in header.tensors}
    matrices = {tensor.name: tensor for tensor in adapter.tensors if not tensor.name.endswith("_norm.weight")}
    targets = Counter(match[1] if (match := _LORA_MATRIX_PATTERN.fullmatch(name)) else name for name in matrices)
    if not targets:
        raise build_mismatch_error("it adapts no tensor")
    experts_used = headers[0].metadata.get(f"{architecture}.expert_used_count")
    weights = []
    for target in targets:
        a, b = matrices.get(f"{target}.lora_a"), matrices.get(f"{target}.lora_b")
        if a is None or b is None or targets[target] != 2:
            raise ClusterError(f"{path} is damaged: it does not have two halves for {target}. Convert it again.")
        if target not in shapes:
            raise build_mismatch_error(f"the model has no {target}")
        rank, is_embedding = b.shape[0], target.endswith("token_embd.weight")
        inputs, outputs, experts, _ = shapes[target]
        expected_shapes = ((rank, outputs), (rank, inputs)) if is_embedding else ((inputs, rank), (rank, outputs))
        if (a.shape[:2], b.shape[:2]) != expected_shapes:
            raise build_mismatch_error(f"the model's {target} has another size")
        active_experts = min(experts, experts_used) if isinstance(experts_used, int) and experts_used else experts
        weights.append(LoraWeights(target, a.size + b.size + 2 * _ALIGNMENT, (b.shape[1] + rank) * active_experts))
    return tuple(weights)
