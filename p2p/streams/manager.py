"""Authenticated, encrypted byte streams between any two nodes of a cluster."""

import contextlib
import functools
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import trio

from p2p.address import Address
from p2p.auth.admission import PeerInfo
from p2p.auth.tls import TlsCredentials
from p2p.channel import Channel, Message
from p2p.connection_race import race_connections
from p2p.errors import P2pError, UnreachableError
from p2p.membership.member import Member
from p2p.network_errors import NETWORK_ERRORS, describe_network_error
from p2p.sockets import FastSocketStream
from p2p.streams.direct import HANDSHAKE_TIMEOUT_SECONDS, DialBackResponse, DirectConnector, StreamHandler, get_next_hop
from p2p.streams.path_monitor import PathMonitor, ResumeRequest, StreamTransport, send_first_messages
from p2p.streams.path_probes import PathProbeRequest, serve_probe
from p2p.streams.paths import NetworkPath, PathTarget, Route
from p2p.streams.resumable import ResumableStream, UnknownStream
from p2p.streams.splice import bridge_to_socket_pair, splice_streams

if TYPE_CHECKING:
    from p2p.libp2p.host import Libp2pConnection

log = logging.getLogger(__name__)

PROTOCOL = "/localai-cluster/lane/1"
_FIRST_DIAL_TIMEOUT_SECONDS = 2
_DIAL_BACK_DELAY_SECONDS = 0.25


class ServiceRequest(Message, frozen=True):
    service: str


class RelayRequest(Message, frozen=True):
    """A request that the coordinator relay the rest of this stream to the node `target_id`."""

    target_id: str


class NewStreamRequest(Message, frozen=True):
    """A request to use the rest of this connection as the first transport of a `ResumableStream`."""

    stream_id: str


_FirstMessage = ServiceRequest | RelayRequest | NewStreamRequest | ResumeRequest | PathProbeRequest | DialBackResponse


