"""Scheduling rules that assign or reject queued requests."""

import math
from collections.abc import Iterator
from dataclasses import replace

from coordinator.scheduling.actions import Action, AssignRequest, RejectRequest, RuleClock, UpdateState
from coordinator.scheduling.fair_queue import order_queue
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import ModelState, SchedulerState

_PREDICTION_MARGIN = 1.5  # a request is rejected early only if the predicted load time clearly exceeds its deadline
_OFFLINE_TIMEOUT_SECONDS = 30


def assign_request(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    """Assign the first eligible request to its preferred deployment if that has a free slot, else to the least busy."""
    if not model.queue:
        return
    deployments = state.get_deployments(model)
    serving = [deployment for deployment in deployments if deployment.loaded_at is not None and not deployment.stall]
    available = [
        deployment
        for deployment in serving
        if len(deployment.active_requests) < deployment.plan.context_config.request_limit
    ]
    for request in order_queue(state, model) if available else ():
        if eligible := [deployment for deployment in available if deployment.accepts_request(request.sequence_number)]:
            if not (eligible := [deployment for deployment in eligible if deployment.has_capacity(request)]):
                break  # shorter requests must not starve it
            preferred = [deployment for deployment in eligible if deployment.id == request.preferred_deployment]
            replica = min(preferred or eligible, key=lambda deployment: len(deployment.active_requests))
            yield AssignRequest(request, replica)
            return
    if not any(deployment.accepts_request(math.inf) for deployment in serving):
        for deployment in deployments:
            if deployment.loaded_at is None and not deployment.is_awaited and not state.is_idle(deployment):
                yield UpdateState(replace(deployment, is_awaited=True))


def reject_late_requests(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    """Reject a retried request if no deployment can be ready before its deadline. The load continues.

    A request that failed because the coordinator was suspended waits like a new request.
    """
    for request in model.queue:
        if request.deadline < math.inf and request.enqueued_at > state.wake_grace_end:
            wait_seconds = [
                deployment.get_seconds_to_ready(clock.now)
                for deployment in state.get_deployments(model)
                if deployment.accepts_request(request.sequence_number)
            ]
            min_wait_seconds = min(wait_seconds, default=0)
            if (
                clock.has_reached(request.deadline)
                or min_wait_seconds > _PREDICTION_MARGIN * (request.deadline - clock.now) + 1
            ):
                problem = ModelProblem("recovery_timeout", request.last_failure, seconds_to_ready=min_wait_seconds)
                yield RejectRequest(model.key, request, problem)


def reject_unservable_requests(state: SchedulerState, model: ModelState, clock: RuleClock) -> Iterator[Action]:
    if not model.queue:
        return
    if state.closing:
        loaded = [deployment for deployment in state.get_deployments(model) if deployment.loaded_at is not None]
        for request in model.queue:
            if not any(deployment.accepts_request(request.sequence_number) for deployment in loaded):
                yield RejectRequest(model.key, request, ModelProblem("closing"))
    elif model.retired:
        for request in state.get_unserved_requests(model):
            yield RejectRequest(model.key, request, ModelProblem("changed"))
    elif model.key in state.offline_reasons:
        problem = ModelProblem("offline", detail=state.offline_reasons[model.key])
        for request in state.get_unserved_requests(model):
            if clock.has_reached(request.enqueued_at + _OFFLINE_TIMEOUT_SECONDS):
                yield RejectRequest(model.key, request, problem)
    elif model.problem and model.problem.kind == "failed" and not clock.has_reached(model.retry_at):
        yield from (RejectRequest(model.key, request, model.problem) for request in state.get_unserved_requests(model))
