"""Plans several models at once, without spare slots, to find whether and where they fit together."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import CONTEXT_SIZES, MAX_SLOWDOWN, CandidatePlan, SizeLimits
from coordinator.planning.model_planner import ModelPlanner
from coordinator.scheduling.state import ModelKey
from worker.common.errors import ClusterError

JointPlan = dict[ModelKey, CandidatePlan]


@dataclass(frozen=True)
class GroupMember:
    key: ModelKey
    model_planner: ModelPlanner
    limits: SizeLimits
    step_count: float
    """The number of decode steps that the model is expected to run, which weighs its speed against the others'."""

    async def find_plan(
        self, resources: ClusterResources, max_context: int, *, validate: bool = False
    ) -> CandidatePlan | None:
        """Return a plan without spare slots, or None. One member's broken file must not fail the others."""
        limits = replace(self.limits, max_context=max_context, allows_spare_slots=False)
        resources = replace(resources, occupied_nodes=frozenset(resources.nodes))  # no extra nodes for speed
        with contextlib.suppress(ClusterError, OSError):
            await self.model_planner.profile_model()
            search = self.model_planner.create_plan if validate else self.model_planner.find_candidate
            return await search(resources, limits)
        return None


def subtract_plans(resources: ClusterResources, plans: Iterable[CandidatePlan]) -> ClusterResources:
    """Return what remains of `resources` beside `plans`, whose nodes then count as occupied."""
    memory = sum_memory(plans)
    return replace(resources.subtract_memory(memory), occupied_nodes=resources.occupied_nodes | memory.keys())


def sum_plan_bytes(plan: CandidatePlan) -> int:
    return sum(sum(devices.values()) for devices in plan.get_required_memory().values())


async def estimate_together(members: Sequence[GroupMember], resources: ClusterResources) -> JointPlan | None:
    """Return the fastest unvalidated plans with the shortest contexts, or None if `members` do not fit together."""
    alone = await _plan_separately(members, resources, CONTEXT_SIZES[-1])
    orders = _list_orders(members, alone) if alone else []
    joint_plans = [await _plan_in_order(order, resources, CONTEXT_SIZES[-1]) for order in orders]
    return min(filter(None, joint_plans), key=lambda plans: _sum_work_seconds(members, plans), default=None)


async def plan_together(members: Sequence[GroupMember], resources: ClusterResources) -> JointPlan | None:
    """Return a validated plan for each of `members`, or None if they do not fit `resources` together.

    Unrequested contexts share one upper limit. It makes the shortest context as long as possible, without
    slowing the models by more than `MAX_SLOWDOWN`.
    """
    baseline = await estimate_together(members, resources)
    if baseline is None or (alone := await _plan_separately(members, resources, CONTEXT_SIZES[0])) is None:
        return None
    max_seconds, orders = _sum_work_seconds(members, baseline) * MAX_SLOWDOWN, _list_orders(members, alone)
    options = []
    for max_context in CONTEXT_SIZES:
        for order in orders:
            if plans := await _plan_in_order(order, resources, max_context):
                contexts = sorted(plan.context_config.context_size for plan in plans.values())
                is_fast = _sum_work_seconds(members, plans) <= max_seconds
                is_unreduced = contexts == sorted(plan.context_config.context_size for plan in alone.values())
                if not (is_fast and is_unreduced):
                    options.append(((is_fast, contexts), order, max_context))
                elif validated := await _plan_in_order(order, resources, max_context, validate=True):
                    return validated
    for _, order, max_context in sorted(options, key=lambda option: option[0], reverse=True):
        if validated := await _plan_in_order(order, resources, max_context, validate=True):
            return validated
    return None


async def _plan_separately(
    members: Sequence[GroupMember], resources: ClusterResources, max_context: int
) -> JointPlan | None:
    plans = {}
    for member in members:
        if (plan := await member.find_plan(resources, max_context)) is None:
            return None
        plans[member.key] = plan
    return plans


def _list_orders(members: Sequence[GroupMember], alone: JointPlan) -> list[list[GroupMember]]:
    """Return the orders to try. Largest first packs best, but may take the only device that a small model can use."""
    largest_first = sorted(members, key=lambda member: -sum_plan_bytes(alone[member.key]))
    return [largest_first, largest_first[::-1]][: len(members)]


async def _plan_in_order(
    order: Sequence[GroupMember], resources: ClusterResources, max_context: int, *, validate: bool = False
) -> JointPlan | None:
    plans = {}
    for member in order:
        if (plan := await member.find_plan(resources, max_context, validate=validate)) is None:
            return None
        plans[member.key], resources = plan, subtract_plans(resources, [plan])
    return plans


def _sum_work_seconds(members: Sequence[GroupMember], plans: JointPlan) -> float:
    return sum(member.step_count * plans[member.key].decode_seconds for member in members)


def sum_memory(plans: Iterable[CandidatePlan]) -> Mapping[str, dict[str, int]]:
    """Return the bytes that `plans` need together, by node ID and device name."""
    total: dict[str, Counter[str]] = {}
    for plan in plans:
        for node, devices in plan.get_required_memory().items():
            total.setdefault(node, Counter()).update(devices)
    return total
