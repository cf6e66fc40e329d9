"""The exceptions that indicate a network failure rather than a bug."""

import errno

import trio

from p2p.errors import ClosedError, P2pError, get_primary_error

STREAM_ERRORS = (ClosedError, trio.BrokenResourceError, trio.ClosedResourceError)
"""The exceptions that a closed or broken stream or channel raises."""

NETWORK_ERRORS = (P2pError, OSError, trio.TooSlowError, *STREAM_ERRORS)


def describe_network_error(error: BaseException) -> str:
    error = get_primary_error(error)
    if isinstance(error, trio.TooSlowError):
        return "no answer"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk that holds {error.filename or 'its temporary files'} is full"
    return str(error) or "the connection closed"
