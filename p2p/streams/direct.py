"""Direct TLS connections between nodes: dialing, listening, and dial-backs for a node that cannot be dialled."""

import contextlib
import functools
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence

import trio
from msgspec import structs

from p2p.address import Address, bind_socket, resolve_bind_hosts
from p2p.auth.admission import PeerInfo
from p2p.auth.tls import TlsCredentials
from p2p.channel import Message
from p2p.connection_race import race_connections
from p2p.errors import P2pError
from p2p.membership.member import DialBackRequest, Member
from p2p.network_errors import NETWORK_ERRORS
from p2p.sockets import FastSocketStream
from p2p.streams.path_monitor import StreamTransport, send_first_messages
from p2p.streams.paths import PathTarget

HANDSHAKE_TIMEOUT_SECONDS = 10
_MAX_HANDSHAKES = 128

StreamHandler = Callable[[trio.abc.Stream], Awaitable[None]]


class DialBackResponse(Message, frozen=True):
    request_id: str
    address: Address
    """The requester's address that was dialled."""


def get_next_hop(members: Mapping[str, Member], peer: PeerInfo) -> Member:
    """Return `peer` if it is a member, or else the coordinator, which has a session with every worker."""
    if peer.id in members:
        return members[peer.id]
    for member in members.values():
        if member.role == "coordinator":
            return member
    raise P2pError("it has left the cluster")


def _make_direct_transport(stream: trio.abc.Stream, target: PathTarget) -> StreamTransport:
    assert isinstance(stream, FastSocketStream)
    try:
        return StreamTransport(stream, target, (stream.socket.getsockname()[0], stream.socket.getpeername()[0]))
    except OSError:  # the connection has been reset, which its first use will report
        return StreamTransport(stream, target, None)


class DirectConnector:
    """The TLS endpoint of a node. `handler` takes ownership of each connection that a peer has requested."""

    def __init__(
        self,
        get_local_info: Callable[[], PeerInfo],
        credentials: TlsCredentials,
        members: Mapping[str, Member],
        nursery: trio.Nursery,
        handler: StreamHandler,
    ) -> None:
        self.credentials = credentials
        self._get_local_info = get_local_info
        self._members = members
        self._nursery = nursery
        self._handler = handler
        self._pending_dial_backs: dict[str, trio.MemorySendChannel[StreamTransport]] = {}
        self._handshakes: dict[trio.CancelScope, None] = {}

    async def dial(self, node_id: str, address: Address) -> StreamTransport:
        stream = await self.credentials.connect(address.stream_address, node_id)
        return _make_direct_transport(stream, PathTarget("dial", address))

    async def dial_all(self, node_id: str, addresses: Sequence[Address]) -> StreamTransport:
        """Dial all `addresses` concurrently, so that the fastest interface is used."""
        return await race_connections([functools.partial(self.dial, node_id, address) for address in addresses])

    async def request_dial_back(
        self, peer: PeerInfo, addresses: tuple[Address, ...], *, is_exact: bool
    ) -> StreamTransport:
        request_id = secrets.token_hex(16)
        self._pending_dial_backs[request_id], receiver = trio.open_memory_channel[StreamTransport](0)
        try:
            requester = structs.replace(self._get_local_info(), addresses=addresses)
            get_next_hop(self._members, peer).enqueue_message(DialBackRequest(peer.id, requester, request_id, is_exact))
            return await receiver.receive()
        finally:
            del self._pending_dial_backs[request_id]

    def handle_dial_back_request(self, request: DialBackRequest) -> None:
        if request.dialer_id == self._get_local_info().id:
            with contextlib.suppress(RuntimeError):  # the node is ending, and libp2p's tasks outlive its nursery
                self._nursery.start_soon(self._dial_back, request)
        elif request.dialer_id in self._members:
            self._members[request.dialer_id].enqueue_message(request)

    def complete_dial_back(self, response: DialBackResponse, stream: trio.abc.Stream) -> bool:
        """Pass `stream` to the task that requested the dial-back. Return False if that task is no longer waiting."""
        if (sender := self._pending_dial_backs.get(response.request_id)) is not None:
            sender.send_nowait(_make_direct_transport(stream, PathTarget("callback", response.address)))
        return sender is not None

    async def _dial_back(self, request: DialBackRequest) -> None:
        member = self._members.get(request.requester.id)  # the member's record has the address that is known to work
        requester = member.peer_info if member and not request.is_exact else request.requester
        with contextlib.suppress(*NETWORK_ERRORS):
            with trio.fail_after(HANDSHAKE_TIMEOUT_SECONDS):
                transport = await self.dial_all(requester.id, requester.addresses)
            assert transport.target.address is not None
            await send_first_messages(transport.stream, DialBackResponse(request.request_id, transport.target.address))
            await self._handler(transport.stream)

    def listen(self, address: Address) -> None:
        for host in resolve_bind_hosts(address.host):
            sock = bind_socket(Address(host, address.port).stream_address)
            sock.listen(_MAX_HANDSHAKES)
            listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
            self._nursery.start_soon(self._accept_connections, listener)

    async def _accept_connections(self, listener: trio.SocketListener) -> None:
        async with listener:
            while True:
                try:
                    self._nursery.start_soon(self._accept_connection, await listener.accept())
                except OSError:  # out of descriptors
                    await trio.sleep(0.1)

    async def _accept_connection(self, tcp_stream: trio.SocketStream) -> None:
        if len(self._handshakes) >= _MAX_HANDSHAKES:  # evict the oldest, so that idle connections cannot block members
            oldest = next(iter(self._handshakes))
            oldest.cancel()
            del self._handshakes[oldest]
        stream = None
        with contextlib.suppress(*NETWORK_ERRORS), trio.move_on_after(HANDSHAKE_TIMEOUT_SECONDS) as handshake:
            self._handshakes[handshake] = None
            stream = await self.credentials.accept(tcp_stream)
        self._handshakes.pop(handshake, None)
        if stream is not None:
            await self._handler(stream)
