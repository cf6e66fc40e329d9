"""The single task that owns the scheduler's state and runs the rules on it. It blocks only between state changes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import trio

from coordinator.cluster.resources import NodeView
from coordinator.scheduling import actions
from coordinator.scheduling.action_executor import ActionExecutor
from coordinator.scheduling.interfaces import ClusterView, DeploymentHandle, ModelRegistration
from coordinator.scheduling.planning_tasks import PlanningTaskRunner
from coordinator.scheduling.policy import decide_actions
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.saving_rules import SHUTDOWN_SAVE_TIMEOUT_SECONDS
from coordinator.scheduling.state import (
    SIGNIFICANT_TIME_RATIO,
    DeploymentState,
    ModelKey,
    ModelState,
    QueuedRequest,
    SchedulerConfig,
    SchedulerState,
)
from coordinator.scheduling.usage import ModelUsage
from worker.protocol.failures import Failure

_CLIENT_RETRY_SECONDS = 60
_MAX_DECISIONS = 10_000
_CONVERSATION_GROWTH_FACTOR = 1.25  # a running conversation grows with its next turns


@dataclass(eq=False)
class RequestHandle:
    """A request's entry in the queue, and then its hold on a slot."""

    key: ModelKey
    sequence_number: int
    result: str | ModelProblem | None = None
    """The ID of the assigned deployment, or the reason for rejection."""
    resolved: trio.Event = field(default_factory=trio.Event)


