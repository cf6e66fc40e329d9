"""Sends a workload to a cluster, and compares each response with that of a plain llama-server that has no cache."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from tests.differential.workload import CLIENT_COUNT, OUTPUT_TOKEN_COUNT
from tests.support.oracle import compute_max_error

TOLERANCE = 0.05
"""The maximum error in the top ten logprobs. The KV cache has 16 bits, and sums depend on the batch."""
_ROUTE = "/v1/chat/completions"


def build_body(messages, **options):
    chat = [{"role": role, "content": content} for role, content in messages]
    body = {"messages": chat, "max_tokens": OUTPUT_TOKEN_COUNT, "temperature": 0, "logprobs": True, "top_logprobs": 10}
    return body | options


def post_chat(server, body):
    response = server.http.post(_ROUTE, json=body)
    assert response.status_code == 200, response.text
    return response.json()


class ReferenceServer:
    """A plain llama-server that computes every prompt from its first token."""

    def __init__(self, server):
        self.server = server
        self._choices = {}

    def get_choice(self, messages):
        if messages not in self._choices:
            response = post_chat(self.server, build_body(messages, cache_prompt=False))
            assert response["timings"]["cache_n"] == 0
            (self._choices[messages],) = response["choices"]
        return self._choices[messages]

    def get_completion(self, messages):
        return self.get_choice(messages)["message"]["content"]


def measure_error(actual_choice, expected_choice):
    """Return the largest logprob difference, up to and including the first token at which a near tie flips."""
    actual_steps, expected_steps = (choice["logprobs"]["content"] for choice in (actual_choice, expected_choice))
    error = 0 if len(actual_steps) == OUTPUT_TOKEN_COUNT else math.inf
    for actual, expected in zip(actual_steps, expected_steps, strict=False):
        actual_top, expected_top = (
            {top["id"]: top["logprob"] for top in s["top_logprobs"]} for s in (actual, expected)
        )
        error = max(error, compute_max_error([actual_top], [expected_top]))
        if actual["id"] != expected["id"]:  # in a near tie, each of the two logprobs is off by at least half the gap
            return max(error, (expected["logprob"] - expected_top.get(actual["id"], -math.inf)) / 2)
    return error


@dataclass
class ComparisonReport:
    errors: list = field(default_factory=list)
    """The result of `measure_error` for each response."""
    mismatches: list = field(default_factory=list)
    cached_token_count: int = 0
    draft_token_count: int = 0


def run_workload(server, model_name, rounds, reference, slot_count, run_event):
    """Send `rounds` of requests to `server`, which decodes `slot_count` sequences at once. Return the report.

    A round that is a string is passed to `run_event`.
    """

    def send_request(request):
        body = build_body(request.messages, model=model_name, n=min(request.choice_count, slot_count))
        if request.cancel_delay:
            timeout = httpx.Timeout(60, read=request.cancel_delay)
            stream = server.http.stream(
                "POST", _ROUTE, json=body | {"stream": True, "max_tokens": 300}, timeout=timeout
            )
            with contextlib.suppress(httpx.ReadTimeout), stream as response:
                next(response.iter_lines())
        return post_chat(server, body)

    report = ComparisonReport()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for round_index, requests in enumerate(rounds):
            if isinstance(requests, str):
                run_event(requests)
                continue
            for request, response in zip(requests, list(pool.map(send_request, requests)), strict=True):
                expected = reference.get_choice(request.messages)
                error = max(measure_error(choice, expected) for choice in response["choices"])
                timings = response["timings"]
                report.errors.append(error)
                report.cached_token_count += timings["cache_n"]
                report.draft_token_count += timings.get("draft_n", 0)
                if error > TOLERANCE or timings["cache_n"] < request.min_cached_count:
                    report.mismatches.append(
                        f"round {round_index}, client {request.client_index}, {request.action}: error {error:.3f} "
                        f"with {timings['cache_n']} cached and {timings['prompt_n']} computed tokens"
                    )
    return report
