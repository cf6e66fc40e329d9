"""The head proxy's port serves only its engine."""

import socket

import pytest
import trio

from rpc.head.proxy import HeadProxy
from rpc.head.shard_connection import ShardSpec
from rpc.protocol import wire
from rpc.protocol.wire import RpcCommand
from rpc.transport.server_connection import RpcDeviceInfo
from tests.support.unauthenticated_clients import receive_or_eof


@pytest.mark.parametrize("is_trusted", [True, False])
async def test_static_responses_go_only_to_engine(nursery, is_trusted):
    async def is_engine():
        return is_trusted

    async def serve_connection(stream):
        async with stream:
            await proxy.serve_connection(0, stream, is_engine)

    shard_socket, shard_end = socket.socketpair()
    client, server = map(trio.SocketStream, trio.socket.socketpair())
    with shard_socket, shard_end:
        proxy = HeadProxy(
            [ShardSpec("shard", shard_socket, [RpcDeviceInfo(128, 1, 2, 3, is_cpu=False)])], {}, None, None
        )
        async with client:
            await client.send_all(wire.REQUEST_HEADER.pack(RpcCommand.GET_DEVICE_MEMORY, 4) + wire.U32.pack(0))
            nursery.start_soon(serve_connection, server)
            assert await receive_or_eof(client) == (
                wire.add_length_prefix(wire.U64_PAIR.pack(2, 3)) if is_trusted else b""
            )
        proxy.close()