class SchedulerLoop[R: DeploymentHandle]:
    """The owner of the scheduler's state. Each public method is an event that updates the state and wakes `run`."""

    def __init__(
        self,
        cluster: ClusterView,
        config: SchedulerConfig,
        list_expected_nodes: Callable[[], Sequence[NodeView]] = tuple,
        get_wake_grace: Callable[[], float] = lambda: 0,
    ) -> None:
        """`get_wake_grace` returns the seconds that nodes still have to return after a coordinator suspend."""
        self._get_wake_grace = get_wake_grace
        self.state = SchedulerState(config, cluster.nodes, cluster.epoch, last_removal_at=trio.current_time())
        self.registrations: dict[ModelKey, ModelRegistration[R]] = {}
        self.handles: dict[str, R] = {}
        self.idle_waiters = trio.lowlevel.ParkingLot()
        """The tasks to wake each time that no rule has any more actions."""
        self._cluster = cluster
        self._queued_handles: dict[int, RequestHandle] = {}
        self._planning_runner = PlanningTaskRunner(cluster, self.state, list_expected_nodes, self._update_state)
        self._executor = ActionExecutor(
            *(cluster, self.state, self.registrations, self.handles),
            *(self._planning_runner, self._update_state, self._resolve_request),
        )
        self._wakeup_event = trio.Event()

    def wake_up(self) -> None:
        self._wakeup_event.set()

    def register_model(self, key: ModelKey, registration: ModelRegistration[R]) -> None:
        """Add or replace a model's registration.

        A running planning task restarts, because a model planner can run only the plans that it has created.
        """
        self.registrations[key] = registration
        model = self.state.models.setdefault(
            key, ModelState(key, has_fixed_shares=registration.model_planner.has_fixed_shares)
        )
        if model.planning_task:
            self._planning_runner.cancel_task(key)
            self._update_state(replace(model, planning_task=None))

    def keep_loaded(self, key: ModelKey, *, load_now: bool) -> None:
        model = self.state.models[key]
        self._update_state(replace(model, is_persistent=True, load_requested=model.load_requested or load_now))

    def set_pinned(self, key: ModelKey, *, pinned: bool) -> None:
        """Pin or unpin a model. A newly pinned model loads as soon as it fits without an eviction."""
        model = self.state.models[key]
        if pinned != model.pinned:
            self._update_state(
                replace(model, pinned=pinned, load_requested=pinned or (model.load_requested and model.is_persistent))
            )

    def set_offline(self, reasons: Mapping[ModelKey, str]) -> None:
        """Record which models' files are unreachable. Failures during an outage are cleared when the outage ends."""
        for key in (self.state.offline_reasons.keys() - reasons.keys()) & self.state.models.keys():
            if not self.state.get_deployments(model := self.state.models[key]):
                self.registrations[key].model_planner.clear_failures()
                self._update_state(replace(model, problem=None, retry_at=0, failure_count=0))
        self.state.offline_reasons = reasons
        self.wake_up()

    def enqueue_request(
        self,
        key: ModelKey,
        preferred_deployment: str | None = None,
        last_failure: Failure | None = None,
        token_count: float = math.inf,
        owner: bytes = b"",
    ) -> RequestHandle:
        """Queue a request. A retry after `last_failure` goes to the front of the queue, and has a deadline."""
        state, now = self.state, trio.current_time()
        self._record_alternations(key, now)
        model = state.models[key]
        state.last_sequence_number += 1
        request = QueuedRequest(
            state.last_sequence_number, now, preferred_deployment, token_count=token_count, owner=owner
        )
        if last_failure:
            deadline = now + state.config.recovery_timeout
            queue = (replace(request, last_failure=last_failure, deadline=deadline), *model.queue)
        else:
            queue = (*model.queue, request)
        is_same_queue = model.queue or now - model.abandoned_at < _CLIENT_RETRY_SECONDS
        self._update_state(replace(model, queue=queue, queued_since=model.queued_since if is_same_queue else now))
        self._record_use(key, now)
        self._queued_handles[request.sequence_number] = handle = RequestHandle(key, request.sequence_number)
        return handle

    def _record_alternations(self, key: ModelKey, now: float) -> None:
        """Record which models have been used between two recent requests for the model `key`."""
        models = self.state.models
        if not (usage := models[key].usage).is_recent(now):
            return
        for other in [other for other in models.values() if other.key != key]:
            if other.usage.last_used_at >= usage.last_used_at:
                self._update_state(replace(other, usage=other.usage.with_alternation(key, now)))
                usage = usage.with_alternation(other.key, now)
        self._update_state(replace(models[key], usage=usage))

    def _record_use(self, key: ModelKey, now: float) -> None:
        if model := self.state.models.get(key):
            self._update_state(replace(model, usage=replace(model.usage, last_used_at=now)))

    def record_context_use(self, key: ModelKey, token_count: int) -> None:
        """Record the length of a conversation, so that no resize leaves it too little context."""
        if model := self.state.models.get(key):
            needed_tokens = math.ceil(token_count * _CONVERSATION_GROWTH_FACTOR)
            self._update_state(
                replace(model, usage=model.usage.with_needed_context(needed_tokens, trio.current_time()))
            )

    async def grow_context(self, handle: RequestHandle, token_count: int) -> bool:
        """Request a context for a prompt of `token_count` tokens, which the request's deployment has rejected.

        Return whether a retry is expected to get that context. Only a context that other models have reduced can grow.
        """
        state, context_size = self.state, token_count + 1
        deployment = state.deployments.get(handle.result) if isinstance(handle.result, str) else None
        unshared = deployment.unshared_plan if deployment else None
        if not deployment or not unshared:
            return False
        if not deployment.plan.context_config.context_size < context_size <= unshared.context_config.context_size:
            return False
        model = state.models[handle.key]
        usage = model.usage.with_needed_context(context_size, trio.current_time())
        self._update_state(replace(model, usage=usage, requested_context=max(model.requested_context, context_size)))
        while (current := state.models.get(handle.key)) and current.requested_context:
            await self.idle_waiters.park()
        successors = state.get_open_deployments(model)
        return all(successor.plan.context_config.context_size >= context_size for successor in successors)

    def release_request(self, handle: RequestHandle, *, completed: bool = False) -> None:
        """Release the slot or queue entry of a request that has ended or whose client has disconnected."""
        now = trio.current_time()
        self._record_use(handle.key, now)
        if handle.result is None:
            self._resolve_request(handle.key, handle.sequence_number, ModelProblem("unloaded"))
            self._update_state(replace(self.state.models[handle.key], abandoned_at=now))
        elif isinstance(handle.result, str) and (deployment := self.state.deployments.get(handle.result)):
            active = dict(deployment.active_requests)
            busy_seconds = (
                deployment.busy_seconds + now - max(active.pop(handle.sequence_number), deployment.last_used_at)
            )
            assigned = tuple(request for request in deployment.assigned_requests if request.sequence_number in active)
            deployment = replace(deployment, active_requests=active, assigned_requests=assigned)
            self._update_state(replace(deployment, last_used_at=now, busy_seconds=busy_seconds))
            if completed:
                self._update_state(replace(self.state.models[handle.key], failure_count=0))

    def unload_model(self, key: ModelKey, *, retire: bool = False) -> set[str]:
        """Cancel a model's loads, and drain its loaded deployments. Return the IDs of all those deployments."""
        state, model = self.state, self.state.models[key]
        self._planning_runner.cancel_task(key)
        self.registrations[key].model_planner.clear_failures()
        deployments = state.get_deployments(model)
        for deployment in deployments:
            cutoff = 0 if deployment.loaded_at is None else min(deployment.drain_cutoff, state.last_sequence_number)
            self._update_state(replace(deployment, drain_cutoff=cutoff, evicted=False))
        pinned = model.pinned and not retire
        model = ModelState(key, model.queue, has_fixed_shares=model.has_fixed_shares, pinned=pinned, retired=retire)
        model = replace(model, usage=ModelUsage(alternation_times=state.models[key].usage.alternation_times))
        self._update_state(model)
        for request in state.get_unserved_requests(model):
            self._resolve_request(key, request.sequence_number, ModelProblem("changed" if retire else "unloaded"))
        return {deployment.id for deployment in deployments}

    def set_keep_alive(self, key: ModelKey, seconds: float | None) -> None:
        for deployment in self.state.deployments.values():
            if deployment.model == key and deployment.keep_alive != seconds:
                self._update_state(replace(deployment, keep_alive=seconds))

    def close(self) -> None:
        """Stop starting new loads."""
        self.state.closing = True
        self.wake_up()

    async def save_deployments(self) -> None:
        """Stop admitting requests, and return when all conversations are saved or the save timeout expires."""
        self.state.is_stopping = True
        self.close()
        with trio.move_on_after(SHUTDOWN_SAVE_TIMEOUT_SECONDS):
            await self.idle_waiters.park()
            while any(deployment.needs_save for deployment in self.state.deployments.values()):
                await self.idle_waiters.park()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                self._refresh_state()
                deadline = self._run_rules(nursery)
                self._remove_retired_models()
                self._wakeup_event = trio.Event()
                self.idle_waiters.unpark_all()
                with trio.move_on_at(deadline):
                    await self._wakeup_event.wait()

    def _refresh_state(self) -> None:
        state, now = self.state, trio.current_time()
        if grace_seconds := self._get_wake_grace():
            state.wake_grace_end = now + grace_seconds
        if state.epoch != self._cluster.epoch:
            state.epoch, state.epoch_since = self._cluster.epoch, now
        for id, handle in self.handles.items():
            previous = state.deployments[id]
            if previous.has_unsaved_state != handle.has_unsaved_state:
                state.deployments[id] = previous = replace(previous, has_unsaved_state=handle.has_unsaved_state)
            if previous.plan is not handle.plan:
                times = sorted((previous.plan.decode_seconds, handle.plan.decode_seconds))
                if times[0] < times[1] * SIGNIFICANT_TIME_RATIO:  # another layout may now be predicted to be faster
                    state.models[previous.model] = replace(state.models[previous.model], replan_at=now)
                state.deployments[id] = previous = replace(previous, plan=handle.plan)
            if handle.has_ended:
                state.deployments[id] = replace(previous, ended=True, failure=handle.failure)
            elif previous.loaded_at is None or previous.is_head_unresponsive != handle.is_head_unresponsive:
                state.deployments[id] = replace(
                    previous,
                    loaded_at=now if previous.loaded_at is None and handle.is_loaded else previous.loaded_at,
                    remaining_seconds=handle.estimate_remaining_seconds(),
                    is_head_unresponsive=handle.is_head_unresponsive,
                )

    def _run_rules(self, nursery: trio.Nursery) -> float:
        now = trio.current_time()
        for _ in range(_MAX_DECISIONS):
            for action in decide_actions(self.state, now):
                if isinstance(action, actions.SleepUntil):
                    return action.deadline
                self._executor.apply_action(action, nursery, now)
        raise RuntimeError(
            f"scheduling rules still return {decide_actions(self.state, now)} after {_MAX_DECISIONS} rounds"
        )

    def _update_state(self, value: ModelState | DeploymentState) -> None:
        if isinstance(value, ModelState):
            self.state.models[value.key] = value
        else:
            self.state.deployments[value.id] = value
        self.wake_up()

    def _resolve_request(self, key: ModelKey, sequence_number: int, result: str | ModelProblem) -> None:
        model, handle = self.state.models[key], self._queued_handles.pop(sequence_number)
        queue = tuple(request for request in model.queue if request.sequence_number != sequence_number)
        self._update_state(replace(model, queue=queue))
        handle.result = result
        handle.resolved.set()

    def _remove_retired_models(self) -> None:
        for model in [candidate for candidate in self.state.models.values() if candidate.retired]:
            if not model.queue and not self.state.get_deployments(model):
                del self.state.models[model.key], self.registrations[model.key]
