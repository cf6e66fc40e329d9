"""A failed TLS connection must not affect the other connections of its thread."""

import socket
import ssl

import pytest
import trio

from p2p.address import Address
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token


@pytest.fixture
async def connect_tls():
    credentials = TlsCredentials(Token.parse("a token that is only for tests"), "node")
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    streams = []

    async def accept_stream():
        streams.append(await credentials.accept(await listener.accept()))

    async def connect_tls():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_stream)
            client = await credentials.connect(Address(*listener.socket.getsockname()), "node")
        streams.append(client)
        return client.socket, streams[-2].socket

    yield connect_tls
    for resource in (listener, *streams):
        await resource.aclose()


@pytest.mark.parametrize("by_another_library", [False, True])
async def test_failed_write_spares_other_connections(connect_tls, by_another_library):
    (broken, _), (client, server) = await connect_tls(), await connect_tls()
    socket.socket.shutdown(broken, socket.SHUT_RDWR)

    def fail_to_write():
        with pytest.raises((BrokenPipeError, ssl.SSLError)):
            (ssl.SSLSocket if by_another_library else type(broken)).send(broken, b"x")

    fail_to_write()
    with pytest.raises(ssl.SSLWantReadError):
        client.recv_into(bytearray(1))
    fail_to_write()
    with pytest.raises(ssl.SSLWantWriteError):
        while client.send(bytes(1 << 14)):
            pass
    assert server.recv(1) == b"\0"
    fail_to_write()
    await connect_tls()
