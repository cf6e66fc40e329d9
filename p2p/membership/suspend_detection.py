"""Detection of a system suspend or a frozen process, so that the gap is not treated as a failure of the peers."""

import logging
import time

from p2p.membership.member import UNRESPONSIVE_TIMEOUT_SECONDS

log = logging.getLogger(__name__)

# These include suspends, on Linux and macOS respectively.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_GRACE_SECONDS = 30
_MIN_SUSPEND_FOR_GRACE_SECONDS = 5  # overload can cause shorter pauses, and no peer times out that soon
_LONG_SUSPEND_SECONDS = 30
_NETWORK_RECOVERY_SECONDS = 8


class SuspendDetector:
    def __init__(self) -> None:
        self._checked_at = self._resumed_at = time.clock_gettime(_CLOCK)
        self._duration_seconds = 0.0

    def detect_suspend(self) -> float:
        """Check for a suspend, and return the seconds since the last resume. Call this several times a second."""
        now = time.clock_gettime(_CLOCK)
        if now - self._checked_at > UNRESPONSIVE_TIMEOUT_SECONDS:
            self._duration_seconds, self._resumed_at = now - self._checked_at, now
            log.warning(
                "This node was asleep or frozen for %.0f s, and its peers could not reach it.", self._duration_seconds
            )
        self._checked_at = now
        return now - self._resumed_at

    @property
    def duration_seconds(self) -> float:
        """The duration of the last suspend."""
        return self._duration_seconds

    def get_remaining_grace(self) -> float:
        """Return the seconds for which a peer's absence is still attributed to this node's last suspend, or 0."""
        seconds_awake = self.detect_suspend()
        return max(0, _GRACE_SECONDS - seconds_awake) if self._duration_seconds >= _MIN_SUSPEND_FOR_GRACE_SECONDS else 0

    @property
    def is_resuming(self) -> bool:
        """Whether a long suspend has just ended, so that the local network may still be down."""
        return self.detect_suspend() < _NETWORK_RECOVERY_SECONDS and self._duration_seconds > _LONG_SUSPEND_SECONDS
