"""The read-only view of the scheduler's state on which one planning task runs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from coordinator.cluster.resources import NodeView
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import SizeLimits
from coordinator.planning.model_planner import ModelPlanner
from coordinator.scheduling.interfaces import DeploymentHandle, ModelRegistration
from coordinator.scheduling.joint_planning import GroupMember
from coordinator.scheduling.state import ModelKey, ModelState, SchedulerState

# The decode steps that a model is assumed to run before another is used: about an hour of a coding agent's work, or a
# few batches for an embedding or media model.
_GENERATIVE_STEP_COUNT, _OTHER_STEP_COUNT = 10_000, 100

GetResources = Callable[[Collection[str], Sequence[NodeView]], ClusterResources]
"""A function that returns the available resources, given excluded deployment IDs and absent nodes to include."""


@dataclass(frozen=True)
class ClusterSnapshot:
    state: SchedulerState
    model: ModelState
    """The model that is being planned."""
    registrations: Mapping[ModelKey, ModelRegistration[DeploymentHandle]]
    get_cluster_resources: GetResources
    now: float

    @property
    def model_planner(self) -> ModelPlanner:
        return self.registrations[self.model.key].model_planner

    def get_resources(
        self, excluded_ids: Collection[str] = (), absent_nodes: Sequence[NodeView] = ()
    ) -> ClusterResources:
        """Return the available resources, as if `excluded_ids` were unloaded and `absent_nodes` were live.

        The nodes of excluded deployments still count as occupied, so that no model is evicted only to let another use
        more nodes.
        """
        others = [deployment for deployment in self.state.deployments.values() if deployment.model != self.model.key]
        resources = self.get_cluster_resources({*excluded_ids, *self.state.get_unreleased_ids()}, absent_nodes)
        return replace(resources, occupied_nodes=frozenset(node for deployment in others for node in deployment.nodes))

    def is_in_use(self, model: ModelState) -> bool:
        """Return whether `model` has a request, or has had one recently."""
        is_active = any(deployment.active_requests for deployment in self.state.get_deployments(model))
        return bool(model.queue) or is_active or model.usage.is_recent(self.now)

    def list_companions(self) -> list[ModelState]:
        """Return the models that are expected to be used together with this one, the most certain first."""
        companions = [
            other
            for other in self.state.models.values()
            if other.key != self.model.key
            and not other.retired
            and (other.should_reload or self.is_in_use(other) or self.model.usage.alternates_with(other.key, self.now))
        ]
        companions.sort(key=lambda other: (not other.pinned, -other.usage.last_used_at))
        if max_models := self.state.config.max_models:
            return companions[: sum(other.pinned for other in companions) + max_models - (not self.model.pinned)]
        return companions

    def build_member(self, model: ModelState) -> GroupMember:
        """Return `model` as a member of a joint plan, with the context that its conversations need."""
        registration, min_context = self.registrations[model.key], model.usage.get_needed_context(self.now)
        if deployment := self.state.get_primary_deployment(model):
            min_context = min(min_context, deployment.plan.context_config.context_size)
        step_count = _GENERATIVE_STEP_COUNT if registration.is_generative else _OTHER_STEP_COUNT
        return GroupMember(model.key, registration.model_planner, SizeLimits(min_context), step_count)
