"""The discovery loop, which dials the addresses from the token, --peer, mDNS and the DHT and joins their nodes."""

import contextlib
import secrets
from collections import deque
from collections.abc import Callable
from typing import Protocol

import trio

from p2p.address import Address, get_reachable_addresses
from p2p.auth import admission
from p2p.auth.admission import Hello
from p2p.channel import Channel
from p2p.config import NodeConfig
from p2p.discovery.dht import Dht
from p2p.discovery.mdns import MdnsDiscovery
from p2p.errors import DuplicateCoordinatorError, RefusedError
from p2p.libp2p.host import Libp2pConnection, Libp2pHost
from p2p.membership.member import TICK_SECONDS, Member
from p2p.membership.peer_warnings import PeerWarnings
from p2p.network_errors import NETWORK_ERRORS, describe_network_error

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 0.5
_REFUSED_RETRY_SECONDS = 15
_PROVIDE_INTERVAL_SECONDS = 45  # shorter than a warning's expiry, in case the peer is a duplicate coordinator
_WARNING_DELAY_SECONDS = 8
_DUPLICATE_RETRY_SECONDS = 5
_DUPLICATE_SCAN_SECONDS = 20
_NO_COORDINATOR = "no coordinator"  # the subject of a warning


class DiscoveryNode(Protocol):
    """The part of `Node` that discovery uses."""

    id: str
    config: NodeConfig
    listen_address: Address
    members: dict[str, Member]
    peer_warnings: PeerWarnings

    async def authenticate_peer(self, connection: Libp2pConnection, channel: Channel) -> Hello: ...

    async def join_peer(
        self, connection: Libp2pConnection, channel: Channel, remote_hello: Hello, on_joined: Callable[[], None]
    ) -> None: ...


