"""A low-overhead trio stream for the sockets on the per-token path.

Trio's own streams yield to the scheduler several times per call, most of all with TLS. Between tokens the CPU caches
are cold, so those yields cost a node about a millisecond per token. This stream yields once per read, and never for a
write that the kernel accepts immediately. Every operation still checks for cancellation first, which needs no yield.
"""

import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Self

import trio

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
TLS_RECORD_BYTES = 1 << 14
_DEFAULT_READ_BYTES = 1 << 16


class FastSocketStream(trio.abc.Stream):
    """A trio stream over a non-blocking plain or TLS socket. One task may send while another receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.socket = sock
        self._may_be_tls = isinstance(sock, ssl.SSLSocket)
        self._get_pending_bytes: Callable[[], int] | None = sock.pending if isinstance(sock, ssl.SSLSocket) else None

    @classmethod
    def from_trio_stream(
        cls, stream: trio.SocketStream, wrap_socket: Callable[[socket.socket], socket.socket] | None = None
    ) -> Self:
        """Take ownership of the socket of `stream`, and apply `wrap_socket` to it if given."""
        sock = socket.socket(fileno=stream.socket.detach())
        sock.setblocking(False)
        return cls(wrap_socket(sock) if wrap_socket else sock)

    async def do_handshake(self) -> None:
        assert isinstance(self.socket, ssl.SSLSocket)
        await trio.lowlevel.checkpoint_if_cancelled()
        while True:
            try:
                return self.socket.do_handshake()
            except ssl.SSLWantReadError:
                await trio.lowlevel.wait_readable(self.socket)
            except ssl.SSLWantWriteError:
                await trio.lowlevel.wait_writable(self.socket)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        while True:
            if not (self._get_pending_bytes and self._get_pending_bytes()):
                await trio.lowlevel.wait_readable(self._get_descriptor())
            if (data := self._read_available(max_bytes)) is not None:
                return data

    def _read_available(self, max_bytes: int | None) -> bytes | None:
        """Return the available input, or None if the read would block. TLS gives one record per `recv`."""
        size, chunks = max_bytes or _DEFAULT_READ_BYTES, []
        try:
            data = self.socket.recv(size)
            if len(data) != TLS_RECORD_BYTES or not self._may_be_tls:
                return data
            chunks.append(data)
            while len(chunks[-1]) == TLS_RECORD_BYTES and (size := size - TLS_RECORD_BYTES):
                chunks.append(self.socket.recv(size))
        except WOULD_BLOCK:
            pass
        except OSError as error:
            if not chunks:
                raise trio.BrokenResourceError("the connection closed") from error
        return b"".join(chunks) if chunks else None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self.socket.send(unsent) :]
            except WOULD_BLOCK:
                await self.wait_send_all_might_not_block()
            except OSError as error:
                raise trio.BrokenResourceError("the connection closed") from error

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.wait_writable(self._get_descriptor())

    async def aclose(self) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            trio.lowlevel.notify_closing(self._get_descriptor())
            self.socket.close()
        await trio.lowlevel.checkpoint()

    def _get_descriptor(self) -> int:
        if (descriptor := self.socket.fileno()) < 0:
            raise trio.ClosedResourceError("the connection closed")
        return descriptor
