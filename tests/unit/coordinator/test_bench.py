"""How `bench` sizes its requests, computes rates and names the prefill's bottleneck."""

from types import SimpleNamespace

import pytest

from coordinator.cli import bench_requests
from coordinator.cli.bench import RequestSizer, find_prefill_bottleneck
from coordinator.cli.bench_requests import RequestTiming

SIZER = RequestSizer(context_size=32768, slot_count=4, seconds=10)


def test_requests_take_the_target_duration():
    assert SIZER.get_prompt_tokens(4, 200) == 500
    assert SIZER.get_output_tokens(1, 1, 20, 16) == 200


@pytest.mark.parametrize("concurrency", [1, 4, 16])
def test_requests_fit_the_kv_cache(concurrency):
    sizer = RequestSizer(context_size=512, slot_count=4, seconds=10)
    token_count = max(sizer.get_prompt_tokens(concurrency, 1e6), sizer.get_output_tokens(concurrency, 1, 1e6, 64))
    assert token_count < 512 and concurrency * token_count < 4 * 512


def test_slow_model_skips_high_concurrency():
    assert [SIZER.is_too_slow(concurrency, 20, 3) for concurrency in (4, 16)] == [False, True]
    assert not SIZER.is_too_slow(16, 100, 10)


def test_prompts_share_no_prefix():
    assert len({bench_requests.generate_prompt(100)[:12] for _ in range(16)}) == 16


def test_cached_tokens_do_not_count():
    timings = {"cache_n": 900, "prompt_n": 100, "predicted_n": 1, "predicted_ms": 0}
    client = SimpleNamespace(stream_text_completion=lambda *_, **__: [{"timings": timings}])
    assert bench_requests.send_request(client, "m", "text", 1, []).prompt_tokens == 100


@pytest.mark.parametrize(("second_start", "expected"), [(2, 2), (11, 22 / 21)], ids=["concurrent", "queued"])
def test_decode_throughput(second_start, expected):
    timings = [RequestTiming(0, range(start, start + 11), 1, 11, 10) for start in (0, second_start)]
    assert bench_requests.compute_decode_throughput(timings) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("busy_fractions", "split_mode", "expected"),
    [
        ({"a": 0.3, "b": 0.6}, "layer", "b"),
        ({"a": 0.1, "b": 0.2}, "layer", "network"),
        ({"a": 0.4, "b": 0.45}, "tensor", "network"),
        ({"a": 0.1}, "layer", "a"),
    ],
)
def test_prefill_bottleneck(busy_fractions, split_mode, expected):
    assert find_prefill_bottleneck(busy_fractions, split_mode) == expected
