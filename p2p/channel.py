"""Typed msgpack messages on a byte stream."""

import functools
from typing import Any, overload

import msgspec
import trio

from p2p.errors import ClosedError, P2pError

MAX_MESSAGE_BYTES = 4 << 20


class Message(msgspec.Struct, frozen=True, tag=True):
    """The base class of all messages between nodes. A subclass's name is its wire tag."""


@functools.cache
def _get_decoder(message_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(message_type)


def decode_message(data: bytes, message_type: Any) -> Any:
    try:
        return _get_decoder(message_type).decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise P2pError(f"a malformed message arrived: {error}") from None


async def receive_exactly(stream: trio.abc.ReceiveStream, size: int) -> bytes:
    chunks = []
    while size:
        chunk = await stream.receive_some(size)
        if not chunk:
            raise ClosedError("the connection closed")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


class Channel:
    """Length-prefixed messages on a stream. Any task may send.

    A channel never reads past the end of a message, so the stream can be used for other data afterwards.
    """

    def __init__(self, stream: trio.abc.Stream, max_message_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self.stream = stream
        self.max_message_bytes = max_message_bytes
        self._send_lock = trio.StrictFIFOLock()

    async def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        async with self._send_lock:
            await self.stream.send_all(len(data).to_bytes(4) + data)

    @overload
    async def receive[T](self, message_type: type[T]) -> T: ...
    @overload
    async def receive(self, message_type: object) -> Any: ...
    async def receive(self, message_type: Any) -> Any:
        """Return the next message. Raises P2pError unless it matches `message_type`, which may be a union."""
        size = int.from_bytes(await receive_exactly(self.stream, 4))
        if size > self.max_message_bytes:
            raise P2pError(f"a message of {size} bytes is over the limit of {self.max_message_bytes}")
        return decode_message(await receive_exactly(self.stream, size), message_type)
