"""The state that the threads of one head proxy share: outstanding placeholders and unacknowledged batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rpc.protocol.wire import RpcError
from rpc.transport.poller import Poller

PLACEHOLDER_TIMEOUT_SECONDS = 5


@dataclass(slots=True)
class ShardActivity:
    """The progress of one shard's thread. Only that thread writes it, so it needs no lock."""

    blocked_until: float = 0
    """The monotonic time at which the thread last stopped blocking the engine, or infinity while it does."""
    packet_count: int = 0


class PipelineState:
    """Per-shard counters, which wake the pollers of waiting threads when they decrease. Shards are given by index."""

    def __init__(self, shard_count: int) -> None:
        self.activities = [ShardActivity() for _ in range(shard_count)]
        self._lock = threading.Lock()
        self._placeholders = [deque[int]() for _ in range(shard_count)]
        """The sizes of the activations that were sent to each shard, and that the engine has not yet set there."""
        self._unacked_counts = [0] * shard_count
        self._waiting_pollers: set[Poller] = set()

    def add_placeholder(self, index: int, size: int) -> None:
        with self._lock:
            self._placeholders[index].append(size)

    def pop_placeholder(self, index: int) -> int | None:
        """Remove the oldest placeholder for shard `index` and return its size, or return None if there is none."""
        with self._lock:
            while self._waiting_pollers:
                self._waiting_pollers.pop().wake()
            return self._placeholders[index].popleft() if self._placeholders[index] else None

    def wait_for_placeholders(self, poller: Poller) -> None:
        """Poll until no placeholder is outstanding, or raise RpcError after PLACEHOLDER_TIMEOUT_SECONDS.

        The engine cannot pass a placeholder on while it is blocked on a shard, so each such wait restarts the timeout.
        """
        start_time = None
        while any(self._placeholders):
            now = time.monotonic()
            start_time = min(now, max(start_time or now, *(activity.blocked_until for activity in self.activities)))
            if (timeout_seconds := start_time + PLACEHOLDER_TIMEOUT_SECONDS - now) <= 0:
                raise RpcError("the engine kept a tensor that was passed between shards. Start with --no-forwarding")
            self._poll_if(poller, lambda: any(self._placeholders), math.ceil(1000 * timeout_seconds))

    def add_unacked_batch(self, index: int) -> None:
        with self._lock:
            self._unacked_counts[index] += 1

    def record_ack(self, index: int) -> None:
        with self._lock:
            while self._waiting_pollers:
                self._waiting_pollers.pop().wake()
            self._unacked_counts[index] -= 1

    def wait_for_acks(self, poller: Poller, indices: slice, max_unacked: int) -> None:
        """Poll until none of the shards at `indices` has more than `max_unacked` unacknowledged batches."""
        while self._poll_if(poller, lambda: max(self._unacked_counts[indices]) > max_unacked):
            pass

    def _poll_if(self, poller: Poller, condition: Callable[[], bool], timeout_milliseconds: int | None = None) -> bool:
        """Poll once if `condition` holds, and return whether it did.

        The check and the registration are atomic, so no wakeup is lost. Each registration is woken at most once, so
        `Poller.wake` cannot fill its socket and block while the lock is held.
        """
        with self._lock:
            if not condition():
                return False
            self._waiting_pollers.add(poller)
        try:
            poller.poll(timeout_milliseconds)
        finally:
            with self._lock:
                self._waiting_pollers.discard(poller)
        return True
