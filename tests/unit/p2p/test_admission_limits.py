"""The limits on a libp2p connection that has been accepted but not yet admitted."""

import contextlib
import errno
import socket

import pytest
import trio
import trio.testing
from aioquic.quic.events import ConnectionTerminated, ProtocolNegotiated, StreamDataReceived
from localai_vendor.libp2p.network.exceptions import SwarmException
from localai_vendor.libp2p.peer.peerinfo import PeerInfo
from localai_vendor.libp2p.utils import encode_delim

from p2p import admission_limits
from p2p.admission_limits import MAX_UNADMITTED, MAX_UNADMITTED_BYTES, MAX_UNADMITTED_STREAMS, UnadmittedPool
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.errors import P2pError
from p2p.libp2p import quic
from p2p.libp2p.host import build_multiaddrs
from tests.support.unauthenticated_clients import (
    MULTISTREAM_HEADER,
    QuicClient,
    open_loopback_host,
    open_negotiation,
    pack_client_hello_header,
    receive_or_eof,
)

SECRET = "a secret of more than twenty characters"
transports = pytest.mark.parametrize("transport", ["tcp", "quic"])


@pytest.fixture(autouse=True)
def disable_admission_timeout(monkeypatch):
    """Disable the timeout, so that a connection closes only if it exceeds another limit."""
    monkeypatch.setattr(admission_limits, "ADMISSION_TIMEOUT_SECONDS", 3600)


async def serve_echo(_connection, stream):
    async for data in stream:
        await stream.send_all(data)


async def count_echoed_bytes(connection, byte_count):
    """Send `byte_count` bytes on a new stream in chunks of 1 KiB, and return how many came back."""
    echoed_count = 0
    with contextlib.suppress(P2pError, trio.BrokenResourceError):
        async with await connection.open_stream("/echo") as stream:
            while echoed_count < byte_count:
                await stream.send_all(bytes(1024))
                if not (data := await stream.receive_some()):
                    break
                echoed_count += len(data)
    return echoed_count


async def test_pool_evicts_oldest_unadmitted_connection():
    pool = UnadmittedPool()
    admitted, closed, *quotas = (pool.add_connection() for _ in range(MAX_UNADMITTED))
    admitted.admit()
    closed.close()
    quotas += (pool.add_connection() for _ in range(3))
    assert [quota.scope.cancel_called for quota in [admitted, *quotas]] == [False, True] + [False] * MAX_UNADMITTED


async def test_pool_limits_total_streams():
    pool = UnadmittedPool()
    quotas = [pool.add_connection() for _ in range(admission_limits.MAX_POOL_STREAMS // MAX_UNADMITTED_STREAMS + 1)]
    assert all(quota.check_streams(MAX_UNADMITTED_STREAMS) for quota in quotas)
    assert [quota for quota in quotas if quota.scope.cancel_called] == quotas[:1]


async def test_tcp_evicts_oldest_before_handshake():
    async with open_loopback_host() as (_, address), contextlib.AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(await open_negotiation(address)) for _ in range(MAX_UNADMITTED + 1)]
        responses = []
        for stream in streams[:2]:
            await stream.send_all(encode_delim(b"/unknown"))
            responses.append(await receive_or_eof(stream))
        assert responses == [b"", encode_delim(b"na")]


async def test_quic_evicts_oldest_before_handshake(monkeypatch):
    monkeypatch.setattr(quic, "MAX_UNADMITTED_QUIC", 2)
    async with open_loopback_host() as (_, address):
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(QuicClient(address)) for _ in range(3)]
            for client in clients:
                await client.transmit()
            await clients[2].wait_for_event(ProtocolNegotiated)
            event_types = []
            for client in (clients[1], clients[0]):
                client.quic.send_stream_data(0, MULTISTREAM_HEADER)
                event_types.append(type(await client.wait_for_event(StreamDataReceived, ConnectionTerminated)))
            assert event_types == [StreamDataReceived, ConnectionTerminated]


@transports
async def test_timeout_closes_only_unadmitted_connections(mock_clock, transport):
    mock_clock.rate = 1
    async with open_loopback_host() as (server, address), open_loopback_host() as (client, _):
        server.set_stream_handler("/echo", serve_echo)
        member = await getattr(client, f"dial_{transport}")(address)
        assert await count_echoed_bytes(member, 1024) == 1024
        (inbound_member,) = server.get_connections()
        unadmitted_connection = await getattr(client, f"dial_{transport}")(address)
        with (
            server.admit_connection(inbound_member),
            client.admit_connection(member),
            client.admit_connection(unadmitted_connection),
        ):
            assert await count_echoed_bytes(unadmitted_connection, 1024) == 1024
            mock_clock.jump(admission_limits.ADMISSION_TIMEOUT_SECONDS)
            await unadmitted_connection.inner.event_closed.wait()
            assert await count_echoed_bytes(member, 1024) == 1024


async def test_oversized_noise_header_is_refused():
    async with open_loopback_host() as (_, address), await open_negotiation(address) as stream:
        await stream.send_all(encode_delim(b"/noise"))
        assert await stream.receive_some() == encode_delim(b"/noise")
        await stream.send_all(b"\xff\xff")
        assert await receive_or_eof(stream) == b""


