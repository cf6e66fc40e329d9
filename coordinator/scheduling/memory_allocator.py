"""Divides memory between a model and its companions: the models that are used together with it.

In order of preference, the model takes free memory and that of other idle models, has companions resized, or evicts
companions. Each plan leaves memory for the companions that are not loaded, so that their arrival causes no reload.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import MAX_SLOWDOWN, CandidatePlan, NoFitError, Plan, SizeLimits, compute_overcommit
from coordinator.scheduling import eviction, joint_planning
from coordinator.scheduling.cluster_snapshot import ClusterSnapshot
from coordinator.scheduling.eviction import MAX_SHARING_SLOWDOWN, estimate_reload_seconds
from coordinator.scheduling.joint_planning import GroupMember, JointPlan, subtract_plans, sum_plan_bytes
from coordinator.scheduling.state import DeploymentState, ModelKey, PlanProposal

_MAX_UNLOADED_COMPANIONS = 6  # each costs a dry run and a few searches


@dataclass(frozen=True)
class _Allocation:
    plan: Plan
    victims: Sequence[DeploymentState]
    resized: Sequence[DeploymentState]
    companion_plans: JointPlan
    """The plans whose memory `plan` leaves free. They include one for the model of each of `resized`."""


def _compute_lost_seconds(slow: CandidatePlan, fast: CandidatePlan, step_count: float) -> float:
    """Return the time that `step_count` steps lose with `slow`, or 0 if the slowdown is acceptable."""
    is_acceptable = slow.decode_seconds <= fast.decode_seconds * MAX_SHARING_SLOWDOWN
    return 0 if is_acceptable else step_count * (slow.decode_seconds - fast.decode_seconds)


class MemoryAllocator:
    def __init__(
        self, snapshot: ClusterSnapshot, replaced: DeploymentState | None, unshared_plan: CandidatePlan | None
    ) -> None:
        self._snapshot, self._state, self._model = snapshot, snapshot.state, snapshot.model
        self._planner, self._replaced, self._unshared_plan = snapshot.model_planner, replaced, unshared_plan
        # Conversations do not force a context that the model would not get even with the cluster to itself.
        max_context = unshared_plan.context_config.context_size if unshared_plan else 0
        limits = SizeLimits(min(self._model.usage.get_needed_context(snapshot.now), max_context))
        self._member = replace(snapshot.build_member(self._model), limits=limits)
        self._companions = snapshot.list_companions()
        self._ranked = [other for other in eviction.rank_evictable_deployments(snapshot) if other is not replaced]
        self._protected = [
            deployment
            for deployment in filter(None, map(self._state.get_primary_deployment, self._companions))
            if self._state.is_pinned(deployment) or not (deployment.is_draining or deployment.plan.uses_extra_nodes)
        ]
        """The deployment of each companion that is resized in preference to being evicted."""
        self._expendable = [
            other for other in self._ranked if other not in self._protected and not self._is_busy(other)
        ]

    @classmethod
    async def create(cls, snapshot: ClusterSnapshot, replaced: DeploymentState | None = None) -> Self:
        """Return an allocator for the snapshot's model. The memory of `replaced` counts as free."""
        deployments, unshared_plan = snapshot.state.deployments, None
        if snapshot.list_companions() or any(other.model != snapshot.model.key for other in deployments.values()):
            unshared_plan = await snapshot.model_planner.find_candidate(snapshot.get_resources(deployments))
        return cls(snapshot, replaced, unshared_plan)

    async def allocate_memory(self) -> PlanProposal | None:
        """Return the least disruptive proposal with the context that the conversations need, or None."""
        if self._state.is_resizing(self._model):  # it must not displace the model that it gave way to
            draining = [deployment for deployment in self._ranked if deployment.is_draining]
            if allocation := await self._allocate(draining):
                return self._build_proposal(allocation)
        allocation = await self._allocate(self._expendable)
        allocation = await self._resize_companions(allocation) or allocation
        if allocation:
            return self._build_proposal(await self._evict_for_speed(allocation) or allocation)
        if len(self._ranked) > len(self._expendable) and (allocation := await self._allocate(self._ranked)):
            return self._build_proposal(allocation)
        pinned = [deployment for deployment in self._protected if self._state.is_pinned(deployment)]
        for resized in self._generate_resize_sets(pinned if len(self._ranked) > len(self._expendable) else []):
            if allocation := await self._allocate(self._ranked, resized):
                return self._build_proposal(allocation)
        return None

    async def allocate_with_any_context(self) -> PlanProposal:
        """Return a proposal that ignores what the conversations need. Raise NoFitError if there is none."""
        if self._member.limits.min_context:
            self._member = replace(self._member, limits=SizeLimits())
            if proposal := await self.allocate_memory():
                return proposal
        plan = await self._planner.create_plan(self._get_resources(self._ranked))
        return self._build_proposal(_Allocation(plan, self._ranked, (), {}))

    async def allocate_unused_memory(self, is_worthwhile: Callable[[CandidatePlan], bool]) -> PlanProposal | None:
        """Return a proposal that satisfies `is_worthwhile` and evicts no model that is in use, or None."""
        models = self._state.models
        unused = [
            deployment
            for deployment in self._ranked
            if not self._snapshot.is_in_use(models[deployment.model]) and not self._is_busy(deployment)
        ]
        candidate = await self._find_candidate(self._get_resources(unused))
        allocation = await self._allocate(unused) if candidate and is_worthwhile(candidate) else None
        return self._build_proposal(allocation) if allocation and is_worthwhile(allocation.plan) else None

    async def allocate_free_memory(self, excluded_ids: Collection[str]) -> PlanProposal:
        """Return a proposal that evicts nothing, as if `excluded_ids` were unloaded. Raise NoFitError if none fits."""
        resources = self._snapshot.get_resources(excluded_ids)
        companion_plans = await self._plan_companions(resources, (), ()) or {}
        plan = await self._planner.create_plan(subtract_plans(resources, companion_plans.values()))
        return PlanProposal(plan, unshared_plan=self._unshared_plan, leaves_memory=bool(companion_plans))

    def _is_busy(self, deployment: DeploymentState) -> bool:
        return eviction.is_busy(self._state, deployment)

    def _get_resources(self, excluded: Sequence[DeploymentState]) -> ClusterResources:
        return self._snapshot.get_resources([deployment.id for deployment in (*excluded, self._replaced) if deployment])

    async def _find_candidate(self, resources: ClusterResources) -> CandidatePlan | None:
        return await self._planner.find_candidate(resources, self._member.limits)

    def _build_member(self, key: ModelKey) -> GroupMember:
        return self._snapshot.build_member(self._state.models[key])

    def _build_proposal(self, allocation: _Allocation) -> PlanProposal:
        victims = {deployment.id for deployment in allocation.victims}
        victims |= eviction.find_excess_deployments(self._snapshot, victims)
        resized = frozenset(deployment.id for deployment in allocation.resized) - victims
        replaced_id = self._replaced.id if self._replaced else None
        leaves_memory = bool(allocation.companion_plans)
        return PlanProposal(
            allocation.plan, resized | victims, replaced_id, resized, self._unshared_plan, leaves_memory
        )

    def _generate_resize_sets(self, deployments: Sequence[DeploymentState]) -> Iterator[Sequence[DeploymentState]]:
        """Yield each of `deployments` alone, idle and small ones first, and then growing sets of them."""
        ranked = sorted(deployments, key=lambda other: (self._is_busy(other), estimate_reload_seconds(other)))
        yield from ([deployment] for deployment in ranked)
        yield from (ranked[:count] for count in range(2, len(ranked) + 1))

    async def _resize_companions(self, current: _Allocation | None) -> _Allocation | None:
        """Return an allocation that resizes companions, if the model then fits, or is clearly better than `current`."""
        resizable = [deployment for deployment in self._protected if current is None or not self._is_busy(deployment)]
        for resized in self._generate_resize_sets(resizable):
            upper_bound = await self._find_candidate(self._get_resources([*self._expendable, *resized]))
            if upper_bound and self._is_worth_resize(current, upper_bound, resized):
                allocation = await self._allocate(self._expendable, resized)
                if allocation and self._is_worth_resize(current, allocation.plan, resized):
                    return allocation
        return None

    def _is_worth_resize(
        self, current: _Allocation | None, candidate: CandidatePlan, resized: Sequence[DeploymentState]
    ) -> bool:
        if current is None:
            return True
        lost_seconds = _compute_lost_seconds(current.plan, candidate, self._member.step_count)
        # Only a much smaller model is reloaded for a longer context, so two models never do that to each other.
        gains_context = (
            bool(self._model.queue or self._replaced)
            and candidate.context_config.context_size > current.plan.context_config.context_size
            and candidate.decode_seconds <= current.plan.decode_seconds * MAX_SLOWDOWN
            and 2 * sum(sum_plan_bytes(deployment.plan) for deployment in resized) <= sum_plan_bytes(candidate)
        )
        return gains_context or lost_seconds > sum(map(estimate_reload_seconds, resized))

    async def _evict_for_speed(self, current: _Allocation) -> _Allocation | None:
        """Return an allocation that evicts companions, if `current` would lose more time than their reloads take."""
        evictable = [other for other in self._ranked if other in current.resized or not self._is_busy(other)]
        if len(evictable) == len(self._expendable):
            return None

        def get_step_count(key: ModelKey) -> float:
            usage = self._state.models[key].usage
            is_measured = usage.was_recently_evicted(self._snapshot.now)
            return usage.evicted_step_count if is_measured else self._build_member(key).step_count

        def sum_lost_seconds(candidate: CandidatePlan) -> float:
            return _compute_lost_seconds(current.plan, candidate, get_step_count(self._model.key)) + sum(
                _compute_lost_seconds(current.companion_plans[other.model], other.plan, get_step_count(other.model))
                for other in current.resized
            )

        upper_bound = await self._find_candidate(self._get_resources(evictable))
        if not upper_bound or not sum_lost_seconds(upper_bound) or not (allocation := await self._allocate(evictable)):
            return None
        reload_seconds = sum(estimate_reload_seconds(other) for other in allocation.victims if other in self._protected)
        if self._model.usage.was_recently_evicted(self._snapshot.now):  # it will be evicted and reloaded again
            reload_seconds += allocation.plan.load_seconds
        return allocation if sum_lost_seconds(allocation.plan) > reload_seconds else None

    async def _allocate(
        self, evictable: Sequence[DeploymentState], resized: Sequence[DeploymentState] = ()
    ) -> _Allocation | None:
        """Return an allocation that resizes all of `resized`, and evicts as few of `evictable` as it can, or None."""
        all_resources = self._get_resources([*evictable, *resized])
        if (companion_plans := await self._plan_companions(all_resources, evictable, resized)) is None:
            return None
        resized_plans = [companion_plans[deployment.model] for deployment in resized]
        # An unloaded companion can evict the rest of `evictable` later, but a resized one reloads without evicting.
        upper_limit = subtract_plans(all_resources, companion_plans.values())

        def get_resources(victim_ids: Collection[str]) -> ClusterResources | None:
            resources = self._get_resources([*(other for other in evictable if other.id in victim_ids), *resized])
            if compute_overcommit(joint_planning.sum_memory(resized_plans), resources):
                return None
            return subtract_plans(resources, resized_plans).limit_to(upper_limit)

        async def find_candidate(victim_ids: Collection[str]) -> CandidatePlan | None:
            resources = get_resources(victim_ids)
            return await self._find_candidate(resources) if resources else None

        ranked_ids = [deployment.id for deployment in evictable]
        idle_count = sum(not self._is_busy(deployment) for deployment in evictable)
        victim_ids = await eviction.select_victims(ranked_ids, idle_count, find_candidate)
        victim_ids |= eviction.find_excess_deployments(self._snapshot, victim_ids) & {*ranked_ids}
        while True:
            with contextlib.suppress(NoFitError):
                if resources := get_resources(victim_ids):
                    plan = await self._planner.create_plan(resources, self._member.limits)
                    victims = [deployment for deployment in evictable if deployment.id in victim_ids]
                    return _Allocation(plan, victims, resized, companion_plans)
            if len(victim_ids) == len(ranked_ids):
                return None
            victim_ids.add(next(id for id in ranked_ids if id not in victim_ids))  # the estimate was too low

    async def _plan_companions(
        self, resources: ClusterResources, evictable: Sequence[DeploymentState], resized: Sequence[DeploymentState]
    ) -> JointPlan | None:
        """Return plans beside the model's for all of `resized`, and for as many unloaded companions as fit.

        A companion that may be evicted counts as unloaded. Return None if `resized` do not fit beside the model.
        """
        required = [self._member, *(self._build_member(deployment.model) for deployment in resized)]
        optional = await self._select_unloaded_companions(resources, required, evictable)
        for count in range(len(optional), -1 if resized else 0, -1):
            plans = await joint_planning.plan_together([*required, *optional[:count]], resources)
            if plans and not any(self._slows_pinned(deployment, plans) for deployment in resized):
                return {key: plan for key, plan in plans.items() if key != self._model.key}
        return None if resized else {}

    def _slows_pinned(self, deployment: DeploymentState, plans: JointPlan) -> bool:
        step_count = self._build_member(deployment.model).step_count
        lost_seconds = _compute_lost_seconds(plans[deployment.model], deployment.plan, step_count)
        return self._state.is_pinned(deployment) and lost_seconds > plans[self._model.key].load_seconds

    async def _select_unloaded_companions(
        self, resources: ClusterResources, required: Sequence[GroupMember], evictable: Sequence[DeploymentState]
    ) -> list[GroupMember]:
        """Return the unloaded companions that fit beside `required` without slowing those too much."""
        unloaded = [
            self._build_member(model.key)
            for model in self._companions
            if all(deployment in evictable for deployment in self._state.get_open_deployments(model))
            and model.key not in self._state.offline_reasons
            and not (model.problem and model.problem.kind == "failed")
            and all(model.key != member.key for member in required)
        ]
        selected: list[GroupMember] = []
        if unloaded and (baseline := await joint_planning.estimate_together(required, resources)):
            for member in unloaded[:_MAX_UNLOADED_COMPANIONS]:
                plans = await joint_planning.estimate_together([*required, *selected, member], resources)
                if plans and not any(_compute_lost_seconds(plans[key], baseline[key], 1) for key in baseline):
                    selected.append(member)
        return selected
