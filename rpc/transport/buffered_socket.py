"""A non-blocking, buffered socket for use in a proxy's thread."""

import socket
import ssl
from collections import deque
from collections.abc import Callable
from select import POLLIN, POLLOUT
from typing import Protocol, runtime_checkable

from rpc.protocol.wire import U64, ConnectionClosedError, parse_length_prefix
from rpc.transport.poller import Poller

BytesLike = bytes | bytearray | memoryview
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TLS_RECORD_BYTES = 1 << 14
_MAX_RECEIVE_BYTES = 1 << 20
_MIN_UNBUFFERED_BYTES = 1 << 16


@runtime_checkable
class MigratableSocket(Protocol):
    """A socket whose connection another thread may replace. Its descriptor keeps its number."""

    wakeup_descriptor: int
    """A descriptor that becomes readable at each migration, which a `poll` in progress would otherwise miss."""

    def consume_wakeup(self) -> bytearray:
        """Reset `wakeup_descriptor`, and return the input that earlier connections left."""


class BufferedSocket:
    """A socket that receives during every wait of its poller, so two peers that both send cannot deadlock.

    The underlying socket may use TLS. This object needs exclusive use of it, but does not close it.
    """

    def __init__(self, sock: socket.socket, poller: Poller, read_ahead_bytes: int = 0) -> None:
        """Buffer up to `read_ahead_bytes` of input in advance. Further input is received only when a read needs it."""
        sock.setblocking(False)
        self.socket = sock
        self.buffer = bytearray()
        self.is_closed = False
        self.on_receive: Callable[[], None] | None = None
        """A callback for when bytes have arrived or the connection has closed."""
        self._poller = poller
        self._read_ahead_bytes = read_ahead_bytes
        self._required_bytes = self._write_events = 0
        self._events = -1
        self._outgoing: deque[BytesLike] = deque()
        self._destination: memoryview | None = None
        """The unfilled rest of an unbuffered read."""
        self._migratable = sock if isinstance(sock, MigratableSocket) else None
        may_be_tls = isinstance(sock, ssl.SSLSocket | MigratableSocket)
        self._scratch = memoryview(bytearray(_TLS_RECORD_BYTES if may_be_tls else _MAX_RECEIVE_BYTES // 4))
        if self._migratable:
            poller.register_handler(self._migratable.wakeup_descriptor, POLLIN, self._handle_migration)
            self.buffer += self._migratable.consume_wakeup()
        if may_be_tls:  # an earlier reader may have left part of a TLS record, which `poll` does not report
            self._receive_available()
        self._update_poll_events()

    def set_read_ahead(self, size: int) -> None:
        self._read_ahead_bytes = size
        self._update_poll_events()

    def read(self, size: int) -> bytearray:
        self.fill_buffer(size)
        data = self.buffer[:size]
        del self.buffer[:size]
        self._update_poll_events()
        return data

    def read_prefixed(self) -> bytearray:
        """Wait for a length-prefixed body, and return it. The socket must use neither TLS nor migration."""
        self.fill_buffer(U64.size)
        size = parse_length_prefix(self.buffer, 0)
        del self.buffer[: U64.size]
        return self._read_unbuffered(size) if size - len(self.buffer) > _MIN_UNBUFFERED_BYTES else self.read(size)

    def _read_unbuffered(self, size: int) -> bytearray:
        """Receive into the result itself, which saves a large body two copies."""
        data, buffered_bytes = bytearray(size), len(self.buffer)
        data[:buffered_bytes] = self.buffer
        self.buffer.clear()
        self._destination, self._required_bytes = memoryview(data)[buffered_bytes:], 1
        self._update_poll_events()
        while self._destination and not self.is_closed:
            self._poller.poll()
        if self._destination:
            raise ConnectionClosedError("the connection closed")
        self._destination, self._required_bytes = None, 0
        self._update_poll_events()
        return data

    def pop_prefixed(self, offset: int = 0) -> bytes | None:
        """Consume and return the length-prefixed body at `offset`, or return None if it is incomplete."""
        start = offset + U64.size
        if len(self.buffer) < start or len(self.buffer) < (end := start + parse_length_prefix(self.buffer, offset)):
            return None
        data = bytes(self.buffer[start:end])
        del self.buffer[:end]
        return data

    def fill_buffer(self, size: int) -> None:
        """Wait until the buffer holds at least `size` bytes."""
        if len(self.buffer) < size:
            self._required_bytes = size
            self._update_poll_events()
            while len(self.buffer) < size:
                if self.is_closed:
                    raise ConnectionClosedError("the connection closed")
                self._wait_for_data(size - len(self.buffer))
            self._required_bytes = 0

    def send(self, data: BytesLike) -> None:
        while True:
            try:
                if (sent := self.socket.send(data)) == len(data):
                    return
                data = memoryview(data)[sent:]
            except WOULD_BLOCK:
                if self.is_closed:
                    raise ConnectionClosedError("the connection closed") from None
                self._write_events = POLLOUT
                self._update_poll_events()
                self._poller.poll()
                self._write_events = 0
                self._update_poll_events()
            except OSError as error:
                raise ConnectionClosedError("the connection closed") from error

    def send_later(self, data: BytesLike) -> None:
        """Send `data` during the poller's later waits. A short one starts now. Do not mix this with `send`."""
        self._outgoing.append(data)
        if len(data) < _MIN_UNBUFFERED_BYTES:
            self._send_outgoing()
        else:  # encrypting it would delay the caller's next batch
            self._write_events = POLLOUT
            self._update_poll_events()
        if self.is_closed:
            raise ConnectionClosedError("the connection closed")

    def _send_outgoing(self) -> None:
        outgoing = self._outgoing
        try:
            while outgoing:
                if (sent := self.socket.send(outgoing[0])) == len(outgoing[0]):
                    outgoing.popleft()
                else:
                    outgoing[0] = memoryview(outgoing[0])[sent:]
        except WOULD_BLOCK:
            pass
        except OSError:
            self.is_closed = True
        if outgoing or self._write_events:
            self._write_events = POLLOUT if outgoing else 0
            self._update_poll_events()

    def _wait_for_data(self, _missing_bytes: int) -> None:
        self._poller.poll()

    def _update_poll_events(self) -> None:
        buffered_bytes = len(self.buffer)
        should_read = buffered_bytes < self._read_ahead_bytes or buffered_bytes < self._required_bytes
        events = (POLLIN if should_read else 0) | self._write_events
        if self.is_closed:
            self._poller.unregister_handler(self.socket.fileno())
        elif events != self._events:
            self._events = events
            self._poller.register_handler(self.socket.fileno(), events, self._handle_events)

    def _handle_events(self, events: int) -> None:
        if self._outgoing:
            self._send_outgoing()
        if events != POLLOUT:
            self._receive_available()
            if self.on_receive:
                self.on_receive()
            self._update_poll_events()

    def _handle_migration(self, _events: int) -> None:
        assert self._migratable is not None
        self.buffer += self._migratable.consume_wakeup()
        self._handle_events(POLLIN)

    def _receive_available(self) -> None:
        scratch, remaining_bytes = self._scratch, _MAX_RECEIVE_BYTES
        try:
            while self._destination:
                if not (size := self.socket.recv_into(self._destination)):
                    raise ConnectionResetError
                self._destination = self._destination[size:]
                if not self._destination:
                    return
            while size := self.socket.recv_into(scratch):
                self.buffer += scratch[:size]
                if size < len(scratch) or (remaining_bytes := remaining_bytes - size) <= 0:
                    return
        except WOULD_BLOCK:
            return
        except OSError:
            pass
        self.is_closed = True
