"""A daemon's cluster membership: a coordinator's sessions with its workers, or a worker's with its coordinator."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

import trio

from p2p import tcp_retransmission
from p2p.address import Address, find_free_ports, get_advertised_addresses, get_reachable_addresses
from p2p.admission_limits import ADMISSION_TIMEOUT_SECONDS
from p2p.auth import admission
from p2p.auth.admission import DuplicateCoordinator, Hello, JoinAccepted, PeerInfo
from p2p.auth.secrets import acquire_identity
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.channel import MAX_MESSAGE_BYTES, Channel
from p2p.config import NodeConfig
from p2p.discovery.dht import Dht
from p2p.discovery.peer_discovery import PeerDiscovery
from p2p.errors import DuplicateCoordinatorError, P2pError, RefusedError
from p2p.libp2p.host import Libp2pConnection, Libp2pHost, open_host
from p2p.membership.duplicate_coordinators import CoordinatorAffinity, warn_duplicate_coordinator
from p2p.membership.member import HEARTBEAT_SECONDS, TICK_SECONDS, ControlMessage, DisconnectReason, Member
from p2p.membership.peer_warnings import PeerWarnings
from p2p.membership.suspend_detection import SuspendDetector
from p2p.network_errors import NETWORK_ERRORS
from p2p.streams import link_probe, manager
from p2p.streams.manager import StreamManager

_ADDRESS_POLL_SECONDS = 2


class Node:
    """The local peer, which owns discovery, admission, the member table and the streams to other nodes."""

    def __init__(self, config: NodeConfig, listen: Address, host: Libp2pHost, nursery: trio.Nursery) -> None:
        self.config = config
        self.listen_address = listen
        self.id = host.id
        self._addresses = tuple(get_advertised_addresses(listen, config.announce))
        self.members: dict[str, Member] = {}
        self._status = b""
        self.member_listeners: list[Callable[[Member], None]] = []
        """Callbacks for when a member joins, or changes its state or status."""
        self.peer_warnings = PeerWarnings()
        self.suspend_detector = SuspendDetector()
        credentials = TlsCredentials(config.token, self.id)
        self.stream_manager = StreamManager(self.get_peer_info, credentials, self.members, nursery)
        self._host = host
        self._nursery = nursery
        self._incarnation = secrets.token_hex(8)
        self._affinity = CoordinatorAffinity()
        self._dht_client_ids: set[str] = set()
        self._join_lock = trio.Lock()
        self._is_stopping = False
        self._dht = Dht(host, config.token, lambda peer_id: peer_id in self._dht_client_ids) if config.dht else None
        self.discovery = PeerDiscovery(self, host, self._dht)

    def get_peer_info(self) -> PeerInfo:
        return PeerInfo(self.id, self.config.name, self._addresses)

    def publish_status(self, status: bytes, *, immediately: bool) -> None:
        """Send `status` to current and future members: with the next heartbeat, or now if `immediately` is set."""
        self._status = status
        for member in self.members.values() if immediately else ():
            member.enqueue_message(None)

    async def change_token(self, token: Token) -> None:
        """Revoke the current token and adopt `token`. Return once the members are notified, or after a second."""
        self.config = dataclasses.replace(self.config, token=token)
        self.stream_manager.set_credentials(TlsCredentials(token, self.id))
        self._dht_client_ids.clear()
        if self._dht is not None:
            self._dht.set_token(token)
        connections = self._host.get_connections()
        with trio.CancelScope(shield=True):
            await self._disconnect_members("token_changed")
            for connection in connections:  # this also ends the streams that libp2p carries
                await connection.aclose()
        self.discovery.reset_backoff()

    async def _disconnect_members(self, reason: DisconnectReason) -> None:
        """End every session, and send `reason` to each member."""
        members = list(self.members.values())
        for member in members:
            member.begin_disconnect(reason)
        async with trio.open_nursery() as nursery:
            for member in members:
                nursery.start_soon(member.send_goodbye)

    def _check_token_current(self, token: Token) -> None:
        """Raise P2pError if `token` was replaced or the node is stopping, which can happen at any admission step."""
        if self._is_stopping or token is not self.config.token:
            raise P2pError("this node is stopping" if self._is_stopping else "the token has been changed")

    def _start_services(self) -> None:
        self._host.set_stream_handler(admission.PROTOCOL, self._accept_session)
        self._host.set_stream_handler(manager.PROTOCOL, self.stream_manager.accept_libp2p)
        self.stream_manager.register_service(link_probe.SERVICE, link_probe.serve_pings)
        self.stream_manager.direct_connector.listen(self.listen_address)
        self._nursery.start_soon(self.discovery.run)
        self._nursery.start_soon(self._monitor_members)
        self._nursery.start_soon(self._poll_addresses)
        self._nursery.start_soon(tcp_retransmission.adjust_retransmission_timeouts)

    async def _monitor_members(self) -> None:
        while True:
            await trio.sleep(TICK_SECONDS)
            if not self.suspend_detector.is_resuming:
                for member in list(self.members.values()):
                    member.check_liveness()
                    member.announce_addresses(self._addresses)

    async def _poll_addresses(self) -> None:
        while True:
            await trio.sleep(_ADDRESS_POLL_SECONDS)
            self._addresses = tuple(get_advertised_addresses(self.listen_address, self.config.announce))

    async def _accept_session(self, connection: Libp2pConnection, stream: trio.abc.Stream) -> None:
        channel = Channel(stream, admission.MAX_HANDSHAKE_MESSAGE_BYTES)
        try:
            remote_hello = await self.authenticate_peer(connection, channel)
            if remote_hello.role != self.config.role:
                await self.join_peer(connection, channel, remote_hello)
            elif self._dht is not None:
                await self._serve_dht_client(connection, self._dht)
        except RefusedError as error:
            self.peer_warnings.add(connection.peer_id, f"Refused a node at {connection.remote_host}: {error}.")
        except NETWORK_ERRORS:
            pass

    async def _serve_dht_client(self, connection: Libp2pConnection, dht: Dht) -> None:
        """Allow a worker that has the token, but no coordinator, to query this node's DHT."""
        for member in self.members.values():
            if member.role == "coordinator":
                dht.store_provider_record(member.peer_info)
        self._dht_client_ids.add(connection.peer_id)
        try:
            with trio.move_on_after(ADMISSION_TIMEOUT_SECONDS):
                await connection.inner.event_closed.wait()
        finally:
            self._dht_client_ids.discard(connection.peer_id)

    async def authenticate_peer(self, connection: Libp2pConnection, channel: Channel) -> Hello:
        """Run the admission handshake and return the peer's `Hello`, with the dialled address first.

        The result's `incarnation` combines those of both nodes, so it changes when either restarts.
        """
        self._check_token_current(token := self.config.token)
        local_hello = Hello(self.get_peer_info(), self.config.role, self.config.version, self._incarnation)
        with trio.fail_after(ADMISSION_TIMEOUT_SECONDS):
            is_initiator = connection.dialled_address is not None
            remote_hello = await admission.authenticate_peer(
                channel, token, local_hello, connection.peer_id, is_initiator=is_initiator
            )
        self._check_token_current(token)
        channel.max_message_bytes = MAX_MESSAGE_BYTES
        addresses = tuple(dict.fromkeys(filter(None, (connection.dialled_address, *remote_hello.peer_info.addresses))))
        peer_info = PeerInfo(remote_hello.peer_info.id, remote_hello.peer_info.name, addresses)
        if remote_hello.role == local_hello.role == "coordinator" and peer_info.id != self.id:
            warn_duplicate_coordinator(self.peer_warnings, local_hello.peer_info, peer_info)
        incarnation = " ".join(sorted((local_hello.incarnation, remote_hello.incarnation)))
        return Hello(peer_info, remote_hello.role, remote_hello.version, incarnation)

    async def join_peer(
        self,
        connection: Libp2pConnection,
        channel: Channel,
        remote_hello: Hello,
        on_joined: Callable[[], None] = lambda: None,
    ) -> None:
        """Run a session with an admitted peer until it ends. A worker accepts first, one coordinator at a time."""
        token = self.config.token
        with trio.fail_after(ADMISSION_TIMEOUT_SECONDS):
            if self.config.role == "worker":
                async with self._join_lock:
                    if current := self._affinity.find_conflict(remote_hello.peer_info, trio.current_time()):
                        await self._reject_duplicate(channel, current, remote_hello.peer_info)
                    if not all(member.is_overdue for member in self.members.values()):
                        raise P2pError("already joined")
                    await channel.send(JoinAccepted())
                    await admission.expect_message(channel, JoinAccepted)
                    self._check_token_current(token)
                    member = self._register_member(connection, remote_hello, replacing=list(self.members.values()))
            else:
                response = await admission.expect_message(channel, JoinAccepted | DuplicateCoordinator)
                if isinstance(response, DuplicateCoordinator):
                    self._on_control_message(response)
                    raise DuplicateCoordinatorError("it works for another coordinator")
                if await self._is_running_clone(remote_hello):
                    reason = f"a running node has the identity of {remote_hello.peer_info.name}"
                    await admission.refuse_peer(channel, f"{reason}. Delete worker.key from the copied data directory")
                await channel.send(JoinAccepted())
                self._check_token_current(token)
                existing = self.members.get(remote_hello.peer_info.id)
                member = self._register_member(connection, remote_hello, replacing=[existing] if existing else [])
        on_joined()
        async with connection:
            with self._host.admit_connection(connection):
                await member.run_session(connection, channel, lambda: self._status, self._on_control_message)
                # A new session may have taken over after an outage, while streams still use this connection.
                while member.state != "gone" and connection.stream_count > 1:
                    await trio.sleep(1)

    async def _reject_duplicate(self, channel: Channel, current: PeerInfo, duplicate: PeerInfo) -> NoReturn:
        """Notify the coordinators `current` and `duplicate` of each other, and raise DuplicateCoordinatorError."""
        warn_duplicate_coordinator(self.peer_warnings, current, duplicate, is_worker=True)
        for member in self.members.values():
            member.enqueue_message(DuplicateCoordinator(duplicate))
        await channel.send(DuplicateCoordinator(current))
        with contextlib.suppress(*NETWORK_ERRORS):  # closing the connection first could lose that message
            await channel.stream.receive_some()
        raise DuplicateCoordinatorError("this worker has another coordinator")

    def _on_control_message(self, message: ControlMessage) -> None:
        if isinstance(message, DuplicateCoordinator):
            warn_duplicate_coordinator(self.peer_warnings, self.get_peer_info(), message.peer_info)
        else:
            self.stream_manager.direct_connector.handle_dial_back_request(message)

    async def _is_running_clone(self, remote_hello: Hello) -> bool:
        """Return whether a running member has the peer's identity, as opposed to a restart that is not yet detected."""
        existing = self.members.get(remote_hello.peer_info.id)
        if existing is None or existing.incarnation == remote_hello.incarnation:
            return False
        heartbeat_count = existing.heartbeat_count
        await trio.sleep(2 * HEARTBEAT_SECONDS)
        return existing.heartbeat_count > heartbeat_count

    def _register_member(self, connection: Libp2pConnection, remote_hello: Hello, replacing: list[Member]) -> Member:
        self.peer_warnings.clear(remote_hello.peer_info.id)
        self.stream_manager.reset_route(remote_hello.peer_info)
        for existing in replacing:
            if existing.incarnation == remote_hello.incarnation:
                existing.renew_session(remote_hello.peer_info)
                return existing
            existing.mark_gone()
        self.members[remote_hello.peer_info.id] = member = Member(remote_hello, connection, self._on_member_change)
        self._on_member_change(member)
        return member

    def _on_member_change(self, member: Member) -> None:
        if member.state == "gone":
            del self.members[member.peer_info.id]
        if member.role == "coordinator":
            self._affinity.set_coordinator(member.peer_info, trio.current_time() if member.state == "gone" else None)
        for listener in self.member_listeners:
            listener(member)


@contextlib.asynccontextmanager
async def open_node(config: NodeConfig) -> AsyncIterator[Node]:
    """Yield a node that listens and discovers peers. No peer is handled before the block's first await.

    If the block ends without an error, the members are notified that this node has left.
    """
    listen = find_free_ports(config.listen)
    with acquire_identity(config.data_dir, config.role) as seed:
        async with (
            open_host(seed, listen, lambda: get_reachable_addresses(listen)) as host,
            trio.open_nursery() as nursery,
        ):
            node = Node(config, listen, host, nursery)
            node._start_services()
            try:
                yield node
            finally:
                node.member_listeners.clear()  # listeners must not report peers as lost when it is this node that stops
            node._is_stopping = True
            await node._disconnect_members("stopped")
            nursery.cancel_scope.cancel()
