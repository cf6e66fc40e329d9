"""A deployment's shard on this worker: an RPC server, with a proxy for each engine."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import trio

from p2p.channel import Channel
from p2p.errors import get_primary_error
from p2p.network_errors import NETWORK_ERRORS, STREAM_ERRORS
from p2p.sockets import FastSocketStream
from rpc.protocol.weight_refs import ChunkRef
from rpc.protocol.wire import RpcError
from rpc.shard.buffers import BufferRegistry
from rpc.shard.graph_runner import GraphSchedule
from rpc.shard.peers import PeerDisconnectedError, ShardPeerGroup
from rpc.shard.proxy import ShardContext, pack_error_frame, run_shard_proxy
from rpc.shard.state import ShardState
from rpc.transport.server_lock import ServerLock
from worker.common.errors import ClusterError
from worker.engines.llama.native.graph_profile import BLOCK_PATTERN
from worker.engines.llama.rpc_server import open_rpc_server
from worker.hardware.memory_tracker import Reservation
from worker.hosting.resources import HostingContext
from worker.hosting.shard_peers import ShardPeerConnector
from worker.protocol.failures import Failure, convert_to_failure
from worker.protocol.layout import CPU
from worker.protocol.messages import Service, StartShardRequest, StartShardResponse
from worker.snapshots.shard_service import ShardSnapshotService
from worker.storage.cache import PinSet
from worker.storage.files import find_local_copy
from worker.storage.inventory import LayerInventory
from worker.storage.weights import WeightSource

_REPORT_TIMEOUT_SECONDS = 10


async def run_shard(resources: HostingContext, transport: trio.abc.Stream) -> None:
    """Run a shard until the head has closed `transport`, and the streams of any later engines."""
    request = await Channel(transport).receive(StartShardRequest)
    # After a failure, the streams to other shards stay open until the head has received the report. The other shards
    # therefore report no error of their own, and the head sees only the root cause.
    async with contextlib.AsyncExitStack() as stack:
        shard = _HostedShard(resources, request, stack)
        session = await shard.open_session(0, transport)
        try:
            with (
                resources.memory_tracker.reserve_memory(request.deployment, request.memory) as reservation,
                resources.cache.open_pin_set() as pins,
            ):
                reservation.model = request.parts[0].name
                await shard.serve(session, reservation, pins)
        except* (ClusterError, RpcError, *NETWORK_ERRORS) as errors:
            failure = convert_to_failure(get_primary_error(errors), resources.node.id, request.devices)
            async with trio.open_nursery() as nursery:
                for open_session in shard.sessions:
                    nursery.start_soon(open_session.report_failure, failure)


class _InventoryWeightProvider:
    """Provides the proxy's weights, and then records in the inventory which layers are stored on this node."""

    def __init__(self, source: WeightSource, inventory: LayerInventory, key: str) -> None:
        self._source = source
        self._inventory = inventory
        self._key = key
        self._layers: dict[int, Path | None] = {}

    async def prefetch_chunks(self, refs: Sequence[ChunkRef]) -> None:
        await self._source.prefetch_chunks(refs)

    async def get_chunk(self, ref: ChunkRef, tensor_name: bytes) -> bytes:
        data, cache_path = await self._source.get_chunk(ref)
        if block := BLOCK_PATTERN.match(tensor_name.decode(errors="replace")):
            self._layers[int(block[1])] = cache_path and self._layers.get(int(block[1]), cache_path)
        return data

    async def finish_loading(self) -> None:
        await trio.to_thread.run_sync(self._inventory.record_layers, self._key, self._layers)


@dataclass(eq=False)
class _EngineSession:
    """One engine's stream to this shard."""

    engine_index: int
    stream: FastSocketStream
    stack: contextlib.AsyncExitStack
    """Closes the stream, and those to the other shards."""
    is_proxy_running: bool = False
    is_connected: bool = True
    has_ended: trio.Event = field(default_factory=trio.Event)

    async def report_failure(self, failure: Failure) -> None:
        with trio.move_on_after(_REPORT_TIMEOUT_SECONDS), contextlib.suppress(*STREAM_ERRORS):
            if self.is_proxy_running:
                await self.stream.send_all(pack_error_frame(msgspec.msgpack.encode(failure)))
            else:
                await Channel(self.stream).send(failure)
            async for _ in self.stream:  # closing with unread bytes would reset the connection and lose the report
                pass


