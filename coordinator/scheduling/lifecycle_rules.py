"""Scheduling rules for a deployment's lifecycle, from memory reservation to removal."""

import math
from collections.abc import Iterator
from dataclasses import replace

from coordinator.scheduling.actions import (
    Action,
    InterruptRequests,
    LaunchDeployment,
    RejectRequest,
    RemoveDeployment,
    RuleClock,
    StopDeployment,
    UpdateState,
)
from coordinator.scheduling.load_rules import attach_problem, get_backoff_seconds
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.saving_rules import must_wait_for_save, request_save
from coordinator.scheduling.state import SIGNIFICANT_TIME_RATIO, DeploymentState, ModelState, SchedulerState
from worker.protocol.failures import Failure

RELEASE_TIMEOUT_SECONDS = 20
_MAX_LOAD_ATTEMPTS = 3
_RECENT_USE_SECONDS = 300
_MAX_IDLE_GAP_SECONDS = 60


def remove_ended_deployment(state: SchedulerState, deployment: DeploymentState, clock: RuleClock) -> Iterator[Action]:
    """Remove an ended deployment, and schedule a reload if it failed.

    A queued request is rejected once it has waited for `_MAX_LOAD_ATTEMPTS` loads that failed.
    """
    if not deployment.ended:
        return
    yield RemoveDeployment(deployment)
    model, failure, now = state.models[deployment.model], deployment.failure, clock.now
    if failure is None:
        return
    in_demand = now - deployment.last_used_at < _RECENT_USE_SECONDS or (
        deployment.is_awaited and deployment.loaded_at is None
    )
    if failure.kind == "lost":
        # If the node is still listed, either its loss has not been reported yet or only a stream has failed.
        delay = min(30, 0.5 * 2 ** min(model.lost_load_count, 6)) if failure.node in state.nodes else 0
        model = attach_problem(state, model, ModelProblem("stopped", failure), now, now + delay)
        model = replace(
            model,
            lost_load_count=model.lost_load_count + 1,
            load_requested=model.load_requested or model.should_reload or in_demand,
        )
    else:
        delay = get_backoff_seconds(model.failure_count + (failure.kind != "memory"))
        model = attach_problem(state, model, ModelProblem("failed", failure), now, now + delay)
        model = replace(model, failure_count=model.failure_count + 1, load_requested=model.should_reload)
    unserved = state.get_unserved_requests(model)
    queue = tuple(
        replace(request, lost_load_count=request.lost_load_count + 1) if request in unserved else request
        for request in model.queue
    )
    yield UpdateState(replace(model, queue=queue, load_requested=model.load_requested and not deployment.is_draining))
    may_retry = state.config.recovery_timeout > 0 or failure.kind == "memory"
    for request in unserved:
        if not may_retry or request.lost_load_count + 1 >= _MAX_LOAD_ATTEMPTS:
            yield RejectRequest(model.key, request, ModelProblem("stopped", failure))


def track_node_states(state: SchedulerState, deployment: DeploymentState, clock: RuleClock) -> Iterator[Action]:
    """Stop `deployment` if a node is lost, drain it if one is leaving, and stall it if one is unresponsive."""
    for node in deployment.nodes:
        if node not in state.nodes:
            yield StopDeployment(deployment, Failure("lost", node))
            return
        if state.nodes[node].state in ("paused", "draining") and (deployment.drain_cutoff > 0 or deployment.evicted):
            model = state.models[deployment.model]
            should_reload = model.should_reload and not deployment.is_draining
            yield UpdateState(replace(model, load_requested=model.load_requested or should_reload))
            yield UpdateState(replace(deployment, drain_cutoff=0, evicted=False))
            return
    stall, previous = _detect_stall(state, deployment), deployment.stall
    if stall != previous:
        # Streams recover later than heartbeats, so the stall timer restarts when only a stream is still down.
        if stall and previous and (stall.kind, previous.kind) != ("cut", "silent"):
            yield UpdateState(replace(deployment, stall=stall))
        else:
            yield UpdateState(replace(deployment, stall=stall, stalled_since=clock.now, interrupted=False))


