"""A stream that can migrate to another transport while in use, even after its transport's network has failed."""

import contextlib
import math

import trio

from p2p.channel import Channel, Message
from p2p.closing import close_all
from p2p.errors import ClosedError
from p2p.sockets import WOULD_BLOCK, FastSocketStream
from p2p.streams.replay import ReplaySocket

_SUSPEND_TIMEOUT_SECONDS = 120  # longer than the loss timeout of an unresponsive node
_LINGER_SECONDS = 60


class StreamOffset(Message, frozen=True):
    offset: int


class UnknownStream(Message, frozen=True):
    """The response to a request to resume a stream that has ended."""


class ResumableStream(FastSocketStream):
    """A stream with a replaceable transport. It works only while `run` is running.

    One task may send while another receives, or a thread may take over `socket`. A closed or reset transport ends the
    stream, because that is how a killed peer is detected. If the transport is only unresponsive, the stream waits for
    `resume`.
    """

    socket: ReplaySocket

    def __init__(self, transport: FastSocketStream) -> None:
        """Take ownership of `transport`."""
        super().__init__(ReplaySocket(transport.socket))
        self._may_be_tls = True
        self.finished = trio.Event()
        """Set when the stream can no longer be resumed."""
        self._transport = transport
        self._unused_transports: list[FastSocketStream] = []
        """Transports whose handshake failed. They stay open, because the peer may have switched to one of them."""
        self._is_closed = False
        self._state_changed = trio.lowlevel.ParkingLot()
        self._needs_flush = trio.Event()
        self._closed = trio.Event()
        self._lifetime = trio.CancelScope()
        self._handshake = trio.CancelScope()
        self._handshake_lock = trio.StrictFIFOLock()

    async def run(self) -> None:
        """Return once both ends have closed the stream, or it has been terminated."""
        try:
            with self._lifetime:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._flush_after_changes)
                    await self._closed.wait()
                    # Until the peer closes too, it may yet need the last bytes again. If it sends more instead,
                    # closing the transport resets the connection, which stops it.
                    with trio.move_on_after(_LINGER_SECONDS), contextlib.suppress(trio.BrokenResourceError):
                        if not self.socket.has_buffered_input():
                            await self._wait_ready(writable=False)
                        while self._read_available(1) is None:
                            await self._wait_ready(writable=False)
                    nursery.cancel_scope.cancel()
        finally:
            self.terminate()
            if self._is_closed:
                self.socket.close()
            await close_all((self._transport, *self._unused_transports))

    def terminate(self) -> None:
        """End the stream immediately. A reader gets the drained input, and then the end of the stream."""
        if not self.finished.is_set():
            self.finished.set()
            self._lifetime.cancel()
            self._handshake.cancel()
            self._interrupt_waits()
            self.socket.terminate()

    async def resume(self, transport: FastSocketStream) -> None:
        """Migrate to `transport`, taking ownership of it. The peer must call this with the other end.

        A later call supersedes this one. If this call is cancelled or raises a network error, the stream stays
        suspended until another call succeeds.
        """
        self._handshake.cancel()
        self._handshake = handshake = trio.CancelScope()
        self._unused_transports.append(transport)
        if self.finished.is_set():
            return await transport.aclose()
        with handshake:
            async with self._handshake_lock:
                await self._switch_transport(transport)

    async def _switch_transport(self, transport: FastSocketStream) -> None:
        channel, sock = Channel(transport), self.socket
        if not sock.is_suspended:
            self._lifetime.relative_deadline = _SUSPEND_TIMEOUT_SECONDS
            self._interrupt_waits()
            sock.suspend()
        await channel.send(StreamOffset(sock.history_offset))
        # The peer has stopped sending by now. Bytes before its history must be read from the old transport.
        peer_history = await channel.receive(StreamOffset | UnknownStream)
        is_open = sock.drain_transport()
        if isinstance(peer_history, UnknownStream):
            return self.terminate()
        while sock.received_count < peer_history.offset:
            if not is_open:
                return self.terminate()
            await trio.lowlevel.wait_readable(self._transport.socket)
            is_open = sock.drain_transport()
        await channel.send(StreamOffset(sock.received_count))
        peer_received = await channel.receive(StreamOffset)
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            sock.attach(transport.socket, peer_received.offset)
        except ValueError as error:
            self.terminate()
            raise ClosedError(f"the stream cannot be resumed: {error}") from None
        old_transports = [old for old in (self._transport, *self._unused_transports) if old is not transport]
        self._transport, self._unused_transports = transport, []
        self._lifetime.deadline = math.inf
        self._state_changed.unpark_all()
        self._needs_flush.set()
        await close_all(old_transports)

    def _interrupt_waits(self) -> None:
        """Wake all waiting tasks. Call this before redirecting the descriptor, because trio has it registered."""
        trio.lowlevel.notify_closing(self.socket)
        self._state_changed.unpark_all()

    async def _flush_after_changes(self) -> None:
        while True:
            await self._needs_flush.wait()
            self._needs_flush = trio.Event()
            with contextlib.suppress(OSError, trio.ClosedResourceError):  # the next read reports a transport failure
                while not self.socket.is_suspended:
                    try:
                        self.socket.flush()
                        break
                    except WOULD_BLOCK:
                        await trio.lowlevel.wait_writable(self._transport.socket)

    async def _wait_ready(self, *, writable: bool) -> None:
        """Return when the socket is ready, or its state has changed."""
        if self.socket.is_terminated:
            await trio.lowlevel.checkpoint()
        elif self.socket.is_suspended:
            await self._state_changed.park()
        else:
            with contextlib.suppress(trio.ClosedResourceError):
                await (trio.lowlevel.wait_writable if writable else trio.lowlevel.wait_readable)(self.socket)

    def _check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("the connection closed")

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        while True:
            self._check_open()
            if not self.socket.has_buffered_input():
                await self._wait_ready(writable=False)
                self._check_open()
            if (data := self._read_available(max_bytes)) is not None:
                return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._check_open()
        await super().send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._wait_ready(writable=True)
        self._check_open()

    async def aclose(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._interrupt_waits()
            if self.finished.is_set():
                self.socket.close()
            else:
                self.socket.finish_sending()
                self._needs_flush.set()
                self._closed.set()
        await trio.lowlevel.checkpoint()
