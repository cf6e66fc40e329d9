"""The interfaces through which the scheduler loop uses the cluster and deployments. The simulation fakes both."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from coordinator.cluster.resources import NodeView, ReservationMap
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import Plan
from coordinator.planning.model_planner import ModelPlanner
from worker.protocol.failures import Failure


class ClusterView(Protocol):
    """The part of `Cluster` that the scheduler uses."""

    nodes: dict[str, NodeView]
    epoch: int

    def get_resources(
        self, reservations: ReservationMap, excluded_ids: Collection[str], absent_nodes: Sequence[NodeView]
    ) -> ClusterResources: ...

    def get_display_names(self) -> Mapping[str, str]: ...

    async def wait_for_link_probes(self) -> None:
        """Wait briefly for new links to be probed."""


class DeploymentHandle(Protocol):
    """The part of `Deployment` that the scheduler uses."""

    plan: Plan
    """The plan, whose predicted times follow the deployment's measurements."""
    is_loaded: bool
    has_ended: bool
    failure: Failure | None
    is_head_unresponsive: bool

    @property
    def has_unsaved_state(self) -> bool:
        """Whether stopping now would lose a conversation. A new request may make it true again."""

    def save_state(self) -> None:
        """Start to save the conversations, without blocking. The call is idempotent.

        `has_unsaved_state` becomes false within a bounded time, even if the save fails, and the handle then calls its
        `on_change` callback. At shutdown, requests may still be running.
        """

    async def run(self) -> None: ...

    def estimate_remaining_seconds(self) -> float | None: ...

    def describe_plan(self) -> str: ...

    def interrupt_requests(self, failure: Failure) -> None: ...

    def resume_requests(self) -> None: ...

    def stop(self, failure: Failure | None = None) -> None: ...

    def abort(self, code: str, reason: str) -> None: ...


@dataclass(frozen=True)
class ModelRegistration[R: DeploymentHandle]:
    """The planner and the deployment factory that the loop needs to load a model."""

    name: str
    model_planner: ModelPlanner
    create_deployment: Callable[[str, Plan], R]
    is_generative: bool = True
