"""Asynchronous reading of RPC frames. It is separate from `wire.py` so that a dry run need not import trio."""

import trio

from rpc.protocol.wire import REQUEST_HEADER, U64, ConnectionClosedError, parse_length_prefix, validate_request


class FrameReader:
    """Reads exact byte counts from a trio stream, without yielding to the scheduler while its buffer suffices."""

    def __init__(self, stream: trio.abc.ReceiveStream) -> None:
        self._stream = stream
        self.buffer = bytearray()

    async def read(self, size: int) -> bytes:
        await trio.lowlevel.checkpoint_if_cancelled()
        while (missing_bytes := size - len(self.buffer)) > 0:
            if not (chunk := await self._stream.receive_some(min(max(missing_bytes, 1 << 16), 1 << 20))):
                raise ConnectionClosedError("the connection closed")
            self.buffer += chunk
        data = bytes(memoryview(self.buffer)[:size])
        del self.buffer[:size]
        return data

    async def read_request_header(self) -> tuple[int, int]:
        """Return the validated command and body size of the next request. The caller reads the body."""
        command, size = REQUEST_HEADER.unpack(await self.read(REQUEST_HEADER.size))
        validate_request(command, size)
        return command, size

    async def read_prefixed(self) -> bytes:
        """Read a length-prefixed body."""
        return await self.read(parse_length_prefix(await self.read(U64.size), 0))
