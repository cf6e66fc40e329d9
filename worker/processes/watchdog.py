"""Hang detection for child processes, which compares elapsed time with the expected duration of their work."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

IDLE_TIMEOUT_SECONDS = 10
BUSY_TIMEOUT_SECONDS = 30
_GPU_IDLE_TIMEOUT_SECONDS = 30
_GPU_BUSY_TIMEOUT_SECONDS = 180  # a driver compiles each kernel on the CPU, when it is first used
_SAFETY_FACTOR = 5  # allows for slow quantisations, and for other users of the device
_MIN_ACTIVE_CPU_SECONDS = 0.05  # an idle llama-server's timers use less than this in IDLE_TIMEOUT_SECONDS
_MIN_BUSY_SECONDS_PER_TICK = 0.25  # so that a child that only polls also times out


class WatchdogTimeouts(NamedTuple):
    """Seconds for which a child may make no progress, while it is idle and while it uses the CPU."""

    idle_seconds: float
    busy_seconds: float


def compute_timeouts(expected_seconds: float, *, on_gpu: bool) -> WatchdogTimeouts:
    """Return the timeouts for work that should take `expected_seconds`.

    A process uses no CPU while it waits for a GPU. Without a GPU, an idle process that has work is hung.
    """
    allowed_seconds = _SAFETY_FACTOR * expected_seconds
    if on_gpu:
        return WatchdogTimeouts(
            _GPU_IDLE_TIMEOUT_SECONDS + allowed_seconds, _GPU_BUSY_TIMEOUT_SECONDS + allowed_seconds
        )
    return WatchdogTimeouts(IDLE_TIMEOUT_SECONDS, BUSY_TIMEOUT_SECONDS + allowed_seconds)


@dataclass(frozen=True)
class PendingWork:
    """The work that a child process is currently expected to perform."""

    progress: object
    """A value that changes whenever the child completes a unit of work."""
    get_timeouts: Callable[[], WatchdogTimeouts]
    """Called only after the child has stalled for a while, because the estimate may be expensive."""


class ProcessUsage(NamedTuple):
    """A child's resource usage. `cpu_seconds` and `bytes_read` are totals since it started."""

    cpu_seconds: float
    bytes_read: int
    resident_bytes: int
    stopped: bool


class Watchdog:
    """A hang detector. It counts one-second ticks instead of reading a clock, so that system suspend is ignored."""

    def __init__(self) -> None:
        self._last_usage = ProcessUsage(0, 0, 0, stopped=False)
        self._max_resident_bytes = 0
        self._stopped_ticks = 0
        self._reset_counters(None, 0)

    def _reset_counters(self, progress: object, cpu_seconds: float) -> None:
        self._progress, self._last_active_cpu_seconds = progress, cpu_seconds
        self._ticks = self._idle_ticks = 0
        self._busy_seconds = 0.0

    def check_progress(self, work: PendingWork | None, usage: ProcessUsage) -> str | None:
        """Advance by one tick, and return a description of the problem if the child is hung."""
        previous, self._last_usage = self._last_usage, usage
        self._stopped_ticks = self._stopped_ticks + 1 if usage.stopped else 0
        if self._stopped_ticks >= IDLE_TIMEOUT_SECONDS:
            return f"made no progress for {self._stopped_ticks} s"
        # Paging in weights counts as progress, because a slow disk or a network share can take arbitrarily long.
        is_paging = usage.bytes_read != previous.bytes_read or usage.resident_bytes > self._max_resident_bytes
        self._max_resident_bytes = max(self._max_resident_bytes, usage.resident_bytes)
        if work is None or is_paging or work.progress != self._progress:
            self._reset_counters(work and work.progress, usage.cpu_seconds)
            return None
        self._ticks += 1
        # On a busy machine a child gets less than one second of CPU time per tick.
        self._busy_seconds += min(1, max(_MIN_BUSY_SECONDS_PER_TICK, usage.cpu_seconds - previous.cpu_seconds))
        self._idle_ticks += 1
        if abs(usage.cpu_seconds - self._last_active_cpu_seconds) >= _MIN_ACTIVE_CPU_SECONDS:
            self._idle_ticks, self._last_active_cpu_seconds = 0, usage.cpu_seconds
        timeouts = work.get_timeouts() if self._ticks >= IDLE_TIMEOUT_SECONDS else WatchdogTimeouts(math.inf, math.inf)
        if self._idle_ticks >= timeouts.idle_seconds or (
            self._busy_seconds >= timeouts.busy_seconds and self._idle_ticks < IDLE_TIMEOUT_SECONDS
        ):
            return f"made no progress for {self._ticks} s"
        return None
