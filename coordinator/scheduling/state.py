"""The state that scheduling rules read. Model and deployment states are immutable: an update replaces the value."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from coordinator.cluster.resources import NodeView, ReservationMap
from coordinator.planner.plan import CandidatePlan, Plan
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.usage import ModelUsage
from worker.protocol.failures import Failure

ModelKey = Hashable
"""A model's identity for the engine. Names that differ only in prompts or sampling defaults share a key."""
DeploymentPhase = Literal["loading", "ready", "stalled", "draining", "ended"]
PlanningPurpose = Literal["serve", "replica", "upgrade", "grow"]
"""The reason for planning: no deployment, a long queue, a changed cluster, or a plan that was reduced for others."""

SIGNIFICANT_TIME_RATIO = 0.8


@dataclass(frozen=True)
class SchedulerConfig:
    """The user's scheduler settings. Times are in seconds, and infinity disables a watchdog."""

    recovery_timeout: float = 10
    max_replicas: int = 4
    replica_idle_timeout: float = 120
    max_models: int = 0
    idle_timeout: float = math.inf
    busy_timeout: float = math.inf


@dataclass(frozen=True)
class QueuedRequest:
    """A request that is waiting for a slot."""

    sequence_number: int
    """The request's position in arrival order, across all models."""
    enqueued_at: float
    preferred_deployment: str | None = None
    """The ID of the deployment that has cached the conversation's earlier turns."""
    last_failure: Failure | None = None
    """The failure that ended the previous attempt. Only a request with such a failure has a finite `deadline`."""
    deadline: float = math.inf
    lost_load_count: int = 0
    token_count: float = math.inf
    """An estimate of the most tokens that its prompt and output can have."""
    owner: bytes = b""
    """The digest of its API key."""


@dataclass(frozen=True)
class DeploymentState:
    id: str
    model: ModelKey
    plan: Plan
    purpose: PlanningPurpose
    created_at: float
    blocking_deployments: frozenset[str] = frozenset()
    """The IDs of the deployments that must end before this one launches. Its memory is reserved meanwhile."""
    resized_deployments: frozenset[str] = frozenset()
    """The blocking deployments that this plan leaves memory for, so that their models reload with smaller plans."""
    unshared_plan: CandidatePlan | None = None
    """The plan that the model would have had with the cluster to itself, or None if there was no other model."""
    is_awaited: bool = False
    """Whether a request has waited for this deployment. Such a load is never cancelled for another model."""
    launched_at: float | None = None
    loaded_at: float | None = None
    remaining_seconds: float | None = None
    """The remaining load time, extrapolated from the progress so far."""
    is_head_unresponsive: bool = False
    stall: Failure | None = None
    stalled_since: float = 0
    interrupted: bool = False
    """Whether a stall has exceeded the recovery timeout, so that the running requests have been failed."""
    drain_cutoff: float = math.inf
    """The highest sequence number that the deployment accepts. It is finite only while draining."""
    evicted: bool = False
    """Whether the deployment is draining only to free memory. It resumes if that memory is no longer needed."""
    ended: bool = False
    failure: Failure | None = None
    active_requests: Mapping[int, float] = field(default_factory=dict)
    """The start time of each running request, by sequence number."""
    assigned_requests: tuple[QueuedRequest, ...] = ()
    """The running requests, as they were queued."""
    last_used_at: float = -math.inf
    busy_seconds: float = 0
    queued_seconds: float = 0
    """The total time that requests have waited for a slot while the deployment was loaded."""
    keep_alive: float | None = None
    """The idle timeout that the latest request set, which overrides `SchedulerConfig.idle_timeout`."""
    has_unsaved_state: bool = False
    save_requested_at: float | None = None
    """The time at which a save was requested, unless a request has been assigned since."""

    def has_capacity(self, request: QueuedRequest) -> bool:
        """Return whether `request` fits beside the running ones. Short requests need only a part of a context."""
        config = self.plan.context_config
        counts = [other.token_count for other in (request, *self.assigned_requests)]
        token_count = sum(min(count, config.context_size) for count in counts)
        return len(counts) <= config.request_limit and token_count <= config.kv_cache_tokens

    def get_idle_timeout(self, config: SchedulerConfig) -> float:
        return config.idle_timeout if self.keep_alive is None else self.keep_alive

    @property
    def is_draining(self) -> bool:
        return self.drain_cutoff < math.inf

    @property
    def is_reduced(self) -> bool:
        """Whether other models have cost the deployment context, slots or speed."""
        config, unshared = self.plan.context_config, self.unshared_plan
        return unshared is not None and (
            unshared.context_config.context_size > config.context_size
            or unshared.context_config.slot_count > config.slot_count
            or unshared.decode_seconds < self.plan.decode_seconds * SIGNIFICANT_TIME_RATIO
        )

    @property
    def needs_save(self) -> bool:
        """Whether the deployment has unsaved conversations, and is able to save them."""
        return self.has_unsaved_state and self.loaded_at is not None and not self.stall and not self.ended

    @property
    def can_stay_loaded(self) -> bool:
        """Whether the deployment is not draining, or is draining for an eviction that can still be cancelled."""
        return not self.is_draining or self.evicted

    @property
    def phase(self) -> DeploymentPhase:
        if self.ended:
            return "ended"
        if self.stall:
            return "stalled"
        if self.is_draining:
            return "draining"
        return "loading" if self.loaded_at is None else "ready"

    @property
    def nodes(self) -> list[str]:
        return [self.plan.layout.head, *self.plan.layout.shards]

    @property
    def idle_since(self) -> float:
        return max(self.last_used_at, self.loaded_at or self.created_at)

    def accepts_request(self, sequence_number: float) -> bool:
        """Return whether the deployment will serve the request with `sequence_number`, now or once it is ready."""
        return not self.ended and not self.interrupted and sequence_number <= self.drain_cutoff

    def get_seconds_to_ready(self, now: float) -> float:
        if self.loaded_at is not None:
            return 0
        if self.remaining_seconds is not None:
            return self.remaining_seconds
        return max(0, self.plan.load_seconds - (0 if self.launched_at is None else now - self.launched_at))


