"""Scheduling rules that start planning tasks and turn their results into deployments."""

import math
from collections.abc import Iterator
from dataclasses import replace

from coordinator.cluster.resources import compute_available_resources
from coordinator.planner.plan import compute_overcommit
from coordinator.scheduling.actions import (
    Action,
    RejectRequest,
    ReserveDeployment,
    RuleClock,
    StartPlanning,
    UpdateState,
)
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import Deferred, ModelState, PlanningTask, PlanProposal, SchedulerState
from worker.protocol.failures import Failure

_MIN_QUEUE_SECONDS = 1
_REPLAN_DELAY_SECONDS = 2  # allows time to probe a new node's links first
_FAIRNESS_TIMEOUT_SECONDS = 5
_PROBLEM_TTL_SECONDS = 60
_GROWTH_CHECK_SECONDS = 300


def get_backoff_seconds(failure_count: int) -> float:
    """Return the exponential retry delay. A single failure may be transient, so it is retried immediately."""
    return 0 if failure_count < 2 else min(300, 2.0 ** min(failure_count, 9))


def attach_problem(
    state: SchedulerState, model: ModelState, problem: ModelProblem, now: float, retry_at: float
) -> ModelState:
    since = model.problem_since if model.problem and model.problem.kind == problem.kind else now
    return replace(model, problem=problem, problem_since=since, problem_epoch=state.epoch, retry_at=retry_at)


