"""The interface through which `list` and `load` get a model's memory requirements and planning constraints.

`HeaderEstimator` takes the per-layer sizes from GGUF headers, and `DryRunEstimator` takes them from llama.cpp.
"""

from abc import ABC, abstractmethod

from msgspec.structs import replace

from coordinator.models.effective_settings import EffectiveSettings
from coordinator.planner import engines
from coordinator.planner.inputs import ModelRequirements
from coordinator.planner.plan import DEFAULT_SLOTS, PlanConstraints
from worker.engines.llama import flags
from worker.protocol.layout import ContextConfig, EngineOptions
from worker.protocol.queries import AttentionKind, DryRunContext

VOCABULARY_BYTES = 480  # per vocabulary token: its text, the tokenizer's tables and the samplers' lists
_ENGINE_BYTES = 15 << 20  # llama-server's memory beyond that of an RPC server, for any model
# To batch two slots, llama.cpp makes their recurrent states adjacent. It moves a third state that lies between them,
# but not that state's snapshots. If the third slot then rejects a draft token, the engine aborts or continues from
# another conversation's snapshot. With at most two active slots, there is never a third state to move.
_MAX_SLOTS_WITH_SNAPSHOTS = 2


class MemoryEstimator(ABC):
    """Estimates one GGUF model's requirements. A subclass supplies the sizes of its layers and buffers."""

    def __init__(self, engine_options: EngineOptions) -> None:
        self.engine_options = engine_options
        self.is_embedding = engine_options.task != "generate"
        self.needs_checkpoints = False
        self.keeps_snapshots = False
        """Whether recurrent layers keep their state after each draft token, to roll back to if a token is rejected."""
        self._requirements: dict[ContextConfig, ModelRequirements] = {}

    @abstractmethod
    def _build_requirements(self, config: ContextConfig) -> ModelRequirements: ...

    def get_requirements(self, config: ContextConfig) -> ModelRequirements:
        if config not in self._requirements:
            requirements = self._build_requirements(config.per_engine)
            if config.engine_count > 1:
                requirements = engines.scale_requirements(requirements, config.engine_count)
            self._requirements[config] = requirements
        return self._requirements[config]

    @property
    def attention_kinds(self) -> tuple[AttentionKind, ...]:
        """The kinds of attention that the model's settings allow, best first."""
        options = self.engine_options
        if options.flash_attention == "off":
            return ("plain",)
        needs_flash = options.flash_attention == "on" or options.cache_types[1] not in ("f32", "f16", "bf16")
        return ("flash",) if needs_flash else ("flash", "plain")

    def build_constraints(self, settings: EffectiveSettings, max_context: int) -> PlanConstraints:
        """Return the constraints that follow from the model and its `settings`, before any device is queried."""
        slot_count, max_slots = settings.parallel, DEFAULT_SLOTS
        if self.keeps_snapshots:
            max_slots = _MAX_SLOTS_WITH_SNAPSHOTS
            slot_count = slot_count and min(slot_count, max_slots)
        return PlanConstraints(
            max_context=max_context,
            context_size=settings.context_size,
            slot_count=slot_count,
            max_slots=max_slots,
            shares=settings.tensor_split,
            needs_checkpoints=self.needs_checkpoints,
            is_generative=not self.is_embedding,
            runs_short_requests_in_idle_slots=not self.keeps_snapshots,
            attentions=self.attention_kinds[:1],
            split_mode=settings.split_mode,
        )

    def _set_cache_kind(self, *, has_sliding_window: bool, is_recurrent: bool) -> None:
        self.needs_checkpoints = (has_sliding_window or is_recurrent) and not self.is_embedding
        if is_recurrent:  # rejecting an n-gram draft would copy the whole state to the head
            self.engine_options = replace(self.engine_options, use_ngrams=False)

    def _build_context(self, config: ContextConfig) -> DryRunContext:
        return flags.build_dry_run_context(config, self.engine_options)

    def _estimate_logits_bytes(self, config: ContextConfig, vocabulary_size: int) -> int:
        return 0 if self.is_embedding else self._build_context(config).max_outputs * 4 * vocabulary_size

    def _estimate_engine_bytes(self, config: ContextConfig, vocabulary_size: int, width: int, slot_bytes: int) -> int:
        """Return the RAM that llama-server uses outside its buffers for layers and graphs.

        `width` is the embedding length. `slot_bytes` is the size of one slot's recurrent state and sliding window.
        """
        output_bytes = self._build_context(config).max_outputs * 4 * (width if self.is_embedding else vocabulary_size)
        checkpoint_bytes = config.sequence_count * config.checkpoint_count * slot_bytes
        return _ENGINE_BYTES + vocabulary_size * VOCABULARY_BYTES + output_bytes + checkpoint_bytes
