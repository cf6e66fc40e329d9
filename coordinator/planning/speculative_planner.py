"""Plans a model with and without speculative decoding (MTP layers or a draft model), and chooses between them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from coordinator.models.model import Model
from coordinator.planner.calibration import Measurements
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import NO_SIZE_LIMITS, CandidatePlan, NoFitError, Plan, SizeLimits
from coordinator.planner.search import PREFILL_TO_DECODE_RATIO
from coordinator.planning.model_planner import LlamaPlanner, ModelPlanner
from coordinator.planning.plan_validator import QueryDevice
from coordinator.settings import CoordinatorSettings
from worker.common.errors import ClusterError
from worker.protocol.failures import Failure
from worker.protocol.messages import LlamaEngineSpec
from worker.storage.chunk_server import ChunkServer

log = logging.getLogger(__name__)

# A draft's memory may push layers onto a slower device. Its acceptance rate is unknown in advance, so the slowdown
# is limited to what even a poor draft recovers.
_MAX_SLOWDOWN = 1.2
_ASSUMED_SPEEDUP = 1.5  # the decode speedup assumed for a trained draft; none has been measured
_NO_MEMORY_REASON = "there is not enough memory for it"


def create_llama_planner(
    model: Model, settings: CoordinatorSettings, runtime: Path, query_device: QueryDevice
) -> ModelPlanner:
    without_draft = LlamaPlanner(model.without_draft(), settings, runtime, query_device)
    if model.speculative_config is None or settings.no_speculation:
        return without_draft
    return SpeculativePlanner(model, LlamaPlanner(model, settings, runtime, query_device), without_draft)


@dataclass(frozen=True)
class SpeculativePlan(Plan):
    """A plan whose memory includes the draft's."""


