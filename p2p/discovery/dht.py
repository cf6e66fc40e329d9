"""Coordinator discovery through Kademlia, by way of any member or of a DHT server that the user configures."""

import contextlib
import ipaddress
from collections.abc import Callable

import trio
from localai_vendor.libp2p.abc import INetStream
from localai_vendor.libp2p.kad_dht.common import PROTOCOL_ID
from localai_vendor.libp2p.kad_dht.kad_dht import DHTMode, KadDHT, _encode_key
from localai_vendor.libp2p.peer.id import ID
from localai_vendor.libp2p.peer.peerinfo import PeerInfo as DhtPeer

from p2p.address import Address
from p2p.auth.admission import PeerInfo
from p2p.auth.token import Token
from p2p.libp2p.host import Libp2pConnection, Libp2pHost, build_multiaddrs

_QUERY_TIMEOUT_SECONDS = 8  # one dead peer can block a query for 20 s


def _build_libp2p_peer_info(peer_id: str, addresses: tuple[Address, ...]) -> DhtPeer:
    peer_multiaddrs = []
    for address in addresses:
        with contextlib.suppress(ValueError):  # a host name
            ipaddress.ip_address(address.host)
            peer_multiaddrs += build_multiaddrs(address)
    return DhtPeer(ID.from_base58(peer_id), peer_multiaddrs)


class Dht:
    """A Kademlia node that serves only admitted peers. The addresses that it finds are unauthenticated hints."""

    def __init__(self, host: Libp2pHost, token: Token, is_admitted: Callable[[str], bool]) -> None:
        self._kad = KadDHT(host.libp2p, DHTMode.SERVER)
        self.set_token(token)

        async def handle_if_admitted(stream: INetStream) -> None:
            if is_admitted(str(stream.muxed_conn.peer_id)):
                await self._kad.handle_stream(stream)
            else:
                await stream.reset()

        host.libp2p.set_stream_handler(PROTOCOL_ID, handle_if_admitted)

    def set_token(self, token: Token) -> None:
        """Derive the rendezvous key from `token`, and drop the provider records of the previous token."""
        self._key = token.derive_key("rendezvous").hex()
        self._kad.provider_store.providers.clear()

    def store_provider_record(self, coordinator: PeerInfo) -> None:
        """Store the provider record of `coordinator` locally, so that this node can serve it."""
        provider = _build_libp2p_peer_info(coordinator.id, coordinator.addresses)
        self._kad.provider_store.add_provider(_encode_key(self._key), provider)

    async def publish_provider_record(self, connection: Libp2pConnection) -> None:
        with trio.move_on_after(_QUERY_TIMEOUT_SECONDS):
            await self._add_routing_peer(connection)
            await self._kad.provide(self._key)
            await trio.sleep(1)  # a record is not acknowledged, and is lost if the connection closes immediately

    async def find_coordinator(self, connection: Libp2pConnection) -> list[Address]:
        self._kad.provider_store.providers.clear()  # py-libp2p queries no peer if it has a local record
        with trio.move_on_after(_QUERY_TIMEOUT_SECONDS):
            await self._add_routing_peer(connection)
            providers = await self._kad.find_providers(self._key)
            components = [str(multiaddr).split("/") for provider in providers for multiaddr in provider.addrs]
            return list({Address(parts[2], int(parts[4])) for parts in components if parts[3:4] == ["tcp"]})[:16]
        return []

    async def _add_routing_peer(self, connection: Libp2pConnection) -> None:
        assert connection.dialled_address is not None
        peer = _build_libp2p_peer_info(connection.peer_id, (connection.dialled_address,))
        await self._kad.routing_table.add_peer(peer, skip_server_mode_check=True)
