"""A connection and stream API over py-libp2p, with the workarounds that belong to no sibling module."""

import contextlib
import functools
import logging
import math
import socket
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, cast

import trio
from localai_vendor.libp2p import new_host
from localai_vendor.libp2p.abc import IMuxedConn, INetStream
from localai_vendor.libp2p.crypto import ed25519, x25519
from localai_vendor.libp2p.custom_types import TProtocol
from localai_vendor.libp2p.host.basic_host import BasicHost
from localai_vendor.libp2p.network.config import RetryConfig
from localai_vendor.libp2p.network.connection.swarm_connection import SwarmConn
from localai_vendor.libp2p.network.exceptions import SwarmException
from localai_vendor.libp2p.network.swarm import Swarm
from localai_vendor.libp2p.peer.id import ID
from localai_vendor.libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from localai_vendor.libp2p.security.noise import transport as noise
from localai_vendor.libp2p.stream_muxer.yamux import yamux
from localai_vendor.libp2p.stream_muxer.yamux.yamux import YamuxStream
from localai_vendor.libp2p.transport.quic.config import QUICTransportConfig
from localai_vendor.libp2p.transport.quic.connection import QUICConnection
from localai_vendor.multiaddr import Multiaddr

from p2p.address import Address, bind_socket, resolve_bind_hosts
from p2p.admission_limits import MAX_UNADMITTED, ConnectionQuota, UnadmittedPool
from p2p.connection_race import race_connections
from p2p.errors import P2pError, get_primary_error
from p2p.libp2p.advisories import install_guards
from p2p.libp2p.quic import QuicEndpoint
from p2p.libp2p.stream_adapter import FlowControlledStream
from p2p.libp2p.tcp import TcpEndpoint

log = logging.getLogger(__name__)

_MAX_OUTBOUND_BYTES = 128 << 10  # an external DHT server is never admitted, and its responses list many peers
_DIAL_TIMEOUT_SECONDS = 4
_OPEN_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 10
_WINDOW_POLL_SECONDS = 0.01  # yamux has no event for window updates, and polls at this interval itself
_QUIC_DELAY_SECONDS = 0.3
"""TCP is dialled first: it is about 40 times faster in py-libp2p, and detects a killed peer immediately."""


def build_multiaddrs(address: Address) -> list[Multiaddr]:
    """Return the TCP and QUIC multiaddrs of `address`, whose host must be an IP address."""
    ip = f"/ip{6 if ':' in address.host else 4}/{address.host}"
    return [Multiaddr(f"{ip}/tcp/{address.port}"), Multiaddr(f"{ip}/udp/{address.port}/quic-v1")]


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # py-libp2p's errors share no base class
        cause = get_primary_error(error)
        while not isinstance(cause.__cause__, KeyError | None):  # a KeyError's message is only the key
            cause = get_primary_error(cause.__cause__)
        raise P2pError(getattr(cause, "strerror", None) or str(cause) or "no answer") from error


class Libp2pConnection(trio.abc.AsyncResource):
    """An encrypted connection whose peer ID is authenticated. The peer has not necessarily proved the token."""

    def __init__(
        self, host: Libp2pHost, inner: SwarmConn, dialled_address: Address | None = None, remote_host: str = ""
    ) -> None:
        self._host = host
        self.inner = inner
        self.dialled_address = dialled_address
        self.remote_host = dialled_address.host if dialled_address else remote_host
        self.peer_id = str(inner.muxed_conn.peer_id)
        self.transport = "quic" if isinstance(inner.muxed_conn, QUICConnection) else "tcp"

    @property
    def stream_count(self) -> int:
        return 0 if self.inner.event_closed.is_set() else len(self.inner.get_streams())

    async def open_stream(self, protocol: str) -> trio.abc.Stream:
        """Open a stream on this connection. py-libp2p's API chooses the connection itself, and prefers a dead one."""
        sender, receiver = trio.open_memory_channel[trio.abc.Stream](0)
        with receiver:
            if not self._host.start_soon(self._run_outbound_stream, protocol, sender):
                raise P2pError("this node is stopping")
            try:
                return await receiver.receive()
            except trio.EndOfChannel:
                raise P2pError("it does not answer as a node of localai-cluster") from None

    async def _run_outbound_stream(self, protocol: str, sender: trio.MemorySendChannel[trio.abc.Stream]) -> None:
        with sender, contextlib.suppress(Exception):
            with trio.fail_after(_OPEN_TIMEOUT_SECONDS):
                raw = await self.inner.new_stream()
                negotiate = self._host.libp2p.multiselect_client.select_one_of
                await negotiate([TProtocol(protocol)], MultiselectCommunicator(raw))
            await _run_stream(raw, sender.send, close_after=False)

    async def aclose(self) -> None:
        self._host.close_soon(self)


class _WindowAwareStream:
    """A yamux stream whose writes wait for send window. yamux fails a write after 5 s, even in a transient outage."""

    def __init__(self, raw: INetStream, muxed: YamuxStream) -> None:
        self.read = raw.read
        self._raw = raw
        self._muxed = muxed

    async def write(self, data: bytes) -> None:
        while data:
            while self._muxed.send_window <= 0 and not self._muxed.closed:
                await trio.sleep(_WINDOW_POLL_SECONDS)
            size = max(1, self._muxed.send_window)
            await self._raw.write(data[:size])
            data = data[size:]