def record_load_success(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    if (model.load_requested or model.problem or model.lost_load_count) and any(
        deployment.phase == "ready" for deployment in state.get_deployments(model)
    ):
        yield UpdateState(replace(model, load_requested=False, problem=None, lost_load_count=0))


def _needs_deployment(state: SchedulerState, model: ModelState) -> bool:
    if state.closing or model.retired or model.key in state.offline_reasons:
        return False
    return bool(model.queue and state.get_unserved_requests(model)) or (
        model.load_requested and not state.get_open_deployments(model)
    )


def _is_resize_pending(state: SchedulerState) -> bool:
    """Return whether a resized model is being planned, so that no other model may take the memory left for it."""
    return any(
        model.awaits_resize and not model.problem and _needs_deployment(state, model) for model in state.models.values()
    )


def plan_needed_deployment(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    if model.planning_task and model.planning_task.purpose == "serve":
        return
    if not _needs_deployment(state, model):
        return
    if not model.awaits_resize and _is_resize_pending(state):
        return
    kind = model.problem.kind if model.problem else None
    has_cluster_changed = state.epoch != model.problem_epoch and kind != "failed"
    # A "no_memory" result rejects all unserved requests, so these are new, and memory may have been freed since.
    has_new_requests = kind == "no_memory" and state.get_unserved_requests(model)
    if has_cluster_changed or has_new_requests or clock.has_reached(model.retry_at):
        yield StartPlanning(model.key, "serve")


def plan_replica_or_upgrade(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    """Start planning a replica if a queue persists, or an upgrade if the cluster has changed."""
    deployments = state.get_deployments(model)
    if not deployments or model.planning_task or model.has_fixed_shares or model.retired or state.closing:
        return
    if model.key in state.offline_reasons or _is_resize_pending(state):
        return
    phases = {deployment.phase for deployment in deployments}
    if phases == {"ready"} and model.queue and len(deployments) < state.config.max_replicas:  # noqa: SIM102
        if clock.has_reached(max(model.queued_since + _MIN_QUEUE_SECONDS, model.replica_retry_at)):
            yield StartPlanning(model.key, "replica")
            return
    if phases == {"ready"} or (phases == {"loading"} and len(deployments) == 1):
        deadline = state.epoch_since + _REPLAN_DELAY_SECONDS if model.replan_epoch != state.epoch else model.replan_at
        if clock.has_reached(deadline):
            yield StartPlanning(model.key, "upgrade")


def plan_growth(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    """Start planning a larger plan for a reduced deployment: at once for a rejected prompt, else when it is idle."""
    if model.planning_task or _is_resize_pending(state):
        return
    deployments = state.get_open_deployments(model)
    can_reload = not (state.closing or model.retired or model.key in state.offline_reasons)
    current = deployments[0] if can_reload and [other.phase for other in deployments] == ["ready"] else None
    if model.requested_context:
        if current and current.plan.context_config.context_size < model.requested_context:
            yield StartPlanning(model.key, "grow")
        else:
            yield UpdateState(replace(model, requested_context=0))
    elif current and current.is_reduced and current.last_used_at > model.growth_checked_at and state.is_idle(current):
        idle_deadline = current.idle_since + min(_GROWTH_CHECK_SECONDS, current.plan.load_seconds)
        if clock.has_reached(max(idle_deadline, model.growth_checked_at + _GROWTH_CHECK_SECONDS)):
            yield StartPlanning(model.key, "grow")


def apply_planning_result(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    task = model.planning_task
    if task is None or task.result is None:
        return
    updated = replace(model, planning_task=None, awaits_resize=False)
    if task.purpose == "grow":
        updated = replace(updated, growth_checked_at=clock.now)
    if isinstance(task.result, Deferred):
        yield from _apply_deferral(state, updated, task, task.result, clock.now)
    elif not _is_proposal_valid(state, model, task, task.result):
        yield UpdateState(replace(updated, awaits_resize=model.awaits_resize))  # planning restarts if still needed
    elif task.purpose == "serve" and not state.get_unserved_requests(model) and _would_evict(state, task.result):
        yield UpdateState(replace(updated, load_requested=False, problem=None))  # the next request will load it
    elif not (task.result.blocking_deployments and _has_older_planning_task(state, model, task, clock)):
        yield UpdateState(replace(updated, problem=None, replan_epoch=task.epoch, replan_at=math.inf))
        proposal = task.result
        if proposal.replaced_id:
            yield UpdateState(replace(state.deployments[proposal.replaced_id], drain_cutoff=0, evicted=False))
            proposal = replace(proposal, blocking_deployments=proposal.blocking_deployments | {proposal.replaced_id})
        yield ReserveDeployment(model.key, task.purpose, proposal)


def _would_evict(state: SchedulerState, proposal: PlanProposal) -> bool:
    blockers = [state.deployments[id] for id in proposal.blocking_deployments & state.deployments.keys()]
    return any(deployment.can_stay_loaded for deployment in blockers)


def _has_older_planning_task(state: SchedulerState, model: ModelState, task: PlanningTask, clock: RuleClock) -> bool:
    """Return whether a model with an older request is still being planned.

    Models evict in request order, so that a large model is not overtaken indefinitely.
    """

    def get_first_number(model_state: ModelState) -> float:
        return min((request.sequence_number for request in model_state.queue), default=math.inf)

    older = [other for other in state.models.values() if get_first_number(other) < get_first_number(model)]
    running = any(other.planning_task and other.planning_task.purpose == "serve" for other in older)
    return running and not clock.has_reached(task.started_at + _FAIRNESS_TIMEOUT_SECONDS)


def _is_proposal_valid(state: SchedulerState, model: ModelState, task: PlanningTask, proposal: PlanProposal) -> bool:
    """Return whether `proposal` is still needed and still fits, given the changes since `task` started."""
    if task.purpose == "serve":
        if not _needs_deployment(state, model):
            return False
    elif state.closing or model.retired or model.key in state.offline_reasons or not state.get_open_deployments(model):
        return False
    if proposal.replaced_id:
        replaced = state.deployments.get(proposal.replaced_id)
        if replaced is None:
            return False
        must_wait = not state.is_idle(replaced) and not (task.purpose == "grow" and task.requested_context)
        if replaced.loaded_at is not None and (replaced.loaded_at > task.started_at or must_wait):
            return False
    if any(node not in state.nodes or state.nodes[node].state != "live" for node in proposal.plan.memory):
        return False
    new_deployments = [
        deployment for deployment in state.deployments.values() if deployment.id not in task.known_deployments
    ]
    if not new_deployments:
        return True
    depends_on_others = state.config.max_models or proposal.leaves_memory
    if depends_on_others and any(deployment.model != model.key for deployment in new_deployments):
        return False
    excluded_ids = {*proposal.blocking_deployments, *filter(None, [proposal.replaced_id]), *state.get_unreleased_ids()}
    return not compute_overcommit(
        proposal.plan.memory, compute_available_resources(state.nodes.values(), state.get_reservations(), excluded_ids)
    )


def _apply_deferral(
    state: SchedulerState, model: ModelState, task: PlanningTask, deferral: Deferred, now: float
) -> Iterator[Action]:
    problem = deferral.problem
    if task.purpose == "replica":
        yield UpdateState(replace(model, replica_retry_at=deferral.retry_at))
    elif task.purpose == "upgrade":
        yield UpdateState(replace(model, replan_at=deferral.retry_at, replan_epoch=task.epoch))
    elif task.purpose == "grow":
        # A prompt that cannot get its context must not make later plans evict for it.
        if task.requested_context and (current := state.get_primary_deployment(model)):
            model = replace(model, usage=model.usage.without_contexts_above(current.plan.context_config.context_size))
        yield UpdateState(replace(model, requested_context=0) if task.requested_context else model)
    elif problem is None or not _needs_deployment(state, model):
        yield UpdateState(model)
    elif problem.kind == "failed":
        failure_count = model.failure_count + 1
        model = attach_problem(state, model, problem, now, now + get_backoff_seconds(failure_count + 1))
        yield UpdateState(
            replace(model, failure_count=failure_count, load_requested=model.load_requested and model.should_reload)
        )
    elif task.epoch != state.epoch:  # a node that joined during planning may make the model fit
        yield UpdateState(model)
    else:
        last_failure = model.problem.failure if model.problem else None
        problem = replace(
            problem, failure=problem.failure or (last_failure if _is_node_still_lost(state, last_failure) else None)
        )
        model = attach_problem(state, model, problem, now, deferral.retry_at)
        yield UpdateState(replace(model, load_requested=model.load_requested and model.should_reload))
        if problem.kind != "missing_nodes":
            for request in state.get_unserved_requests(model):
                failure = problem.failure or request.last_failure
                yield RejectRequest(model.key, request, replace(problem, failure=failure))


def _is_node_still_lost(state: SchedulerState, failure: Failure | None) -> bool:
    return failure is not None and failure.kind == "lost" and failure.node not in state.nodes


def clear_stale_problem(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    """Clear the problem of a model that nothing is trying to load. The problem would otherwise outlive its cause."""
    if model.problem is None or model.load_requested or model.queue or model.planning_task:
        return
    has_cluster_changed = state.epoch != model.problem_epoch and model.problem.kind != "failed"
    if has_cluster_changed or clock.has_reached(model.retry_at + _PROBLEM_TTL_SECONDS):
        yield UpdateState(replace(model, problem=None, retry_at=0))
