"""The client and server of a path probe, which measures the liveness and speed of one network path."""

from collections.abc import Callable
from typing import Annotated, NoReturn

import msgspec
import trio

from p2p.address import Address
from p2p.channel import Channel, Message
from p2p.errors import ClosedError

BURST_BYTES = 512 << 10
_RESPONSE_TIMEOUT_SECONDS = 5
_IDLE_TIMEOUT_SECONDS = 30


class PathProbeRequest(Message, frozen=True):
    padding_size: Annotated[int, msgspec.Meta(ge=0, le=BURST_BYTES)] = 0


class PathProbeResponse(Message, frozen=True):
    """The responder's addresses. The requested number of padding bytes follows the message."""

    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=16)]


async def serve_probe(
    stream: trio.abc.Stream, request: PathProbeRequest, get_addresses: Callable[[], tuple[Address, ...]]
) -> NoReturn:
    """Respond to `request` and to each later request, until a network error is raised."""
    channel = Channel(stream)
    while True:
        with trio.fail_after(_IDLE_TIMEOUT_SECONDS):
            await channel.send(PathProbeResponse(get_addresses()))
            await stream.send_all(bytes(request.padding_size))
            request = await channel.receive(PathProbeRequest)


async def send_probe(
    stream: trio.abc.Stream, padding_size: int, on_progress: Callable[[], None]
) -> tuple[float, tuple[Address, ...]]:
    """Return the seconds that one exchange took, and the peer's addresses.

    `on_progress` is called as padding arrives. Raises TooSlowError if nothing arrives for `_RESPONSE_TIMEOUT_SECONDS`.
    """
    channel, start_time = Channel(stream), trio.current_time()
    with trio.fail_after(_RESPONSE_TIMEOUT_SECONDS) as timeout:
        await channel.send(PathProbeRequest(padding_size))
        response = await channel.receive(PathProbeResponse)
        while padding_size:
            if not (data := await stream.receive_some(padding_size)):
                raise ClosedError("the connection closed")
            padding_size -= len(data)
            timeout.relative_deadline = _RESPONSE_TIMEOUT_SECONDS
            on_progress()
    return trio.current_time() - start_time, response.addresses