async def _run_stream(
    raw: INetStream, handler: Callable[[FlowControlledStream], Awaitable[None]], *, close_after: bool
) -> None:
    muxed = cast(Any, raw).muxed_stream
    stream = FlowControlledStream(_WindowAwareStream(raw, muxed) if isinstance(muxed, YamuxStream) else raw)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stream.run)
        try:
            await handler(stream)
        except trio.BrokenResourceError:  # the task that requested the stream has stopped waiting
            close_after = True
        except Exception:  # `_suppress_errors` would hide a bug in the handler
            log.exception("A stream's handler failed")
        if close_after:
            await stream.aclose()
    with trio.move_on_after(_CLOSE_TIMEOUT_SECONDS), contextlib.suppress(Exception):
        await raw.close()


class Libp2pHost:
    """A libp2p host that dials and accepts TCP and QUIC connections, each under an admission quota."""

    def __init__(self, libp2p: BasicHost, nursery: trio.Nursery) -> None:
        self.libp2p = libp2p
        self._nursery = nursery
        self.id = str(libp2p.get_id())
        self._swarm = cast(Swarm, libp2p.get_network())
        self._quotas: weakref.WeakKeyDictionary[IMuxedConn, ConnectionQuota] = weakref.WeakKeyDictionary()
        self._outbound_pool = UnadmittedPool(max_bytes=_MAX_OUTBOUND_BYTES)
        _, quic_multiaddr = build_multiaddrs(Address("127.0.0.1", 1))
        quic_transport = self._swarm.transport_manager.transport_for_dialing(quic_multiaddr)
        self._tcp = TcpEndpoint(self._swarm.upgrader, nursery, self._register_connection)
        self._quic = QuicEndpoint(quic_transport, nursery, self._register_connection)

    async def _register_connection(self, session: IMuxedConn, quota: ConnectionQuota) -> SwarmConn:
        self._quotas[session] = quota
        return await self._swarm.add_conn(session, "outbound" if session.is_initiator else "inbound")

    def _listen(self, address: Address, sockets: contextlib.AsyncExitStack) -> None:
        tcp_socket = sockets.enter_context(trio.socket.from_stdlib_socket(bind_socket(address)))
        tcp_socket.listen(MAX_UNADMITTED)
        udp_socket = sockets.enter_context(trio.socket.from_stdlib_socket(bind_socket(address, socket.SOCK_DGRAM)))
        self._nursery.start_soon(self._tcp.serve, trio.SocketListener(tcp_socket))
        self._nursery.start_soon(self._quic.serve, udp_socket)

    def set_stream_handler(
        self, protocol: str, handler: Callable[[Libp2pConnection, trio.abc.Stream], Awaitable[None]]
    ) -> None:
        """Run `handler` for each stream of `protocol`. An unadmitted connection gets one such stream at a time."""
        busy_sessions: set[IMuxedConn] = set()

        async def accept_stream(raw: Any) -> None:
            session = raw.swarm_conn.muxed_conn
            if session in busy_sessions and not self._quotas[session].is_admitted:
                await raw.reset()
                return
            connection = Libp2pConnection(self, raw.swarm_conn, remote_host=(raw.get_remote_address() or ["?"])[0])

            async def run_handler(stream: trio.abc.Stream) -> None:
                try:
                    await handler(connection, stream)
                finally:
                    busy_sessions.discard(session)

            busy_sessions.add(session)
            await _run_stream(raw, run_handler, close_after=True)

        self.libp2p.set_stream_handler(TProtocol(protocol), accept_stream)

    def close_soon(self, connection: Libp2pConnection) -> None:
        """Close `connection` in the background, since a dead peer can block that until the quota's deadline."""
        scope = self._quotas[connection.inner.muxed_conn].scope
        scope.deadline = min(scope.deadline, trio.current_time() + _CLOSE_TIMEOUT_SECONDS)
        self.start_soon(_suppress_errors(connection.inner.close))

    def get_connections(self) -> list[Libp2pConnection]:
        return [Libp2pConnection(self, cast(SwarmConn, inner)) for inner in self._swarm.get_connections()]

    def start_soon(self, task: Callable[..., Awaitable[None]], *arguments: object) -> bool:
        """Start `task`, or return False if the nursery has closed. py-libp2p's tasks call this, and outlive it."""
        try:
            self._nursery.start_soon(task, *arguments)
        except RuntimeError:
            return False
        return True

    @contextlib.contextmanager
    def admit_connection(self, connection: Libp2pConnection) -> Iterator[None]:
        """Remove the quota's limits from `connection`, and close the connection when the block ends."""
        self._quotas[connection.inner.muxed_conn].admit()
        try:
            yield
        finally:
            self.close_soon(connection)

    async def dial(self, address: Address) -> Libp2pConnection:
        """Connect to the peer at `address`, whatever its ID.

        py-libp2p's own dial requires the peer ID, which users do not provide. It also tries only one address per
        transport, and blocks a peer for a minute after one failure.
        """
        with _translate_errors(), trio.fail_after(_DIAL_TIMEOUT_SECONDS):
            address_infos = await trio.socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
            resolved = [Address(str(entry[4][0]), address.port) for entry in address_infos[:3]]
            tcp_attempts = [functools.partial(self.dial_tcp, ip) for ip in resolved]
            quic_attempts = [functools.partial(self.dial_quic, ip) for ip in resolved]
            connection = await race_connections(tcp_attempts + quic_attempts, _QUIC_DELAY_SECONDS)
        if connection.transport == "quic":  # QUIC also wins when the peer has only just begun to listen
            with contextlib.suppress(P2pError), trio.move_on_after(2 * _QUIC_DELAY_SECONDS):
                tcp_connection = await race_connections(tcp_attempts)
                await connection.aclose()
                return tcp_connection
        return connection

    async def dial_tcp(self, address: Address) -> Libp2pConnection:
        with _translate_errors():
            return Libp2pConnection(self, await self._tcp.dial(address, self._outbound_pool), address)

    async def dial_quic(self, address: Address) -> Libp2pConnection:
        with _translate_errors():
            return Libp2pConnection(self, await self._quic.dial(address, self._outbound_pool), address)

    async def _dial_multiaddr(self, target: Multiaddr, peer_id: ID, source: object = None) -> SwarmConn:
        """Dial for py-libp2p, whose DHT follows referrals, so that those connections have a quota too."""
        dialers = {"tcp": self.dial_tcp, "udp": self.dial_quic}
        try:
            _, _, host, transport, port, *_ = str(target).split("/")
            with trio.fail_after(_DIAL_TIMEOUT_SECONDS):
                connection = await dialers[transport](Address(host, int(port)))
        except (KeyError, ValueError, P2pError, trio.TooSlowError) as error:
            raise SwarmException(f"cannot dial {target}") from error
        if connection.peer_id != str(peer_id):
            await connection.aclose()
            raise SwarmException(f"{target} has peer ID {connection.peer_id}; expected {peer_id}")
        return connection.inner


