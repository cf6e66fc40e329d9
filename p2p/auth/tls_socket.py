"""A TLS socket that is isolated from the errors of other connections.

When a system call fails under OpenSSL, Python leaves the error in OpenSSL's per-thread error queue. Every TLS socket in
that thread then raises the same error instead of SSLWantReadError or SSLWantWriteError, so one lost node would break
every other stream. See https://github.com/python/cpython/issues/148594.
"""

import contextlib
import ssl
from collections.abc import Callable
from typing import Any

_SCRATCH_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clear_error_queue() -> None:
    """Clear OpenSSL's error queue. Python has no API for this, but clears it when it rejects a cipher list."""
    with contextlib.suppress(ssl.SSLError):
        _SCRATCH_CONTEXT.set_ciphers("no such cipher")


def _retry_on_stale_error(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` to retry once after an OSError, which may be a stale one from another socket or library."""

    def wrapper(self: ssl.SSLSocket, *arguments: Any, is_first_try: bool = True) -> Any:
        try:
            return method(self, *arguments)
        except ssl.SSLError:
            raise
        except OSError:
            _clear_error_queue()
            if not is_first_try:
                raise
        return wrapper(self, *arguments, is_first_try=False)

    return wrapper


class TlsSocket(ssl.SSLSocket):
    do_handshake = _retry_on_stale_error(ssl.SSLSocket.do_handshake)
    read = _retry_on_stale_error(ssl.SSLSocket.read)  # `recv` and `recv_into` call this
    send = _retry_on_stale_error(ssl.SSLSocket.send)
