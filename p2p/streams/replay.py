"""A non-blocking socket whose underlying connection, its transport, can be replaced without data loss.

Data is neither framed nor acknowledged, so a token costs little more than a lock over a plain socket. Each end counts
the bytes that it has received, and retains those that it has sent until the peer's kernel has them. To switch
transports, both ends stop, drain the old transport, exchange their counts, and retransmit the remainder.
"""

import contextlib
import fcntl
import os
import socket
import ssl
import sys
import termios
import threading
from collections import deque
from typing import Any

from p2p.sockets import TLS_RECORD_BYTES, WOULD_BLOCK

_MAX_WRITE_BYTES = 256 << 10
_MIN_CHUNK_BYTES = 256  # smaller writes are merged, or object overhead would exceed their size
_TRIM_INTERVAL_BYTES = 128 << 10
_TLS_MARGIN_BYTES = 256 << 10
"""The history retained beyond the kernel's send queue, for a partial TLS record and a TCP proxy such as Docker's."""
_SOCKET_PAIR_MARGIN_BYTES = 1 << 20
"""The margin for a socket pair, which covers the copy buffer and the window of a libp2p stream."""
_SO_NWRITE = 0x1024


def _get_send_queue_size(sock: socket.socket) -> int:
    """Return the number of bytes that the kernel holds because the peer has not acknowledged them."""
    if sys.platform == "darwin":
        return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


