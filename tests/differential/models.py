"""The kinds of model in the differential test. Each is tiny and has random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.support import tiny_drafts, tiny_models

SLIDING_WINDOW = 64
# Two ranks each get a part of every tensor.
_write_tiny = partial(tiny_models.write_model, layers=4, width=256, hidden=256)


@dataclass(frozen=True)
class TinyModelKind:
    write_model: Callable
    write_draft: Callable | None = None
    draft_kind: str | None = None
    needs_checkpoints: bool = False
    max_slots: int = 4
    can_split: bool = True
    """False if the planner drops the draft from a split model."""

    def write_files(self, directory):
        """Write the files into `directory`. Return the model's path and the settings that select its draft."""
        directory.mkdir(parents=True)
        settings = {"draft_model": str(self.write_draft(directory / "draft.gguf"))} if self.write_draft else {}
        return self.write_model(directory / "model.gguf"), settings


_SpeculativeHybrid = partial(TinyModelKind, needs_checkpoints=True, max_slots=2)
_write_hybrid = partial(tiny_drafts.write_hybrid, state=64)
_write_sliding = partial(_write_tiny, shape="sliding", layers=6)  # Gemma 3 has one global layer in six

MODEL_KINDS = {
    "dense": TinyModelKind(_write_tiny),
    "experts": TinyModelKind(partial(_write_tiny, shape="experts", stable_routing=True)),
    "sliding": TinyModelKind(_write_sliding, needs_checkpoints=True),
    "hybrid": TinyModelKind(partial(_write_tiny, shape="delta", state=4), needs_checkpoints=True),
    "hybrid-sliding": TinyModelKind(
        partial(_write_tiny, shape="hybrid", extra_keys={"attention.sliding_window": SLIDING_WINDOW}),
        needs_checkpoints=True,
    ),
    "dense-eagle3": TinyModelKind(tiny_drafts.write_dense, tiny_drafts.write_eagle3, "eagle3"),
    "sliding-draft": TinyModelKind(
        _write_sliding, partial(tiny_models.write_model, shape="sliding", layers=2), "simple", True
    ),
    "sliding-mtp": TinyModelKind(
        tiny_drafts.write_gemma,
        partial(tiny_drafts.write_gemma, assistant=True),
        "mtp",
        needs_checkpoints=True,
        can_split=False,
    ),
    "hybrid-mtp": _SpeculativeHybrid(partial(_write_hybrid, mtp=True), None, "mtp"),
    "hybrid-dflash": _SpeculativeHybrid(_write_hybrid, tiny_drafts.write_dflash, "dflash"),
}
