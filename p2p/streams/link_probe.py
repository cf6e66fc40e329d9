"""Measurement and liveness monitoring of the link between two nodes, on a dedicated stream."""

import contextlib
from collections.abc import Callable
from typing import NoReturn

import msgspec
import trio

from p2p.auth.admission import PeerInfo
from p2p.channel import Channel, Message, receive_exactly
from p2p.errors import UnreachableError
from p2p.membership.member import LOSS_TIMEOUT_SECONDS
from p2p.network_errors import NETWORK_ERRORS
from p2p.streams.manager import StreamManager
from p2p.streams.paths import NetworkPath, Route

SERVICE = "echo"
_BURST_BYTES = 512 << 10
_MEASURE_TIMEOUT_SECONDS = 20
_PING_INTERVAL_SECONDS = 0.5
"""Short, because TCP's backoff starts at the first loss: a ping sent early in an outage is also retransmitted early."""
_UNRESPONSIVE_SECONDS = 5


class LinkStats(msgspec.Struct, frozen=True):
    round_trip: float
    bytes_per_second: float
    route: Route | None = None

    @classmethod
    def from_path(cls, path: NetworkPath) -> LinkStats:
        """Return the statistics of `path`. `bytes_per_second` is 0 if it has not been measured."""
        return cls(path.round_trip, path.bytes_per_second, path.target.route)


class Ping(Message, frozen=True):
    size: int = 1


async def serve_pings(stream: trio.abc.Stream) -> None:
    channel = Channel(stream)
    while True:
        with trio.fail_after(2 * LOSS_TIMEOUT_SECONDS["tcp"]):
            await stream.send_all(bytes(min(max(1, (await channel.receive(Ping)).size), _BURST_BYTES)))


async def _time_ping(stream: trio.abc.Stream, size: int) -> float:
    start_time = trio.current_time()
    await Channel(stream).send(Ping(size))
    await receive_exactly(stream, size)
    return trio.current_time() - start_time


async def measure_link(stream_manager: StreamManager, peer: PeerInfo) -> LinkStats:
    with trio.fail_after(_MEASURE_TIMEOUT_SECONDS):
        async with await stream_manager.open_stream(peer, SERVICE) as stream:
            round_trip = min([await _time_ping(stream, 1) for _ in range(6)])
            # The first burst opens TCP's congestion window.
            burst_seconds = min([await _time_ping(stream, _BURST_BYTES) for _ in range(2)])
    bytes_per_second = _BURST_BYTES / max(burst_seconds - round_trip, 1e-4)
    return LinkStats(round_trip, bytes_per_second, stream_manager.get_route(peer.id))


async def monitor_peer(
    stream_manager: StreamManager, peer: PeerInfo, set_unresponsive: Callable[[bool], None]
) -> NoReturn:
    """Ping `peer`, report its state to `set_unresponsive`, and raise UnreachableError once it is lost.

    Heartbeats are not sufficient, because a session can work while streams do not.
    """
    idle_seconds = 0

    async def send_pings() -> None:
        nonlocal idle_seconds
        while True:
            with contextlib.suppress(*NETWORK_ERRORS):  # only the timeout decides that the peer is lost
                async with await stream_manager.open_stream(peer, SERVICE) as stream:
                    while True:
                        await _time_ping(stream, 1)
                        if idle_seconds > _UNRESPONSIVE_SECONDS:
                            set_unresponsive(False)
                        idle_seconds = 0
                        await trio.sleep(_PING_INTERVAL_SECONDS)
            await trio.sleep(_PING_INTERVAL_SECONDS)

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_pings)
            while idle_seconds < LOSS_TIMEOUT_SECONDS["tcp"]:
                await trio.sleep(1)
                idle_seconds += 1
                set_unresponsive(idle_seconds > _UNRESPONSIVE_SECONDS)
            nursery.cancel_scope.cancel()
    finally:
        set_unresponsive(False)
    raise UnreachableError(f"node {peer.name} was lost", peer.id)
