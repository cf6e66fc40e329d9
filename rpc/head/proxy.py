"""The RPC proxy beside the engine. It serves static queries locally, and forwards other requests compactly.

Each shard has a thread, which owns a `ShardConnection` and a `CommandTranslator`. This module starts those threads, and
passes each the connections that the engine opens to its shard.
"""

import contextlib
import functools
import math
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence

import trio

from rpc.head.checkpoints import MemorySearch
from rpc.head.command_translator import CommandTranslator
from rpc.head.engine_socket import EngineSocket
from rpc.head.pipeline_state import PipelineState
from rpc.head.shard_connection import ShardConnection, ShardSpec
from rpc.head.slot_transfer import SlotRestore, SlotSave
from rpc.head.weight_resolver import ChunkLookup, TensorLocations, WeightResolver
from rpc.protocol import wire
from rpc.protocol.wire import SET_HEADER_BYTES, TENSOR, ConnectionClosedError, RpcError
from rpc.transport.frame_reader import FrameReader
from rpc.transport.poller import Poller
from rpc.transport.server_connection import get_static_response

_MAX_STATIC_REQUEST_BYTES = 11 * TENSOR.size + SET_HEADER_BYTES


class HeadProxy:
    def __init__(
        self,
        shards: Sequence[ShardSpec],
        tensor_locations: TensorLocations,
        get_chunks: ChunkLookup,
        search_memory: MemorySearch,
    ) -> None:
        """Create a proxy for `shards`.

        `get_chunks` returns the chunk references for one of `tensor_locations`. `search_memory` reads the engine's
        memory.
        """
        self._weight_resolvers = [
            WeightResolver(tensor_locations if shard.accepts_weight_refs else {}, shard.slices, get_chunks)
            for shard in shards
        ]
        self._shards, self._search_memory = shards, search_memory
        self.secret = secrets.token_bytes(16)
        """The value that starts each placeholder, handle and marker."""
        self._translators: dict[int, CommandTranslator] = {}
        self._pipeline = PipelineState(len(shards))
        self._channels = [trio.open_memory_channel[tuple[socket.socket, bytes]](0) for _ in shards]
        """For each shard, the engine's new connections with the bytes already read from them."""
        self._engine_sockets: list[socket.socket] = []

    @property
    def is_waiting(self) -> bool:
        """Whether the engine is blocked on a shard."""
        return any(activity.blocked_until == math.inf for activity in self._pipeline.activities)

    @property
    def packet_count(self) -> int:
        """The number of packets sent to all shards."""
        return sum(activity.packet_count for activity in self._pipeline.activities)

    async def run(self) -> None:
        """Run a thread for each shard. Raise ShardDisconnectedError as soon as a shard disconnects."""

        async def run_thread(index: int) -> None:
            with Poller() as poller:
                await poller.run(functools.partial(self._serve_shard, index, poller))

        try:
            async with trio.open_nursery() as nursery:
                for index in range(len(self._shards)):
                    nursery.start_soon(run_thread, index)
        finally:
            self._translators.clear()  # they reference buffers, which must not wait for the garbage collector

    def close(self) -> None:
        """Close the engine's connections, which `run` leaves open.

        Call this after the engine has exited. The engine aborts when a connection closes, which could mask the root
        cause of a failure.
        """
        for engine_socket in self._engine_sockets:
            engine_socket.close()

    def finish_loading(self) -> set[bytes]:
        """Stop replacing tensor data with references, and return the names of the tensors that were replaced."""
        return {name for resolver in self._weight_resolvers for name in resolver.finish_loading()}

    @contextlib.contextmanager
    def intercept_save(self) -> Iterator[list[SlotSave]]:
        """Yield each shard's part in the one slot save that the engine must start and finish within the block."""
        saves = [SlotSave(self.secret) for _ in self._shards]
        for index, translator in self._translators.items():
            translator.slot_save = saves[index]
        try:
            yield saves
        finally:
            for translator in self._translators.values():
                translator.slot_save = None

    @contextlib.contextmanager
    def intercept_restore(self, nonce: bytes, row_count: int) -> Iterator[None]:
        """Translate the engine's restore of `row_count` tokens. The block must last until the shards have finished."""
        for translator in self._translators.values():
            translator.slot_restore, translator.checkpoints.restore_nonce = SlotRestore(nonce, row_count), nonce
        try:
            yield
        finally:
            for translator in self._translators.values():
                translator.slot_restore = None

    async def serve_connection(
        self, index: int, stream: trio.SocketStream, is_engine: Callable[[], Awaitable[bool]]
    ) -> None:
        """Serve a connection to shard `index`. Nothing is read or sent unless `is_engine` confirms the client."""
        if not await is_engine():
            return
        reader = FrameReader(stream)
        with contextlib.suppress(RpcError, trio.BrokenResourceError):
            while True:
                command, size = await reader.read_request_header()
                body = await reader.read(size if size <= _MAX_STATIC_REQUEST_BYTES else 0)
                if (response := get_static_response(command, body, self._shards[index].devices)) is None:
                    break
                await stream.send_all(wire.add_length_prefix(response))
            initial_bytes = wire.REQUEST_HEADER.pack(command, size) + body + reader.buffer
            self._engine_sockets.append(engine_socket := socket.socket(fileno=stream.socket.detach()))
            sender, _ = self._channels[index]
            await sender.send((engine_socket, initial_bytes))

    def _serve_shard(self, index: int, poller: Poller) -> None:
        """Serve the engine's connections to shard `index`, one at a time. This is the body of the shard's thread."""
        _, receiver = self._channels[index]
        with contextlib.closing(ShardConnection(self._shards[index], index, self._pipeline, poller)) as connection:
            translator = CommandTranslator(connection, self.secret, self._weight_resolvers[index], self._search_memory)
            self._translators[index] = translator
            while True:
                engine_socket, initial_bytes = poller.call_async(receiver.receive)
                engine = EngineSocket(engine_socket, poller, on_idle=connection.flush_packet)
                engine.buffer += initial_bytes
                with contextlib.suppress(ConnectionClosedError):
                    translator.serve_engine(engine)
                poller.unregister_handler(engine_socket.fileno())
                engine_socket.close()
                connection.flush_packet()
