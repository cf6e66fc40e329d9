"""Builds the cluster status that /api/cluster returns."""

import functools
import itertools
import os
import shlex
import sys
from pathlib import Path

import psutil
import trio

from coordinator.cluster.nodes import Cluster
from coordinator.cluster.resources import NodeView
from coordinator.deployments.deployment import Deployment
from coordinator.management import cluster_responses as responses
from coordinator.scheduling.scheduler import Scheduler
from coordinator.scheduling.state import DeploymentState
from worker.common.paths import get_default_data_dir
from worker.protocol import version


def build_cluster_status(scheduler: Scheduler) -> responses.ClusterStatus:
    """Return the status without the events and the activity, which are not the scheduler's."""
    cluster, deployments = scheduler.cluster, scheduler.list_deployments()
    own_id, views = cluster.node.id, [*cluster.nodes.values(), *cluster.departed.values()]
    views.sort(key=lambda view: (view.id != own_id, view.name))
    model_names = {deployment.id: deployment.model.name for _, deployment in deployments}
    models = [_summarize_model(scheduler, name) for name in scheduler.models]
    for name, problem in scheduler.catalog.problems.items():
        models.append(responses.ModelSummary(name, kind=None, queue=0, state="unavailable", problem=problem))
    links = [
        responses.LinkSummary(sorted(pair), _to_ms(link.round_trip), link.route, round(link.bytes_per_second * 8e-6))
        for pair, link in cluster.links.measurements.items()
    ]
    installation = _describe_installation(scheduler.settings.data_dir)
    own_name = cluster.get_display_names()[own_id]
    return responses.ClusterStatus(
        coordinator=responses.CoordinatorSummary(own_id, own_name, cluster.run_id, *installation),
        nodes=[_summarize_node(cluster, view, model_names) for view in views],
        links=links,
        deployments=[_summarize_deployment(scheduler, state, deployment) for state, deployment in deployments],
        models=models,
        notices=list(cluster.node.peer_warnings.active.values()),
    )


@functools.cache
def _describe_installation(data_dir: Path) -> tuple[str, responses.CoordinatorCommands]:
    """Return the version, and how to run a command against this coordinator."""
    program = "localai-coordinator"
    if sys.prefix != sys.base_prefix:  # a new terminal has not activated the virtual environment
        program = shlex.quote(str(Path(sys.executable).with_name(program)))
    # The default directory depends on the environment, which a service does not share with a shell.
    is_default = data_dir == get_default_data_dir() and "XDG_DATA_HOME" not in os.environ
    options = "" if is_default else shlex.join(["--data-dir", str(data_dir)])
    return version.format_version(), responses.CoordinatorCommands(program, options, psutil.Process().username())


def _summarize_model(scheduler: Scheduler, name: str) -> responses.ModelSummary:
    (model, deployments), node_names = scheduler.get_model_state(name), scheduler.cluster.get_display_names()
    is_planning = model.planning_task is not None and model.planning_task.purpose == "serve" and model.problem is None
    phases = {deployment.phase for deployment in deployments} | ({"loading"} if is_planning else set())
    state = next((phase for phase in ("ready", "loading", "draining", "stalled") if phase in phases), "unloaded")
    summary = responses.ModelSummary(name, scheduler.models[name].kind, len(model.queue), state, problem=None)
    if state == "ready":
        return summary
    if stall := next((deployment.stall for deployment in deployments if deployment.stall), None):
        summary.problem = stall.format_message(node_names)
    elif model.problem:
        summary.problem = model.problem.format_message(name, node_names)
    failure = model.problem and model.problem.failure
    if summary.problem and failure and failure.kind in ("fault", "memory") and failure.node in scheduler.cluster.nodes:
        summary.problem_node = node_names[failure.node]
    return summary


def get_not_ready_reason(scheduler: Scheduler, name: str) -> str | None:
    """Return why the model cannot serve, or None. One that was unloaded on purpose is ready: it loads on demand."""
    if name not in scheduler.models:
        return scheduler.catalog.problems.get(name, f"{name} is missing.")
    summary = _summarize_model(scheduler, name)
    if summary.state != "ready" and (summary.problem or scheduler.get_model_state(name)[0].load_requested):
        return summary.problem or f"{name} is {summary.state}."
    return None


