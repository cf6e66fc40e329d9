"""A shard's connections to the other shards of its deployment. Each is opened on first use."""

import functools
import socket
from collections.abc import Awaitable, Callable

from rpc.protocol.wire import ConnectionClosedError, RpcError
from rpc.transport.buffered_socket import BufferedSocket, BytesLike
from rpc.transport.poller import Poller

_READ_AHEAD_BYTES = 64 << 20  # two batches of the widest models, so that the previous shard can start its next batch


class PeerDisconnectedError(RpcError):
    def __init__(self, rank: int) -> None:
        super().__init__(f"the shard with rank {rank} disconnected")
        self.rank = rank


class ShardPeer:
    """A connection to another shard, which raises PeerDisconnectedError with that shard's rank when it closes."""

    def __init__(self, rank: int, peer_socket: BufferedSocket) -> None:
        self._rank, self._socket = rank, peer_socket

    def send(self, data: BytesLike) -> None:
        try:
            self._socket.send(data)
        except ConnectionClosedError:
            raise PeerDisconnectedError(self._rank) from None

    def send_later(self, data: BytesLike) -> None:
        """Send `data` while the shard goes on to its next batch. The head's backpressure bounds the backlog."""
        try:
            self._socket.send_later(data)
        except ConnectionClosedError:
            raise PeerDisconnectedError(self._rank) from None

    def read(self, size: int) -> bytearray:
        try:
            return self._socket.read(size)
        except ConnectionClosedError:
            raise PeerDisconnectedError(self._rank) from None


class ShardPeerGroup:
    def __init__(
        self, rank: int, rank_count: int, connect: Callable[[int], Awaitable[socket.socket]] | None, poller: Poller
    ) -> None:
        """Create the group of shard `rank`. `connect` dials a higher rank, or waits for a lower rank to dial."""
        self._rank, self._rank_count, self._connect, self._poller = rank, rank_count, connect, poller

    @functools.cached_property
    def previous_peer(self) -> ShardPeer:
        return self._connect_peer(self._rank - 1)

    @functools.cached_property
    def next_peer(self) -> ShardPeer:
        return self._connect_peer(self._rank + 1)

    def connect_all(self) -> list[ShardPeer | None]:
        """Connect to every other shard. Return the connections in rank order, with None for this shard."""
        if self._rank_count < 2:
            raise RpcError(f"an all-reduce needs at least 2 ranks; rank_count is {self._rank_count}")
        return [None if rank == self._rank else self._connect_peer(rank) for rank in reversed(range(self._rank_count))][
            ::-1
        ]

    def _connect_peer(self, rank: int) -> ShardPeer:
        if (connect := self._connect) is None or not 0 <= rank < self._rank_count:
            raise RpcError(f"shard {self._rank} of {self._rank_count} has no peer with rank {rank}")
        return ShardPeer(
            rank, BufferedSocket(self._poller.call_async(lambda: connect(rank)), self._poller, _READ_AHEAD_BYTES)
        )
