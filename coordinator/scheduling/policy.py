"""The scheduling policy: a pure function from the state and the time to the next actions."""

from coordinator.scheduling import lifecycle_rules, load_rules, queue_rules, saving_rules
from coordinator.scheduling.actions import Action, DeploymentRule, ModelRule, RuleClock, SleepUntil
from coordinator.scheduling.state import SchedulerState

_FAILURE_RULES: tuple[DeploymentRule, ...] = (
    lifecycle_rules.remove_ended_deployment,
    lifecycle_rules.track_node_states,
    lifecycle_rules.interrupt_stalled_requests,
)
_MODEL_RULES: tuple[ModelRule, ...] = (
    queue_rules.assign_request,
    queue_rules.reject_late_requests,
    queue_rules.reject_unservable_requests,
    load_rules.record_load_success,
    load_rules.apply_planning_result,
    load_rules.plan_needed_deployment,
    load_rules.plan_growth,
    load_rules.plan_replica_or_upgrade,
    load_rules.clear_stale_problem,
    lifecycle_rules.drain_extra_deployments,
)
_LIFECYCLE_RULES: tuple[DeploymentRule, ...] = (
    lifecycle_rules.apply_watchdogs,
    lifecycle_rules.cancel_unneeded_reservation,
    lifecycle_rules.cancel_unneeded_eviction,
    lifecycle_rules.evict_blocking_deployments,
    saving_rules.save_stopping_deployment,
    lifecycle_rules.stop_drained_deployment,
    lifecycle_rules.launch_unblocked_deployment,
)


def decide_actions(state: SchedulerState, now: float) -> list[Action]:
    """Return the actions of the first rule that has any, or `SleepUntil` if none has.

    The caller applies the actions and calls again, so each rule can assume that no earlier rule applies.
    """
    clock = RuleClock(now)
    deployments, models = state.deployments.values(), state.models.values()
    for rule in _FAILURE_RULES:
        for deployment in deployments:
            if actions := list(rule(state, deployment, clock)):
                return actions
    for model_rule in _MODEL_RULES:
        for model in models:
            if actions := list(model_rule(state, model, clock)):
                return actions
    for rule in _LIFECYCLE_RULES:
        for deployment in deployments:
            if actions := list(rule(state, deployment, clock)):
                return actions
    return [SleepUntil(clock.next_deadline)]
