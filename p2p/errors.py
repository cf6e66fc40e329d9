"""The exceptions of the peer-to-peer layer, and helpers for exception groups."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class P2pError(Exception):
    """The base class of peer-to-peer errors. The message is suitable for users."""


class RefusedError(P2pError):
    """One end of the admission handshake refused the other."""


class DuplicateCoordinatorError(P2pError):
    """A worker and a coordinator share a token, but the worker belongs to another coordinator."""


class UnreachableError(P2pError):
    """No stream to the peer `peer_id` can be opened or kept alive."""

    def __init__(self, message: str, peer_id: str) -> None:
        super().__init__(message)
        self.peer_id = peer_id


class ClosedError(P2pError):
    """The remote end closed the connection."""


def _flatten_group(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _flatten_group(member)]
    return [error]


def _is_defect(error: BaseException) -> bool:
    """Return whether `error` indicates a bug. Expected failures are `OSError`s, or have classes of their own."""
    return isinstance(error, Exception) and type(error).__module__ == "builtins" and not isinstance(error, OSError)


def get_primary_error(error: BaseException) -> BaseException:
    """Return the exception to report for a group: its earliest defect, or else its earliest failure, the root cause."""
    leaves = _flatten_group(error)
    return next(filter(_is_defect, leaves), leaves[0])


@contextmanager
def unwrap_exception_group() -> Iterator[None]:
    """Raise the earliest failure of the nurseries in the block as itself, with the others logged and added as notes.

    A group that has a defect beside other exceptions propagates whole, so a handler of an expected failure cannot
    swallow the defect.
    """
    try:
        yield
    except ExceptionGroup as group:
        leaves = _flatten_group(group)
        root_cause = leaves[0]
        other_errors = [leaf for leaf in leaves if leaf is not root_cause]
        if other_errors and any(map(_is_defect, leaves)):
            raise
        for error in other_errors:
            log.debug("%r was raised concurrently with %r", error, root_cause)
            root_cause.add_note(f"Concurrent failure: {error!r}")
        raise root_cause from root_cause.__cause__
