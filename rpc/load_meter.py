"""Measures one deployment's load on one node: its busy time, and the duration of its latest decode steps."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

import msgspec

BUSY_WINDOW_SECONDS = 10
STEP_WINDOW_COUNT = 64
"""The window counts steps instead of seconds, so that all nodes of a deployment report the same steps."""
_MIN_STEP_COUNT = 12
_OUTLIER_COUNT = 4  # a warm-up, a short prefill or a new connection makes single steps far slower than the rest


class DecodeTime(msgspec.Struct, frozen=True, array_like=True):
    """The mean seconds of the latest decode steps."""

    compute_seconds: float
    wait_seconds: float
    """An engine's wait for its shards, or a shard's wait for the steps of other engines."""


class LoadReport(msgspec.Struct, frozen=True, array_like=True):
    busy_seconds: float = 0
    """The total time in which an engine or the shard has computed."""
    busy_fraction: float = 0
    """The part of the last `BUSY_WINDOW_SECONDS` that counted towards `busy_seconds`."""
    engine: DecodeTime | None = None
    shard: DecodeTime | None = None


def _compute_trimmed_mean(values: Iterable[float]) -> float:
    return statistics.fmean(sorted(values)[:-_OUTLIER_COUNT])


class LoadMeter:
    """Any thread may record. A step costs only an append, and `build_report` does the arithmetic."""

    def __init__(self, get_time: Callable[[], float] = time.perf_counter) -> None:
        self.get_time = get_time
        self.engine_steps = deque[tuple[float, float]](maxlen=STEP_WINDOW_COUNT)
        self.shard_steps = deque[tuple[float, float]](maxlen=STEP_WINDOW_COUNT)
        """The fields of `DecodeTime` for each step."""
        self._lock = threading.Lock()
        self._busy_owners: set[object] = set()
        self._busy_seconds, self._updated_at = 0.0, get_time()
        self._samples = deque([(self._updated_at, 0.0)])
        """The time and `_busy_seconds` of each report in the window."""

    def set_busy(self, owner: object, *, is_busy: bool) -> None:
        """Record whether `owner`, an engine or a shard proxy, is computing. Overlapping intervals count once."""
        if is_busy != (owner in self._busy_owners):
            with self._lock:
                self._advance_clock()
                (self._busy_owners.add if is_busy else self._busy_owners.discard)(owner)

    def _advance_clock(self) -> None:
        now = self.get_time()
        if self._busy_owners:
            self._busy_seconds += now - self._updated_at
        self._updated_at = now

    def build_report(self) -> LoadReport:
        """Return the current figures. Call this from one thread, several times in each `BUSY_WINDOW_SECONDS`."""
        with self._lock:
            self._advance_clock()
            now, busy_seconds = self._updated_at, self._busy_seconds
        self._samples.append((now, busy_seconds))
        while self._samples[1][0] <= now - BUSY_WINDOW_SECONDS:
            self._samples.popleft()
        start_time, start_seconds = self._samples[0]
        busy_fraction = (busy_seconds - start_seconds) / max(now - start_time, BUSY_WINDOW_SECONDS)
        engine = shard = None
        if len(steps := self.engine_steps.copy()) >= _MIN_STEP_COUNT:
            engine = DecodeTime(*map(_compute_trimmed_mean, zip(*steps, strict=True)))
        if len(steps := self.shard_steps.copy()) >= _MIN_STEP_COUNT:
            compute_times, wait_times = zip(*steps, strict=True)
            # Waits for another engine's prefill are rare and long. If trimmed, they would count as network time.
            shard = DecodeTime(_compute_trimmed_mean(compute_times), statistics.fmean(wait_times))
        return LoadReport(busy_seconds, busy_fraction, engine, shard)
