"""Applies the actions that the scheduling rules return, to the state and to the deployments."""

import logging
import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import trio

from coordinator.scheduling import actions
from coordinator.scheduling.fair_queue import record_assignment
from coordinator.scheduling.interfaces import ClusterView, DeploymentHandle, ModelRegistration
from coordinator.scheduling.planning_tasks import PlanningTaskRunner
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import DeploymentState, ModelKey, ModelState, PlanningTask, SchedulerState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActionExecutor[R: DeploymentHandle]:
    """Its fields belong to the scheduler's loop, which is its only caller."""

    _cluster: ClusterView
    _state: SchedulerState
    _registrations: Mapping[ModelKey, ModelRegistration[R]]
    _handles: dict[str, R]
    _planning_runner: PlanningTaskRunner
    _update_state: Callable[[ModelState | DeploymentState], None]
    _resolve_request: Callable[[ModelKey, int, str | ModelProblem], None]

    def apply_action(self, action: actions.Action, nursery: trio.Nursery, now: float) -> None:
        match action:
            case actions.UpdateState(value):
                self._log_transition(value)
                if isinstance(value, DeploymentState) and not value.interrupted:
                    self._handles[value.id].resume_requests()
                self._update_state(value)
            case actions.AssignRequest(request, deployment):
                active = {**deployment.active_requests, request.sequence_number: now}
                queued_seconds = deployment.queued_seconds + now - max(request.enqueued_at, deployment.loaded_at or 0)
                deployment = replace(deployment, assigned_requests=(*deployment.assigned_requests, request))
                self._update_state(
                    replace(deployment, active_requests=active, queued_seconds=queued_seconds, save_requested_at=None)
                )
                model = record_assignment(self._state, self._state.models[deployment.model], request)
                self._update_state(replace(model, abandoned_at=-math.inf))
                self._resolve_request(deployment.model, request.sequence_number, deployment.id)
            case actions.RejectRequest(key, request, problem):
                self._resolve_request(key, request.sequence_number, problem)
            case actions.StartPlanning(key, purpose):
                model, known_ids = self._state.models[key], frozenset(self._state.deployments)
                task = PlanningTask(purpose, now, self._state.epoch, known_ids, model.requested_context)
                self._update_state(replace(model, planning_task=task))
                self._planning_runner.start_task(key, dict(self._registrations), nursery)
            case actions.ReserveDeployment(key, purpose, proposal):
                id, registration = secrets.token_hex(8), self._registrations[key]
                sharing = proposal.blocking_deployments, proposal.resized_deployments, proposal.unshared_plan
                self._update_state(DeploymentState(id, key, proposal.plan, purpose, now, *sharing))
                self._handles[id] = registration.create_deployment(id, proposal.plan)
                registration.model_planner.previous_nodes = self._state.deployments[id].nodes
            case actions.LaunchDeployment(deployment):
                self._launch_deployment(deployment, nursery, now)
            case actions.InterruptRequests(deployment):
                assert deployment.stall is not None
                self._update_state(replace(deployment, interrupted=True))
                self._handles[deployment.id].interrupt_requests(deployment.stall)
            case actions.SaveState(deployment):
                self._update_state(replace(deployment, save_requested_at=now))
                self._handles[deployment.id].save_state()
            case actions.StopDeployment(deployment, failure, abort_code):
                if abort_code:
                    reason = f"a request ran for over {self._state.config.busy_timeout:g} s, the busy timeout"
                    self._handles[deployment.id].abort(abort_code, reason)
                self._handles[deployment.id].stop(failure)
                self._update_state(replace(deployment, ended=True, failure=failure))
            case actions.RemoveDeployment(deployment):
                self._remove_deployment(deployment, now)

    def _log_transition(self, value: ModelState | DeploymentState) -> None:
        if isinstance(value, ModelState):
            name, previous = self._registrations[value.key].name, self._state.models[value.key]
            if value.problem and value.problem != previous.problem and (value.problem.detail or value.problem.nodes):
                log.warning("%s", replace(value.problem, failure=None).format_message(name, {}))
            elif (
                previous.load_requested
                and not value.load_requested
                and previous.planning_task
                and not value.problem
                and not self._state.get_deployments(previous)
            ):
                log.info("%s does not fit beside the loaded models, so it will load when it is asked for.", name)
        elif value.evicted and not self._state.deployments[value.id].evicted:
            contender = next(
                other for other in self._state.deployments.values() if value.id in other.blocking_deployments
            )
            names = (self._registrations[deployment.model].name for deployment in (value, contender))
            if self._state.is_resized(value):
                log.info("Reloading %s with a smaller plan, so that %s fits beside it.", *names)
            else:
                log.info("Unloading %s to free memory for %s.", *names)

    def _launch_deployment(self, deployment: DeploymentState, nursery: trio.Nursery, now: float) -> None:
        name, handle = self._registrations[deployment.model].name, self._handles[deployment.id]
        self._update_state(replace(deployment, launched_at=now))
        if deployment.purpose == "upgrade":
            log.info("%s will be faster, or ready sooner, with a new plan.", name)
        elif deployment.purpose == "grow":
            log.info("%s has outgrown the plan with which it left memory for other models.", name)
        log.info("Loading %s: %s", name, handle.describe_plan())
        for note in deployment.plan.notes:
            log.warning("For %s, %s", name, note)
        nursery.start_soon(handle.run)

    def _remove_deployment(self, deployment: DeploymentState, now: float) -> None:
        registration, failure = self._registrations[deployment.model], deployment.failure
        del self._state.deployments[deployment.id], self._handles[deployment.id]
        self._state.last_removal_at = now
        if failure:
            node_names = self._cluster.get_display_names()
            log.warning("%s", ModelProblem("stopped", failure).format_message(registration.name, node_names))
            if failure.kind == "memory" and failure.available_bytes is None:
                registration.model_planner.record_out_of_memory(deployment.plan, failure)
            elif failure.kind == "fault" and self._is_likely_to_recur(deployment):
                registration.model_planner.record_failure(deployment.plan)
        elif deployment.launched_at is not None:
            log.info("%s is unloaded.", registration.name)

    def _is_likely_to_recur(self, failed: DeploymentState) -> bool:
        """Return whether to avoid the plan of `failed` in future.

        One crash of a deployment that has served requests may be transient, and another plan may mean a long load.
        """
        return failed.busy_seconds == 0 or self._state.models[failed.model].failure_count > 0
