"""Classification of auxiliary GGUF files: projectors, drafts, LoRA adapters and importance matrices."""

import re
from pathlib import Path

from coordinator.models.gguf.header import read_header
from coordinator.models.source import get_model_name

PROJECTOR = "a vision projector"
DRAFT = "a draft for speculation"
IMPORTANCE_MATRIX = "an importance matrix"
ADAPTER = "a LoRA adapter"

_KIND_BY_NAME = {"mmproj": PROJECTOR, r"^(mtp|eagle3|dflash|dspark)-": DRAFT, r"^imatrix": IMPORTANCE_MATRIX}
_KIND_BY_TYPE = {"mmproj": PROJECTOR, "imatrix": IMPORTANCE_MATRIX, "adapter": ADAPTER}
_KIND_BY_ARCHITECTURE = {"clip": PROJECTOR, "eagle3": DRAFT, "dflash": DRAFT, "gemma4-assistant": DRAFT}


def classify_by_name(file_name: str) -> str | None:
    """Return the auxiliary kind that `file_name` unambiguously indicates, or None.

    The patterns are strict because many full models have `MTP` or `imatrix` in the middle of their names.
    """
    return next((kind for pattern, kind in _KIND_BY_NAME.items() if re.search(pattern, file_name, re.IGNORECASE)), None)


def classify_by_header(path: Path) -> str | None:
    """Return the file's auxiliary kind, or None for a model. Blocking; raises ClusterError for an unreadable GGUF."""
    header = read_header(path)
    metadata = header.metadata
    # An MTP draft has the target model's architecture, but contains only the final multi-token prediction layers.
    has_mtp_layers = header.get_count("nextn_predict_layers") and metadata.get("split.count", 0) in (0, 1)
    if has_mtp_layers and not any(tensor.name.startswith("blk.0.") for tensor in header.tensors):
        return DRAFT
    return _KIND_BY_TYPE.get(str(metadata.get("general.type"))) or _KIND_BY_ARCHITECTURE.get(header.architecture)


def get_projector_path(model_path: Path) -> Path:
    """Return the model-specific projector path. Upstream names such as `mmproj-F16.gguf` collide between repos."""
    return model_path.with_name(f"{get_model_name(model_path.name)}.mmproj.gguf")
