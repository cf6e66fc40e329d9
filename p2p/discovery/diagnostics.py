"""Connectivity checks that test each transport to a node separately, without joining the cluster."""

import contextlib
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import trio

from p2p.address import Address, find_free_ports, get_reachable_addresses
from p2p.auth import admission
from p2p.auth.admission import Hello, PeerInfo
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.channel import Channel
from p2p.discovery.mdns import MdnsDiscovery
from p2p.errors import RefusedError
from p2p.libp2p.host import Libp2pConnection, Libp2pHost, open_host
from p2p.network_errors import NETWORK_ERRORS, describe_network_error

_PROBE_TIMEOUT_SECONDS = 3


@dataclass
class Reachability:
    """The result of checking one address. Each error field is None unless that check failed."""

    tcp_error: str | None = None
    quic_error: str | None = None
    admission_error: str | None = None
    stream_error: str | None = None
    name: str = ""


class NetworkDiagnostics:
    def __init__(self, host: Libp2pHost, listen: Address, name: str, version: str, token: Token | None) -> None:
        self._host = host
        self._listen_address = listen
        self._token = token
        self._local_hello = Hello(PeerInfo(host.id, name, ()), "worker", version, "")

    async def browse_mdns(self) -> list[Address]:
        """Return the addresses of the coordinators that respond to mDNS."""
        mdns = MdnsDiscovery(lambda: get_reachable_addresses(self._listen_address))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mdns.run, None)
            with trio.move_on_after(_PROBE_TIMEOUT_SECONDS):
                while not mdns.get_discovered_addresses():
                    await trio.sleep(0.1)
            nursery.cancel_scope.cancel()
            return mdns.get_discovered_addresses()

    async def check_reachability(self, address: Address) -> Reachability:
        reachability, connections = Reachability(), []

        async def try_dial(error_field: str, dial: Callable[[Address], Awaitable[Libp2pConnection]]) -> None:
            try:
                with trio.fail_after(_PROBE_TIMEOUT_SECONDS):
                    address_infos = await trio.socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
                    connections.append(await dial(Address(str(address_infos[0][4][0]), address.port)))
            except NETWORK_ERRORS as error:
                setattr(reachability, error_field, describe_network_error(error))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(try_dial, "tcp_error", self._host.dial_tcp)
            nursery.start_soon(try_dial, "quic_error", self._host.dial_quic)
        if connections and self._token:
            try:
                with trio.fail_after(_PROBE_TIMEOUT_SECONDS):
                    async with await connections[0].open_stream(admission.PROTOCOL) as stream:
                        peer_id = connections[0].peer_id
                        channel = Channel(stream, admission.MAX_HANDSHAKE_MESSAGE_BYTES)
                        remote_hello = await admission.authenticate_peer(
                            channel, self._token, self._local_hello, peer_id, is_initiator=True
                        )
            except NETWORK_ERRORS as error:
                reachability.admission_error = (
                    str(error) if isinstance(error, RefusedError) else describe_network_error(error)
                )
                return reachability
            reachability.name = remote_hello.peer_info.name
            try:
                with trio.fail_after(_PROBE_TIMEOUT_SECONDS):
                    credentials = TlsCredentials(self._token, self._host.id)
                    await (await credentials.connect(address.stream_address, peer_id)).aclose()
            except NETWORK_ERRORS as error:
                reachability.stream_error = describe_network_error(error)
        return reachability


@contextlib.asynccontextmanager
async def open_diagnostics(
    host: str, name: str, version: str, token: Token | None
) -> AsyncIterator[NetworkDiagnostics]:
    listen = find_free_ports(Address(host, 0))
    async with open_host(secrets.token_bytes(32), listen, list) as libp2p_host:
        yield NetworkDiagnostics(libp2p_host, listen, name, version, token)