class StreamManager:
    """Opens streams to other nodes' services, and dispatches inbound streams by their first message."""

    def __init__(
        self,
        get_local_info: Callable[[], PeerInfo],
        credentials: TlsCredentials,
        members: Mapping[str, Member],
        nursery: trio.Nursery,
    ) -> None:
        self.path_listeners: list[Callable[[str, NetworkPath], None]] = []
        """Callbacks that receive a peer's ID and the new path when the streams to that peer migrate."""
        self.direct_connector = DirectConnector(get_local_info, credentials, members, nursery, self._dispatch_stream)
        self._get_local_info = get_local_info
        self._id = get_local_info().id
        self._members = members
        self._nursery = nursery
        self._services: dict[str, StreamHandler] = {}
        self._routes: dict[str, Route] = {}
        self._monitors: dict[str, PathMonitor] = {}
        self._streams: dict[str, ResumableStream] = {}
        """The streams that can still be resumed, by stream ID."""
        self._resume_attempts: dict[str, int] = {}

    def register_service(self, service: str, handler: StreamHandler) -> None:
        """Run `handler` for each stream to `service`, and then close the stream. A network error ends only that one."""
        self._services[service] = handler

    def get_route(self, node_id: str) -> Route | None:
        """Return the route of the most recent stream to `node_id`, or None if it is unknown."""
        return "local" if node_id == self._id else self._routes.get(node_id)

    def reset_route(self, peer: PeerInfo) -> None:
        """Record that a new session with `peer` has begun, possibly on another network."""
        if monitor := self._monitors.get(peer.id):
            monitor.add_peer_addresses(peer.addresses)
        else:
            self._routes.pop(peer.id, None)

    def set_credentials(self, credentials: TlsCredentials) -> None:
        """Terminate every stream to another node, and use `credentials` for new streams."""
        self.direct_connector.credentials.revoke()
        self.direct_connector.credentials = credentials
        for stream in self._streams.values():
            stream.terminate()

    async def open_stream(self, peer: PeerInfo, service: str, message: Message | None = None) -> trio.abc.Stream:
        """Open a stream to `service` on the best working path, and send `message`. The caller closes the stream."""
        try:
            with trio.fail_after(2 * HANDSHAKE_TIMEOUT_SECONDS):
                stream = await self._open_raw_stream(peer)
            await send_first_messages(stream, ServiceRequest(service), *([] if message is None else [message]))
        except NETWORK_ERRORS as error:
            problem = f"node {peer.name} cannot be reached from {self._get_local_info().name}"
            raise UnreachableError(f"{problem}: {describe_network_error(error)}", peer.id) from error
        return stream

    @contextlib.asynccontextmanager
    async def as_socket_stream(self, source: trio.abc.Stream) -> AsyncIterator[FastSocketStream]:
        """Yield `source` as a stream with a socket that a thread can use. `source` is closed when the block ends."""
        socket_stream = source if isinstance(source, FastSocketStream) else bridge_to_socket_pair(self._nursery, source)
        try:
            yield socket_stream
        finally:
            await trio.aclose_forcefully(socket_stream)

    async def _open_raw_stream(self, peer: PeerInfo) -> trio.abc.Stream:
        """Open a stream whose remote end is passed to the peer's `_dispatch_stream`."""
        if peer.id == self._id:
            local_end, remote_end = map(FastSocketStream, socket.socketpair())
            self._nursery.start_soon(self._dispatch_stream, remote_end)
            return local_end
        transport, stream_id = await self._connect_any(peer), secrets.token_hex(16)
        await send_first_messages(transport.stream, NewStreamRequest(stream_id))
        stream = self._start_stream(transport.stream, stream_id)
        self._routes[peer.id] = transport.target.route
        self._nursery.start_soon(self._follow_paths, peer, stream, stream_id, transport)
        return stream

    def _start_stream(self, transport: FastSocketStream, stream_id: str) -> ResumableStream:
        async def run_stream() -> None:
            try:
                await stream.run()
            finally:
                del self._streams[stream_id]
                self._resume_attempts.pop(stream_id, None)

        self._streams[stream_id] = stream = ResumableStream(transport)
        self._nursery.start_soon(run_stream)
        return stream

    async def _follow_paths(
        self, peer: PeerInfo, stream: ResumableStream, stream_id: str, transport: StreamTransport
    ) -> None:
        def report_switch(path: NetworkPath) -> None:
            self._routes[peer.id] = path.target.route
            for listener in self.path_listeners:
                listener(peer.id, path)

        async def run_monitor(monitor: PathMonitor) -> None:
            await monitor.run()
            if self._monitors.get(peer.id) is monitor:
                del self._monitors[peer.id]

        if (monitor := self._monitors.get(peer.id)) is None or monitor.has_stopped:
            self._monitors[peer.id] = monitor = PathMonitor(self, peer, transport.target, report_switch)
            self._nursery.start_soon(run_monitor, monitor)
        await monitor.manage_stream(stream, stream_id, transport)

    async def _connect_any(self, peer: PeerInfo) -> StreamTransport:
        """Try the selected path, then every direct one, and then libp2p or the coordinator."""
        route, monitor = self._routes.get(peer.id), self._monitors.get(peer.id)
        # While a monitor keeps probing the direct paths, an indirect route is known to be the only one.
        if route in (None, "direct") or monitor is None:
            selected = [monitor.selected.target] if monitor and monitor.selected.is_up else []
            addresses = dict.fromkeys((*peer.addresses, *(monitor.peer_addresses if monitor else ())))
            attempts: list[Callable[[], Awaitable[StreamTransport]]] = [
                *(functools.partial(self.connect, peer, target) for target in selected),
                functools.partial(self.direct_connector.dial_all, peer.id, tuple(addresses)),
                functools.partial(
                    self.direct_connector.request_dial_back, peer, self.get_own_addresses(), is_exact=False
                ),
            ]
            timeout = HANDSHAKE_TIMEOUT_SECONDS / 2 if route == "direct" else _FIRST_DIAL_TIMEOUT_SECONDS
            with contextlib.suppress(P2pError), trio.move_on_after(timeout):
                return await race_connections(attempts, _DIAL_BACK_DELAY_SECONDS)
        return await self.connect(peer, self.get_indirect_target(peer))

    def get_own_addresses(self) -> tuple[Address, ...]:
        return self._get_local_info().addresses

    def get_indirect_target(self, peer: PeerInfo) -> PathTarget:
        return PathTarget("libp2p" if peer.id in self._members else "relayed")

    async def connect(self, peer: PeerInfo, target: PathTarget) -> StreamTransport:
        """Open a connection to the peer's `_dispatch_stream`. Raises one of `NETWORK_ERRORS` on failure."""
        if target.address and target.method == "dial":
            return await self.direct_connector.dial(peer.id, target.address)
        if target.address:
            return await self.direct_connector.request_dial_back(peer, (target.address,), is_exact=True)
        member = get_next_hop(self._members, peer)
        if member.peer_info.id == peer.id:
            connection = member.connection
            stream = await connection.open_stream(PROTOCOL)
            return StreamTransport(bridge_to_socket_pair(self._nursery, stream), target, connection)
        stream = await self._open_raw_stream(member.peer_info)
        await send_first_messages(stream, RelayRequest(peer.id))
        return StreamTransport(bridge_to_socket_pair(self._nursery, stream), target, member.peer_info.id)

    async def accept_libp2p(self, connection: Libp2pConnection, stream: trio.abc.Stream) -> None:
        if connection.peer_id in self._members:
            await self._dispatch_stream(stream)

    async def _serve_transport(
        self, stream: trio.abc.Stream, handler: Callable[[FastSocketStream], Awaitable[None]]
    ) -> None:
        """Transfer ownership of `stream` to `handler`, as a plain socket stream."""
        if type(stream) is FastSocketStream:
            return await handler(stream)
        closed = trio.Event()
        await handler(bridge_to_socket_pair(self._nursery, stream, closed))
        await closed.wait()  # a libp2p stream lasts only as long as its handler

    async def _accept_stream(self, stream_id: str, transport: FastSocketStream) -> None:
        if stream_id in self._streams:
            return await transport.aclose()
        await self._dispatch_stream(self._start_stream(transport, stream_id))

    async def _resume_stream(self, request: ResumeRequest, transport: FastSocketStream) -> None:
        stream = self._streams.get(request.stream_id)
        if stream is None or stream.finished.is_set():
            async with transport:
                await Channel(transport).send(UnknownStream())
                with trio.move_on_after(HANDSHAKE_TIMEOUT_SECONDS):
                    async for _ in transport:  # closing with unread bytes would reset it, and lose that message
                        pass
        elif request.attempt <= self._resume_attempts.get(request.stream_id, 0):  # superseded by a later attempt
            await transport.aclose()
        else:
            self._resume_attempts[request.stream_id] = request.attempt
            with contextlib.suppress(*NETWORK_ERRORS):
                await stream.resume(transport)

    async def _dispatch_stream(self, stream: trio.abc.Stream) -> None:
        is_transferred = False
        try:
            with trio.fail_after(HANDSHAKE_TIMEOUT_SECONDS):
                request = await Channel(stream).receive(_FirstMessage)
            match request:
                case ServiceRequest(service) if service in self._services:
                    await self._services[service](stream)
                case RelayRequest(target_id) if target_id in self._members:
                    with trio.fail_after(2 * HANDSHAKE_TIMEOUT_SECONDS):
                        remote_end = await self._open_raw_stream(self._members[target_id].peer_info)
                    async with remote_end:
                        await splice_streams(stream, remote_end)
                case NewStreamRequest(stream_id):
                    is_transferred = True
                    await self._serve_transport(stream, functools.partial(self._accept_stream, stream_id))
                case ResumeRequest():
                    is_transferred = True
                    await self._serve_transport(stream, functools.partial(self._resume_stream, request))
                case PathProbeRequest():
                    await serve_probe(stream, request, self.get_own_addresses)
                case DialBackResponse():
                    is_transferred = self.direct_connector.complete_dial_back(request, stream)
        except* (*NETWORK_ERRORS, trio.WouldBlock) as errors:
            log.debug("A peer stream ended: %s", describe_network_error(errors))
        except* Exception:
            log.exception("A peer stream's handler failed")
        finally:
            if not is_transferred:
                await trio.aclose_forcefully(stream)
