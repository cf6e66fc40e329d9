"""Generates the requests of `bench`, sends them concurrently, and computes rates from their timings."""

import queue
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coordinator.cli.client import CoordinatorClient
from worker.common.errors import ClusterError

_TOPICS = (
    "rivers bridges music trade weather farming medicine language ships money printing clocks cities glass law "
    "mountains painting railways bread stars schools forests maps theatre steel sleep chess deserts coffee radio"
)
_POLL_SECONDS = 0.25
_MIN_OVERLAP_FRACTION = 0.25


def generate_prompt(word_count: int = 0) -> str:
    """Return a prompt that has `word_count` random words, and asks for prose.

    It starts with a random number, so the prefix cache has none of it. Its topic is random too, because requests for
    the same text would share their experts.
    """
    words = _TOPICS.split()
    filler = " ".join(random.choices(words, k=word_count))
    return f"{random.randrange(10**6)} {filler}\nA long essay on {random.choice(words)}:\n"


@dataclass(frozen=True)
class RequestTiming:
    """The counts are the engine's, and the times are this process's monotonic clock."""

    start_time: float
    event_times: Sequence[float]
    prompt_tokens: int
    """The number of prompt tokens that were computed, which excludes cached ones."""
    output_tokens: int
    decode_seconds: float
    accepted_draft_tokens: int = 0

    @property
    def first_token_seconds(self) -> float:
        return self.event_times[0] - self.start_time

    @property
    def decode_rate(self) -> float:
        return (self.output_tokens - 1) / max(self.decode_seconds, 1e-6)  # the first token comes from the prefill


def send_request(
    client: CoordinatorClient, model: str, prompt: str, max_tokens: int, event_times: list[float]
) -> RequestTiming:
    """Generate `max_tokens` tokens, and append the time of each stream event to `event_times` as it arrives."""
    start_time, timings = time.monotonic(), None
    # Greedy sampling tends to repeat itself, which n-gram speculation would make far faster than real output.
    for event in client.stream_text_completion(model, prompt, max_tokens=max_tokens, ignore_eos=True, temperature=1):
        event_times.append(time.monotonic())
        timings = event.get("timings", timings)
    if not timings:
        raise ClusterError(f"The coordinator at {client.url} ended a response without its `timings`.")
    return RequestTiming(
        start_time,
        event_times,
        timings["prompt_n"],
        timings["predicted_n"],
        timings["predicted_ms"] / 1000,
        timings.get("draft_n_accepted", 0),
    )


def send_concurrently(
    client: CoordinatorClient,
    model: str,
    prompts: Sequence[str],
    max_tokens: int,
    report_progress: Callable[[float], None],
) -> list[RequestTiming]:
    """Send all `prompts` at once, and raise the first error without waiting for the other requests.

    The threads are daemons, so the process can exit at once. That closes their connections, which cancels the requests.
    """
    outcomes = queue.SimpleQueue[RequestTiming | Exception]()
    event_lists: list[list[float]] = [[] for _ in prompts]

    def run_request(prompt: str, event_times: list[float]) -> None:
        try:
            outcomes.put(send_request(client, model, prompt, max_tokens, event_times))
        except Exception as error:
            outcomes.put(error)

    for arguments in zip(prompts, event_lists, strict=True):
        threading.Thread(target=run_request, args=arguments, daemon=True).start()
    timings: list[RequestTiming] = []
    while len(timings) < len(prompts):
        report_progress(sum(min(1, len(event_times) / max_tokens) for event_times in event_lists) / len(prompts))
        try:
            outcome = outcomes.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        if isinstance(outcome, Exception):
            raise outcome
        timings.append(outcome)
    return timings


def compute_elapsed_seconds(timings: Sequence[RequestTiming]) -> float:
    return max(timing.event_times[-1] for timing in timings) - min(timing.start_time for timing in timings)


def compute_prefill_throughput(timings: Sequence[RequestTiming]) -> float:
    return sum(timing.prompt_tokens for timing in timings) / compute_elapsed_seconds(timings)


def compute_decode_throughput(timings: Sequence[RequestTiming]) -> float:
    """Return the total rate while all requests were decoding, or over the whole run if some of them were queued."""
    start_time = max(timing.event_times[0] for timing in timings)
    end_time = min(timing.event_times[-1] for timing in timings)
    if end_time - start_time < _MIN_OVERLAP_FRACTION * (elapsed_seconds := compute_elapsed_seconds(timings)):
        return sum(timing.output_tokens for timing in timings) / elapsed_seconds
    # An event may have several tokens, because the engine withholds an incomplete character.
    token_count = sum(
        (timing.output_tokens - 1)
        * sum(start_time < event_time <= end_time for event_time in timing.event_times)
        / (len(timing.event_times) - 1)
        for timing in timings
    )
    return token_count / (end_time - start_time)
