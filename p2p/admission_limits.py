"""Resource limits for a connection that has been accepted but not yet admitted."""

import math

import trio

MAX_UNADMITTED = 128
ADMISSION_TIMEOUT_SECONDS = 10
MAX_UNADMITTED_BYTES = 32 << 10
MAX_UNADMITTED_STREAMS = 8
MAX_POOL_STREAMS = 256


class UnadmittedPool:
    """The unadmitted connections of one port. A full pool evicts the oldest, so idle peers cannot block new ones."""

    def __init__(self, max_connections: int = MAX_UNADMITTED, max_bytes: int = MAX_UNADMITTED_BYTES) -> None:
        self._max_connections = max_connections
        self._max_bytes = max_bytes
        self._quotas: dict[ConnectionQuota, int] = {}
        """Each connection's stream count, oldest first."""

    def add_connection(self) -> ConnectionQuota:
        """Return a new connection's quota. The caller must close the quota when the connection ends."""
        if len(self._quotas) >= self._max_connections:
            self._evict_oldest()
        quota = ConnectionQuota(self, self._max_bytes)
        self._quotas[quota] = 0
        return quota

    def set_stream_count(self, quota: ConnectionQuota, stream_count: int) -> None:
        """Record a connection's stream count. The pool's total is limited, because streams use most of the memory."""
        if quota in self._quotas:
            self._quotas[quota] = stream_count
            while sum(self._quotas.values()) > MAX_POOL_STREAMS:
                self._evict_oldest()

    def _evict_oldest(self) -> None:
        next(iter(self._quotas)).close()

    def remove_connection(self, quota: ConnectionQuota) -> None:
        self._quotas.pop(quota, None)


class ConnectionQuota:
    """The limits of one connection. The owner waits in `scope`, and closes the connection on cancellation."""

    def __init__(self, pool: UnadmittedPool, max_bytes: int) -> None:
        self._pool = pool
        self._remaining_bytes = max_bytes
        self.is_admitted = False
        self.scope = trio.CancelScope(deadline=trio.current_time() + ADMISSION_TIMEOUT_SECONDS)

    def check_read(self, byte_count: int) -> bool:
        """Return whether `byte_count` more bytes may be received. If not, the connection is closed."""
        return self._enforce_limit(byte_count <= self._remaining_bytes)

    def record_read(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count

    def check_streams(self, stream_count: int) -> bool:
        """Return whether the peer may have opened `stream_count` streams in total. If not, the connection is closed."""
        is_allowed = self._enforce_limit(stream_count <= MAX_UNADMITTED_STREAMS)
        self._pool.set_stream_count(self, stream_count)
        return is_allowed

    def _enforce_limit(self, is_within_limit: bool) -> bool:
        if is_within_limit or self.is_admitted:
            return True
        self.close()
        return False

    def admit(self) -> None:
        """Remove all limits from the connection."""
        self.is_admitted = True
        self.scope.deadline = math.inf
        self._pool.remove_connection(self)

    def close(self) -> None:
        self.scope.cancel()
        self._pool.remove_connection(self)
