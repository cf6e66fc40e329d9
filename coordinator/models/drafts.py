"""Draft model selection and configuration for speculative decoding."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from coordinator.models.gguf.metadata import PART_PATTERN
from coordinator.models.gguf.speculative_metadata import GEMMA_ASSISTANT, SpeculativeMetadata
from coordinator.models.source import get_model_name
from worker.protocol.speculative import DraftKind, SpeculativeConfig

QUANT_PATTERN = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d|B?F16|F32|(MX|NV)FP4)[a-z0-9_]*", re.IGNORECASE)
DRAFT_DIRECTORY_PATTERN = re.compile(r"mtp|eagle3|dflash|dspark|drafts?|speculative", re.IGNORECASE)
"""Matches the names of the directories in which repos store draft models."""

_KIND_PREFERENCE = ("mtp", "dspark", "dflash", "eagle3")  # llama.cpp's own order
_DRAFT_LABEL_PATTERN = re.compile(r"(?<![a-z0-9])(mtp|eagle3|dflash\d*|dspark|lilicorr|assistant|draft)(?![a-z0-9])")
# Each draft token costs a hybrid model one more copy of its recurrent state, and an MoE model more expert reads.
_DEFAULT_DRAFT_TOKENS: dict[DraftKind, int] = {"simple": 6, "mtp": 3, "eagle3": 3, "dflash": 7}
_MIN_PROBABILITY = 0.4  # draft tokens after a low-probability token are rarely accepted


def find_mismatch(model: SpeculativeMetadata, draft: SpeculativeMetadata) -> str | None:
    """Return the reason why `draft` is incompatible with the target `model`, or None.

    llama.cpp validates a simple draft itself, but aborts on a mismatch of any other kind.
    """
    if draft.kind == "simple":
        return None
    if draft.vocabulary_fingerprint != model.vocabulary_fingerprint:
        return "their vocabularies differ"
    if draft.kind == "mtp":
        family = "gemma4" if draft.architecture == GEMMA_ASSISTANT else draft.architecture
        if family != model.architecture:
            return f"the draft is for a {family} model, and this is a {model.architecture} model"
        if draft.architecture != GEMMA_ASSISTANT and draft.layer_count != model.layer_count:
            return f"the draft is for a model of {draft.layer_count} layers, and this has {model.layer_count}"
        expected_width, width = draft.hidden_size, model.hidden_size
    else:
        if not draft.target_layers or not all(0 <= layer <= model.layer_count for layer in draft.target_layers):
            return f"the draft reads layers {list(draft.target_layers)}, and the model has {model.layer_count}"
        expected_width, width = draft.target_hidden_size, model.target_hidden_size
    if expected_width != width:
        return f"the draft is for a model of width {expected_width}, and this has {width}"
    return None


def build_speculative_config(
    model: SpeculativeMetadata, draft: SpeculativeMetadata | None, token_count: int | None
) -> SpeculativeConfig | None:
    """Build the speculative decoding config. Without `draft`, use the model's MTP layers, or else return None."""
    if draft is None:
        token_count, mtp_layers = token_count or _DEFAULT_DRAFT_TOKENS["mtp"], model.mtp_layer_count
        return SpeculativeConfig("mtp", token_count, _MIN_PROBABILITY, mtp_layers) if mtp_layers else None
    token_count = token_count or _DEFAULT_DRAFT_TOKENS[draft.kind]
    return SpeculativeConfig(
        kind=draft.kind,
        max_draft_tokens=min(token_count, max(1, draft.block_size - 1)) if draft.kind == "dflash" else token_count,
        min_probability=_MIN_PROBABILITY if draft.has_confidence_head else 0,  # llama.cpp refuses any other
        mtp_layers=model.mtp_layer_count if draft.kind == "mtp" else 0,
        target_layers=draft.target_layers,
        shares_cache=draft.architecture == GEMMA_ASSISTANT,
    )


@functools.lru_cache(maxsize=4096)
def _split_name(file_name: str) -> tuple[str, ...]:
    """Return the words of `file_name`, excluding the quantisation and draft labels."""
    name = _DRAFT_LABEL_PATTERN.sub(" ", QUANT_PATTERN.sub(" ", get_model_name(file_name)).lower())
    return tuple(re.findall(r"[a-z]+|\d+(?:\.\d+)*", name))


def count_matching_words(draft_name: str, model_name: str) -> int:
    """Return the word count of `draft_name` if its words are a prefix of those of `model_name`, and otherwise 0.

    Two releases of a model often have the same dimensions and vocabulary, so only names distinguish their drafts.
    """
    words = _split_name(draft_name)
    return len(words) if _split_name(model_name)[: len(words)] == words else 0


def get_preference_key(draft_name: str, model_name: str) -> tuple[int, int]:
    """Return a sort key that is lowest for the best draft: the longest name match, then the preferred kind."""
    kind_index = next(
        (index for index, word in enumerate(_KIND_PREFERENCE) if word in draft_name.lower()), len(_KIND_PREFERENCE)
    )
    return -count_matching_words(draft_name, model_name), kind_index


def get_draft_path(model_path: Path) -> Path:
    """Return the model-specific draft link path. Upstream names such as `mtp-q2_0.gguf` collide between repos."""
    return model_path.with_name(f"{get_model_name(model_path.name)}.draft.gguf")


@dataclass(frozen=True)
class DraftDirectoryIndex:
    """The entries of one directory that may be or contain draft models."""

    subdirectories: Sequence[Path]
    files: dict[tuple[str, ...], list[Path]]
    """Single-part GGUF files, keyed by the words of their names."""


def index_directory(directory: Path) -> DraftDirectoryIndex:
    names, files = _list_names(directory), dict[tuple[str, ...], list[Path]]()
    for name in names:
        if name.lower().endswith(".gguf") and not PART_PATTERN.search(name):
            files.setdefault(_split_name(name), []).append(directory / name)
    return DraftDirectoryIndex([directory / name for name in names if DRAFT_DIRECTORY_PATTERN.fullmatch(name)], files)


def find_draft_candidates(
    model_path: Path, get_index: Callable[[Path], DraftDirectoryIndex] = index_directory
) -> list[Path]:
    """Return the GGUF files near `model_path` whose names match a draft of that model, best first. Blocking."""
    directories = [model_path.parent]
    if QUANT_PATTERN.fullmatch(model_path.parent.name):
        directories.append(model_path.parent.parent)
    directories += [subdirectory for directory in directories for subdirectory in get_index(directory).subdirectories]
    words = _split_name(model_path.name)
    prefixes = [words[: count + 1] for count in range(len(words))]
    candidates = [
        path for directory in directories for prefix in prefixes for path in get_index(directory).files.get(prefix, ())
    ]
    candidates = [path for path in candidates if path != model_path]
    return sorted(
        candidates,
        key=lambda path: (path != get_draft_path(model_path), get_preference_key(path.name, model_path.name), path),
    )


def _list_names(directory: Path) -> list[str]:
    try:
        return [name for name in os.listdir(directory) if not name.startswith(".")]
    except OSError:
        return []
