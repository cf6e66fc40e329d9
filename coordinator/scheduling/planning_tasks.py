"""Runs each model's planning task concurrently with the scheduler loop, on a snapshot of the state."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import trio

from coordinator.cluster.resources import NodeView, ReservationMap, compute_available_resources
from coordinator.planner.inputs import ClusterResources
from coordinator.scheduling.cluster_snapshot import ClusterSnapshot, GetResources
from coordinator.scheduling.interfaces import ClusterView, DeploymentHandle, ModelRegistration
from coordinator.scheduling.plan_proposer import PlanProposer
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import (
    Deferred,
    ModelKey,
    ModelState,
    SchedulerState,
)
from p2p.network_errors import describe_network_error
from worker.common.errors import ClusterError

_REPLAN_BACKOFF_SECONDS = 300


class PlanningTaskRunner:
    def __init__(
        self,
        cluster: ClusterView,
        state: SchedulerState,
        list_expected_nodes: Callable[[], Sequence[NodeView]],
        update_model: Callable[[ModelState], None],
    ) -> None:
        """`update_model` receives the model's state, with the result in its `planning_task`, when a task finishes."""
        self._cluster = cluster
        self._state = state
        self._list_expected_nodes = list_expected_nodes
        self._update_model = update_model
        self._scopes: dict[ModelKey, trio.CancelScope] = {}

    def cancel_task(self, key: ModelKey) -> None:
        if scope := self._scopes.pop(key, None):
            scope.cancel()

    def _freeze_resources(self, reservations: ReservationMap) -> GetResources:
        """Return a `GetResources` for the nodes as they are now, so that a task can combine its results."""
        nodes, current = list(self._cluster.nodes.values()), self._cluster.get_resources(reservations, (), ())

        def get_resources(excluded_ids: Collection[str], absent_nodes: Sequence[NodeView]) -> ClusterResources:
            available = compute_available_resources([*nodes, *absent_nodes], reservations, excluded_ids)
            return replace(current, nodes=available.nodes, pools=available.pools)

        return get_resources

    def start_task(
        self,
        key: ModelKey,
        registrations: Mapping[ModelKey, ModelRegistration[DeploymentHandle]],
        nursery: trio.Nursery,
    ) -> None:
        """Start the `planning_task` of the model `key`, cancelling any task that is still running for that model."""
        state, model = self._state, self._state.models[key]
        task, model_planner = model.planning_task, registrations[key].model_planner
        assert task is not None
        lacks_memory = model.problem and model.problem.kind == "no_memory"
        if lacks_memory and task.started_at - model.problem_since > _REPLAN_BACKOFF_SECONDS:
            model_planner.clear_failures()  # the program that took a device's memory may have exited
        copy = replace(state, nodes=dict(state.nodes), models=dict(state.models), deployments=dict(state.deployments))

        async def run_task(scope: trio.CancelScope) -> None:
            with scope:
                if not model_planner.has_fixed_shares:  # a plan based on estimated links may cost an hour of loading
                    await self._cluster.wait_for_link_probes()
                try:
                    await model_planner.profile_model()
                    get_resources = self._freeze_resources(copy.get_reservations())
                    snapshot = ClusterSnapshot(copy, model, registrations, get_resources, task.started_at)
                    result = await PlanProposer(snapshot, self._list_expected_nodes()).propose_plan(task.purpose)
                except* (ClusterError, OSError) as errors:
                    problem = ModelProblem("failed", detail=describe_network_error(errors))
                    result = Deferred(task.started_at + _REPLAN_BACKOFF_SECONDS, problem)
                if not scope.cancel_called:
                    del self._scopes[key]
                    self._update_model(replace(state.models[key], planning_task=replace(task, result=result)))

        self.cancel_task(key)  # a "serve" task supersedes any other
        self._scopes[key] = trio.CancelScope()
        nursery.start_soon(run_task, self._scopes[key])
