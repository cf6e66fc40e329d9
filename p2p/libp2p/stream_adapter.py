"""An adapter from py-libp2p streams to trio streams, with credit-based flow control.

A QUIC stream drops data once 2 MB are unread, and a yamux write fails when its reader stalls for 5 s. So the stream is
always read into a buffer, and a sender may have at most `WINDOW_BYTES` in that buffer until the reader grants more
credit.

A cancelled write corrupts the whole Noise connection. So one task does all writes, and callers only enqueue frames.
"""

import logging
import struct
from collections import deque
from typing import Protocol

import trio

log = logging.getLogger(__name__)

WINDOW_BYTES = 512 << 10
_MAX_FRAME_BYTES = 60_000
_CLOSE_TIMEOUT_SECONDS = 10
_HEADER = struct.Struct(">i")  # positive: payload size; negative: credit granted; 0: end of stream


class RawStream(Protocol):
    async def read(self, n: int | None = None) -> bytes: ...
    async def write(self, data: bytes) -> None: ...


class FlowControlledStream(trio.abc.Stream):
    """A trio stream over a py-libp2p stream. It transfers data only while `run` is running."""

    def __init__(self, raw: RawStream) -> None:
        self._raw = raw
        self._receive_buffer = bytearray()
        self._send_queue: deque[bytes] = deque()
        self._send_credit = WINDOW_BYTES
        self._consumed_bytes = 0
        self._is_closed = False
        self._readable, self._writable, self._queued = (trio.lowlevel.ParkingLot() for _ in range(3))
        self._scope = trio.CancelScope()

    async def run(self) -> None:
        """Transfer frames until both ends have closed or the connection fails."""
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write_frames)
                    await self._read_frames()
        except* Exception as errors:  # each py-libp2p transport has its own exception classes for a failed stream
            log.debug("A libp2p stream ended: %r", errors)
        finally:
            self._mark_closed()

    def _mark_closed(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._enqueue_frame(_HEADER.pack(0))
            self._scope.relative_deadline = _CLOSE_TIMEOUT_SECONDS
        self._readable.unpark_all()
        self._writable.unpark_all()

    def _enqueue_frame(self, frame: bytes) -> None:
        self._send_queue.append(frame)
        self._queued.unpark()

    async def _write_frames(self) -> None:
        while self._send_queue or not self._is_closed:
            if self._send_queue:
                await self._raw.write(self._send_queue.popleft())
            else:
                await self._queued.park()

    async def _read_frames(self) -> None:
        pending = bytearray()
        while data := await self._raw.read(1 << 16):
            pending += data
            while len(pending) >= _HEADER.size:
                (size,) = _HEADER.unpack_from(pending)
                if size == 0:
                    self._mark_closed()
                    return
                if size + len(self._receive_buffer) > WINDOW_BYTES:
                    available_bytes = WINDOW_BYTES - len(self._receive_buffer)
                    raise ValueError(f"a frame of {size} bytes exceeds the receive window of {available_bytes}")
                end = _HEADER.size + max(size, 0)
                if len(pending) < end:
                    break
                if size < 0:
                    self._send_credit -= size
                    self._writable.unpark_all()
                else:
                    self._receive_buffer += pending[_HEADER.size : end]
                    self._readable.unpark_all()
                del pending[:end]
        raise EOFError

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._send_credit and not self._is_closed:
            await self._writable.park()
        if self._is_closed:
            raise trio.BrokenResourceError("the connection closed")

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        view = memoryview(data)
        while view:
            await self.wait_send_all_might_not_block()
            size = min(len(view), self._send_credit, _MAX_FRAME_BYTES)
            self._send_credit -= size
            self._enqueue_frame(_HEADER.pack(size) + view[:size])
            view = view[size:]
        await trio.lowlevel.cancel_shielded_checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await trio.lowlevel.checkpoint()
        while not self._receive_buffer and not self._is_closed:
            await self._readable.park()
        data = bytes(self._receive_buffer[:max_bytes])
        del self._receive_buffer[:max_bytes]
        self._consumed_bytes += len(data)
        if self._consumed_bytes >= WINDOW_BYTES // 4 and not self._is_closed:
            self._enqueue_frame(_HEADER.pack(-self._consumed_bytes))
            self._consumed_bytes = 0
        return data

    async def aclose(self) -> None:
        self._mark_closed()
        await trio.lowlevel.checkpoint()
