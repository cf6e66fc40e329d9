import socket

import trio

from p2p.sockets import FastSocketStream
from worker.snapshots.shard_group import open_shard_group


async def test_cancellation_closes_every_stream():
    sockets = [sock for _ in range(2) for sock in socket.socketpair()]
    unopened = iter(sockets)

    async def connect():
        return FastSocketStream(next(unopened))

    with trio.CancelScope() as scope:
        async with open_shard_group([connect] * len(sockets)):
            scope.cancel()
    assert [sock.fileno() for sock in sockets] == [-1] * 4
