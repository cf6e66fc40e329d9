"""The all-reduce of the ranks' partial results, which tensor parallelism needs twice per layer."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rpc.transport.buffered_socket import BytesLike

SECOND_ROUND_BYTES = 48 << 10
"""The number of bytes that a gigabit LAN transfers in the latency of a second round of messages."""


class AllReducePeer(Protocol):
    def send(self, data: BytesLike) -> None: ...

    def read(self, size: int) -> bytearray: ...


def needs_two_rounds(size: int, rank_count: int) -> bool:
    """Return whether a reduce-scatter and an all-gather are faster than one round, for a tensor of `size` bytes.

    In one round each rank sends its whole tensor to every other rank. In two it sends less than twice the tensor.
    """
    return size * (rank_count - 1) * (rank_count - 2) / rank_count > SECOND_ROUND_BYTES


class AllReduce:
    """An all-reduce whose result is bitwise identical on every rank, because it always sums in rank order."""

    def __init__(self, peers: Sequence[AllReducePeer | None]) -> None:
        """Create the all-reduce. `peers` has a connection for each rank, and None at this rank's index."""
        self._peers = peers
        self._rank = peers.index(None)
        # Each rank sends to its successor first, so that no switch port has several senders at once.
        send_order = [(rank, peers[rank]) for rank in (*range(self._rank, len(peers)), *range(self._rank))]
        self._send_order = [(rank, peer) for rank, peer in send_order if peer]
        np.seterr(all="ignore")  # this applies only to the calling thread

    def reduce_sum(self, local_data: BytesLike) -> BytesLike:
        """Return the elementwise sum of the F32 values of all ranks."""
        rank_count = len(self._peers)
        if not needs_two_rounds(len(local_data), rank_count):
            for _, peer in self._send_order:
                peer.send(local_data)
            return self._sum_parts(local_data)
        boundaries = [len(local_data) // 4 * rank // rank_count * 4 for rank in range(rank_count + 1)]
        parts = [memoryview(local_data)[start:end] for start, end in itertools.pairwise(boundaries)]
        for rank, peer in self._send_order:
            peer.send(parts[rank])
        local_sum = self._sum_parts(parts[self._rank])
        for _, peer in self._send_order:
            peer.send(local_sum)
        return b"".join(
            [peer.read(len(part)) if peer else local_sum for peer, part in zip(self._peers, parts, strict=True)]
        )

    def _sum_parts(self, local_data: BytesLike) -> BytesLike:
        size = len(local_data)
        first, second, *rest = [
            np.frombuffer(peer.read(size) if peer else local_data, np.float32) for peer in self._peers
        ]
        total = first + second
        for part in rest:
            total += part
        return total.tobytes()
