"""The requests that are running on a deployment's engines, so that a failure can end them with its cause."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import trio

from coordinator.errors import ApiError


class RequestTracker:
    def __init__(self) -> None:
        self.rejection_error: ApiError | None = None
        """The error with which new requests fail at once."""
        self._requests: dict[trio.CancelScope, tuple[int, ApiError | None]] = {}
        """The engine of each running request, and the error with which it has been cancelled."""

    def count_by_engine(self) -> Counter[int]:
        return Counter(engine for engine, _ in self._requests.values())

    def cancel_requests(self, error: ApiError, engine: int | None = None) -> None:
        """Fail the requests to `engine`, or all present and future requests if that is None."""
        if engine is None:
            self.rejection_error = error
        for scope, (request_engine, previous_error) in self._requests.items():
            if engine in (None, request_engine):
                self._requests[scope] = request_engine, previous_error or error
                scope.cancel()

    @contextlib.contextmanager
    def track_request(self, engine: int) -> Iterator[None]:
        """Run the block as a request to `engine`. If that is cancelled, raise the error that it was given."""
        if self.rejection_error:
            raise self.rejection_error
        with trio.CancelScope() as scope:
            self._requests[scope] = engine, None
            try:
                yield
            finally:
                _, error = self._requests.pop(scope)
        if error and scope.cancelled_caught:
            raise error
