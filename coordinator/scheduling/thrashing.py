"""Detects models that keep evicting each other, and finds the settings with which they would all stay loaded."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import CONTEXT_SIZES, SizeLimits
from coordinator.scheduling.cluster_snapshot import ClusterSnapshot
from coordinator.scheduling.joint_planning import GroupMember, plan_together
from coordinator.scheduling.state import ModelState, PlanProposal
from worker.common.units import format_duration

_RELAXED_LIMITS = (
    SizeLimits(ignores_slot_count=True),
    SizeLimits(ignores_context_size=True),
    SizeLimits(ignores_slot_count=True, ignores_context_size=True),
)


async def describe_thrashing(snapshot: ClusterSnapshot, proposal: PlanProposal) -> str | None:
    """Return a warning if a recently evicted model is about to evict another that was recently evicted."""
    state, now = snapshot.state, snapshot.now
    victim_ids = proposal.blocking_deployments - proposal.resized_deployments
    victim_keys = {state.deployments[id].model for id in victim_ids if state.deployments[id].can_stay_loaded}
    evicted_keys = {key for key, model in state.models.items() if model.usage.was_recently_evicted(now)}
    if snapshot.model.key not in evicted_keys or not victim_keys & evicted_keys - {snapshot.model.key}:
        return None
    models = [model for key, model in state.models.items() if key in evicted_keys or key == snapshot.model.key]
    models.sort(key=lambda model: snapshot.registrations[model.key].name)
    names = " and ".join(snapshot.registrations[model.key].name for model in models)
    return (
        f"memory is thrashing: {names} keep evicting each other, and this reload takes about "
        f"{format_duration(proposal.plan.load_seconds)}. To keep them loaded, {await _find_remedy(snapshot, models)}."
    )


async def _find_remedy(snapshot: ClusterSnapshot, models: Sequence[ModelState]) -> str:
    state, keys = snapshot.state, {model.key for model in models}
    retained = [
        deployment
        for deployment in state.deployments.values()
        if deployment.model not in keys
        and (state.is_pinned(deployment) or snapshot.is_in_use(state.models[deployment.model]))
    ]
    resources = snapshot.get_resources(state.deployments.keys() - {deployment.id for deployment in retained})
    members = list(map(snapshot.build_member, models))
    model_count = sum(not state.models[key].pinned for key in keys | {deployment.model for deployment in retained})
    steps = []
    if model_count > state.config.max_models > 0:
        without_single = ", without --single-active-backend" * (state.config.max_models == 1)
        steps.append(f"set --max-active-backends to {model_count}{without_single}")
    if not await plan_together(members, resources):
        remedies = [remedy async for remedy in _generate_memory_remedies(snapshot, members, resources)]
        steps.append(", or ".join(remedies) or "add a worker, or use a smaller quantisation")
    return ", and also ".join(steps) or "set `pinned: true` for each, which leaves one of them on slower devices"


async def _generate_memory_remedies(
    snapshot: ClusterSnapshot, members: Sequence[GroupMember], resources: ClusterResources
) -> AsyncIterator[str]:
    """Yield each change of settings with which `members` fit `resources` together."""
    capped = {
        (id, device.name)
        for id, view in snapshot.state.nodes.items()
        for device in view.worker_status.devices
        if device.limit_bytes < device.total_bytes
    }
    uncapped = resources.map_devices(
        lambda id, device: (
            device.with_available_bytes(resources.pools[device.pool]) if (id, device.name) in capped else device
        )
    )
    if capped and (plans := await plan_together(members, uncapped)):
        used_ids = {id for plan in plans.values() for id in plan.get_required_memory()} & {id for id, _ in capped}
        yield f"raise --memory on {' and '.join(sorted(resources.nodes[id].name for id in used_ids))}"
    for limits in _RELAXED_LIMITS:
        if changes := await _find_setting_changes(snapshot, members, resources, limits):
            yield f"set {' and '.join(changes)}"
            return


async def _find_setting_changes(
    snapshot: ClusterSnapshot, members: Sequence[GroupMember], resources: ClusterResources, limits: SizeLimits
) -> list[str]:
    """Return the settings that differ when `members` are planned with `limits`, or none if they do not fit even so."""
    relaxed = [
        replace(
            member, limits=replace(limits, min_context=0 if limits.ignores_context_size else member.limits.min_context)
        )
        for member in members
    ]
    plans, changes = await plan_together(relaxed, resources), []
    for member in members:
        if plans and (smallest := await member.find_plan(resources, CONTEXT_SIZES[-1])):
            name, config = snapshot.registrations[member.key].name, plans[member.key].context_config
            if config.context_size < smallest.context_config.context_size:
                changes.append(f"`context_size: {config.context_size}` for {name}")
            if config.slot_count < smallest.context_config.slot_count:
                changes.append(f"`parallel: {config.slot_count}` for {name}")
    return changes
