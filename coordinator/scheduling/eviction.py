"""Ranks deployments for eviction, and selects as few of them as a model needs."""

from collections.abc import Awaitable, Callable, Collection, Sequence

from coordinator.planner.load_time import DISK_BYTES_PER_SECOND
from coordinator.planner.plan import CandidatePlan
from coordinator.scheduling.cluster_snapshot import ClusterSnapshot
from coordinator.scheduling.joint_planning import sum_plan_bytes
from coordinator.scheduling.state import DeploymentState, SchedulerState

MAX_SHARING_SLOWDOWN = 1.5
"""The slowdown that a model accepts before another is evicted or reloaded for it."""


def is_busy(state: SchedulerState, deployment: DeploymentState) -> bool:
    if deployment.is_draining or deployment.interrupted:
        return bool(deployment.active_requests)
    return not state.is_idle(deployment) or (deployment.loaded_at is None and deployment.is_awaited)


def estimate_reload_seconds(deployment: DeploymentState) -> float:
    """Return the time to load `deployment` again, now that its nodes have the weights cached."""
    return max(1, sum_plan_bytes(deployment.plan) / DISK_BYTES_PER_SECOND)


def rank_evictable_deployments(snapshot: ClusterSnapshot) -> list[DeploymentState]:
    """Return the deployments that the snapshot's model may evict, with the busy ones last.

    Draining deployments come first, then those that use extra nodes, then those that have been idle longest relative
    to their size.
    """
    state, key = snapshot.state, snapshot.model.key

    def get_rank(deployment: DeploymentState) -> tuple[bool, bool, bool, float]:
        is_retained = not deployment.is_draining and not (deployment.interrupted and deployment.model == key)
        score = (deployment.idle_since - snapshot.now) / estimate_reload_seconds(deployment)
        return is_busy(state, deployment), is_retained, not deployment.plan.uses_extra_nodes, score

    deployments = state.deployments.values()
    return sorted((other for other in deployments if other.model == key or not state.is_pinned(other)), key=get_rank)


def find_excess_deployments(snapshot: ClusterSnapshot, victims: Collection[str]) -> set[str]:
    """Return the IDs to evict, besides `victims`, to stay within `max_models`. Pinned models do not count."""
    state = snapshot.state
    if not state.config.max_models or snapshot.model.pinned:
        return set()
    ranked = rank_evictable_deployments(snapshot)
    retained = [deployment.model for deployment in reversed(ranked) if deployment.id not in victims]
    retained = [key for key in retained if not state.models[key].pinned]
    excess = list(dict.fromkeys([snapshot.model.key, *retained]))[state.config.max_models :]
    return {deployment.id for deployment in ranked if deployment.model in excess}


async def select_victims(
    ranked_ids: Sequence[str],
    idle_count: int,
    find_candidate: Callable[[Collection[str]], Awaitable[CandidatePlan | None]],
) -> set[str]:
    """Return the IDs of the deployments to evict so that a model fits, or all of them if it does not fit even then.

    The first `idle_count` of `ranked_ids` are idle. They are selected in order, until the plan is nearly as good as
    with all of them evicted. Busy deployments are selected only if the idle ones do not suffice. `find_candidate`
    returns the best plan with the given deployments evicted.
    """
    for evictable in dict.fromkeys((tuple(ranked_ids[:idle_count]), tuple(ranked_ids))):
        best = await find_candidate(evictable) if evictable else None
        if best is None:
            if not evictable and ranked_ids and await find_candidate(()):
                return set()
            continue

        async def is_sufficient(victims: Collection[str], best: CandidatePlan = best) -> bool:
            candidate = await find_candidate(victims)
            if candidate is None:
                return False
            return (
                candidate.decode_seconds <= best.decode_seconds * MAX_SHARING_SLOWDOWN
                and candidate.context_config.context_size >= best.context_config.context_size
            )

        count = 0
        while count < len(evictable) and not await is_sufficient(evictable[:count]):
            count += 1
        victims = set(evictable[:count])
        for victim in reversed(evictable[: max(0, count - 1)]):  # its memory may be on devices that do not help
            if await is_sufficient(victims - {victim}):
                victims.remove(victim)
        return victims
    return set(ranked_ids)
