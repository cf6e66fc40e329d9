"""Parses and encodes server-sent events, in the subset of the format that llama-server and the coordinator use.

In that subset, lines end in a line feed, and an event's data is JSON on one line.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import msgspec

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"


class ServerSentEvent(NamedTuple):
    name: bytes
    data: dict[str, Any]

    def encode(self) -> bytes:
        name_line = b"event: " + self.name + b"\n" if self.name else b""
        return name_line + b"data: " + msgspec.json.encode(self.data) + b"\n\n"


EventCallback = Callable[[ServerSentEvent], None]


class ChunkedBody(Protocol):
    async def read_chunk(self) -> bytes:
        """Return the next chunk of the response body, or b"" at its end."""


def _parse_events(buffer: bytes) -> tuple[list[ServerSentEvent], bytes]:
    """Return the complete events in `buffer`, and the remaining bytes. Skip comments and the closing [DONE]."""
    *blocks, remainder = buffer.split(b"\n\n")
    parsed = []
    for block in blocks:
        if block.startswith(b"data: {") and b"\n" not in block:  # fast path for a chat token
            parsed.append(ServerSentEvent(b"", msgspec.json.decode(block[6:])))
            continue
        fields = dict(line.partition(b": ")[::2] for line in block.split(b"\n"))
        if fields.get(b"data", b"[DONE]") != b"[DONE]":
            parsed.append(ServerSentEvent(fields.get(b"event", b""), msgspec.json.decode(fields[b"data"])))
    return parsed, remainder


async def iter_events(response: ChunkedBody) -> AsyncGenerator[ServerSentEvent]:
    """Yield the events of `response` as they arrive. The error from a truncated response propagates."""
    remainder = b""
    while chunk := await response.read_chunk():
        parsed, remainder = _parse_events(remainder + chunk)
        for event in parsed:
            yield event


def iter_payloads(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the data of each event in `chunks`, which come from a blocking client such as httpx's `iter_bytes()`."""
    remainder = b""
    for chunk in chunks:
        parsed, remainder = _parse_events(remainder + chunk)
        yield from (event.data for event in parsed)