@transports
async def test_byte_limit_applies_until_admission(transport):
    async with open_loopback_host() as (server, address), open_loopback_host() as (client, _):
        server.set_stream_handler("/echo", serve_echo)
        member = await getattr(client, f"dial_{transport}")(address)
        assert await count_echoed_bytes(member, 1024) == 1024
        with server.admit_connection(server.get_connections()[0]):
            assert await count_echoed_bytes(member, 2 * MAX_UNADMITTED_BYTES) == 2 * MAX_UNADMITTED_BYTES
        unadmitted_connection = await getattr(client, f"dial_{transport}")(address)
        assert 0 < await count_echoed_bytes(unadmitted_connection, 2 * MAX_UNADMITTED_BYTES) < MAX_UNADMITTED_BYTES


@transports
async def test_stream_limit_closes_connection(transport):
    async with open_loopback_host() as (_, address), open_loopback_host() as (client, _):
        connection = await getattr(client, f"dial_{transport}")(address)
        for _ in range(MAX_UNADMITTED_STREAMS):
            stream = await connection.inner.new_stream()
            await stream.write(MULTISTREAM_HEADER)
            assert await stream.read(len(MULTISTREAM_HEADER)) == MULTISTREAM_HEADER
        with client.admit_connection(connection):
            with pytest.raises(P2pError):
                await connection.open_stream("/unknown")
            await connection.inner.event_closed.wait()


async def test_quic_counts_implicitly_opened_streams():
    async with open_loopback_host() as (_, address):
        with QuicClient(address) as client:
            client.quic.send_stream_data(4 * MAX_UNADMITTED_STREAMS, MULTISTREAM_HEADER)
            event = await client.wait_for_event(StreamDataReceived, ConnectionTerminated)
            assert isinstance(event, ConnectionTerminated)


async def test_unadmitted_connection_gets_one_handler():
    async with open_loopback_host() as (server, address), open_loopback_host() as (client, _):
        server.set_stream_handler("/echo", serve_echo)
        connection = await client.dial_tcp(address)
        async with await connection.open_stream("/echo") as stream:
            await stream.send_all(b"x")
            assert await stream.receive_some() == b"x"
            assert await count_echoed_bytes(connection, 1024) == 0
            with server.admit_connection(server.get_connections()[0]):
                assert await count_echoed_bytes(connection, 1024) == 1024


@transports
async def test_closed_connections_leave_no_task(mock_clock, monkeypatch, transport):
    mock_clock.rate = 1
    monkeypatch.setattr(quic, "MAX_UNADMITTED_QUIC", 2)

    def count_tasks(task):
        return 1 + sum(count_tasks(child) for nursery in task.child_nurseries for child in nursery.child_tasks)

    async def count_settled_tasks():
        for _ in range(10):
            mock_clock.jump(admission_limits.ADMISSION_TIMEOUT_SECONDS)
            await trio.testing.wait_all_tasks_blocked()
        return count_tasks(trio.lowlevel.current_root_task())

    async with open_loopback_host() as (server, address), open_loopback_host() as (client, _):
        server.set_stream_handler("/echo", serve_echo)
        initial_count = await count_settled_tasks()
        for _ in range(4):
            connection = await getattr(client, f"dial_{transport}")(address)
            await connection.open_stream("/echo")
        await connection.aclose()
        assert await count_settled_tasks() == initial_count
        assert not server.get_connections() and not client.get_connections()


@pytest.mark.parametrize("transport_index", [0, 1], ids=["tcp", "quic"])
async def test_library_dial_is_guarded(transport_index):
    async with open_loopback_host() as (server, address), open_loopback_host() as (client, _):
        target = build_multiaddrs(address)[transport_index]
        await client.libp2p.connect(PeerInfo(server.libp2p.get_id(), [target]))
        (connection,) = client.get_connections()
        assert not client._quotas[connection.inner.muxed_conn].is_admitted
        with pytest.raises(SwarmException):
            await client.libp2p.get_network().dial_addr(target, client.libp2p.get_id())


async def test_udp_port_cannot_be_shared():
    async with open_loopback_host() as (_, address):
        with socket.socket(type=socket.SOCK_DGRAM) as sock, pytest.raises(OSError) as caught:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
        assert caught.value.errno == errno.EADDRINUSE


@pytest.mark.parametrize(
    ("header", "expected_message"),
    [
        (pack_client_hello_header(4097), "4097 bytes is over the limit of 4096"),
        (pack_client_hello_header(131_000), "in one record"),
        (b"\x16\x03\x01\x00\x01\x01", "in one record"),
    ],
    ids=["one-record", "many-records", "split-header"],
)
async def test_tls_refuses_oversized_client_hello(header, expected_message):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, await trio.testing.open_stream_to_socket_listener(listener) as client:
        await client.send_all(header)
        await client.send_eof()
        with pytest.raises(P2pError, match=expected_message):
            await TlsCredentials(Token(SECRET), "server").accept(await listener.accept())
        assert await receive_or_eof(client) == b""
