"""Clients without a token, for the tests of a node's admission limits. Each connects to a node on loopback."""

import contextlib
import secrets
import ssl
import struct
import time
from collections.abc import AsyncIterator

import trio
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated, HandshakeCompleted, StreamDataReceived
from localai_vendor.libp2p.crypto import ed25519, x25519
from localai_vendor.libp2p.io.trio import TrioTCPStream
from localai_vendor.libp2p.network.connection.raw_connection import RawConnection
from localai_vendor.libp2p.peer.id import ID
from localai_vendor.libp2p.protocol_muxer.multiselect_client import MultiselectClient
from localai_vendor.libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from localai_vendor.libp2p.security.noise import transport as noise
from localai_vendor.libp2p.stream_muxer.yamux import yamux
from localai_vendor.libp2p.transport.quic.security import CertificateGenerator
from localai_vendor.libp2p.utils import encode_delim, encode_uvarint

from p2p.address import Address, find_free_ports
from p2p.libp2p.host import Libp2pHost, open_host

MULTISTREAM_HEADER = encode_delim(b"/multistream/1.0.0")
_INCOMPLETE_MESSAGE = encode_uvarint(4096) + bytes(3500)


@contextlib.asynccontextmanager
async def open_loopback_host() -> AsyncIterator[tuple[Libp2pHost, Address]]:
    address = find_free_ports(Address("127.0.0.1", 0))
    async with open_host(secrets.token_bytes(32), address, list) as host:
        yield host, address


async def receive_or_eof(stream) -> bytes:
    """Return the next bytes, or nothing if the connection was closed or reset."""
    with contextlib.suppress(trio.BrokenResourceError):
        return bytes(await stream.receive_some())
    return b""


async def open_negotiation(address: Address) -> trio.SocketStream:
    """Connect over TCP, and return once the node has accepted the connection."""
    stream = await trio.open_tcp_stream(*address)
    await stream.send_all(MULTISTREAM_HEADER)
    assert await stream.receive_some() == MULTISTREAM_HEADER
    return stream


async def open_noise_session(stream: trio.SocketStream, muxer: str = yamux.PROTOCOL_ID):
    """Complete the Noise handshake with a new identity, and select `muxer`. The caller writes its frames."""
    keys = ed25519.create_new_key_pair()
    raw = RawConnection(TrioTCPStream(stream), True)
    await MultiselectClient().select_one_of([noise.PROTOCOL_ID], MultiselectCommunicator(raw))
    transport = noise.Transport(keys, noise_privkey=x25519.create_new_key_pair().private_key)
    session = await transport.secure_outbound(raw, None)
    await MultiselectClient().select_one_of([muxer], MultiselectCommunicator(session))
    return session


def pack_yamux_frame(frame_type: int, flags: int, stream_id: int, body: bytes = b"") -> bytes:
    return struct.pack(yamux.YAMUX_HEADER_FORMAT, 0, frame_type, flags, stream_id, len(body)) + body


class QuicClient(contextlib.ExitStack):
    """A minimal QUIC client, which sends and receives only during its method calls."""

    def __init__(self, address: Address, tls_config=None) -> None:
        super().__init__()
        if tls_config is None:
            keys = ed25519.create_new_key_pair()
            tls_config = CertificateGenerator().generate_certificate(keys.private_key, ID.from_pubkey(keys.public_key))
        configuration = QuicConfiguration(is_client=True, alpn_protocols=["libp2p"], verify_mode=ssl.CERT_NONE)
        configuration.certificate, configuration.private_key = tls_config.certificate, tls_config.private_key
        self.quic = QuicConnection(configuration=configuration)
        self.quic.connect(tuple(address), time.time())
        self._socket = self.enter_context(trio.socket.socket(type=trio.socket.SOCK_DGRAM))

    async def transmit(self) -> None:
        for data, address in self.quic.datagrams_to_send(time.time()):
            await self._socket.sendto(data, address)

    async def wait_for_event(self, *event_types):
        """Run the connection until it has an event of one of `event_types`, and return that event."""
        while True:
            while event := self.quic.next_event():
                is_bare_fin = isinstance(event, StreamDataReceived) and not event.data
                if isinstance(event, event_types) and not is_bare_fin:
                    await self.transmit()
                    return event
            await self.transmit()
            with trio.move_on_after(max(0.001, self.quic.get_timer() - time.time())):
                self.quic.receive_datagram(*await self._socket.recvfrom(1 << 16), time.time())
            if (timer := self.quic.get_timer()) is not None and timer <= time.time():
                self.quic.handle_timer(time.time())


def pack_client_hello_header(size: int) -> bytes:
    return b"\x16\x03\x01" + min(size + 4, 1 << 14).to_bytes(2) + b"\x01" + size.to_bytes(3)


async def hold_idle(stack: contextlib.AsyncExitStack, address: Address) -> None:
    await stack.enter_async_context(await trio.open_tcp_stream(*address))


async def hold_oversized(stack: contextlib.AsyncExitStack, address: Address) -> None:
    """Declare a message of 1 GiB, and send its first 256 KiB."""
    stream = await stack.enter_async_context(await trio.open_tcp_stream(*address))
    with contextlib.suppress(trio.BrokenResourceError):
        await stream.send_all(encode_uvarint(1 << 30) + bytes(256 << 10))


async def hold_yamux(stack: contextlib.AsyncExitStack, address: Address) -> None:
    """Open as many streams as an unadmitted peer may, each with an incomplete message."""
    session = await open_noise_session(await stack.enter_async_context(await trio.open_tcp_stream(*address)))
    frames = [
        pack_yamux_frame(yamux.TYPE_DATA, yamux.FLAG_SYN, 2 * index + 1, _INCOMPLETE_MESSAGE) for index in range(8)
    ]
    await session.write(b"".join(frames))


async def hold_quic(stack: contextlib.AsyncExitStack, address: Address) -> None:
    """Open as many streams as an unadmitted peer may, each with an incomplete message."""
    client = stack.enter_context(QuicClient(address))
    await client.wait_for_event(HandshakeCompleted, ConnectionTerminated)
    for index in range(8):
        client.quic.send_stream_data(4 * index, _INCOMPLETE_MESSAGE[:1200])
    await client.wait_for_event(StreamDataReceived, ConnectionTerminated)


async def hold_tls(stack: contextlib.AsyncExitStack, address: Address) -> None:
    """Declare the longest ClientHello that OpenSSL accepts, and send one record of it."""
    stream = await stack.enter_async_context(await trio.open_tcp_stream(*address.stream_address))
    with contextlib.suppress(trio.BrokenResourceError):
        await stream.send_all(pack_client_hello_header(131_000) + bytes((1 << 14) - 4))
