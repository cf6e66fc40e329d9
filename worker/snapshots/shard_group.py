"""A head's streams to its shards, for the duration of one snapshot operation."""

import contextlib
from collections.abc import AsyncIterator, Sequence

import trio

from p2p.channel import Channel, Message
from p2p.closing import close_all
from worker.protocol.snapshots import MAX_MESSAGE_BYTES, FindEntriesRequest, FindEntriesResponse, SnapshotKey
from worker.storage.weights import StreamFactory


class ShardGroup:
    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels

    def __len__(self) -> int:
        return len(self._channels)

    async def send_each(self, requests: Sequence[Message]) -> None:
        for channel, request in zip(self._channels, requests, strict=True):
            await channel.send(request)

    async def send_all(self, request: Message) -> None:
        await self.send_each([request] * len(self))

    async def receive_all[T](self, response_type: type[T]) -> list[T]:
        return [await channel.receive(response_type) for channel in self._channels]

    async def find_entries(self, key: SnapshotKey, names: list[str]) -> FindEntriesResponse:
        """Return whether every shard has each of `names`, and whether they all keep snapshots."""
        await self.send_all(FindEntriesRequest(key, names))
        responses = await self.receive_all(FindEntriesResponse)
        is_present = [all(response.is_present[index] for response in responses) for index in range(len(names))]
        return FindEntriesResponse(is_present, all(response.is_enabled for response in responses))


@contextlib.asynccontextmanager
async def open_shard_group(connectors: Sequence[StreamFactory]) -> AsyncIterator[ShardGroup]:
    streams: dict[int, trio.abc.Stream] = {}

    async def open_stream(index: int) -> None:
        streams[index] = await connectors[index]()

    try:
        async with trio.open_nursery() as nursery:
            for index in range(len(connectors)):
                nursery.start_soon(open_stream, index)
        yield ShardGroup([Channel(streams[index], MAX_MESSAGE_BYTES) for index in range(len(connectors))])
    finally:
        await close_all(streams.values())