def _detect_stall(state: SchedulerState, deployment: DeploymentState) -> Failure | None:
    views = [state.nodes[node] for node in deployment.nodes]
    if unresponsive := next((view for view in views if view.state == "silent"), None):
        return Failure("silent", unresponsive.id)
    for view in views:
        for reservation in view.worker_status.reservations:
            if reservation.deployment == deployment.id and reservation.unresponsive_peers:
                return Failure("cut", reservation.unresponsive_peers[0], reporter=view.id)
    return Failure("cut", deployment.nodes[0]) if deployment.is_head_unresponsive else None


def interrupt_stalled_requests(
    state: SchedulerState, deployment: DeploymentState, clock: RuleClock
) -> Iterator[Action]:
    """Fail a stalled deployment's requests once the recovery timeout expires.

    The engine is still running, so any kind of request can survive a shorter stall.
    """
    deadline = max(deployment.stalled_since, state.wake_grace_end) + state.config.recovery_timeout
    if deployment.stall and not deployment.interrupted and clock.has_reached(deadline):
        yield InterruptRequests(deployment)


def apply_watchdogs(state: SchedulerState, deployment: DeploymentState, clock: RuleClock) -> Iterator[Action]:
    busy_since = max(min(deployment.active_requests.values(), default=math.inf), state.wake_grace_end)
    if deployment.active_requests and clock.has_reached(busy_since + state.config.busy_timeout):
        yield StopDeployment(deployment, abort_code="busy_timeout")
    elif state.is_pinned(deployment):
        return
    elif deployment.phase == "ready" and state.is_idle(deployment):  # noqa: SIM102
        if clock.has_reached(deployment.idle_since + deployment.get_idle_timeout(state.config)):
            if must_wait_for_save(deployment, clock):
                yield from request_save(deployment)
            else:
                yield StopDeployment(deployment)


