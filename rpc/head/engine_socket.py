"""The head proxy's end of a loopback connection from the engine."""

import contextlib
import mmap
import socket
import sys
from collections.abc import Callable

from rpc.protocol.wire import ConnectionClosedError
from rpc.transport.buffered_socket import WOULD_BLOCK, BufferedSocket, BytesLike
from rpc.transport.poller import Poller

_MAX_COALESCED_BYTES = 1 << 20
_NO_COPY = socket.MSG_TRUNC if sys.platform == "linux" else 0
# One receive can discard this much. With MSG_TRUNC the kernel never writes to the buffer, so it takes no memory.
_DISCARD_BUFFER = mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE)


class EngineSocket(BufferedSocket):
    """A buffered socket that coalesces the engine's small writes.

    The engine sends a step as dozens or hundreds of tiny writes, and a wakeup for each costs more than processing it.
    Once a burst has started, the kernel therefore accumulates as many bytes as the last burst had, for at most 1 ms.
    """

    def __init__(self, sock: socket.socket, poller: Poller, on_idle: Callable[[], None]) -> None:
        """Wrap `sock`. `on_idle` is called after each coalescing timeout, and before waiting for a new burst."""
        self._on_idle = on_idle
        self._burst_bytes = self._last_burst_bytes = self._discard_bytes = 0
        super().__init__(sock, poller)

    def send_response(self, data: BytesLike) -> None:
        """Send `data` and end the current burst, because the engine was blocked on this response."""
        self._end_burst()
        self.send(data)

    def skip_bytes(self, size: int) -> None:
        """Discard the next `size` bytes without copying them. The weights of all shards take this path."""
        buffered_bytes = min(size, len(self.buffer))
        del self.buffer[:buffered_bytes]
        self._discard_bytes, self._required_bytes = size - buffered_bytes, 1
        self._update_poll_events()
        while self._discard_bytes:
            if self.is_closed:
                raise ConnectionClosedError("the connection closed")
            self._coalesce_input(self._discard_bytes)
        self._required_bytes = 0
        self._update_poll_events()

    def _end_burst(self) -> None:
        if self._burst_bytes:
            self._burst_bytes, self._last_burst_bytes = 0, self._burst_bytes

    def _wait_for_data(self, missing_bytes: int) -> None:
        if previous_bytes := self._burst_bytes:
            if not self._coalesce_input(max(missing_bytes, self._last_burst_bytes - previous_bytes)):
                self._on_idle()
                if self._burst_bytes == previous_bytes:
                    self._end_burst()
        else:
            self._on_idle()  # it polls while the shard's socket is full, so it may receive the missing bytes or EOF
            if not (self._burst_bytes or self.is_closed):
                self._poller.poll()

    def _coalesce_input(self, size: int) -> bool:
        """Wait up to 1 ms for `size` bytes. Return whether any event occurred before the timeout."""
        self._set_low_watermark(min(size, _MAX_COALESCED_BYTES))
        has_events = self._poller.poll(1)
        self._set_low_watermark(1)
        if not has_events:
            self._receive_available()
        return has_events

    def _set_low_watermark(self, size: int) -> None:
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    def _receive_available(self) -> None:
        if not self._discard_bytes:
            previous_bytes = len(self.buffer)
            super()._receive_available()
            self._burst_bytes += len(self.buffer) - previous_bytes
            return
        max_bytes = min(self._discard_bytes, len(_DISCARD_BUFFER))
        try:
            discarded_bytes = self.socket.recv_into(_DISCARD_BUFFER, max_bytes, _NO_COPY)
        except WOULD_BLOCK:
            return
        except OSError:
            discarded_bytes = 0
        self._discard_bytes -= discarded_bytes
        self._burst_bytes += discarded_bytes
        self.is_closed = not discarded_bytes