class _HostedShard:
    def __init__(self, resources: HostingContext, request: StartShardRequest, stack: contextlib.AsyncExitStack) -> None:
        self._resources, self._request, self._stack = resources, request, stack
        self.sessions: list[_EngineSession] = []
        self._server_lock = ServerLock()

    async def open_session(self, engine_index: int, transport: trio.abc.Stream) -> _EngineSession:
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        stream = await stack.enter_async_context(self._resources.node.stream_manager.as_socket_stream(transport))
        self.sessions.append(session := _EngineSession(engine_index, stream, stack))
        stack.callback(session.has_ended.set)
        return session

    def _find_local_copies(self) -> list[Path | None]:
        chunk_server, models_path = self._resources.chunk_server, self._resources.models_path
        return [chunk_server.find_path(part.key) or find_local_copy(models_path, part) for part in self._request.parts]

    async def serve(self, first_session: _EngineSession, reservation: Reservation, pins: PinSet) -> None:
        resources, request, devices = self._resources, self._request, self._resources.devices
        if unknown := set(request.devices) - devices.by_name.keys():
            raise ClusterError(f"it has no device {unknown.pop()}")
        copies = await trio.to_thread.run_sync(self._find_local_copies)
        allocated: dict[int, int] = {}

        def reserve_memory(index: int, size: int) -> None:
            allocated[index] = size
            name = request.devices[index]
            total = sum(byte_count for device, byte_count in allocated.items() if request.devices[device] == name)
            resources.memory_tracker.grow_reservation(reservation, name, total)
            if name != CPU:
                total += devices.overheads[name].device_bytes
                reservation.gpu_allocated_bytes[name] = max(total, reservation.gpu_allocated_bytes.get(name, 0))

        server_context = open_rpc_server(
            devices.runtime.directory, request.devices, devices.decode_speeds, devices.threads, devices.env
        )
        connect = resources.create_fetch_connector(request.coordinator, request.parts, "bytes")
        async with (
            WeightSource(resources.cache, copies, connect, pins) as source,
            server_context as (self._server, self._device_infos, child),
            trio.open_nursery() as self._nursery,
        ):
            reservation.children.append(child)
            weights = _InventoryWeightProvider(source, resources.inventory, request.weights_key)
            self._context = ShardContext(
                reservation.stats, BufferRegistry(reserve_memory), weights, GraphSchedule(request.engine_count)
            )
            reservation.activity_checks.append(
                lambda: not self._context.buffers.is_loaded or any(client.is_waiting for client in self._server.clients)
            )
            # The lower rank of each pair monitors the streams between the two.
            higher_peers = [request.rpc_nodes[rank] for rank in request.peer_ranks if rank > request.rank]
            for peer in {request.head, *higher_peers}:
                if request.head.id != resources.node.id:  # the head monitors every shard itself
                    self._nursery.start_soon(resources.monitor_peer, peer, reservation)
            for index in range(request.engine_count):
                handler = functools.partial(self._attach_engine, index)
                self._stack.enter_context(
                    resources.register_handler(Service.SHARD_ENGINE, request.deployment, handler, index)
                )
            self._nursery.start_soon(self._run_session, first_session)

    async def _attach_engine(self, engine_index: int, transport: trio.abc.Stream) -> None:
        for previous in [session for session in self.sessions if session.engine_index == engine_index]:
            await previous.has_ended.wait()  # its buffers must be freed first
        if self._context.buffers.is_loaded and not self._nursery.cancel_scope.cancel_called:
            session = await self.open_session(engine_index, transport)
            self._nursery.start_soon(self._run_session, session)
            await session.has_ended.wait()

    def _handle_disconnect(self, session: _EngineSession) -> None:
        session.is_connected = False
        if not any(other.is_connected for other in self.sessions):
            self._nursery.cancel_scope.cancel()

    async def _run_session(self, session: _EngineSession) -> None:
        """Serve one engine. That engine's crash closes other shards' streams, so such a loss ends only its session."""
        request = self._request
        try:
            await self._run_proxy(session)
        except* PeerDisconnectedError as errors:
            error = get_primary_error(errors)
            assert isinstance(error, PeerDisconnectedError)
            await session.report_failure(Failure("lost", request.rpc_nodes[error.rank].id))
        self.sessions.remove(session)
        await session.stack.aclose()
        self._handle_disconnect(session)

    async def _run_proxy(self, session: _EngineSession) -> None:
        resources, request, index = self._resources, self._request, session.engine_index
        with contextlib.ExitStack() as stack:
            server = self._server
            if request.engine_count > 1:
                server = stack.enter_context(server.share_socket(self._server_lock))
            peer_connector = ShardPeerConnector(resources, request, index, session.stack)
            peer_group = ShardPeerGroup(request.rank, len(request.rpc_nodes), peer_connector.connect, server.poller)
            state = ShardState(server, self._context.stats.add_checkpoint_bytes)
            snapshots = ShardSnapshotService(resources.snapshot_store, state, request.rank)
            stack.enter_context(
                resources.register_handler(Service.SHARD_SNAPSHOTS, request.deployment, snapshots.serve_stream, index)
            )
            with contextlib.suppress(*STREAM_ERRORS):  # the proxy then finds the stream closed
                await Channel(session.stream).send(StartShardResponse(tuple(self._device_infos)))
            session.is_proxy_running = True
            on_disconnect = functools.partial(self._handle_disconnect, session)
            await run_shard_proxy(session.stream.socket, server, self._context, peer_group, state, index, on_disconnect)
