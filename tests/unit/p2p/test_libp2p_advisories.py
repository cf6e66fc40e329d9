"""Regression tests for py-libp2p's security advisories. Keep them when an upgrade replaces the guards."""

import struct
from types import SimpleNamespace

import pytest
import trio
from aioquic.quic.events import ConnectionTerminated, StreamDataReceived
from localai_vendor.libp2p.crypto import ed25519, rsa
from localai_vendor.libp2p.exceptions import BaseLibp2pError
from localai_vendor.libp2p.peer.id import ID
from localai_vendor.libp2p.protocol_muxer.exceptions import MultiselectClientError
from localai_vendor.libp2p.stream_muxer.yamux import yamux
from localai_vendor.libp2p.transport.quic.security import CertificateGenerator
from localai_vendor.libp2p.utils import encode_delim

from p2p.errors import P2pError
from tests.support.unauthenticated_clients import (
    MULTISTREAM_HEADER,
    QuicClient,
    open_loopback_host,
    open_negotiation,
    open_noise_session,
    pack_yamux_frame,
    receive_or_eof,
)

key_types = pytest.mark.parametrize("key_type", [ed25519, rsa], ids=["ed25519", "rsa"])


@pytest.fixture(scope="module")
def create_identity():
    """Return a function that returns a peer ID and a certificate for it, signed by its own key or by another."""
    keys = {key_type: [key_type.create_new_key_pair() for _ in range(2)] for key_type in (ed25519, rsa)}

    def create_certificate(key_type, *, is_forged):
        owner, other = keys[key_type]
        signer = (other if is_forged else owner).private_key
        peer_id = ID.from_pubkey(owner.public_key)
        private_key = SimpleNamespace(get_public_key=lambda: owner.public_key, sign=signer.sign)
        return str(peer_id), CertificateGenerator().generate_certificate(private_key, peer_id)

    return create_certificate


@key_types
@pytest.mark.parametrize("is_forged", [False, True])
async def test_quic_accept_verifies_signature(create_identity, key_type, is_forged):
    peer_id, tls_config = create_identity(key_type, is_forged=is_forged)
    async with open_loopback_host() as (server, address):
        with QuicClient(address, tls_config) as client:
            client.quic.send_stream_data(0, MULTISTREAM_HEADER)
            event = await client.wait_for_event(StreamDataReceived, ConnectionTerminated)
            assert isinstance(event, ConnectionTerminated) == is_forged
            assert [connection.peer_id for connection in server.get_connections()] == ([] if is_forged else [peer_id])


@key_types
@pytest.mark.parametrize("is_forged", [False, True])
async def test_quic_dial_verifies_signature(create_identity, key_type, is_forged):
    peer_id, tls_config = create_identity(key_type, is_forged=is_forged)
    async with open_loopback_host() as (server, address), open_loopback_host() as (client, _):
        (transport,) = [
            transport
            for transport in server.libp2p.get_network().transport_manager.get_transports()
            if "quic-v1" in transport.protocols()
        ]
        transport._security_manager.tls_config = tls_config
        transport._apply_tls_configuration(
            transport._quic_configs["quic-v1_server"], transport._security_manager.create_server_config()
        )
        if is_forged:
            with pytest.raises(P2pError, match="invalid signature"):
                await client.dial_quic(address)
        else:
            assert (await client.dial_quic(address)).peer_id == peer_id


@pytest.mark.parametrize(("size", "expected_response"), [(4096, encode_delim(b"na")), (4097, b"")])
async def test_accept_limits_negotiation_message(size, expected_response):
    async with open_loopback_host() as (_, address), await open_negotiation(address) as stream:
        await stream.send_all(encode_delim(b"x" * (size - 1)))
        assert await receive_or_eof(stream) == expected_response


async def test_dial_limits_negotiation_message(nursery):
    async def send_oversized_header(stream):
        await stream.send_all(encode_delim(b"x" * 4096))
        await trio.sleep_forever()

    (listener,) = await nursery.start(
        lambda **status: trio.serve_tcp(send_oversized_header, 0, host="127.0.0.1", **status)
    )
    async with open_loopback_host() as (client, address):
        with pytest.raises(P2pError, match="4097 exceeds maximum allowed 4096"):
            await client.dial_tcp(address._replace(port=listener.socket.getsockname()[1]))


async def is_ping_answered(session) -> bool:
    try:
        await session.write(pack_yamux_frame(yamux.TYPE_PING, yamux.FLAG_SYN, 0))
        while True:
            _, frame_type, flags, _, length = struct.unpack(yamux.YAMUX_HEADER_FORMAT, await session.read(12))
            if (frame_type, flags) == (yamux.TYPE_PING, yamux.FLAG_ACK):
                return True
            await session.read(length if frame_type == yamux.TYPE_DATA else 0)
    except BaseLibp2pError:
        return False


@pytest.mark.parametrize("flags", [0, yamux.FLAG_ACK, yamux.FLAG_SYN])
async def test_yamux_enforces_receive_window(flags):
    """The connection is admitted, so only the window limits it."""
    async with open_loopback_host() as (server, address), await trio.open_tcp_stream(*address) as stream:
        server.libp2p.get_network().set_stream_handler(lambda _: trio.sleep_forever())
        session = await open_noise_session(stream)
        await session.write(pack_yamux_frame(yamux.TYPE_WINDOW_UPDATE, yamux.FLAG_SYN, 1))
        while not server.get_connections():
            assert await is_ping_answered(session)
        with server.admit_connection(server.get_connections()[0]):
            await session.write(pack_yamux_frame(yamux.TYPE_DATA, 0, 1, bytes(yamux.DEFAULT_WINDOW_SIZE)))
            assert await is_ping_answered(session)
            stream_id, size = (3, yamux.DEFAULT_WINDOW_SIZE + 1) if flags == yamux.FLAG_SYN else (1, 1)
            try:
                await session.write(pack_yamux_frame(yamux.TYPE_DATA, flags, stream_id, bytes(size)))
            except BaseLibp2pError:  # the server closes the connection as soon as it has the header
                assert flags == yamux.FLAG_SYN
            assert not await is_ping_answered(session)


async def test_mplex_is_refused():
    async with open_loopback_host() as (_, address), await trio.open_tcp_stream(*address) as stream:
        with pytest.raises(MultiselectClientError):
            await open_noise_session(stream, "/mplex/6.7.0")
