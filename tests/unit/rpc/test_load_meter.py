"""A node's busy time and step times, on a mock clock."""

import pytest

from rpc.head.engine_timer import EngineTimer
from rpc.load_meter import BUSY_WINDOW_SECONDS, STEP_WINDOW_COUNT, DecodeTime, LoadMeter


class FakeClock:
    now = 0.0

    def get_time(self):
        return self.now


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def meter(clock):
    return LoadMeter(clock.get_time)


def run_steps(clock, timer, count, compute_seconds, wait_seconds, *, is_prefill=False):
    for _ in range(count):
        timer.is_prefill = is_prefill
        clock.now += compute_seconds
        timer.add_waits(1)
        clock.now += wait_seconds
        timer.add_waits(-1)
        timer.end_step()


def test_overlapping_work_counts_once(clock, meter):
    for owner, is_busy in (("engine", True), ("shard", True), ("engine", False), ("shard", False)):
        meter.set_busy(owner, is_busy=is_busy)
        clock.now += 1
    assert meter.build_report().busy_seconds == 3


def test_busy_fraction_covers_only_the_window(clock, meter):
    meter.set_busy("shard", is_busy=True)
    fractions = []
    for second in range(1, 3 * BUSY_WINDOW_SECONDS + 1):
        clock.now = second
        meter.set_busy("shard", is_busy=second < 2 * BUSY_WINDOW_SECONDS)
        fractions.append(meter.build_report().busy_fraction)
    assert fractions[BUSY_WINDOW_SECONDS // 2 - 1 :: BUSY_WINDOW_SECONDS // 2] == [0.5, 1, 1, 1, 0.5, 0]


def test_engine_is_idle_while_it_waits(clock, meter):
    timer = EngineTimer(meter)
    clock.now += 100
    timer.add_requests(1)
    run_steps(clock, timer, 20, 1, 3)
    timer.add_requests(-1)
    clock.now += 100
    report = meter.build_report()
    assert (report.busy_seconds, report.engine) == (20, DecodeTime(1, 3))


def test_warmup_and_prefill_are_not_decode_steps(clock, meter):
    timer = EngineTimer(meter)
    run_steps(clock, timer, 20, 1, 1)
    timer.add_requests(1)
    run_steps(clock, timer, 20, 1, 1, is_prefill=True)
    assert meter.build_report().engine is None


def test_step_time_follows_a_change_and_ignores_outliers(clock, meter):
    timer = EngineTimer(meter)
    timer.add_requests(1)
    run_steps(clock, timer, 1000, 1, 1)
    run_steps(clock, timer, STEP_WINDOW_COUNT - 1, 5, 1)
    run_steps(clock, timer, 1, 500, 500)
    assert meter.build_report().engine == DecodeTime(5, 1)
