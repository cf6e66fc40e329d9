"""Fetches a shard's weights on the event loop, while the proxy's thread sends them to the server."""

import math
from collections.abc import Sequence
from typing import Protocol

import trio

from rpc.protocol import wire
from rpc.protocol.weight_refs import CHUNK_REF, ChunkRef, unpack_refs
from rpc.protocol.wire import RpcError
from rpc.transport.poller import Poller

_ChunkRequests = list[tuple[ChunkRef, bytes]]


class WeightProvider(Protocol):
    async def prefetch_chunks(self, refs: Sequence[ChunkRef]) -> None:
        """Start fetching `refs`. This is called well before `get_chunk`, and in the same order."""

    async def get_chunk(self, ref: ChunkRef, tensor_name: bytes) -> bytes:
        """Return exactly the bytes that `ref` selects, which belong to the tensor `tensor_name`."""

    async def finish_loading(self) -> None:
        """Handle the end of the load. This is called once."""


class WeightLoader:
    """Passes chunks from a provider to the proxy. Call `run` on the event loop, and the rest in the poller's thread."""

    def __init__(self, provider: WeightProvider | None, poller: Poller) -> None:
        """Create a loader. If `provider` is None, the shard rejects weight references."""
        self._provider, self._poller = provider, poller
        self._is_finished = False
        # The size limit of the proxy's operation queue bounds the first two channels.
        self._prefetch_sender, self._prefetch_receiver = trio.open_memory_channel[_ChunkRequests](math.inf)
        self._request_sender, self._request_receiver = trio.open_memory_channel[_ChunkRequests](math.inf)
        self._chunk_sender, self._chunk_receiver = trio.open_memory_channel[bytes](0)

    async def run(self) -> None:
        if (provider := self._provider) is None:
            await self._prefetch_receiver.receive()
            raise RpcError("received SET_WEIGHTS, but the shard has no weight provider")

        async def prefetch_chunks() -> None:
            async for requests in self._prefetch_receiver:
                await provider.prefetch_chunks([ref for ref, _ in requests])
                self._request_sender.send_nowait(requests)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(prefetch_chunks)
            async for requests in self._request_receiver:
                for ref, tensor_name in requests:
                    await self._chunk_sender.send(await provider.get_chunk(ref, tensor_name))

    def schedule_prefetch(self, bodies: Sequence[bytes]) -> None:
        """Start prefetching the chunks that the SET_WEIGHTS `bodies` reference."""
        requests = [(unpack_refs(body[-CHUNK_REF.size :])[0], wire.get_tensor_name(body)) for body in bodies]
        if (size := max(ref.size for ref, _ in requests)) > wire.CHUNK_BYTES:
            raise RpcError(f"weight chunk of {size} bytes is over the limit of {wire.CHUNK_BYTES}")
        self._poller.call_soon(lambda: self._prefetch_sender.send_nowait(requests))

    def read_next_chunk(self) -> bytes:
        return self._poller.call_async(self._chunk_receiver.receive)

    def finish_loading(self) -> None:
        if self._provider and not self._is_finished:
            self._is_finished = True
            self._poller.call_async(self._provider.finish_loading)