class PeerDiscovery:
    def __init__(self, node: DiscoveryNode, host: Libp2pHost, dht: Dht | None) -> None:
        self._node = node
        self._config = node.config
        self._host = host
        self._dht = dht
        self._mdns = MdnsDiscovery(lambda: get_reachable_addresses(node.listen_address))
        self._address_hints: list[Address] = []
        self._active_attempts: dict[Address, object] = {}
        self._peer_ids: dict[Address, str] = {}
        self._ignored_peer_ids: deque[str] = deque(maxlen=256)
        """Other workers and other clusters' nodes, which the scan for duplicate coordinators skips."""
        self._dial_errors: dict[Address, str] = {}

    async def run(self) -> None:
        is_worker, configured_peers = self._config.role == "worker", self._config.peers
        async with trio.open_nursery() as nursery:
            if self._config.mdns and not self._node.listen_address.is_loopback:
                nursery.start_soon(self._mdns.run, None if is_worker else f"c{secrets.token_hex(6)}")
            if is_worker:
                nursery.start_soon(self._scan_for_duplicates, nursery)
            disconnected_at = trio.current_time()
            while True:
                if is_worker and not all(member.is_overdue for member in self._node.members.values()):
                    self._address_hints = list(next(iter(self._node.members.values())).peer_info.addresses)
                    disconnected_at = trio.current_time()
                    await trio.sleep(TICK_SECONDS)
                    continue
                for address in self._get_candidates(is_worker) - self._active_attempts.keys():
                    self._active_attempts[address] = attempt = object()
                    nursery.start_soon(self._run_attempt, address, attempt)
                if is_worker and trio.current_time() - disconnected_at > _WARNING_DELAY_SECONDS:
                    self._warn_no_coordinator()
                await trio.sleep(_POLL_SECONDS if is_worker or configured_peers else 1)

    def reset_backoff(self) -> None:
        """Retry every address immediately, regardless of when it was last dialled."""
        self._active_attempts.clear()

    async def _scan_for_duplicates(self, nursery: trio.Nursery) -> None:
        """Dial the other known addresses periodically while this worker is joined, to detect a second coordinator."""

        async def check_address(address: Address) -> None:
            with contextlib.suppress(*NETWORK_ERRORS):
                async with await self._host.dial(address) as connection:
                    if connection.peer_id not in (*self._node.members, *self._ignored_peer_ids):
                        await self._handshake_and_join(connection, lambda: None)

        while True:
            await trio.sleep(_DUPLICATE_SCAN_SECONDS)
            for coordinator in [member.peer_info for member in self._node.members.values() if member.state == "live"]:
                for address in self._get_candidates(is_worker=True) - {*coordinator.addresses, *self._config.bootstrap}:
                    nursery.start_soon(check_address, address)

    async def _handshake_and_join(self, connection: Libp2pConnection, on_joined: Callable[[], None]) -> bool:
        """Authenticate the peer. If it has the other role, run a session to its end and return True."""
        async with await connection.open_stream(admission.PROTOCOL) as stream:
            channel = Channel(stream, admission.MAX_HANDSHAKE_MESSAGE_BYTES)
            try:
                remote_hello = await self._node.authenticate_peer(connection, channel)
            except RefusedError:
                self._ignored_peer_ids.append(connection.peer_id)
                raise
            if remote_hello.role == self._config.role:
                self._ignored_peer_ids.append(connection.peer_id)
                return False
            await self._node.join_peer(connection, channel, remote_hello, on_joined)
            return True

    def _get_candidates(self, is_worker: bool) -> set[Address]:
        configured = {*self._config.peers, *(self._config.bootstrap if self._dht else ())}
        if is_worker:
            discovered = self._mdns.get_discovered_addresses()
            return {*configured, *self._config.token.addresses, *discovered, *self._address_hints}
        members = self._node.members
        live_ids = {peer_id for peer_id, member in members.items() if not member.is_overdue}
        # A worker that was dialled may be unable to dial, so the coordinator tries its other addresses.
        dialled = [member for member in members.values() if member.is_overdue and member.connection.dialled_address]
        fallback_addresses = {address for member in dialled for address in member.peer_info.addresses}
        return fallback_addresses | {address for address in configured if self._peer_ids.get(address) not in live_ids}

    def _warn_no_coordinator(self) -> None:
        if self._node.peer_warnings.active.keys() <= {_NO_COORDINATOR}:
            error_summary = "; ".join(f"{address}: {reason}" for address, reason in self._dial_errors.items())
            text = f"No coordinator found yet ({error_summary or 'no address is known, and none answers mDNS'})."
            text = f"{text} Still looking. `localai-worker doctor` finds the cause."
            self._node.peer_warnings.add(_NO_COORDINATOR, self._node.peer_warnings.active.get(_NO_COORDINATOR, text))

    async def _run_attempt(self, address: Address, attempt: object) -> None:
        retry_seconds: float = _RETRY_SECONDS
        try:
            retry_seconds = await self._connect_address(address, attempt)
        except RefusedError as error:
            self._node.peer_warnings.add(str(address), f"Cannot join the node at {address}: {error}.")
            retry_seconds = _REFUSED_RETRY_SECONDS
        except DuplicateCoordinatorError:
            retry_seconds = _DUPLICATE_RETRY_SECONDS
        except NETWORK_ERRORS as error:
            self._dial_errors[address] = describe_network_error(error)
            if self._config.role == "coordinator" and address in (*self._config.peers, *self._config.bootstrap):
                self._node.peer_warnings.add(str(address), f"Cannot reach {address}. Check that its port is open.")
        await trio.sleep(retry_seconds)
        self._release_address(address, attempt)

    def _on_joined(self, address: Address, attempt: object) -> None:
        self._node.peer_warnings.clear(str(address))
        self._node.peer_warnings.clear(_NO_COORDINATOR)
        self._release_address(address, attempt)  # if this session stalls, the address is dialled again

    def _release_address(self, address: Address, attempt: object) -> None:
        if self._active_attempts.get(address) is attempt:
            del self._active_attempts[address]

    async def _connect_address(self, address: Address, attempt: object) -> float:
        """Dial `address`, and join its node or query its DHT. Return the seconds to wait before the next attempt."""
        async with await self._host.dial(address) as connection:
            self._dial_errors.pop(address, None)
            self._peer_ids[address] = connection.peer_id
            is_node = address not in self._config.bootstrap
            if is_node and await self._handshake_and_join(connection, lambda: self._on_joined(address, attempt)):
                return 0
            if self._dht is None:
                return _REFUSED_RETRY_SECONDS
            if self._config.role == "coordinator":
                await self._dht.publish_provider_record(connection)
                return _PROVIDE_INTERVAL_SECONDS
            self._address_hints = await self._dht.find_coordinator(connection) or self._address_hints
            return 2 * _RETRY_SECONDS
