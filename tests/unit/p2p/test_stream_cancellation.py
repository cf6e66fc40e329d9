"""No stream operation has a side effect in a cancelled scope."""

import socket
from types import SimpleNamespace

import pytest
import trio

from p2p.address import Address
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.libp2p.stream_adapter import FlowControlledStream
from p2p.sockets import FastSocketStream
from rpc.transport.frame_reader import FrameReader

TOKEN = Token("a secret of more than twenty characters")


async def assert_cancelled(operation, *arguments):
    with trio.CancelScope() as scope:
        scope.cancel()
        await operation(*arguments)
    assert scope.cancelled_caught


@pytest.fixture
async def tls_pair():
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    streams = []

    async def accept_stream():
        streams.append(await TlsCredentials(TOKEN, "server").accept(await listener.accept()))

    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(accept_stream)
        client = await TlsCredentials(TOKEN, "client").connect(Address(*listener.socket.getsockname()), "server")
    async with client, streams[0]:
        yield client, streams[0]


async def test_cancelled_send_sends_nothing():
    sender, receiver = map(FastSocketStream, socket.socketpair())
    async with sender, receiver:
        await assert_cancelled(sender.send_all, b"cancelled")
        await sender.send_all(b"sent")
        assert await receiver.receive_some() == b"sent"


async def test_cancelled_receive_keeps_decrypted_bytes(tls_pair):
    sender, receiver = tls_pair
    await sender.send_all(b"ab")
    assert await receiver.receive_some(1) == b"a"
    await assert_cancelled(receiver.receive_some)
    assert await receiver.receive_some() == b"b"


async def test_cancelled_handshake_sends_nothing():
    client_socket, server_socket = socket.socketpair()
    context = TlsCredentials(TOKEN, "client")._client_context
    client = FastSocketStream(
        context.wrap_socket(client_socket, server_hostname="server", do_handshake_on_connect=False)
    )
    await assert_cancelled(client.do_handshake)
    await client.aclose()
    with server_socket:
        assert server_socket.recv(1) == b""


async def test_empty_flow_send_is_cancellable():
    await assert_cancelled(FlowControlledStream(SimpleNamespace()).send_all, b"")


async def test_cancelled_read_keeps_buffered_bytes():
    sender, receiver = map(FastSocketStream, socket.socketpair())
    async with sender, receiver:
        await sender.send_all(b"ab")
        reader = FrameReader(receiver)
        assert await reader.read(1) == b"a"
        await assert_cancelled(reader.read, 1)
        assert await reader.read(1) == b"b"