def _suppress_errors(task: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[None]]:
    """Wrap `task` to log its exceptions. An error on one connection or stream would otherwise stop the swarm."""

    async def wrapper(*args: Any) -> None:
        try:
            await task(*args)
        except Exception:
            log.debug("A libp2p task failed", exc_info=True)

    return wrapper


@contextlib.asynccontextmanager
async def open_host(
    seed: bytes, listen: Address, get_addresses: Callable[[], list[Address]]
) -> AsyncIterator[Libp2pHost]:
    logging.getLogger("libp2p").addHandler(logging.NullHandler())
    install_guards()
    keys = ed25519.create_new_key_pair(seed)
    bind_addresses = [Address(ip, listen.port) for ip in resolve_bind_hosts(listen.host)]
    libp2p: Any = new_host(
        key_pair=keys,
        # The default list accepts plaintext.
        sec_opt={noise.PROTOCOL_ID: noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)},
        # The default list accepts mplex, which has no flow control.
        muxer_opt={TProtocol(yamux.PROTOCOL_ID): yamux.Yamux},
        listen_addrs=[multiaddr for address in bind_addresses for multiaddr in build_multiaddrs(address)],
        enable_quic=True,
        # By default a QUIC stream is reset when a read has waited 30 s.
        quic_transport_opt=QUICTransportConfig(STREAM_READ_TIMEOUT=math.inf, max_connections_per_peer=16),
        addrs_factory=lambda _: [multiaddr for address in get_addresses() for multiaddr in build_multiaddrs(address)],
    )
    # The Identify protocol would reveal this machine's addresses to unauthenticated peers.
    for protocol in list(libp2p.get_mux().handlers):
        libp2p.remove_stream_handler(protocol)
    libp2p._should_identify_peer = lambda _: False
    swarm = libp2p.get_network()
    swarm.retry_config = RetryConfig(max_retries=0)
    swarm.set_stream_handler(_suppress_errors(swarm.common_stream_handler))
    # The quotas replace py-libp2p's limits, which unauthenticated peers can exhaust to lock out members.
    swarm.set_resource_manager(None)
    swarm.auto_connector.record_disconnect = lambda _: None  # it would retain every unauthenticated peer's ID
    async with libp2p.run([]), contextlib.AsyncExitStack() as sockets, trio.open_nursery() as nursery:
        await swarm.auto_connector.stop()  # it would dial every known peer
        await swarm.connection_pruner.stop()  # in a flood it would close the oldest connections, which are members'
        run_task = swarm.manager.run_task
        swarm.manager.run_task = lambda task, *args, **options: run_task(_suppress_errors(task), *args, **options)
        host = Libp2pHost(libp2p, nursery)
        swarm._dial_addr_single_attempt = host._dial_multiaddr
        try:
            for address in bind_addresses:
                host._listen(address, sockets)
        except OSError as error:
            raise P2pError(f"Cannot listen on {listen}: {error.strerror}. Choose another with --listen.") from None
        yield host
        nursery.cancel_scope.cancel()
