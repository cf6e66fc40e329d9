"""The last two minutes of serving activity, for the dashboard's charts."""

import math
import time
from collections import deque
from collections.abc import Callable

import trio

from coordinator.management.cluster_responses import ActivitySample

_HISTORY_SECONDS = 120


class ActivityHistory:
    """One sample for each second that has ended, and the running totals of the current second."""

    def __init__(self) -> None:
        self.samples: deque[ActivitySample] = deque(maxlen=_HISTORY_SECONDS)
        self.latest_decode_rate: float | None = None
        """The tokens per second of the last response."""
        self.token_count = 0.0
        self.first_token_latencies: list[float] = []
        self._second_start_time = time.monotonic()

    def distribute_tokens(self, token_count: int, decode_seconds: float) -> None:
        """Count tokens that were not streamed, spread evenly over the last `decode_seconds`."""
        elapsed_seconds = time.monotonic() - self._second_start_time
        if decode_seconds <= elapsed_seconds:
            self.token_count += token_count
            return
        rate, earlier_seconds = token_count / decode_seconds, decode_seconds - elapsed_seconds
        self.token_count += rate * elapsed_seconds
        for age, sample in zip(range(math.ceil(earlier_seconds)), reversed(self.samples), strict=False):
            sample.tokens_per_second = round(sample.tokens_per_second + rate * min(1, earlier_seconds - age), 1)

    async def run(self, count_queued_requests: Callable[[], int]) -> None:
        """Append a sample every second."""
        while True:
            await trio.sleep(1)
            latency = round(max(self.first_token_latencies), 3) if self.first_token_latencies else None
            self.samples.append(ActivitySample(round(self.token_count, 1), latency, count_queued_requests()))
            self.token_count, self.first_token_latencies, self._second_start_time = 0, [], time.monotonic()
