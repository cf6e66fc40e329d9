"""The settings and memory use of speculative decoding with MTP layers or a draft model."""

from typing import Literal

import msgspec

DraftKind = Literal["simple", "mtp", "eagle3", "dflash"]
"""llama.cpp's `--spec-type` without its `draft-`. It runs DSpark, DFlash2 and LiliCorr drafts as `dflash`."""


class SpeculativeConfig(msgspec.Struct, frozen=True):
    kind: DraftKind
    max_draft_tokens: int
    """The maximum number of draft tokens per step."""
    min_probability: float = 0
    """The probability below which a token ends the draft."""
    mtp_layers: int = 0
    """The number of MTP layers that llama.cpp loads from the target model's file."""
    target_layers: tuple[int, ...] = ()
    """The target model's layers whose inputs the draft model reads."""
    shares_cache: bool = False
    """Whether the draft model attends to the KV cache of the target's last layers, instead of having its own."""

    @property
    def snapshot_count(self) -> int:
        """The number of earlier states that a recurrent layer keeps, to roll back rejected draft tokens."""
        return 0 if self.kind == "simple" else self.max_draft_tokens


class DraftMemory(msgspec.Struct, frozen=True):
    """The memory that speculative decoding needs in addition to its weights, as measured by a dry run."""

    cache_bytes: int = 0
    compute_bytes: int = 0
    host_compute_bytes: int = 0
    snapshot_bytes: int = 0
    """The part of the target model's caches that holds earlier states, or 0 if llama.cpp cannot keep any."""
