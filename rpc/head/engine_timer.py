"""Divides an engine's time into its own work and its waits for shards. llama-server reports neither."""

import threading

from rpc.load_meter import LoadMeter


class EngineTimer:
    """An engine computes whenever it has a request and no shard blocks it. Any thread may call these methods."""

    def __init__(self, meter: LoadMeter | None = None) -> None:
        self._meter = meter or LoadMeter()
        self._lock = threading.Lock()
        self._request_count = self._wait_count = 0
        self._updated_at = self._meter.get_time()
        self._compute_seconds = self._wait_seconds = 0.0
        self.is_prefill = False
        """Whether the current step has had a prefill batch."""

    def add_requests(self, count: int) -> None:
        """Add `count`, which is 1 or -1, to the number of open requests."""
        with self._lock:
            self._advance_clock()
            if not self._request_count:  # a step must not include the idle time before its request
                self._reset_step()
            self._request_count += count
            self._update_meter()

    def add_waits(self, count: int) -> None:
        """Add `count`, which is 1 or -1, to the number of shards that block the engine."""
        with self._lock:
            self._advance_clock()
            self._wait_count += count
            self._update_meter()

    def end_step(self) -> None:
        """Record the time since the previous step's result. A step with no request is the engine's warm-up."""
        with self._lock:
            self._advance_clock()
            if self._request_count and not self.is_prefill:
                self._meter.engine_steps.append((self._compute_seconds, self._wait_seconds))
            self._reset_step()

    def _reset_step(self) -> None:
        self._compute_seconds, self._wait_seconds, self.is_prefill = 0, 0, False

    def _advance_clock(self) -> None:
        now = self._meter.get_time()
        if self._wait_count:
            self._wait_seconds += now - self._updated_at
        else:
            self._compute_seconds += now - self._updated_at
        self._updated_at = now

    def _update_meter(self) -> None:
        self._meter.set_busy(self, is_busy=self._request_count > 0 and not self._wait_count)