class SpeculativePlanner:
    """A `ModelPlanner` that drops a discovered draft when it does harm. An explicit `draft_model` must fit and load."""

    def __init__(self, model: Model, with_draft: LlamaPlanner, without_draft: LlamaPlanner) -> None:
        self._model = model
        self._with_draft = with_draft
        self._without_draft = without_draft
        self._is_explicit = bool(model.config.draft_model)
        self._draft_label = f"the draft {model.draft.parts[0].name}" if model.draft else "the MTP layer"
        self._disabled_reason: str | None = None
        """Why the draft was disabled after a failure."""
        self.previous_nodes: Sequence[str] = ()
        self.has_fixed_shares = without_draft.has_fixed_shares

    async def profile_model(self) -> None:
        await self._without_draft.profile_model()
        try:
            if not self._disabled_reason:
                await self._with_draft.profile_model()
        except ClusterError as error:
            if self._is_explicit:
                raise ClusterError(f"With {self._draft_label}: {error}") from None
            self._disabled_reason = str(error).rstrip(".")

    async def find_candidate(
        self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS
    ) -> CandidatePlan | None:
        candidate, _ = await self._select_candidate(resources, limits)
        return candidate

    async def create_plan(self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS) -> Plan:
        _, reason = await self._select_candidate(resources, limits)
        if reason is None:
            try:
                plan = await self._with_draft.create_plan(resources, limits)
                # Validation may have changed the plan substantially from its candidate.
                reason = self._find_rejection_reason(plan, await self._without_draft.find_candidate(resources, limits))
                if reason is None:
                    return SpeculativePlan(**vars(plan))
            except ClusterError as error:
                if self._is_explicit:
                    raise
                reason = _NO_MEMORY_REASON if isinstance(error, NoFitError) else str(error).rstrip(".")
        plan = await self._without_draft.create_plan(resources, limits)
        return replace(plan, notes=(*plan.notes, f"{self._draft_label} is not used, because {reason}."))

    async def _select_candidate(
        self, resources: ClusterResources, limits: SizeLimits
    ) -> tuple[CandidatePlan | None, str | None]:
        """Return the better candidate, and the reason for rejecting the draft or None if the draft is used."""
        self._with_draft.previous_nodes = self._without_draft.previous_nodes = self.previous_nodes
        without_draft = await self._without_draft.find_candidate(resources, limits)
        if self._disabled_reason or not self._with_draft.memory_estimator.is_measured:
            return without_draft, self._disabled_reason or "it is yet to be tried again"
        with_draft = await self._with_draft.find_candidate(resources, limits)
        reason = self._find_rejection_reason(with_draft, without_draft)
        return (without_draft if reason else with_draft), reason

    def _find_rejection_reason(
        self, with_draft: CandidatePlan | None, without_draft: CandidatePlan | None
    ) -> str | None:
        if with_draft and with_draft.layout.shards and (traffic := self._describe_draft_traffic()):
            return traffic
        if self._is_explicit:
            return None
        if with_draft is None:
            return _NO_MEMORY_REASON
        if without_draft is None:
            return None
        config, baseline = with_draft.context_config, without_draft.context_config
        if config.context_size < baseline.context_size:
            return f"it would leave memory for a context of only {config.context_size}"
        if (requested := self._without_draft.requested_slots or 0) > config.slot_count:
            return f"it would allow only {config.slot_count} requests at once, and `parallel` is {requested}"
        if config.slot_count * 2 < baseline.slot_count:
            return f"it would leave memory for only {config.slot_count} of {baseline.slot_count} slots"
        if with_draft.decode_seconds > without_draft.decode_seconds * _MAX_SLOWDOWN:
            slowdown = with_draft.decode_seconds / without_draft.decode_seconds
            return f"its memory would make each step {slowdown:.1f} times as long"
        # A draft's decode is never measured, so the calibration is undone. Dropping the draft would lose its snapshots.
        calibration = self._without_draft.calibration
        prefill_cost = (with_draft.prefill_seconds - without_draft.prefill_seconds) / calibration.prefill_factor
        decode_gain = without_draft.decode_seconds - with_draft.decode_seconds / _ASSUMED_SPEEDUP
        if PREFILL_TO_DECODE_RATIO * prefill_cost > decode_gain / calibration.get_decode_factor(with_draft.layout.head):
            return "it would cost prompts more time than it saves answers, since the shards would take turns"
        return None

    def _describe_draft_traffic(self) -> str | None:
        """Describe the network traffic that each speculative step would cause in a split model, if any."""
        if self._model.speculative_config and self._model.speculative_config.shares_cache:
            return "it reads the cache of the model's last layers, which are not on the head"
        if self._with_draft.memory_estimator.copies_state_for_drafts:
            return "each rejected draft would copy the model's recurrent state over the network"
        return None

    def record_out_of_memory(self, plan: Plan, failure: Failure) -> None:
        self._with_draft.record_out_of_memory(plan, failure)
        self._without_draft.record_out_of_memory(plan, failure)
        self._disable_draft(plan, "a node ran out of memory with it")

    def record_failure(self, plan: Plan) -> None:
        """Disable the draft first. Disable a tensor split or engines only once the model fails without it too."""
        if self._is_explicit or not isinstance(plan, SpeculativePlan):
            self._with_draft.record_failure(plan)
            self._without_draft.record_failure(plan)
        self._disable_draft(plan, "the model failed with it")

    def _disable_draft(self, plan: Plan, reason: str) -> None:
        if isinstance(plan, SpeculativePlan) and not self._is_explicit:
            self._disabled_reason = f"{reason}. Unload the model to try it again"

    def calibrate_plan(self, plan: Plan, resources: ClusterResources, measurements: Measurements) -> Plan:
        """Calibrate both planners alike, so that their plans stay comparable."""
        calibrated = (planner := self._get_planner(plan)).calibrate_plan(plan, resources, measurements)
        self._with_draft.calibration = self._without_draft.calibration = planner.calibration
        return calibrated

    def clear_failures(self) -> None:
        self._disabled_reason = None
        self._with_draft.clear_failures()
        self._without_draft.clear_failures()

    def _get_planner(self, plan: Plan) -> LlamaPlanner:
        return self._with_draft if isinstance(plan, SpeculativePlan) else self._without_draft

    async def build_engine_spec(self, plan: Plan, chunk_server: ChunkServer) -> LlamaEngineSpec:
        spec = await self._get_planner(plan).build_engine_spec(plan, chunk_server)
        if speculative := spec.engine_options.speculative_config:
            token_count = speculative.max_draft_tokens
            log.info("%s drafts up to %d tokens ahead with %s.", self._model.name, token_count, self._draft_label)
        return spec

    def get_load_bytes(self, plan: Plan, node: str, *, is_remote: bool) -> int:
        return self._get_planner(plan).get_load_bytes(plan, node, is_remote=is_remote)
