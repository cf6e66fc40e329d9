"""The combinations of engine options that the differential test runs."""

import itertools
from dataclasses import dataclass

from msgspec.structs import asdict

from tests.differential.models import MODEL_KINDS

CONTEXT_SIZE = 2048
SPLIT_SETTINGS = {
    "single": {"tensor_split": "1", "split_mode": "layer"},
    "layer": {"tensor_split": "1,1,1", "split_mode": "layer"},
    # Without `nodes`, the spare worker could replace the one that has the snapshots.
    "tensor": {"tensor_split": "1,1", "split_mode": "tensor", "nodes": ["main", "a"]},
}


@dataclass(frozen=True, order=True)
class EngineConfiguration:
    model_kind: str
    split: str
    attention: str
    is_concurrent: bool
    has_idle_slots: bool
    output_on_ranks: bool = False
    has_engines: bool = False

    def __str__(self):
        flags = {
            "concurrent": self.is_concurrent,
            "spare": self.has_idle_slots,
            "output": self.output_on_ranks,
            "engines": self.has_engines,
        }
        return "-".join([self.model_kind, self.split, self.attention, *(name for name in flags if flags[name])])

    def choose_options(self, random):
        """Return the options for `tests.differential.coordinator` to force. `random` chooses the counts."""
        kind = MODEL_KINDS[self.model_kind]
        slot_count = random.choice([2, kind.max_slots]) if self.is_concurrent else 1
        engine_count = random.choice(range(2, slot_count + 1)) if self.has_engines else 1
        sequence_count = random.choice([8, 16]) if self.has_idle_slots else slot_count
        context_config = {
            "context_size": CONTEXT_SIZE,
            "slot_count": slot_count,
            "attention": self.attention,
            "checkpoint_count": random.choice([3, 8]) if kind.needs_checkpoints else 0,
            "idle_slot_count": sequence_count - slot_count,
            "engine_count": engine_count,
            "max_requests": random.choice([0, sequence_count]),
        }
        # A shard with no checkpoint budget sends its checkpoints to the head. With a small budget it sends some.
        budget_fraction = random.choice([1, 1, 0.02, 0])
        return {
            "context_config": context_config,
            "output_on_ranks": self.output_on_ranks,
            "checkpoint_budget_fraction": budget_fraction,
        }


def list_configurations():
    configurations = []
    booleans = (False, True)
    for values in itertools.product(MODEL_KINDS, SPLIT_SETTINGS, ("rows", "flash", "plain"), *[booleans] * 4):
        configuration = EngineConfiguration(*values)
        kind, is_tensor_split = MODEL_KINDS[configuration.model_kind], configuration.split == "tensor"
        is_impossible = (
            (configuration.split != "single" and not kind.can_split)
            or (configuration.has_engines and not (configuration.split == "layer" and configuration.is_concurrent))
            or (is_tensor_split and configuration.attention == "plain")
            or (configuration.output_on_ranks and (not is_tensor_split or kind.write_draft))
        )
        if not is_impossible:
            configurations.append(configuration)
    return configurations


def classify_options(context_config, split, output_on_ranks):
    """Reduce a plan to the values that select the engine's code paths, including any new `ContextConfig` field."""
    fields = asdict(context_config) | {
        "slot_count": context_config.slot_count > 1,
        "engine_count": context_config.engine_count > 1,
        "split": split,
        "output_on_ranks": output_on_ranks,
    }
    del fields["context_size"], fields["max_requests"]  # every configuration has both kinds of limit, at random
    return tuple((name, bool(value) if isinstance(value, int) else value) for name, value in fields.items())