@dataclass(frozen=True)
class PlanProposal:
    """A validated plan, and the deployments that must end for it."""

    plan: Plan
    blocking_deployments: frozenset[str] = frozenset()
    replaced_id: str | None = None
    """The ID of a deployment of the same model that accepts no more requests, and stops once it is saved."""
    resized_deployments: frozenset[str] = frozenset()
    unshared_plan: CandidatePlan | None = None
    leaves_memory: bool = False
    """Whether the plan leaves memory for other models, which a concurrent plan may have counted on too."""


@dataclass(frozen=True)
class Deferred:
    """The result of a planning task that found no plan worth loading now."""

    retry_at: float = math.inf
    problem: ModelProblem | None = None


@dataclass(frozen=True)
class PlanningTask:
    """A search for a plan. It needs a dry run and GPU queries, so it runs concurrently with the scheduler loop."""

    purpose: PlanningPurpose
    started_at: float
    epoch: int
    known_deployments: frozenset[str]
    """The IDs of the deployments in the snapshot that the search uses."""
    requested_context: int
    result: PlanProposal | Deferred | None = None


@dataclass(frozen=True)
class ModelState:
    key: ModelKey
    queue: tuple[QueuedRequest, ...] = ()
    queued_since: float = 0
    """The time at which the queue became non-empty. A client that cancels and retries at once does not reset it."""
    abandoned_at: float = -math.inf
    recent_owners: tuple[bytes, ...] = ()
    """The owners with queued or running requests that have been given a slot, with the latest last."""
    is_persistent: bool = False
    """Whether the model was passed to `serve` or loaded manually, so that it is reloaded after it is lost."""
    load_requested: bool = False
    """Whether the model should load with no queued request, provided that this evicts nothing."""
    has_fixed_shares: bool = False
    """Whether the user fixed the split, so that the model gets no replica and is not migrated."""
    pinned: bool = False
    """Whether the model is exempt from the idle timeout and from eviction."""
    retired: bool = False
    """Whether no name in the catalog refers to the model any longer."""
    planning_task: PlanningTask | None = None
    problem: ModelProblem | None = None
    problem_since: float = 0
    problem_epoch: int = -1
    """The cluster's epoch when `problem` was recorded."""
    retry_at: float = 0
    failure_count: int = 0
    """The number of consecutive crashes and read errors."""
    lost_load_count: int = 0
    replica_retry_at: float = 0
    replan_at: float = math.inf
    replan_epoch: int = -1
    usage: ModelUsage = field(default_factory=ModelUsage)
    awaits_resize: bool = False
    """Whether the model's deployment has stopped for a resize, and the smaller plan has not been made yet."""
    requested_context: int = 0
    """The context size that a rejected prompt needs, until it is decided whether the deployment grows."""
    growth_checked_at: float = -math.inf

    @property
    def should_reload(self) -> bool:
        """Whether the model is reloaded after it is lost, even with no queued request."""
        return self.is_persistent or self.pinned


