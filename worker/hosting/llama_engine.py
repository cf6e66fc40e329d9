"""One llama-server of a deployment, with its head proxy and its streams to the shards."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import psutil
import trio

from p2p.channel import Channel, decode_message
from p2p.errors import get_primary_error
from p2p.network_errors import STREAM_ERRORS
from p2p.sockets import FastSocketStream
from rpc.head.engine_timer import EngineTimer
from rpc.head.proxy import HeadProxy
from rpc.head.shard_connection import ShardDisconnectedError, ShardSpec
from worker.common.errors import ClusterError
from worker.engines.llama import engine_process, flags, speculative_flags
from worker.engines.llama.engine_monitor import EngineMonitor
from worker.hardware.memory_tracker import Reservation
from worker.hosting.local_server import open_local_server
from worker.hosting.model_files import LinkedModelFiles
from worker.hosting.resources import HostingContext
from worker.processes.children import LLAMA_WORKING_DIRECTORY, spawn_child
from worker.protocol.failures import Failure, FailureError
from worker.protocol.http import HttpExchange
from worker.protocol.layout import CPU
from worker.protocol.messages import (
    AttachRequest,
    LlamaEngineSpec,
    Service,
    StartEngineRequest,
    StartShardRequest,
    StartShardResponse,
)
from worker.snapshots.engine_slots import EngineSlots
from worker.snapshots.head_service import HeadSnapshotService

_ALLOC_SIZE_CACHES: defaultdict[tuple[object, ...], dict[bytes, bytes]] = defaultdict(dict)
_MAX_PROXY_CONNECTIONS = 16


class LlamaEngine:
    """A llama-server process that serves HTTP on a Unix socket in a private directory."""

    def __init__(
        self,
        resources: HostingContext,
        request: StartEngineRequest,
        spec: LlamaEngineSpec,
        reservation: Reservation,
        directory: Path,
        files: LinkedModelFiles,
        index: int,
        starts_shards: bool,
    ) -> None:
        """Create engine `index` of the deployment. Unless it `starts_shards`, it attaches to the running ones."""
        self._index, self._starts_shards = index, starts_shards
        self._resources = resources
        self._request = request
        self._spec = spec
        self._reservation = reservation
        self._files = files
        self._socket_path = directory / f"engine-{index}.sock"
        self._shards: dict[str, ShardSpec] = {}
        layout = request.layout
        local_stages = [stage for stage in layout.stages if stage.node not in layout.rpc_nodes]
        device_names = {
            layout.output_device,
            *(CPU if stage.experts_in_ram else stage.device for stage in local_stages),
        }
        speed = min(resources.devices.decode_speeds[name] for name in device_names)
        self._monitor = EngineMonitor(spec, speed, on_gpu=bool(layout.local_devices))
        self._timer = EngineTimer(reservation.stats.load_meter)

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[trio.abc.Stream]:
        """Open a stream for one request. While any stream is open, the watchdog expects the engine to make progress."""
        self._monitor.request_count += 1
        self._timer.add_requests(1)
        try:
            async with FastSocketStream.from_trio_stream(await trio.open_unix_socket(self._socket_path)) as stream:
                yield stream
        finally:
            self._monitor.request_count -= 1
            self._timer.add_requests(-1)

    async def run(self, task_status: trio.TaskStatus[dict[str, bool]]) -> None:
        request, spec, devices = self._request, self._spec, self._resources.devices
        async with contextlib.AsyncExitStack() as stack:
            async with trio.open_nursery() as nursery:
                for node in request.layout.rpc_nodes:
                    nursery.start_soon(self._open_shard, node, stack)
            nodes = request.layout.rpc_nodes
            if device := speculative_flags.get_local_server_device(request.layout, spec.engine_options):
                local_server = open_local_server(self._resources, self._reservation, device)
                self._shards[speculative_flags.LOCAL_SERVER] = await stack.enter_async_context(local_server)
                nodes.append(speculative_flags.LOCAL_SERVER)
            tensor_locations = {name.encode(): location for name, location in spec.tensor_locations.items()}
            proxy = HeadProxy(
                [self._shards[node] for node in nodes],
                tensor_locations,
                self._files.chunk_index.get_tensor_refs,
                self._search_memory,
            )
            stack.callback(proxy.close)
            listeners = {node: await _open_loopback_listener(stack) for node in nodes}
            endpoints = {
                node: f"127.0.0.1:{node_listener.socket.getsockname()[1]}" for node, node_listener in listeners.items()
            }
            command = [str(devices.runtime.directory / "llama-server")]
            command += flags.build_engine_flags(
                spec,
                request.layout,
                endpoints,
                self._files.links,
                self._socket_path,
                devices.threads,
                use_mmap=self._files.use_mmap,
            )
            env = devices.env | flags.build_engine_environment(spec.context_config) | speculative_flags.ENVIRONMENT
            self._socket_path.unlink(missing_ok=True)  # a killed engine leaves its socket
            async with spawn_child(command, env, cwd=LLAMA_WORKING_DIRECTORY) as child, trio.open_nursery() as nursery:
                self._child = child
                self._reservation.children.append(child)
                stack.callback(self._reservation.children.remove, child)
                nursery.start_soon(
                    child.supervise,
                    lambda: None if proxy.is_waiting else self._monitor.get_activity(proxy.packet_count),
                )
                nursery.start_soon(self._monitor.poll_slots, functools.partial(self._get_endpoint, "/slots"))
                nursery.start_soon(self._run_proxy, proxy)
                for index, listener in enumerate(listeners.values()):
                    nursery.start_soon(self._accept_connections, proxy, index, listener)
                capabilities = await self._wait_until_healthy()
                self._check_shard_tensors(proxy.finish_loading())
                if request.layout.shares:
                    engine_process.shorten_time_slices(child.pid)
                stack.enter_context(self._serve_snapshots(proxy))
                stack.enter_context(
                    self._resources.register_handler(
                        Service.COMPUTE_ERROR, request.deployment, self._handle_compute_error, self._index
                    )
                )
                task_status.started(capabilities)

    async def _handle_compute_error(self, _stream: trio.abc.Stream) -> None:
        """End the engine. After one failed command buffer, Metal fails every later graph of that process."""
        self._child.kill("reported a compute error")

    def _serve_snapshots(self, proxy: HeadProxy) -> contextlib.AbstractContextManager[None]:
        resources, request = self._resources, self._request
        shard_connectors = [
            resources.create_attach_connector(
                request.peers[node], Service.SHARD_SNAPSHOTS, request.deployment, self._index
            )
            for node in request.layout.rpc_nodes
        ]
        engine = EngineSlots(self.connect, proxy, self._socket_path.parent)
        service = HeadSnapshotService(resources.snapshot_store, engine, shard_connectors, self._spec.snapshot_config)
        return resources.register_handler(Service.SNAPSHOTS, request.deployment, service.serve_stream, self._index)

    async def _run_proxy(self, proxy: HeadProxy) -> None:
        try:
            await proxy.run()
        except* ShardDisconnectedError as errors:
            error = get_primary_error(errors)
            assert isinstance(error, ShardDisconnectedError)
            layout = self._request.layout
            lost = Failure("lost", [*layout.rpc_nodes, layout.head][error.index])  # the head's local server comes last
            raise FailureError(decode_message(error.report, Failure) if error.report else lost) from None

    def _check_shard_tensors(self, referenced_tensors: set[bytes]) -> None:
        """Raise ClusterError if the engine kept a shard's tensor, for which the head's sparse file may hold zeros."""
        if missing_tensors := [name for name in self._spec.shard_tensors if name.encode() not in referenced_tensors]:
            raise ClusterError(f"llama.cpp did not give {missing_tensors[0]} to the node that the plan has it on")

    async def _open_shard(self, node: str, stack: contextlib.AsyncExitStack) -> None:
        request, layout = self._request, self._request.layout
        peer_info, device_names = request.peers[node], tuple(layout.get_shard_devices(node))
        spec, rank = self._spec, layout.rpc_nodes.index(node)
        shard_request = StartShardRequest(
            deployment=request.deployment,
            devices=device_names,
            memory=request.memory[node],
            parts=spec.parts,
            weights_key=layout.get_weights_key(spec.weights_key, node),
            coordinator=request.peers[request.coordinator],
            head=self._resources.node.get_peer_info(),
            rpc_nodes=tuple(request.peers[rpc_node] for rpc_node in layout.rpc_nodes),
            rank=rank,
            peer_ranks=tuple(layout.get_peer_ranks(node)),
            engine_count=spec.engine_count,
        )
        stream_manager = self._resources.node.stream_manager
        transport = await (
            stream_manager.open_stream(peer_info, Service.SHARD, shard_request)
            if self._starts_shards
            else stream_manager.open_stream(
                peer_info, Service.SHARD_ENGINE, AttachRequest(request.deployment, self._index)
            )
        )
        stream = await stack.enter_async_context(stream_manager.as_socket_stream(transport))
        try:
            response = await Channel(stream).receive(StartShardResponse | Failure)
        except STREAM_ERRORS:
            response = Failure("lost", node)
        if isinstance(response, Failure):
            raise FailureError(response)
        self._shards[node] = ShardSpec(
            peer_info.name,
            stream.socket,
            response.devices,
            boundary_tensors=layout.get_boundary_tensors(node) if spec.forwarding else frozenset(),
            alloc_size_cache=_ALLOC_SIZE_CACHES[
                (node, *device_names, *(device.total_bytes for device in response.devices))
            ],
            slices={name.encode(): rank_slices[rank] for name, rank_slices in spec.slices.items()},
            state_tensors=frozenset(name.encode() for name in spec.state_tensors if engine_process.CAN_SEARCH_MEMORY),
            checkpoint_capacity=spec.checkpoint_capacity.get(node, 0),
            paged_tensors={name.encode(): value for name, value in spec.snapshot_config.shard_tensors.items()},
            engine_timer=self._timer,
            returns_result=node == layout.rpc_nodes[0 if layout.shares else -1],
        )

    def _search_memory(self, step: int, size: int) -> Iterator[bytes]:
        return engine_process.search_memory(self._child.pid, step, size)

    async def _accept_connections(self, proxy: HeadProxy, index: int, listener: trio.SocketListener) -> None:
        async def is_engine(stream: trio.SocketStream) -> bool:
            return await trio.to_thread.run_sync(_is_connected_from, self._child.pid, stream)

        async def serve_connection(stream: trio.SocketStream) -> None:
            try:
                async with stream:
                    await proxy.serve_connection(index, stream, functools.partial(is_engine, stream))
            finally:
                semaphore.release()

        # Further connections wait in the listen backlog. Rejecting them could reject one from the engine.
        semaphore = trio.Semaphore(_MAX_PROXY_CONNECTIONS)
        async with trio.open_nursery() as nursery:
            while True:
                await semaphore.acquire()
                nursery.start_soon(serve_connection, await listener.accept())

    async def _get_endpoint(self, path: str) -> bytes:
        """Return the response body for a GET of `path`, or b"" if the status is not 200."""
        async with await trio.open_unix_socket(self._socket_path) as stream:
            exchange = HttpExchange(stream)
            await exchange.send_request(path)
            return await exchange.read_body() if exchange.status == 200 else b""

    async def _wait_until_healthy(self) -> dict[str, bool]:
        delay_seconds, properties = 0.01, b""
        while not properties:
            await trio.sleep(delay_seconds)
            delay_seconds = min(0.5, delay_seconds * 1.01)  # the watchdog would mistake frequent polls for progress
            with contextlib.suppress(OSError, *STREAM_ERRORS):
                properties = await self._get_endpoint("/props")
        self._monitor.is_loading = False
        capabilities = json.loads(properties).get("chat_template_caps", {})
        return {name: value for name, value in capabilities.items() if isinstance(value, bool)}


async def _open_loopback_listener(stack: contextlib.AsyncExitStack) -> trio.SocketListener:
    return await stack.enter_async_context((await trio.open_tcp_listeners(0, host="127.0.0.1"))[0])


def _is_connected_from(pid: int, stream: trio.SocketStream) -> bool:
    """Return whether the peer of the loopback connection `stream` belongs to process `pid`."""
    try:
        addresses = (stream.socket.getpeername(), stream.socket.getsockname())
        return any((tuple(c.laddr), tuple(c.raddr)) == addresses for c in psutil.Process(pid).net_connections("tcp4"))
    except OSError, psutil.Error:
        return False
