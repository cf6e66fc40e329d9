"""Counts and times each request, and reports the figures to Prometheus and to the dashboard's history."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from coordinator.callers import Caller
from coordinator.deployments.deployment import Deployment
from coordinator.serving.activity_history import ActivityHistory
from coordinator.serving.prometheus import PrometheusMetrics
from coordinator.serving.request_log import RequestLog, RequestRecord
from coordinator.serving.usage import TokenUsage

_UNTIMED_RESPONSE_TYPES = ("message", "response")  # non-streamed responses that have no time to first token
_MIN_TOKENS_FOR_RATE = 8


class Metrics:
    def __init__(self) -> None:
        self.prometheus = PrometheusMetrics()
        self.history = ActivityHistory()
        self.requests = RequestLog()

    @contextlib.contextmanager
    def track_request(self, model_name: str, caller: Caller) -> Iterator[RequestSample]:
        """Yield the sample of one request, and count the request by its outcome when the block ends.

        Raises ApiError, and cancels the block, if the caller's key is revoked.
        """

        def count_outcome(outcome: str) -> None:
            self.prometheus.requests.labels(model_name, outcome).inc()

        with self.requests.track_request(model_name, caller, count_outcome) as record, caller.cancel_on_revocation():
            yield RequestSample(self, model_name, record)


def _get_response_type(response: dict[str, Any]) -> object:
    return response.get("type") or response.get("object")


class RequestSample:
    """The token counts and latency of one request."""

    def __init__(self, metrics: Metrics, model_name: str, record: RequestRecord) -> None:
        self.record = record
        self._prometheus, self._history = metrics.prometheus, metrics.history
        self._model_name = model_name
        self._start_time = time.monotonic()
        self._first_response_time: float | None = None
        self._token_count = 0
        self._usage = TokenUsage()
        self.deployment: Deployment | None = None

    def observe_response(self, response: dict[str, Any]) -> None:
        """Record a complete response or one stream event. An event counts as one token until timings correct that."""
        timings = response.get("timings") or {}
        if self._first_response_time is None:
            self._first_response_time = time.monotonic()
            if timings or _get_response_type(response) not in _UNTIMED_RESPONSE_TYPES:
                seconds = self._first_response_time - self._start_time - timings.get("predicted_ms", 0) / 1000
                self._prometheus.first_token_seconds.labels(self._model_name).observe(seconds)
                self._history.first_token_latencies.append(seconds)
        timings = timings or self._derive_timings(response, self._first_response_time)
        if "predicted_n" not in timings:
            self._token_count += 1
            self._history.token_count += 1
            return
        output_tokens = timings["predicted_n"]
        self._history.distribute_tokens(max(0, output_tokens - self._token_count), timings["predicted_ms"] / 1000)
        self._token_count = output_tokens
        self._prometheus.tokens.labels(self._model_name, "prompt").inc(timings["prompt_n"])
        self._prometheus.tokens.labels(self._model_name, "completion").inc(output_tokens)
        cached_tokens = timings.get("cache_n", 0)
        self._prometheus.prefix_cache_queries.labels(self._model_name).inc(cached_tokens + timings["prompt_n"])
        self._prometheus.prefix_cache_hits.labels(self._model_name).inc(cached_tokens)
        if self.deployment and output_tokens >= _MIN_TOKENS_FOR_RATE and "predicted_per_second" in timings:
            self.deployment.tokens_per_second = self._history.latest_decode_rate = timings["predicted_per_second"]

    def _derive_timings(self, response: dict[str, Any], first_response_time: float) -> dict[str, Any]:
        """Return timings computed from the usage of a finished response, or {} for any other event.

        The engine gives no timings for Anthropic's API, or for a non-streamed response of the Responses API. Only a
        stream reveals the decode rate.
        """
        response_type, usage = _get_response_type(response), self._usage
        if response_type not in ("message_start", "message_delta", *_UNTIMED_RESPONSE_TYPES):
            return {}
        usage.update_from(response)
        if response_type == "message_start":
            return {}
        is_stream = response_type == "message_delta"
        seconds = time.monotonic() - (first_response_time if is_stream else self._start_time)
        prefill_tokens = usage.prompt_tokens - usage.cached_tokens
        timings = {"prompt_n": prefill_tokens, "predicted_n": usage.output_tokens, "predicted_ms": 1000 * seconds}
        timings["cache_n"] = usage.cached_tokens
        if is_stream and seconds:
            timings["predicted_per_second"] = (usage.output_tokens - 1) / seconds
        return timings
