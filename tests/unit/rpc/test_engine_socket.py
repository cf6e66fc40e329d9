"""The head proxy's connection from the engine."""

import socket

import trio

from rpc.head.engine_socket import EngineSocket
from rpc.transport.poller import Poller


async def test_read_returns_bytes_received_during_flush():
    """A flush to a full shard socket polls every socket, so it may receive the engine's last request."""
    engine_socket, proxy_socket = socket.socketpair()
    with engine_socket, proxy_socket, Poller() as poller:

        def flush_to_full_socket():
            engine_socket.send(b"request")
            poller.poll()

        connection = EngineSocket(proxy_socket, poller, on_idle=flush_to_full_socket)
        with trio.fail_after(10):
            assert await poller.run(lambda: connection.read(7)) == b"request"
