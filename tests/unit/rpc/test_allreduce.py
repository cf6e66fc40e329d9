"""The all-reduce between shards, on socket pairs."""

import functools
import socket

import numpy as np
import pytest
import trio

from p2p.errors import get_primary_error
from rpc.shard.allreduce import AllReduce, needs_two_rounds
from rpc.shard.peers import PeerDisconnectedError, ShardPeerGroup
from rpc.transport.poller import Poller

pytestmark = pytest.mark.timeout(60)


async def run_allreduce(values, closed_rank=None):
    """Return the all-reduce result of each rank."""
    rank_count, totals, sockets = len(values), {}, {}
    for low in range(rank_count):
        for high in range(low):
            sockets[low, high], sockets[high, low] = socket.socketpair()

    async def connect(rank, other):
        return sockets[rank, other]

    async def run_rank(rank):
        with Poller() as poller:
            peers = ShardPeerGroup(rank, rank_count, functools.partial(connect, rank), poller)
            totals[rank] = await poller.run(lambda: AllReduce(peers.connect_all()).reduce_sum(values[rank].tobytes()))

    for other in set(range(rank_count)) - {closed_rank} if closed_rank is not None else ():
        sockets[closed_rank, other].close()
    async with trio.open_nursery() as nursery:
        for rank in set(range(rank_count)) - {closed_rank}:
            nursery.start_soon(run_rank, rank)
    return list(totals.values())


@pytest.mark.parametrize("rank_count", [2, 3, 4, 7])
@pytest.mark.parametrize("length", [1, 2048, 1_000_003])
async def test_allreduce_is_bitwise_identical(rank_count, length):
    """The longest tensor exceeds a socket's buffer, so ranks that sent without receiving would deadlock."""
    values = list(np.random.default_rng(0).standard_normal((rank_count, length), np.float32))
    assert await run_allreduce(values) == [functools.reduce(np.add, values).tobytes()] * rank_count
    assert needs_two_rounds(4 * length, rank_count) == (length > 2048 and rank_count > 2)


async def test_allreduce_reports_disconnected_rank():
    with pytest.raises(ExceptionGroup) as caught:
        await run_allreduce([np.ones(8, np.float32)] * 3, closed_rank=1)
    error = get_primary_error(caught.value)
    assert isinstance(error, PeerDisconnectedError) and error.rank == 1
