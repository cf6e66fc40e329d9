"""The actions that scheduling rules return, and the clock that the rules read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import (
    DeploymentState,
    ModelKey,
    ModelState,
    PlanningPurpose,
    PlanProposal,
    QueuedRequest,
    SchedulerState,
)
from worker.protocol.failures import Failure


@dataclass(frozen=True)
class UpdateState:
    """An action that replaces a value in the state, with no other side effect."""

    value: ModelState | DeploymentState


@dataclass(frozen=True)
class AssignRequest:
    request: QueuedRequest
    deployment: DeploymentState


@dataclass(frozen=True)
class RejectRequest:
    model: ModelKey
    request: QueuedRequest
    problem: ModelProblem


@dataclass(frozen=True)
class StartPlanning:
    model: ModelKey
    purpose: PlanningPurpose


@dataclass(frozen=True)
class ReserveDeployment:
    """An action that creates a deployment and reserves its memory."""

    model: ModelKey
    purpose: PlanningPurpose
    proposal: PlanProposal


@dataclass(frozen=True)
class LaunchDeployment:
    deployment: DeploymentState


@dataclass(frozen=True)
class InterruptRequests:
    """An action that fails a stalled deployment's requests. The deployment stays loaded."""

    deployment: DeploymentState


@dataclass(frozen=True)
class SaveState:
    """An action that starts to save a deployment's conversations."""

    deployment: DeploymentState


@dataclass(frozen=True)
class StopDeployment:
    deployment: DeploymentState
    failure: Failure | None = None
    abort_code: Literal["busy_timeout"] | None = None
    """If set, the deployment's requests fail with this error code, and no other deployment retries them."""


@dataclass(frozen=True)
class RemoveDeployment:
    """An action that deletes an ended deployment from the state."""

    deployment: DeploymentState


@dataclass(frozen=True)
class SleepUntil:
    """The action when no rule applies before `deadline`, unless the state changes."""

    deadline: float


Action = (
    UpdateState
    | AssignRequest
    | RejectRequest
    | StartPlanning
    | ReserveDeployment
    | LaunchDeployment
    | InterruptRequests
    | SaveState
    | StopDeployment
    | RemoveDeployment
    | SleepUntil
)


class RuleClock:
    """The current time, and the earliest future deadline that a rule has checked, at which the rules must run again."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.next_deadline = math.inf

    def has_reached(self, deadline: float) -> bool:
        if deadline > self.now:
            self.next_deadline = min(self.next_deadline, deadline)
        return deadline <= self.now


ModelRule = Callable[[SchedulerState, ModelState, RuleClock], Iterator[Action]]
DeploymentRule = Callable[[SchedulerState, DeploymentState, RuleClock], Iterator[Action]]
