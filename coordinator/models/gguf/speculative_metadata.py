"""GGUF metadata for speculative decoding: the draft kind, and the fields that determine draft compatibility."""

from collections.abc import Collection
from dataclasses import dataclass

from coordinator.models.gguf.header import GgufHeader
from worker.protocol.speculative import DraftKind

GEMMA_ASSISTANT = "gemma4-assistant"
_KIND_BY_ARCHITECTURE: dict[str, DraftKind] = {"eagle3": "eagle3", "dflash": "dflash", GEMMA_ASSISTANT: "mtp"}
_DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True)
class SpeculativeMetadata:
    architecture: str = ""
    kind: DraftKind = "simple"
    """The file's kind when used as a draft. A full model is `simple`, even if it has MTP layers."""
    layer_count: int = 0
    """The number of layers, excluding MTP layers."""
    mtp_layer_count: int = 0
    """The number of MTP layers whose weights are present. Many files declare the layers but omit the weights."""
    hidden_size: int = 0
    """The dimension of the hidden state that an MTP layer reads."""
    target_hidden_size: int = 0
    """The dimension of the layer inputs that a target model provides, or that a draft reads."""
    target_layers: tuple[int, ...] = ()
    block_size: int = _DEFAULT_BLOCK_SIZE
    """The number of tokens in one DFlash block, including the already known token."""
    has_confidence_head: bool = True
    vocabulary_fingerprint: tuple[int, str] = (0, "")
    """The vocabulary size, and a digest that is equal for identical tokenizers."""


def build_speculative_metadata(header: GgufHeader, tensor_names: Collection[str]) -> SpeculativeMetadata:
    """Build the metadata from the first part's `header` and the `tensor_names` of all parts."""
    architecture, get_count = header.architecture, header.get_count
    layer_count = get_count("block_count") - get_count("nextn_predict_layers")
    has_mtp = layer_count > 0 and any(name.startswith(f"blk.{layer_count}.") for name in tensor_names)
    has_mtp = has_mtp and any("nextn." in name for name in tensor_names)
    only_mtp = has_mtp and not any(name.startswith("blk.0.") for name in tensor_names)
    layers = header.get_architecture_value("target_layers")
    return SpeculativeMetadata(
        architecture=architecture,
        kind=_KIND_BY_ARCHITECTURE.get(architecture, "mtp" if only_mtp else "simple"),
        layer_count=layer_count,
        mtp_layer_count=get_count("nextn_predict_layers") * has_mtp,
        hidden_size=get_count("embedding_length_out") or get_count("embedding_length"),
        target_hidden_size=get_count("target_hidden_size") or get_count("embedding_length"),
        target_layers=tuple(layer for layer in layers if isinstance(layer, int)) if isinstance(layers, list) else (),
        block_size=get_count("block_size") or _DEFAULT_BLOCK_SIZE,
        has_confidence_head=header.get_architecture_value("has_confidence_head") is not False,
        vocabulary_fingerprint=header.vocabulary_fingerprint,
    )
