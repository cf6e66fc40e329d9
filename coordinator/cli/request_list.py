"""The output of the `requests` command."""

import json
import time

import msgspec

from coordinator.cli.client import CoordinatorClient
from coordinator.cli.plain_table import print_table
from coordinator.management.request_responses import RequestEntry, RequestList
from worker.common.units import format_duration

_HEADER = ["Started", "Key", "Model", "Phase", "Prompt", "Cached", "Output", "Queue s", "Prefill s", "Decode s"]


def _describe_phase(entry: RequestEntry) -> str:
    if entry.prefilled_tokens is None or entry.predicted_seconds_left is None:
        return entry.outcome or entry.phase
    fraction = entry.prefilled_tokens / max(1, entry.prompt_tokens)
    return f"prefill {fraction:.0%}, about {format_duration(entry.predicted_seconds_left)} left"


def show_requests(client: CoordinatorClient, limit: int, *, as_json: bool) -> None:
    response = client.get(f"/api/requests?limit={limit}")
    if as_json:
        return print(json.dumps(response, indent=2))
    requests = msgspec.convert(response, RequestList)
    rows = [
        (
            time.strftime("%H:%M:%S", time.localtime(entry.started_at)),
            *(entry.key, entry.model, _describe_phase(entry)),
            *(entry.prompt_tokens, entry.cached_tokens, entry.output_tokens),
            *(entry.queue_seconds, entry.prefill_seconds, entry.decode_seconds),
        )
        for entry in (*requests.running, *requests.recent)
    ]
    return print_table(_HEADER, rows) if rows else print("There is no request to show.")