class ReplaySocket(socket.socket):
    """A socket that one thread may send and receive on while another thread replaces its transport.

    Its own descriptor is only for polling. The number never changes: it is a duplicate of the transport's descriptor,
    or of one that is never ready while there is no transport. A `poll` in progress does not see such a change, so a
    thread must also poll `wakeup_descriptor`, and call `consume_wakeup` when that is readable.
    """

    def __init__(self, transport: socket.socket) -> None:
        super().__init__(transport.family, transport.type, transport.proto, os.dup(transport.fileno()))
        self.setblocking(False)
        self.is_suspended = self.is_terminated = False
        self.received_count = 0
        self.history_offset = 0
        """The stream offset of the oldest byte that can be sent again."""
        self._transport = transport
        self._lock = threading.Lock()
        self._history: deque[bytes] = deque([b""])
        self._history_size = 0
        self._trim_threshold = _TRIM_INTERVAL_BYTES
        self._unsent = memoryview(b"")
        """The suffix of the history that has not yet been written to the current transport."""
        self._blocked_write = b""
        """A write that its caller has yet to retry. OpenSSL may have delivered a part of it."""
        self._replayed_write_size = 0
        """The size of the blocked write after a transport switch, when the replay sends it instead."""
        self._drained = bytearray()
        self._is_sending_finished = False
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        self._wakeup_reader, self._wakeup_writer = os.fdopen(reader, "rb", 0), os.fdopen(writer, "wb", 0)
        self.wakeup_descriptor = reader

    def send(self, data: Any, flags: int = 0) -> int:
        """Send a prefix of `data`. After a would-block error the caller must retry with the same data, as with TLS."""
        with self._lock:
            if self.is_suspended or self._unsent:
                self._send_unsent()
            if self._replayed_write_size:
                size, self._replayed_write_size = self._replayed_write_size, 0
                return size
            chunk = self._blocked_write or bytes(data[:_MAX_WRITE_BYTES])  # this does not copy short `bytes`
            self._blocked_write = chunk
            size = self._transport.send(chunk)
            self._blocked_write = b""
            if size < _MIN_CHUNK_BYTES and len(self._history[-1]) < _MIN_CHUNK_BYTES:
                self._history[-1] += chunk[:size]
            else:
                self._history.append(chunk[:size])
            self._history_size += size
            if self._history_size > self._trim_threshold:
                self._trim_history()
            return size

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        with self._lock:
            if self._drained or self.is_suspended:
                data = self._take_drained(nbytes or len(buffer))
                buffer[: len(data)] = data
                return len(data)
            size = self._transport.recv_into(buffer, nbytes or len(buffer))
            self.received_count += size
            return size

    def recv(self, bufsize: int, flags: int = 0) -> bytes:
        with self._lock:
            if self._drained or self.is_suspended:
                return self._take_drained(bufsize)
            data = self._transport.recv(bufsize)
            self.received_count += len(data)
            return data

    def has_buffered_input(self) -> bool:
        """Return whether a read would succeed although the descriptor may not be readable."""
        with self._lock:
            if self._drained or self.is_terminated:
                return True
            transport = self._transport
            return not self.is_suspended and isinstance(transport, ssl.SSLSocket) and transport.pending() > 0

    def consume_wakeup(self) -> bytearray:
        """Reset `wakeup_descriptor`, and return the input that was drained from earlier transports."""
        with self._lock:
            self._wakeup_reader.read(4096)
            data, self._drained = self._drained, bytearray()
            return data

    def suspend(self) -> None:
        """Stop using the transport. Sending and receiving would block until `attach` or `terminate` is called."""
        with self._lock:
            self.is_suspended = True
            self._redirect_descriptor(self.wakeup_descriptor)

    def drain_transport(self) -> bool:
        """Buffer all input that the suspended transport has delivered. Return False if the transport has ended."""
        with self._lock:
            try:
                while data := self._transport.recv(TLS_RECORD_BYTES):
                    self._drained += data
                    self.received_count += len(data)
            except WOULD_BLOCK:
                return True
            except OSError:
                pass
            return False

    def attach(self, transport: socket.socket, peer_received_count: int) -> None:
        """Resume on `transport` from the offset `peer_received_count`. The caller closes the previous transport.

        Raises ValueError if that offset is not in the history.
        """
        with self._lock:
            history = b"".join((*self._history, self._blocked_write))
            if not 0 <= (delivered_size := peer_received_count - self.history_offset) <= len(history):
                end = self.history_offset + len(history)
                raise ValueError(f"offset {peer_received_count} is not within {self.history_offset} to {end}")
            history = history[delivered_size:]
            self._history, self._history_size, self._unsent = deque([history]), len(history), memoryview(history)
            self.history_offset, self._trim_threshold = peer_received_count, _TRIM_INTERVAL_BYTES
            self._replayed_write_size += len(self._blocked_write)
            self._blocked_write = b""
            self._transport, self.is_suspended = transport, False
            self._redirect_descriptor(transport.fileno())

    def flush(self) -> None:
        """Send the rest of the replay, and then any end of stream. Raises as `send` does."""
        with self._lock:
            self._send_unsent()
            if self._is_sending_finished:
                socket.socket.shutdown(self._transport, socket.SHUT_WR)  # SSLSocket's own would discard its TLS state

    def finish_sending(self) -> None:
        """Make `flush` signal the end of the stream, on the current transport and on any later one."""
        self._is_sending_finished = True

    def terminate(self) -> None:
        """End the stream permanently. Drained input can still be read, and the transport can be closed."""
        with self._lock:
            self.is_suspended = self.is_terminated = True
            self._redirect_descriptor(self.wakeup_descriptor)

    def close(self) -> None:
        super().close()
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _redirect_descriptor(self, target: int) -> None:
        os.dup2(target, self.fileno(), inheritable=False)
        self._wakeup_writer.write(b"\0")

    def _take_drained(self, max_size: int) -> bytes:
        if not self._drained and not self.is_terminated:
            raise BlockingIOError
        data = bytes(self._drained[:max_size])
        del self._drained[:max_size]
        return data

    def _send_unsent(self) -> None:
        if self.is_suspended:
            raise BrokenPipeError if self.is_terminated else BlockingIOError
        while self._unsent:
            self._unsent = self._unsent[self._transport.send(self._unsent[:_MAX_WRITE_BYTES]) :]

    def _trim_history(self) -> None:
        margin = _TLS_MARGIN_BYTES if isinstance(self._transport, ssl.SSLSocket) else _SOCKET_PAIR_MARGIN_BYTES
        with contextlib.suppress(OSError):  # the connection has failed, which the next call will report
            retained_size = _get_send_queue_size(self._transport) + margin
            while self._history_size - len(self._history[0]) >= retained_size:
                size = len(self._history.popleft())
                self._history_size -= size
                self.history_offset += size
        self._trim_threshold = self._history_size + _TRIM_INTERVAL_BYTES
