"""Sends a response while it is produced. A slow client never blocks the producer, and a disconnect cancels it."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import msgspec
import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator.api.http.auth import make_error_response
from coordinator.api.http.redaction import redact_error
from coordinator.errors import ApiError
from coordinator.serving import sse

KEEP_ALIVE_SECONDS = 5
_SEND_TIMEOUT_SECONDS = 120
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

Emit = Callable[[bytes], None]
Producer = Callable[[Emit], Awaitable[Response | bytes | None]]
"""Returns a complete response, or emits events and may return the last one, which no keep-alive ever follows."""


class StreamFormat(NamedTuple):
    """The wire format of a streamed response."""

    media_type: bytes
    keep_alive: bytes
    """Bytes that may be sent between any two events, and that clients ignore."""


_SSE_FORMAT = StreamFormat(b"text/event-stream", sse.KEEP_ALIVE)


def make_json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def make_no_store_response(content: object) -> Response:
    """Return a JSON response that no cache may keep, because it has a secret or a log."""
    response = make_json_response(content)
    response.headers["cache-control"] = "no-store"
    return response


class StreamingResponse(Response):
    """A response that runs a `Producer`, and sends the status only when the producer has its first output.

    Only a response with `encode_error` may stream. That function encodes an error that occurs after the status is sent.
    """

    def __init__(
        self,
        produce: Producer,
        encode_error: Callable[[ApiError], bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        stream_format: StreamFormat = _SSE_FORMAT,
    ) -> None:
        super().__init__()
        self._sent_count = 0
        self._produce = produce
        self._encode_error = encode_error
        self._extra_headers = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        self._stream_format = stream_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The model's context size bounds the events that this channel buffers for a slow client.
        sender, receiver = trio.open_memory_channel[bytes | Response | ApiError](math.inf)

        async def run_producer() -> None:
            with sender:
                try:
                    if result := await self._produce(sender.send_nowait):
                        sender.send_nowait(result)
                except ApiError as error:
                    sender.send_nowait(redact_error(error, scope))

        async def watch_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        async def send_keep_alives() -> None:
            """Send keep-alives, and disconnect a client that stops reading. One timer costs less than one per token."""
            idle_seconds = 0
            while idle_seconds < _SEND_TIMEOUT_SECONDS:
                sent_count = self._sent_count
                await trio.sleep(KEEP_ALIVE_SECONDS)
                idle_seconds = idle_seconds + KEEP_ALIVE_SECONDS if self._sent_count == sent_count else 0
                if idle_seconds and sender.statistics().open_send_channels:
                    sender.send_nowait(self._stream_format.keep_alive)  # a completed send resets `idle_seconds`
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            if self._encode_error:
                nursery.start_soon(send_keep_alives)
            nursery.start_soon(run_producer)
            nursery.start_soon(watch_disconnect)
            first = await anext(receiver, None)
            if isinstance(first, ApiError | Response):
                response = make_error_response(first) if isinstance(first, ApiError) else first
                response.raw_headers += self._extra_headers
                with trio.move_on_after(_SEND_TIMEOUT_SECONDS):
                    await response(scope, receive, send)
            else:
                await self._send_stream(first, receiver, send)
            nursery.cancel_scope.cancel()

    async def _send_stream(
        self, item: object, receiver: trio.MemoryReceiveChannel[bytes | Response | ApiError], send: Send
    ) -> None:
        assert self._encode_error is not None
        headers = [(b"content-type", self._stream_format.media_type), *_STREAM_HEADERS, *self._extra_headers]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while item is not None:
            data = self._encode_error(item) if isinstance(item, ApiError) else item
            await send({"type": "http.response.body", "body": data, "more_body": True})
            self._sent_count += 1
            item = await anext(receiver, None)
        await send({"type": "http.response.body"})
