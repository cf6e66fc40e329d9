"""Lets the proxy threads of several engines take turns on one connection to an RPC server."""

import threading
import time

from rpc.transport.poller import Poller

_PREFILL_PENALTY_SECONDS = 0.1
"""Prefill queues as if it had arrived this much later, so that decode goes first and cannot starve it."""


class ServerLock:
    """A lock whose waiters go on polling. Each thread identifies itself by its poller."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._holder: Poller | None = None
        self._waiters: dict[Poller, float] = {}

    def acquire(self, poller: Poller, *, is_prefill: bool) -> None:
        """Poll until the lock is granted. If this raises, the caller must still call `release`."""
        with self._mutex:
            if self._holder in (None, poller):
                self._holder = poller
                return
            self._waiters[poller] = time.monotonic() + is_prefill * _PREFILL_PENALTY_SECONDS
        while self._holder is not poller:
            poller.poll()

    def release(self, poller: Poller) -> None:
        """Give up the lock, or the wait for it."""
        with self._mutex:
            self._waiters.pop(poller, None)
            if self._holder is poller:
                self._holder = min(self._waiters, key=self._waiters.__getitem__, default=None)
                if self._holder:
                    del self._waiters[self._holder]
                    self._holder.wake()