@dataclass
class SchedulerState:
    config: SchedulerConfig
    nodes: Mapping[str, NodeView] = field(default_factory=dict)
    epoch: int = 0
    """A counter that increases when a node joins, leaves or changes."""
    epoch_since: float = 0
    models: dict[ModelKey, ModelState] = field(default_factory=dict)
    deployments: dict[str, DeploymentState] = field(default_factory=dict)
    last_sequence_number: int = 0
    last_removal_at: float = 0
    closing: bool = False
    is_stopping: bool = False
    """Whether the shutdown has stopped waiting for requests, and waits only for saves."""
    offline_reasons: Mapping[ModelKey, str] = field(default_factory=dict)
    """The reason that each offline model's files are unreachable. Offline models are not planned."""
    wake_grace_end: float = -math.inf
    """The deadline for the network and the workers to return after the coordinator resumes from a suspend."""

    def get_deployments(self, model: ModelState) -> list[DeploymentState]:
        return [
            deployment
            for deployment in self.deployments.values()
            if deployment.model == model.key and not deployment.ended
        ]

    def get_open_deployments(self, model: ModelState) -> list[DeploymentState]:
        """Return the deployments of `model` that accept new requests, now or once they have loaded."""
        return [deployment for deployment in self.get_deployments(model) if deployment.accepts_request(math.inf)]

    def get_unserved_requests(self, model: ModelState) -> list[QueuedRequest]:
        """Return the queued requests of `model` that no deployment accepts."""
        deployments = self.get_deployments(model)
        return [
            request
            for request in model.queue
            if not any(deployment.accepts_request(request.sequence_number) for deployment in deployments)
        ]

    def is_idle(self, deployment: DeploymentState) -> bool:
        queue = self.models[deployment.model].queue
        return not deployment.active_requests and not any(
            deployment.accepts_request(request.sequence_number) for request in queue
        )

    def get_running_requests(self, model: ModelState) -> list[QueuedRequest]:
        return [request for deployment in self.get_deployments(model) for request in deployment.assigned_requests]

    def is_pinned(self, deployment: DeploymentState) -> bool:
        """Return whether `deployment` is the primary one of a pinned model. Its other replicas are evictable."""
        model = self.models[deployment.model]
        primary = self.get_primary_deployment(model) if model.pinned else None
        return primary is not None and primary.id == deployment.id

    def get_primary_deployment(self, model: ModelState) -> DeploymentState | None:
        """Return the fastest deployment of `model` that can stay loaded, preferring one that has loaded."""
        candidates = [candidate for candidate in self.get_deployments(model) if candidate.can_stay_loaded]
        return min(
            candidates,
            key=lambda candidate: (candidate.interrupted, candidate.loaded_at is None, candidate.plan.decode_seconds),
            default=None,
        )

    def is_resized(self, deployment: DeploymentState) -> bool:
        """Return whether another deployment is waiting for `deployment` to be reloaded with a smaller plan."""
        return any(deployment.id in other.resized_deployments for other in self.deployments.values())

    def is_resizing(self, model: ModelState) -> bool:
        return model.awaits_resize or any(map(self.is_resized, self.get_deployments(model)))

    def get_blockers(self, deployment: DeploymentState) -> list[DeploymentState]:
        return [other for other in self.deployments.values() if other.id in deployment.blocking_deployments]

    def get_reservations(self) -> ReservationMap:
        return {
            deployment.id: deployment.plan.memory for deployment in self.deployments.values() if not deployment.ended
        }

    def get_unreleased_ids(self) -> set[str]:
        """Return the IDs of ended deployments whose memory some worker has not released yet."""
        statuses = [view.worker_status for view in self.nodes.values() if view.state != "silent"]
        reported_ids = {reservation.deployment for status in statuses for reservation in status.reservations}
        return reported_ids - self.get_reservations().keys()
