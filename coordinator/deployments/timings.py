"""Collects a deployment's timings in windows, each long enough that a brief disturbance cannot change a plan."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

from coordinator.planner.calibration import Measurements
from rpc.shard.step_times import StepTimes, StepTotals

_WINDOW_SECONDS = 8
_MIN_STEP_COUNT = 32
_MIN_PREFILL_TOKENS = 256  # the time of a shorter prefill is mostly overhead
_MAX_PREFILL_COUNT = 64


class TimingWindows:
    def __init__(self) -> None:
        self._lone_steps = StepTotals()
        self._prefills = deque[tuple[int, float]](maxlen=_MAX_PREFILL_COUNT)
        self._window_start: dict[str, StepTotals] = {}
        """Each shard's single-token steps when the current window began."""

    def record_decode(self, step_count: int, seconds: float) -> None:
        """Record the decode of a request that ran alone."""
        self._lone_steps.add_steps(step_count, step_count, seconds)

    def record_prefill(self, token_count: int, seconds: float) -> None:
        """Record the prefill of a request that ran alone."""
        if token_count >= _MIN_PREFILL_TOKENS:
            self._prefills.append((token_count, seconds))

    def take_measurements(self, shard_times: Mapping[str, StepTimes]) -> Measurements | None:
        """Return the results of the windows that are complete, and restart those. `shard_times` are cumulative."""
        steps = {
            node_id: times.single.subtract(self._window_start.get(node_id, StepTotals()))
            for node_id, times in shard_times.items()
        }
        step_seconds, shard_seconds, prefills = None, {}, []
        if self._lone_steps.seconds >= _WINDOW_SECONDS:
            step_seconds, self._lone_steps = self._lone_steps.mean_seconds, StepTotals()
        is_complete = step_seconds or sum(totals.seconds for totals in steps.values()) >= 2 * _WINDOW_SECONDS
        if is_complete and all(totals.count >= _MIN_STEP_COUNT for totals in steps.values()):
            shard_seconds = {node_id: totals.mean_seconds for node_id, totals in steps.items()}
            self._window_start = {node_id: times.single for node_id, times in shard_times.items()}
        if sum(seconds for _, seconds in self._prefills) >= _WINDOW_SECONDS / 2:
            prefills = list(self._prefills)
            self._prefills.clear()
        if not (step_seconds or shard_seconds or prefills):
            return None
        return Measurements(step_seconds, shard_seconds, prefills, _compute_batch_exponent(shard_times))


def _compute_batch_exponent(shard_times: Mapping[str, StepTimes]) -> float | None:
    """Return the power of a batch's size with which its time has grown, or None if there are too few steps."""
    exponents = [
        math.log(times.batched.mean_seconds / times.single.mean_seconds, times.batched.tokens / times.batched.count)
        for times in shard_times.values()
        if min(times.single.count, times.batched.count) >= _MIN_STEP_COUNT
    ]
    return min(1, max(0, statistics.median(exponents))) if exponents else None
