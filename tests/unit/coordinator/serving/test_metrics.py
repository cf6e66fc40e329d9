"""Tokens are counted in each API's responses, with or without the engine's timings."""

from types import SimpleNamespace

import pytest

from coordinator.callers import Caller
from coordinator.management.cluster_responses import ActivitySample
from coordinator.serving import activity_history, metrics

CACHED_TOKENS, PREFILL_TOKENS, OUTPUT_TOKENS = 100, 30, 21
TIMINGS = {"prompt_n": PREFILL_TOKENS, "predicted_n": OUTPUT_TOKENS, "predicted_ms": 2000, "predicted_per_second": 10}
ANTHROPIC = {"cache_read_input_tokens": CACHED_TOKENS, "input_tokens": PREFILL_TOKENS}
OPENAI = {
    "input_tokens": CACHED_TOKENS + PREFILL_TOKENS,
    "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
    "output_tokens": OUTPUT_TOKENS,
}
RESPONSES = {
    "chat": ([{"choices": []}, {"choices": [], "timings": TIMINGS}], 10),
    "messages, streamed": (
        [
            {"type": "message_start", "message": {"usage": ANTHROPIC | {"output_tokens": 0}}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": OUTPUT_TOKENS}},
            {"type": "message_stop"},
        ],
        10,
    ),
    "messages, non-streamed": ([{"type": "message", "usage": ANTHROPIC | {"output_tokens": OUTPUT_TOKENS}}], None),
    "responses, streamed": ([{"type": "response.completed", "response": {"usage": OPENAI}, "timings": TIMINGS}], 10),
    "responses, non-streamed": ([{"object": "response", "output": [], "usage": OPENAI}], None),
}


@pytest.mark.parametrize("protocol", RESPONSES)
async def test_token_counts_per_protocol(monkeypatch, protocol):
    (events, rate), now = RESPONSES[protocol], 0
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: now))
    collector = metrics.Metrics()
    with collector.track_request("m", Caller("local")) as sample:
        sample.deployment = SimpleNamespace(tokens_per_second=None)
        for event in events:
            now += 2
            sample.observe_response(event)
    token_counts = {
        series.labels["kind"]: series.value
        for series in collector.prometheus.tokens.collect()[0].samples
        if "total" in series.name
    }
    assert token_counts == {"prompt": PREFILL_TOKENS, "completion": OUTPUT_TOKENS}
    assert sample.deployment.tokens_per_second == collector.history.latest_decode_rate == rate
    assert collector.history.first_token_latencies == (
        [] if "non-streamed" in protocol else [0] if "timings" in events[0] else [2]
    )


def test_unstreamed_tokens_fill_history(monkeypatch):
    now = 0
    monkeypatch.setattr(activity_history, "time", SimpleNamespace(monotonic=lambda: now))
    history = activity_history.ActivityHistory()
    history.samples.extend(ActivitySample(0, None, 0) for _ in range(4))
    now = 0.5
    history.distribute_tokens(token_count=300, decode_seconds=3)
    assert [sample.tokens_per_second for sample in history.samples] == [0, 50, 100, 100]
    assert history.token_count == 50
