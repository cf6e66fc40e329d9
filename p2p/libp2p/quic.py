"""libp2p connections over QUIC, each under a quota from its first datagram.

py-libp2p's own listener is not used. It has no hook before a handshake ends, keeps state for connections that it has
evicted, and lets another account bind its port.
"""

import copy
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from aioquic.buffer import Buffer
from aioquic.quic.configuration import SMALLEST_MAX_DATAGRAM_SIZE
from aioquic.quic.events import ConnectionTerminated
from aioquic.quic.packet import QuicErrorCode, QuicPacketType, pull_quic_header
from localai_vendor.libp2p.abc import IMuxedConn
from localai_vendor.libp2p.transport.quic.connection import QUICConnection
from localai_vendor.libp2p.transport.quic.exceptions import QUICPeerVerificationError
from localai_vendor.libp2p.transport.quic.listener import ServerQuicConnection
from localai_vendor.libp2p.transport.quic.utils import create_quic_multiaddr

from p2p.address import Address
from p2p.admission_limits import ConnectionQuota, UnadmittedPool

log = logging.getLogger(__name__)

MAX_UNADMITTED_QUIC = 32  # each takes several times the memory of a TCP connection, and peers prefer TCP
_MAX_DATAGRAM_BYTES = 1 << 16
_CLOSE_TIMEOUT_SECONDS = 1
_RECEIVE_RETRY_SECONDS = 0.01


class _LimitedQuic(ServerQuicConnection):
    """The QUIC state of either end, under a quota. As a server, the base class requests a client certificate."""

    def __init__(self, quota: ConnectionQuota, **options: Any) -> None:
        super().__init__(**options)
        self.quota = quota

    def receive_datagram(self, data: bytes, addr: Any, now: float) -> None:
        if self.quota.check_read(len(data)):
            self.quota.record_read(len(data))
            super().receive_datagram(data, addr, now)
            # One frame opens every stream with a lower ID too, and no event reports those.
            if not self.quota.check_streams(self._local_max_streams_bidi.used + self._local_max_streams_uni.used):
                self._events.clear()


async def _close_on_expiry(connection: QUICConnection, quota: ConnectionQuota) -> None:
    try:
        with quota.scope:
            await connection._closed_event.wait()
    finally:
        quota.close()
        # `QUICConnection.close` would leave the task that accepts streams waiting for ever.
        with trio.move_on_after(_CLOSE_TIMEOUT_SECONDS, shield=True):
            connection._quic.close()
            await connection._transmit()
            event = ConnectionTerminated(error_code=QuicErrorCode.APPLICATION_ERROR, frame_type=None, reason_phrase="")
            await connection._handle_connection_terminated(event)


class QuicEndpoint[T]:
    """A QUIC dialer and listener. `register` is called after each handshake, and `dial` returns its result."""

    def __init__(
        self, transport: Any, nursery: trio.Nursery, register: Callable[[IMuxedConn, ConnectionQuota], Awaitable[T]]
    ) -> None:
        self._transport = transport
        self._nursery = nursery
        self._register = register
        self._server_configuration = transport._quic_configs["quic-v1_server"]
        self._inbound_pool = UnadmittedPool(MAX_UNADMITTED_QUIC)
        self._routes: dict[bytes, QUICConnection] = {}
        """Each inbound connection, by each of its current connection IDs."""
        self._connection_ids: dict[QUICConnection, set[bytes]] = {}

    async def dial(self, address: Address, pool: UnadmittedPool) -> T:
        quota = pool.add_connection()
        try:
            quic = _LimitedQuic(quota, configuration=copy.copy(self._transport._quic_configs["quic-v1_client"]))
            connection = self._create_connection(quic, address, None)
            self._nursery.start_soon(_close_on_expiry, connection, quota)
            return await self._authenticate(connection, quota)
        except BaseException:
            quota.close()
            raise

    async def serve(self, sock: trio.socket.SocketType) -> None:
        while True:
            try:
                data, address = await sock.recvfrom(_MAX_DATAGRAM_BYTES)
            except OSError:
                await trio.sleep(_RECEIVE_RETRY_SECONDS)
                continue
            try:
                self._route_datagram(data, address, sock)
            except Exception as error:  # a malformed datagram must not stop the listener
                log.debug("A datagram from %s was dropped: %r", address, error)

    def _route_datagram(self, data: bytes, address: Any, sock: trio.socket.SocketType) -> None:
        """Pass a datagram to its connection, whose own task handles the events so that no peer can stall another."""
        configuration = self._server_configuration
        header = pull_quic_header(Buffer(data=data), host_cid_length=configuration.connection_id_length)
        connection = self._routes.get(header.destination_cid)
        if connection is None:
            is_initial = header.packet_type == QuicPacketType.INITIAL and len(data) >= SMALLEST_MAX_DATAGRAM_SIZE
            if not is_initial or header.version not in configuration.supported_versions:
                return
            quota = self._inbound_pool.add_connection()
            quic = _LimitedQuic(
                quota, configuration=configuration, original_destination_connection_id=header.destination_cid
            )
            connection = self._create_connection(quic, address, sock)
            self._connection_ids[connection] = set()
            self._nursery.start_soon(self._run_inbound, connection, quota)
        connection._quic.receive_datagram(data, address, time.time())
        connection._signal_activity()
        self._update_routes(connection)

    def _update_routes(self, connection: QUICConnection) -> None:
        quic = connection._quic
        current_ids = {quic.original_destination_connection_id, *(host_cid.cid for host_cid in quic._host_cids)}
        if current_ids != self._connection_ids[connection]:
            self._remove_routes(connection)
            self._connection_ids[connection] = current_ids
            self._routes.update(dict.fromkeys(current_ids, connection))

    def _remove_routes(self, connection: QUICConnection) -> None:
        for connection_id in self._connection_ids.pop(connection):
            self._routes.pop(connection_id, None)

    async def _run_inbound(self, connection: QUICConnection, quota: ConnectionQuota) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._accept, connection, quota)
                await _close_on_expiry(connection, quota)
                nursery.cancel_scope.cancel()
        finally:
            self._remove_routes(connection)
            # Its reference cycles hold about 80 KiB, which a flood would accumulate until a full garbage collection.
            vars(connection._quic).clear()

    async def _accept(self, connection: QUICConnection, quota: ConnectionQuota) -> None:
        try:
            connection._nursery = self._transport._background_nursery
            await connection._start_background_tasks()
            await connection._connected_event.wait()
            await self._authenticate(connection, quota)
        except Exception as error:  # py-libp2p's errors share no base class
            log.debug("An inbound QUIC handshake failed: %r", error)
            quota.close()

    async def _authenticate(self, connection: QUICConnection, quota: ConnectionQuota) -> T:
        await connection.connect(self._transport._background_nursery)
        if not connection.is_peer_verified:  # py-libp2p would give a server with no certificate this node's own ID
            raise QUICPeerVerificationError("it has no certificate")
        return await self._register(connection, quota)

    def _create_connection(
        self, quic: _LimitedQuic, address: Any, sock: trio.socket.SocketType | None
    ) -> QUICConnection:
        return QUICConnection(
            quic_connection=quic,
            remote_addr=address,
            remote_peer_id=None,
            local_peer_id=self._transport._peer_id,
            is_initiator=quic.configuration.is_client,
            maddr=create_quic_multiaddr(address[0], address[1], "quic-v1"),
            transport=self._transport,
            security_manager=self._transport._security_manager,
            listener_socket=sock,
        )
