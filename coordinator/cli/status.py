"""Tables for the `status` command."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from coordinator.cli.client import CoordinatorClient
from p2p.sanitization import strip_control_characters
from worker.common.units import format_duration, format_size

_COLOURS = {"live": "green", "ready": "green", "lost": "red", "unavailable": "red", "silent": "red", "stalled": "red"}


def build_table(columns: str, rows: Iterable[Iterable[object]]) -> Table:
    table = Table(*columns.split(","), box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(
            *(
                Text(strip_control_characters("" if cell is None else str(cell)), _COLOURS.get(str(cell), ""))
                for cell in row
            )
        )
    return table


def _mark_prediction(text: str, *, is_measured: bool) -> str:
    return text if is_measured else f"~{text}"


def _build_layer_rows(deployment: Any) -> Iterator[tuple[object, ...]]:
    """Yield a row for each device, for a head that has no layers, and for the network. A node's figures appear once."""
    model, parts = deployment["model"], {part["node_id"]: part for part in deployment["parts"]}
    step_times = {
        part.get("node_id"): _mark_prediction(f"{part['ms']:.1f}", is_measured=part["measured"])
        for part in deployment["token_time"]["parts"]
        if deployment["predicted_tokens_per_second"]  # only a language model has decode steps
    }
    for node_id, part in parts.items():
        state = deployment["state"]
        if state == "loading" and part["weight_bytes"]:
            state = f"loading {part['loaded_bytes'] / part['weight_bytes']:.0%}"
        figures = [f"{part['busy_fraction']:.0%}", step_times.get(node_id)]
        shards = [shard for shard in deployment["shards"] if shard["node_id"] == node_id]
        if not shards:
            yield model, "none" if deployment["shards"] else None, part["node"], None, state, *figures
        for index, shard in enumerate(shards):
            layers = f"{shard['first_layer']}-{shard['last_layer']}"
            if deployment["split_mode"] == "tensor":
                layers = f"{shard['share']:.0%} of each"
            yield model, layers, part["node"], shard["device"], state, *([] if index else figures)
    if None in step_times:
        yield model, None, "network", None, None, None, step_times[None]


def build_layers_table(cluster: Any) -> Table:
    rows = [row for deployment in cluster["deployments"] for row in _build_layer_rows(deployment)]
    table = build_table("Model,Layers,Node,Device,State,Busy,ms per step", rows)
    if any(deployment["predicted_tokens_per_second"] for deployment in cluster["deployments"]):
        table.caption, table.caption_justify = "~ marks a prediction. Busy covers the last 10 s.", "left"
    return table


def _build_speed_cells(deployment: Any) -> tuple[object, ...]:
    """Return the measured decode rate, the predicted one and the bottleneck, or nothing if the model has no decode."""
    if not deployment or not (predicted_rate := deployment["predicted_tokens_per_second"]):
        return ()
    token_time = deployment["token_time"]
    bottleneck = _mark_prediction(token_time["bottleneck"], is_measured=token_time["parts"][0]["measured"])
    return deployment["measured_tokens_per_second"], f"~{predicted_rate}", bottleneck


def _build_prefill_rows(requests: Iterable[Any]) -> list[tuple[object, ...]]:
    """Return a row for each of the running `requests` that is in its prefill."""
    return [
        (
            request["model"],
            request["key"],
            f"{prefilled_tokens / max(1, request['prompt_tokens']):.0%}",
            f"{prefilled_tokens:,} of {request['prompt_tokens']:,}",
            f"{request['cached_tokens']:,}",
            f"~{format_duration(request['predicted_seconds_left'])}",
        )
        for request in requests
        if (prefilled_tokens := request["prefilled_tokens"]) is not None
    ]


def _build_node_rows(node: Any) -> list[tuple[str, ...]]:
    """Return one row per device. Memory is shown within the node's --memory, which is all that a model can use."""
    if node["state"] in ("left", "lost"):
        return [(node["name"], node["state"])]
    link = node["lane"] or node["transport"]
    return [
        (
            node["name"],
            node["state"],
            node["version"],
            link if node["rtt_ms"] is None else f"{link}, {node['rtt_ms']:.1f} ms",
            device["name"],
            f"{format_size(device['available_bytes'])} of {format_size(device['limit_bytes'])}",
            format_size(sum(reservation["bytes"] for reservation in device["claims"])),
        )
        for device in node["devices"]
    ]


def _format_model_problem(model: Any) -> str:
    """Return the model's problem, prefixed with the model's name unless the text already starts with it."""
    name, problem = model["name"], model["problem"]
    return str(problem) if problem.startswith((f"{name} ", f"{name}:")) else f"{name}: {problem}"


def show_status(client: CoordinatorClient, *, as_json: bool) -> None:
    cluster = client.get("/api/cluster")
    if as_json:
        return print(json.dumps(cluster, indent=2))
    nodes = [row for node in cluster["nodes"] for row in _build_node_rows(node)]
    deployments = {name: deployment for deployment in cluster["deployments"] for name in deployment["models"]}
    models = [
        (model["name"], model["state"], model["queue"], *_build_speed_cells(deployments.get(model["name"])))
        for model in cluster["models"]
    ]
    is_active = any(deployment["active_requests"] for deployment in cluster["deployments"])
    prefills = _build_prefill_rows(client.get("/api/requests?limit=0")["running"]) if is_active else []

    console = Console(highlight=False, markup=False)
    for table in (
        build_table("Node,State,Version,Link,Device,Free,In use", nodes),
        build_table("Model,State,Queue,Tokens/s,Predicted,Bottleneck", models),
        build_layers_table(cluster),
        build_table("Model,Key,Prefill,Tokens,Cached,Time left", prefills),
    ):
        if table.rows:
            console.print(table, "")
    problems = [f"{node['name']}: {problem}" for node in cluster["nodes"] for problem in node["problems"]]
    problems += [
        *cluster["notices"],
        *(_format_model_problem(model) for model in cluster["models"] if model["problem"]),
    ]
    for problem in problems:
        console.print(f"! {strip_control_characters(problem)}", style="yellow", soft_wrap=True)
    if any(node["state"] == "lost" for node in cluster["nodes"]):
        console.print("A lost node rejoins when its worker runs again. `localai-coordinator forget NODE` drops it.")
    if not models:
        console.print("There is no model yet. Get one with `localai-coordinator pull owner/repo`.")
    for event in cluster["events"][-5:]:
        console.print(
            f"{time.strftime('%H:%M:%S', time.localtime(event['time']))} {strip_control_characters(event['text'])}",
            style="dim",
        )