def drain_extra_deployments(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    """Keep the fastest deployment, and drain any other that is long idle or superseded by a newer, much faster one."""
    deployments = state.get_open_deployments(model)
    ready = sorted(
        (deployment for deployment in deployments if deployment.phase == "ready"),
        key=lambda deployment: deployment.plan.decode_seconds,
    )
    if not ready or model.queue:
        return
    best = ready[0]
    for extra in ready[1:]:
        is_superseded = (
            best.plan.decode_seconds < extra.plan.decode_seconds * SIGNIFICANT_TIME_RATIO
            and best.created_at > extra.created_at
        )
        if is_superseded or (
            not extra.active_requests and clock.has_reached(extra.idle_since + state.config.replica_idle_timeout)
        ):
            yield UpdateState(replace(extra, drain_cutoff=state.last_sequence_number))
    for extra in deployments:
        if extra.loaded_at is None and extra.purpose == "serve":  # the deployment that it was to replace has recovered
            yield StopDeployment(extra)


def cancel_unneeded_reservation(
    state: SchedulerState, deployment: DeploymentState, clock: RuleClock
) -> Iterator[Action]:
    """Cancel a pending deployment that would evict others, if its requests are gone or a ready replica exists.

    Also cancel it if a model that it would evict has been pinned, or the coordinator is closing.
    """
    if deployment.launched_at is not None:
        return
    evictees = [other for other in state.get_blockers(deployment) if other.can_stay_loaded]
    replicas = [other for other in state.get_open_deployments(state.models[deployment.model]) if other.phase == "ready"]
    evicts_pinned = any(
        other.model != deployment.model and state.is_pinned(other) and other.id not in deployment.resized_deployments
        for other in evictees
    )
    is_abandoned = state.is_idle(deployment) and deployment.purpose != "grow"
    if evictees and (is_abandoned or replicas or evicts_pinned or state.closing):
        yield StopDeployment(deployment)


def cancel_unneeded_eviction(state: SchedulerState, deployment: DeploymentState, clock: RuleClock) -> Iterator[Action]:
    if deployment.evicted and not any(
        deployment.id in other.blocking_deployments for other in state.deployments.values()
    ):
        yield UpdateState(replace(deployment, drain_cutoff=math.inf, evicted=False))


def evict_blocking_deployments(
    state: SchedulerState, deployment: DeploymentState, clock: RuleClock
) -> Iterator[Action]:
    """Start to drain the blockers of `deployment`. Each serves its queued requests first, so that no model starves."""
    if deployment.launched_at is not None:
        return
    victims = [other for other in state.get_blockers(deployment) if not other.is_draining]
    queued_since = state.models[deployment.model].queued_since
    if not any(_is_within_time_slice(state, victim, queued_since, clock) for victim in victims):
        for victim in victims:
            yield UpdateState(replace(victim, drain_cutoff=state.last_sequence_number, evicted=True))


def _is_within_time_slice(
    state: SchedulerState, deployment: DeploymentState, contender_since: float, clock: RuleClock
) -> bool:
    """Return whether `deployment` is exempt from eviction. A model in use gets a time slice equal to its load time.

    Without time slices, two clients of two large models would spend all their time on loads. An agent pauses between
    requests, so a model counts as in use for a tenth of its load time after the last one, up to a minute.
    """
    if deployment.interrupted:
        return False
    if deployment.loaded_at is None or deployment.launched_at is None:
        return deployment.is_awaited
    if state.is_resized(deployment):  # it loads again at once, so waiting would save no load
        return False
    load_seconds = deployment.loaded_at - deployment.launched_at
    if clock.has_reached(max(deployment.loaded_at, contender_since) + load_seconds):
        return False
    last_activity = deployment.idle_since if deployment.is_awaited else deployment.last_used_at
    return not state.is_idle(deployment) or not clock.has_reached(
        last_activity + min(_MAX_IDLE_GAP_SECONDS, load_seconds / 10)
    )


def stop_drained_deployment(state: SchedulerState, deployment: DeploymentState, clock: RuleClock) -> Iterator[Action]:
    def has_drained(candidate: DeploymentState) -> bool:
        return candidate.is_draining and state.is_idle(candidate) and not must_wait_for_save(candidate, clock)

    if not has_drained(deployment):
        return
    if deployment.evicted:  # it stays loaded until all blockers have drained, as the eviction may be cancelled
        contenders = [other for other in state.deployments.values() if deployment.id in other.blocking_deployments]
        blocker_lists = map(state.get_blockers, contenders)
        if not any(all(map(has_drained, blockers)) for blockers in blocker_lists):
            return
        yield UpdateState(_record_eviction(state, deployment, clock.now))
    yield StopDeployment(deployment)


def _record_eviction(state: SchedulerState, deployment: DeploymentState, now: float) -> ModelState:
    model, plan = state.models[deployment.model], deployment.plan
    if state.is_resized(deployment):
        return replace(model, load_requested=True, awaits_resize=not state.get_open_deployments(model))
    if plan.uses_extra_nodes:  # it is reloaded on fewer nodes, if enough memory remains
        return replace(model, load_requested=True)
    if deployment.busy_seconds and not any(other.phase == "ready" for other in state.get_deployments(model)):
        usage = model.usage.with_eviction(deployment.busy_seconds / plan.decode_seconds, plan.load_seconds, now)
        model = replace(model, usage=usage)
    return replace(model, load_requested=False)


def launch_unblocked_deployment(
    state: SchedulerState, deployment: DeploymentState, clock: RuleClock
) -> Iterator[Action]:
    """Launch `deployment` once its memory is released. Workers release memory with a delay, and refuse until then."""
    if deployment.launched_at is not None or deployment.stall or state.get_blockers(deployment):
        return
    unreleased_ids = state.get_unreleased_ids()
    pools = {device.pool for node in deployment.nodes for device in state.nodes[node].worker_status.devices}
    pool_nodes = [
        view for view in state.nodes.values() if any(device.pool in pools for device in view.worker_status.devices)
    ]
    is_memory_held = any(
        reservation.deployment in unreleased_ids
        for view in pool_nodes
        for reservation in view.worker_status.reservations
    )
    if not is_memory_held or clock.has_reached(state.last_removal_at + RELEASE_TIMEOUT_SECONDS):
        yield LaunchDeployment(deployment)
