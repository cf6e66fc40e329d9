"""Scheduling rules that save a deployment's conversations before it stops."""

from collections.abc import Iterator

from coordinator.scheduling.actions import Action, RuleClock, SaveState
from coordinator.scheduling.state import DeploymentState, SchedulerState

SAVE_TIMEOUT_SECONDS = 120
SHUTDOWN_SAVE_TIMEOUT_SECONDS = 30


def must_wait_for_save(deployment: DeploymentState, clock: RuleClock) -> bool:
    """Return whether `deployment` has conversations to save, and its save has not timed out."""
    requested_at = deployment.save_requested_at
    return deployment.needs_save and (
        requested_at is None or not clock.has_reached(requested_at + SAVE_TIMEOUT_SECONDS)
    )


def request_save(deployment: DeploymentState) -> Iterator[Action]:
    if deployment.needs_save and deployment.save_requested_at is None:
        yield SaveState(deployment)


def save_stopping_deployment(state: SchedulerState, deployment: DeploymentState, clock: RuleClock) -> Iterator[Action]:
    """Start the save of a deployment that has drained, or that is still busy when the drain timeout expires."""
    if state.is_stopping or ((deployment.is_draining or state.closing) and state.is_idle(deployment)):
        yield from request_save(deployment)