def _to_ms(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _summarize_node(cluster: Cluster, view: NodeView, model_names: dict[str, str]) -> responses.NodeSummary:
    """Summarize a present or departed node. `model_names` maps each deployment's ID to the name of its model."""
    status, member, is_present = view.worker_status, cluster.node.members.get(view.id), view.id in cluster.nodes
    devices = [
        responses.DeviceSummary(
            name=device.name,
            description=device.description,
            free_bytes=device.free_bytes,
            available_bytes=status.get_available_bytes(device) if is_present else 0,
            total_bytes=device.total_bytes,
            limit_bytes=device.limit_bytes,
            bytes_per_second=round(device.bytes_per_second),
            claims=[
                responses.ReservationSummary(model_names.get(reservation.deployment), reservation.bytes[device.name])
                for reservation in status.reservations
                if is_present and device.name in reservation.bytes
            ],
        )
        for device in status.devices
    ]
    return responses.NodeSummary(
        id=view.id,
        name=view.name,
        state=view.state,
        addresses=[str(address) for address in view.peer_info.addresses],
        transport=member.connection.transport if member else None,
        rtt_ms=_to_ms(cluster.links.get_link_stats(cluster.node.id, view.id).round_trip) if member else None,
        lane=cluster.node.stream_manager.get_route(view.id),
        backends=status.backends,
        threads=status.threads,
        problems=status.problems if is_present else (),
        devices=devices,
        version=status.version,
    )


def _summarize_deployment(
    scheduler: Scheduler, state: DeploymentState, deployment: Deployment
) -> responses.DeploymentSummary:
    plan, layout, node_names = deployment.plan, deployment.plan.layout, scheduler.cluster.get_display_names()
    shards = [
        responses.DeploymentShard(
            node=node_names[stage.node],
            node_id=stage.node,
            device=stage.device,
            first_layer=stage.first_layer,
            last_layer=stage.first_layer + stage.layer_count - 1,
            experts_in_ram=stage.experts_in_ram,
            share=share / (sum(layout.shares) or 1),
        )
        for stage, share in zip(layout.stages, layout.shares or itertools.repeat(1), strict=False)
    ]
    return responses.DeploymentSummary(
        id=deployment.id,
        model=deployment.model.name,
        models=[name for name, model in scheduler.models.items() if model.engine_key == state.model],
        state=state.phase,
        split_mode=layout.split_mode,
        head=node_names[layout.head],
        head_id=layout.head,
        context_size=plan.context_config.context_size,
        slots=plan.context_config.slot_count,
        max_requests=plan.context_config.request_limit,
        engines=plan.context_config.engine_count,
        ready_engines=len(deployment.ready_engines),
        active_requests=len(state.active_requests),
        predicted_tokens_per_second=round(1 / plan.decode_seconds, 1) if deployment.model.kind == "text" else None,
        predicted_prompt_tokens_per_second=round(1 / plan.prefill_seconds, 1) if plan.prefill_seconds else None,
        measured_tokens_per_second=deployment.tokens_per_second and round(deployment.tokens_per_second, 1),
        seconds_left=round(state.get_seconds_to_ready(trio.current_time())) if state.loaded_at is None else None,
        predicted_load_seconds=round(plan.load_seconds, 1),
        shards=shards,
        notes=list(plan.notes),
        parts=[_summarize_part(deployment, node_id, node_names[node_id]) for node_id in deployment.nodes],
        token_time=_summarize_token_time(deployment, node_names),
    )


def _summarize_part(deployment: Deployment, node_id: str, node_name: str) -> responses.DeploymentPart:
    reservation = deployment.get_reservation(node_id)
    return responses.DeploymentPart(
        node_name,
        node_id,
        *deployment.get_load_progress(node_id),
        steps=reservation.step_times.decode.count if reservation else 0,
        passed_on=reservation.forwarded_count if reservation else 0,
        checkpoint_bytes=reservation.checkpoint_bytes if reservation else 0,
        busy_fraction=round(reservation.load.busy_fraction, 3) if reservation else 0,
        busy_seconds=round(reservation.load.busy_seconds, 3) if reservation else 0,
    )


def _summarize_token_time(deployment: Deployment, node_names: dict[str, str]) -> responses.TokenTime:
    breakdown = deployment.get_step_breakdown()
    parts = [
        responses.TokenTimePart(node_names[id], _to_ms(breakdown.node_seconds[id]), breakdown.is_measured, id)
        for id in deployment.nodes
    ]
    if deployment.plan.layout.shards:
        parts.append(responses.TokenTimePart("network", _to_ms(breakdown.network_seconds), breakdown.is_measured))
    return responses.TokenTime(parts, bottleneck=max(parts, key=lambda part: part.ms).part)
