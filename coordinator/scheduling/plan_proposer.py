"""Searches for a plan on a snapshot of the scheduler's state, and weighs its benefit against its load time."""

import math
from collections.abc import Sequence
from dataclasses import replace

from coordinator.cluster.resources import NodeView
from coordinator.planner.plan import CandidatePlan, NoFitError
from coordinator.scheduling.cluster_snapshot import ClusterSnapshot
from coordinator.scheduling.eviction import MAX_SHARING_SLOWDOWN
from coordinator.scheduling.memory_allocator import MemoryAllocator
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import (
    SIGNIFICANT_TIME_RATIO,
    Deferred,
    DeploymentState,
    PlanningPurpose,
    PlanProposal,
)
from coordinator.scheduling.thrashing import describe_thrashing

_MAX_REPLICA_SLOWDOWN = 3
_MIGRATION_PAYBACK_SECONDS = 4 * 3600
_MAX_RETRY_SECONDS = 300
_MIN_RETRY_SECONDS = 5


class PlanProposer:
    def __init__(self, snapshot: ClusterSnapshot, expected_nodes: Sequence[NodeView]) -> None:
        """`expected_nodes` are the members from before a restart that may still rejoin."""
        self.snapshot, self.expected_nodes = snapshot, expected_nodes
        self.state, self.model, self.now = snapshot.state, snapshot.model, snapshot.now
        self.model_planner = snapshot.model_planner

    async def propose_plan(self, purpose: PlanningPurpose) -> PlanProposal | Deferred:
        try:
            return await {
                "serve": self._propose_deployment,
                "replica": self._propose_replica,
                "upgrade": self._propose_upgrade,
                "grow": self._propose_growth,
            }[purpose]()
        except NoFitError as error:
            building = [view.name for view in self.state.nodes.values() if view.worker_status.gpu_pending]
            note = f" The GPU of {', '.join(building)} will count once its backend is built." * bool(building)
            # The retry delay grows with the age of the problem. A cluster change triggers a retry immediately.
            problem_seconds = self.now - self.model.problem_since if self.model.problem else 0
            delay = min(_MAX_RETRY_SECONDS, max(_MIN_RETRY_SECONDS, problem_seconds / 4))
            problem = ModelProblem(
                "no_memory",
                detail=f"{error}{note}",
                pinned_models=self._list_pinned_names(),
            )
            return self._defer_for_stall() or Deferred(self.now + delay, problem)

    def _list_pinned_names(self) -> tuple[str, ...]:
        """Return the name of each other model that has a pinned deployment."""
        pinned = [
            deployment.model for deployment in self.state.deployments.values() if self.state.is_pinned(deployment)
        ]
        return tuple(self.snapshot.registrations[key].name for key in pinned if key != self.model.key)

    async def _propose_deployment(self) -> PlanProposal | Deferred:
        if self.expected_nodes:
            expected = await self.model_planner.find_candidate(self.snapshot.get_resources((), self.expected_nodes))
            present = await self.model_planner.find_candidate(self.snapshot.get_resources())
            if expected and (
                present is None or expected.decode_seconds < present.decode_seconds * SIGNIFICANT_TIME_RATIO
            ):
                names = tuple(view.name for view in self.expected_nodes)
                return Deferred(self.now + 1, ModelProblem("missing_nodes", nodes=names))
        allocator = await MemoryAllocator.create(self.snapshot)
        proposal = await allocator.allocate_memory() or await allocator.allocate_with_any_context()
        return self._defer_for_stall(proposal.plan.load_seconds) or await self._add_thrashing_note(proposal)

    async def _add_thrashing_note(self, proposal: PlanProposal) -> PlanProposal:
        if note := await describe_thrashing(self.snapshot, proposal):
            return replace(proposal, plan=replace(proposal.plan, notes=(*proposal.plan.notes, note)))
        return proposal

    async def _propose_growth(self) -> PlanProposal | Deferred:
        """Propose to reload a deployment that was reduced for other models, if a prompt needs it or it pays off."""
        (current,) = self.state.get_open_deployments(self.model)
        allocator, config = await MemoryAllocator.create(self.snapshot, current), current.plan.context_config

        def is_worth_reload(candidate: CandidatePlan) -> bool:
            slot_gain = 1 - config.slot_count / candidate.context_config.slot_count
            saved_seconds = (
                _compute_gain(current, candidate) * current.busy_seconds + slot_gain * current.queued_seconds
            )
            return (
                saved_seconds > candidate.load_seconds
                and candidate.context_config.context_size >= config.context_size
                and candidate.decode_seconds * SIGNIFICANT_TIME_RATIO <= current.plan.decode_seconds
            )

        if self.model.requested_context > config.context_size:
            proposal = await allocator.allocate_memory()
            is_sufficient = proposal and proposal.plan.context_config.context_size >= self.model.requested_context
            return proposal if proposal and is_sufficient else Deferred()
        return await allocator.allocate_unused_memory(is_worth_reload) or Deferred()

    def _defer_for_stall(self, load_seconds: float = math.inf) -> Deferred | None:
        """Defer planning if one of the model's deployments has been stalled for less than `load_seconds`.

        A stall is expected to last about as long again as it has so far, so waiting is quicker than loading.
        """
        for deployment in self.state.get_deployments(self.model):
            if deployment.stall and not deployment.is_draining and load_seconds > self.now - deployment.stalled_since:
                return Deferred(self.now + _MIN_RETRY_SECONDS, ModelProblem("no_memory", deployment.stall))
        return None

    async def _propose_replica(self) -> PlanProposal | Deferred:
        """Propose a replica on unoccupied nodes, if the queue has lasted as long as the replica's load would."""
        occupied = {node for deployment in self.state.deployments.values() for node in deployment.nodes}
        resources = self.snapshot.get_resources()
        resources = replace(resources, nodes={id: node for id, node in resources.nodes.items() if id not in occupied})
        candidate = await self.model_planner.find_candidate(resources)
        current_plan = self.state.get_deployments(self.model)[0].plan
        queue_seconds = self.now - self.model.queued_since
        if (
            candidate is None
            or candidate.context_config.context_size < current_plan.context_config.context_size
            or candidate.decode_seconds > current_plan.decode_seconds * _MAX_REPLICA_SLOWDOWN
        ):
            return Deferred(self.now + min(_MAX_RETRY_SECONDS, max(1, queue_seconds / 4)))
        if candidate.load_seconds > queue_seconds:
            return Deferred(self.now + min(_MAX_RETRY_SECONDS, max(0.1, candidate.load_seconds - queue_seconds)))
        return PlanProposal(await self.model_planner.create_plan(resources))

    async def _propose_upgrade(self) -> PlanProposal | Deferred:
        current = min(self.state.get_deployments(self.model), key=lambda deployment: deployment.plan.decode_seconds)
        strategies = [(None, self._should_migrate_live), (current.id, self._should_reload_in_place)]
        if current.loaded_at is None:
            strategies = [(current.id, self._should_restart_load)]
        retry_at = math.inf

        def is_alternative(candidate: CandidatePlan) -> bool:
            keeps_context = candidate.context_config.context_size >= current.plan.context_config.context_size
            return keeps_context and candidate.layout != current.plan.layout

        for replaced_id, should_apply in strategies:
            excluded_ids = [replaced_id] if replaced_id else []
            candidate = await self.model_planner.find_candidate(self.snapshot.get_resources(excluded_ids))
            if candidate is None or not is_alternative(candidate):
                continue
            if should_apply(current, candidate):
                allocator = await MemoryAllocator.create(self.snapshot)
                proposal = await allocator.allocate_free_memory(excluded_ids)
                if is_alternative(proposal.plan) and should_apply(current, proposal.plan):
                    return replace(proposal, replaced_id=replaced_id)
            if _compute_gain(current, candidate):  # it may pay off once the model is idle, or has been used more
                retry_at = self.now + min(_MAX_RETRY_SECONDS, max(1, candidate.load_seconds))
        return Deferred(retry_at)

    def _should_migrate_live(self, current: DeploymentState, candidate: CandidatePlan) -> bool:
        """Return whether to load `candidate` while `current` keeps serving, which costs only network time."""
        return candidate.load_seconds < _compute_gain(current, candidate) * _MIGRATION_PAYBACK_SECONDS

    def _should_reload_in_place(self, current: DeploymentState, candidate: CandidatePlan) -> bool:
        """Return whether to stop `current` and load `candidate`, with no service in between.

        The load must be short, or its time must be recovered if the model is used as much again.
        """
        gain, min_idle_seconds = _compute_gain(current, candidate), min(_MAX_RETRY_SECONDS, candidate.load_seconds)
        affordable = candidate.load_seconds <= max(self.state.config.recovery_timeout, gain * current.busy_seconds)
        return (
            gain > 0
            and affordable
            and self.state.is_idle(current)
            and self.now - current.idle_since >= min_idle_seconds
        )

    def _should_restart_load(self, current: DeploymentState, candidate: CandidatePlan) -> bool:
        """Return whether `candidate` is ready much sooner than `current`, or is faster and ready about as soon."""
        remaining_seconds = math.inf if self.state.get_blockers(current) else current.get_seconds_to_ready(self.now)
        is_ready_sooner = (
            candidate.load_seconds < remaining_seconds / 2
            and candidate.decode_seconds <= current.plan.decode_seconds * MAX_SHARING_SLOWDOWN
        )
        return is_ready_sooner or (
            _compute_gain(current, candidate) > 0 and candidate.load_seconds <= remaining_seconds * 1.2
        )


def _compute_gain(current: DeploymentState, candidate: CandidatePlan) -> float:
    """Return the fraction of decode time that `candidate` saves, or 0 if the saving is insignificant."""
    ratio = candidate.decode_seconds / current.plan.decode_seconds
    return 1 - ratio if ratio < SIGNIFICANT_TIME_RATIO else 0
