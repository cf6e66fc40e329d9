"""Path probing for one peer, and migration of the streams that this node opened to the best working path."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import trio

from p2p.address import Address
from p2p.auth.admission import PeerInfo
from p2p.channel import Channel, Message
from p2p.network_errors import NETWORK_ERRORS
from p2p.sockets import FastSocketStream
from p2p.streams.path_probes import BURST_BYTES, send_probe
from p2p.streams.paths import NetworkPath, PathTarget, select_path
from p2p.streams.resumable import ResumableStream

log = logging.getLogger(__name__)

_START_DELAY_SECONDS = 1  # most short-lived streams have closed by then
_PROBE_INTERVAL_SECONDS = 0.5
_CONNECT_TIMEOUT_SECONDS = 3
_RESUME_TIMEOUT_SECONDS = 5
_MAX_RETRY_SECONDS = 30
_MAX_RETRY_SECONDS_IF_SEEN = 1
_MEASUREMENT_COUNT = 3  # the first only opens TCP's congestion window


class ResumeRequest(Message, frozen=True):
    """A request to use this connection as the new transport of the stream `stream_id`."""

    stream_id: str
    attempt: int


@dataclass(frozen=True)
class StreamTransport(trio.abc.AsyncResource):
    """A new connection to a peer, and the path that it took."""

    stream: FastSocketStream
    target: PathTarget
    endpoints: Hashable

    async def aclose(self) -> None:
        await self.stream.aclose()


class PathConnector(Protocol):
    def get_own_addresses(self) -> tuple[Address, ...]: ...

    def get_indirect_target(self, peer: PeerInfo) -> PathTarget: ...

    async def connect(self, peer: PeerInfo, target: PathTarget) -> StreamTransport: ...


class PathMonitor:
    """The probes of all paths to one peer, and the selection of the path for its streams."""

    def __init__(
        self, connector: PathConnector, peer: PeerInfo, target: PathTarget, on_switch: Callable[[NetworkPath], None]
    ) -> None:
        """Start with `target`, the first stream's path. `on_switch` is called with each path selected later."""
        self.peer = peer
        self.selected = NetworkPath(target)
        self.has_stopped = False
        self._connector = connector
        self._on_switch = on_switch
        self._paths = {target: self.selected}
        self._proven_targets = {target}
        """The targets that have carried a stream. The peer may not advertise them, as with a port forward."""
        self.peer_addresses = peer.addresses
        self._probe_scopes: dict[PathTarget, trio.CancelScope] = {}
        self._routing_epoch = 0
        """Incremented when an address is added or removed, since a target may then be on another network."""
        self._stream_count = 0
        self._selected_responded = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        """Probe the paths until no stream is left."""
        await trio.sleep(_START_DELAY_SECONDS)
        addresses = self._connector.get_own_addresses(), self.peer_addresses
        async with trio.open_nursery() as nursery:
            while self._stream_count:
                if addresses != (addresses := (self._connector.get_own_addresses(), self.peer_addresses)):
                    self._routing_epoch += 1
                targets = self._list_targets()
                for target in targets - self._probe_scopes.keys():
                    self._probe_scopes[target] = scope = trio.CancelScope()
                    nursery.start_soon(self._probe_path, self._paths.setdefault(target, NetworkPath(target)), scope)
                for target in self._probe_scopes.keys() - targets:
                    self._probe_scopes.pop(target).cancel()
                    del self._paths[target]
                await trio.sleep(_PROBE_INTERVAL_SECONDS)
            self.has_stopped = True
            nursery.cancel_scope.cancel()

    def add_peer_addresses(self, addresses: tuple[Address, ...]) -> None:
        """Add `addresses` from another source. When no path works, no probe response can provide them."""
        self.peer_addresses = tuple(dict.fromkeys((*addresses, *self.peer_addresses)))[:16]

    def _list_targets(self) -> set[PathTarget]:
        targets = {PathTarget("dial", address) for address in self.peer_addresses}
        if self._probe_scopes:  # the dials have been tried, so the peer dials back to the remaining interfaces
            dialled = [path.endpoints for path in self._paths.values() if path.is_up and path.target.method == "dial"]
            used_hosts = {endpoints[0] for endpoints in dialled if isinstance(endpoints, tuple)}
            own_addresses = self._connector.get_own_addresses()
            targets |= {PathTarget("callback", address) for address in own_addresses if address.host not in used_hosts}
        if self.selected.is_up is False:
            targets.add(self._connector.get_indirect_target(self.peer))
        return (
            targets | {self.selected.target} | {target for target in self._proven_targets if target.route == "direct"}
        )

    async def _probe_path(self, path: NetworkPath, scope: trio.CancelScope) -> None:
        retry_seconds = _PROBE_INTERVAL_SECONDS
        with scope:
            while True:
                epoch = self._routing_epoch
                try:
                    with trio.fail_after(_CONNECT_TIMEOUT_SECONDS):
                        transport = await self._connector.connect(self.peer, path.target)
                    async with transport:
                        if transport.endpoints != path.endpoints:
                            path.round_trip, path.bytes_per_second, path.needs_measurement = math.inf, 0, True
                        while epoch == self._routing_epoch:
                            await self._probe_once(path, transport)
                            retry_seconds = _PROBE_INTERVAL_SECONDS
                            await trio.sleep(_PROBE_INTERVAL_SECONDS)
                except NETWORK_ERRORS:
                    path.failure_count += bool(path.is_up)
                    path.is_up, path.lead_count = False, 0
                    limit = _MAX_RETRY_SECONDS if path.endpoints is None else _MAX_RETRY_SECONDS_IF_SEEN
                    retry_seconds = min(2 * retry_seconds, limit)
                    with trio.move_on_after(retry_seconds):
                        while epoch == self._routing_epoch:
                            await trio.sleep(_PROBE_INTERVAL_SECONDS)

    async def _probe_once(self, path: NetworkPath, transport: StreamTransport) -> None:
        def record_activity() -> None:
            if path is self.selected:
                for other_path in self._paths.values():
                    other_path.lead_count = 0

        seconds, self.peer_addresses = await send_probe(transport.stream, 0, record_activity)
        record_activity()
        previous_endpoints, path.endpoints = path.endpoints, transport.endpoints
        path.is_up, path.round_trip = True, min(path.round_trip, seconds)
        path.lead_count += path is not self.selected
        is_rerouted = path is self.selected and previous_endpoints not in (None, path.endpoints)
        has_alternative = any(other.is_up and other.endpoints != path.endpoints for other in self._paths.values())
        if path.needs_measurement and path.target.route == "direct" and (has_alternative or is_rerouted):
            for _ in range(_MEASUREMENT_COUNT):
                path.round_trip = min(path.round_trip, (await send_probe(transport.stream, 0, record_activity))[0])
                seconds, _addresses = await send_probe(transport.stream, BURST_BYTES, record_activity)
                path.bytes_per_second = max(path.bytes_per_second, BURST_BYTES / max(seconds - path.round_trip, 1e-4))
            path.needs_measurement = False
        best = select_path(self.selected, path, self._paths.values())
        if best is not self.selected or is_rerouted:
            self._switch_path(best)
        if path is self.selected:
            self._selected_responded.unpark_all()

    def _switch_path(self, path: NetworkPath) -> None:
        self.selected.needs_measurement = True  # it may have been measured while the streams saturated it
        self.selected = path
        for other_path in self._paths.values():
            other_path.lead_count = 0
        log.info("Peer streams to %s now go %s.", self.peer.name, _describe_target(path.target))
        self._on_switch(path)
        self._selected_responded.unpark_all()

    async def manage_stream(self, stream: ResumableStream, stream_id: str, transport: StreamTransport) -> None:
        """Keep `stream`, which was opened on `transport`, on the selected path until the stream finishes."""
        self._stream_count += 1
        self._proven_targets.add(transport.target)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._migrate_when_needed, stream, stream_id, transport.endpoints)
                await stream.finished.wait()
                nursery.cancel_scope.cancel()
        finally:
            self._stream_count -= 1

    async def _migrate_when_needed(self, stream: ResumableStream, stream_id: str, endpoints: Hashable) -> None:
        """Migrate `stream` when the path changes, and after an outage, when TCP may be in a long backoff."""
        path, failure_count = self.selected, self.selected.failure_count
        for attempt in itertools.count(1):
            await self._selected_responded.park()
            while endpoints == self.selected.endpoints and not stream.socket.is_suspended:
                if path.failure_count != failure_count:
                    break
                await self._selected_responded.park()
            with contextlib.suppress(*NETWORK_ERRORS), trio.fail_after(_RESUME_TIMEOUT_SECONDS):
                selected = self.selected
                transport = await self._connector.connect(self.peer, selected.target)
                await send_first_messages(transport.stream, ResumeRequest(stream_id, attempt))
                await stream.resume(transport.stream)
                path, failure_count, endpoints = selected, selected.failure_count, transport.endpoints
                if endpoints != selected.endpoints:  # the route has changed since the probe connected
                    self._routing_epoch += 1


async def send_first_messages(stream: trio.abc.Stream, *messages: Message) -> None:
    """Send a new stream's first messages, and close it if that fails."""
    try:
        for message in messages:
            await Channel(stream).send(message)
    except BaseException:
        await trio.aclose_forcefully(stream)
        raise


def _describe_target(target: PathTarget) -> str:
    descriptions = {"dial": f"to {target.address}", "callback": f"by way of this node's address {target.address}"}
    return (descriptions | {"libp2p": "over libp2p", "relayed": "through the coordinator"})[target.method]
