"""The worker service, which publishes its status and runs heads and shards. The coordinator embeds one too."""

import contextlib
import functools
import logging
from collections.abc import Callable

import msgspec
import trio

from p2p.channel import Channel
from p2p.membership.member import Member
from p2p.node import Node
from p2p.streams import link_probe
from p2p.streams.direct import StreamHandler
from p2p.streams.paths import NetworkPath
from worker.common import logs
from worker.common.errors import ClusterError
from worker.common.settings import WorkerSettings, get_pause_path, get_snapshots_dir
from worker.hardware import device_speeds
from worker.hardware.devices import DeviceManager
from worker.hardware.memory_tracker import MemoryTracker
from worker.hosting.head import run_head
from worker.hosting.resources import HostingContext
from worker.hosting.shard import run_shard
from worker.protocol import backends
from worker.protocol.failures import convert_to_failure
from worker.protocol.messages import (
    LogRequest,
    LogResponse,
    ProbeLinkRequest,
    ProbeLinkResponse,
    Service,
    SupportRequest,
    SupportResponse,
    WorkerStatus,
)
from worker.protocol.snapshots import RetainNamespacesRequest
from worker.protocol.version import get_package_version
from worker.snapshots.store import DEFAULT_SNAPSHOT_QUOTA, SnapshotStore
from worker.storage.cache import DEFAULT_QUOTA, WeightCache, get_weights_dir
from worker.storage.chunk_server import ChunkServer
from worker.storage.inventory import LayerInventory

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.2
_MEMORY_POLL_SECONDS = 15
_DISK_SCAN_SECONDS = 30
_REMEASURE_SECONDS = 45
_DEVICE_RETRY_SECONDS = 60
_EXPIRY_SCAN_SECONDS = 600
_MAX_PATH_CHANGES = 32


def _round_down_size(size: int) -> int:
    """Round `size` down by at most 1/64, so that other programs' disk writes seldom change the worker status."""
    step = 1 << max(0, size.bit_length() - 7)
    return size // step * step


async def _serve_log(stream: trio.abc.Stream) -> None:
    channel = Channel(stream)
    await channel.send(LogResponse(logs.get_recent_lines((await channel.receive(LogRequest)).line_count)))
    await stream.receive_some()  # closing first could lose the end of a long response on a libp2p stream


class Worker:
    def __init__(self, node: Node, devices: DeviceManager, settings: WorkerSettings, chunk_server: ChunkServer) -> None:
        self._node = node
        self._devices = devices
        self._pause_path = get_pause_path(settings.data_dir)
        self._paused = self._pause_path.exists()
        self._draining = False
        self._polled_steps: list[str] = []
        self._request_scopes: set[trio.CancelScope] = set()
        self._path_changes: dict[str, link_probe.LinkStats] = {}
        self.on_status_change: Callable[[], None] = lambda: None
        self._memory_tracker = MemoryTracker(
            devices, settings.memory, self._publish_status, log_changes=node.config.role == "worker"
        )
        self.cache = cache = WeightCache(get_weights_dir(settings.data_dir), settings.cache_size or DEFAULT_QUOTA)
        self._inventory = inventory = LayerInventory(settings.data_dir / "cached.json", settings.models_path)
        self._cached_layers = inventory.get_cached_layers()
        self._disk_available_bytes = _round_down_size(cache.get_available_bytes())
        external = dict(settings.external_grpc_backends)
        self._backends = (*backends.list_installed_backends(), *external)
        self.snapshot_store = snapshot_store = SnapshotStore(
            get_snapshots_dir(settings.data_dir), settings.prefix_cache_size or DEFAULT_SNAPSHOT_QUOTA
        )
        resources = HostingContext(
            node,
            devices,
            self._memory_tracker,
            cache,
            inventory,
            chunk_server,
            settings.models_path,
            external,
            snapshot_store,
        )
        node.stream_manager.register_service(
            Service.HEAD, self._bind_to_coordinator(functools.partial(run_head, resources))
        )
        node.stream_manager.register_service(
            Service.SHARD, self._bind_to_coordinator(functools.partial(run_shard, resources))
        )
        node.stream_manager.register_service(Service.LINK_PROBE, self._serve_link_probe)
        node.stream_manager.register_service(Service.SUPPORT, self._serve_support_query)
        node.stream_manager.register_service(Service.LOG, _serve_log)
        node.stream_manager.register_service(Service.SNAPSHOT_NAMESPACES, self._retain_namespaces)
        for service in (
            Service.ENGINE,
            Service.COMPUTE_ERROR,
            Service.SHARD_ENGINE,
            Service.ACTIVATIONS,
            Service.SNAPSHOTS,
            Service.SHARD_SNAPSHOTS,
        ):
            node.stream_manager.register_service(service, resources.create_dispatcher(service))
        node.member_listeners.append(self._on_member_change)
        if node.config.role == "worker":  # a coordinator monitors its own paths
            node.stream_manager.path_listeners.append(self._report_path_change)
        self._publish_status()

    async def run(self) -> None:
        """Refresh and publish the worker status until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll_gpu_memory)
            nursery.start_soon(self._poll_disk)
            nursery.start_soon(self._remeasure_speeds)
            nursery.start_soon(self._retry_unused_devices)
            nursery.start_soon(self._expire_snapshots)
            while True:
                await trio.sleep(_REFRESH_SECONDS)
                self._paused = await trio.to_thread.run_sync(self._pause_path.exists, abandon_on_cancel=True)
                self._publish_status(urgently=False)

    async def drain(self, timeout_seconds: float) -> None:
        """Ask the coordinator to move this worker's models elsewhere, and wait up to `timeout_seconds` for that."""
        self._draining = True
        self._publish_status()
        with trio.move_on_after(timeout_seconds):
            while self._memory_tracker.reservations:
                await trio.sleep(0.05)

    def poll_activity(self) -> bool:
        """Return whether this node is loading or computing, or has completed a step since the last call."""
        reservations = self._memory_tracker.reservations
        steps = [repr(reservation.stats.step_times) for reservation in reservations]
        has_stepped, self._polled_steps = bool(steps) and steps != self._polled_steps, steps
        return has_stepped or any(check() for reservation in reservations for check in reservation.activity_checks)

    def list_reservations(self) -> list[tuple[str, dict[str, int]]]:
        """Return the model name and the reserved bytes per device of each reservation."""
        return [
            (reservation.model, dict(reservation.reserved_bytes)) for reservation in self._memory_tracker.reservations
        ]

    async def recount_cache(self) -> None:
        await trio.to_thread.run_sync(self.cache.recount_usage, abandon_on_cancel=True)
        self._inventory.is_dirty = True

    async def _poll_gpu_memory(self) -> None:
        """Refresh the free memory of GPUs that only llama.cpp can query: periodically, and when allocations change."""
        devices, age_seconds, previous = self._devices, 0.0, dict[str, int]()
        while True:
            await trio.sleep(_REFRESH_SECONDS)
            allocated = {
                name: self._memory_tracker.get_allocated_bytes(name)
                for name in devices.by_name
                if devices.is_memory_polled(name)
            }
            age_seconds += _REFRESH_SECONDS
            if allocated and (allocated != previous or age_seconds >= _MEMORY_POLL_SECONDS):
                await devices.refresh_memory(self._memory_tracker.get_allocated_bytes)
                age_seconds, previous = 0, allocated

    async def _remeasure_speeds(self) -> None:
        """Remeasure noisy speeds when idle. Machines are often busy at startup, which would mislead the planner."""
        while True:
            await trio.sleep(_REMEASURE_SECONDS)
            if (
                self._devices.noisy_devices
                and await device_speeds.is_machine_idle()
                and not (self._paused or self._request_scopes)
            ):
                await self._devices.remeasure_noisy_devices()

    async def _retry_unused_devices(self) -> None:
        while True:
            await trio.sleep(_DEVICE_RETRY_SECONDS)
            if self._devices.has_unused_devices and not self._paused:
                await self._devices.discover_devices()

    async def _expire_snapshots(self) -> None:
        while True:
            await trio.to_thread.run_sync(self.snapshot_store.remove_expired, abandon_on_cancel=True)
            await trio.sleep(_EXPIRY_SCAN_SECONDS)

    async def _retain_namespaces(self, stream: trio.abc.Stream) -> None:
        request = await Channel(stream).receive(RetainNamespacesRequest)
        await trio.to_thread.run_sync(self.snapshot_store.retain_namespaces, request.namespaces, abandon_on_cancel=True)

    async def _poll_disk(self) -> None:
        """Scan the weight cache periodically, and soon after a deployment starts or ends."""
        deadline, reservations = 0.0, list(self._memory_tracker.reservations)
        while True:
            if (
                trio.current_time() >= deadline
                or self._inventory.is_dirty
                or reservations != self._memory_tracker.reservations
            ):
                deadline = trio.current_time() + _DISK_SCAN_SECONDS
                reservations = list(self._memory_tracker.reservations)
                disk_state = await trio.to_thread.run_sync(self._scan_disk, abandon_on_cancel=True)
                if disk_state != (self._cached_layers, self._disk_available_bytes):
                    self._cached_layers, self._disk_available_bytes = disk_state
                    self._publish_status()
            await trio.sleep(_REFRESH_SECONDS)

    def _scan_disk(self) -> tuple[dict[str, tuple[int, ...]], int]:
        return self._inventory.get_cached_layers() | self._inventory.find_local_models(), _round_down_size(
            self.cache.get_available_bytes()
        )

    def _publish_status(self, *, urgently: bool = True) -> None:
        self.status = WorkerStatus(
            devices=tuple(map(self._memory_tracker.describe_device, self._devices.by_name)),
            threads=self._devices.threads,
            state="draining" if self._draining else "paused" if self._paused else "ready",
            reservations=tuple(reservation.build_status() for reservation in self._memory_tracker.reservations),
            problems=tuple(self._devices.problems),
            backends=self._backends,
            can_head=self._devices.runtime.can_head,
            gpu_pending=self._devices.runtime.gpu_pending,
            cached=self._cached_layers,
            available_disk_bytes=self._disk_available_bytes,
            path_changes=self._path_changes,
            version=get_package_version(),
        )
        if self._node.config.role == "worker":
            self._node.publish_status(msgspec.msgpack.encode(self.status), immediately=urgently)
        self.on_status_change()

    def _report_path_change(self, peer: str, path: NetworkPath) -> None:
        others = [(id, link) for id, link in self._path_changes.items() if id != peer]
        self._path_changes = dict([*others, (peer, link_probe.LinkStats.from_path(path))][-_MAX_PATH_CHANGES:])
        self._publish_status()

    def _bind_to_coordinator(self, handler: StreamHandler) -> StreamHandler:
        """Wrap `handler` so that it is cancelled, and its resources released, when the coordinator is gone."""

        async def run_handler(stream: trio.abc.Stream) -> None:
            if self._node.config.role == "worker" and not self._node.members:
                return
            with trio.CancelScope() as scope, contextlib.ExitStack() as stack:
                self._request_scopes.add(scope)
                stack.callback(self._request_scopes.discard, scope)
                await handler(stream)

        return run_handler

    def _on_member_change(self, member: Member) -> None:
        if member.role == "coordinator" and member.state == "gone":
            for scope in self._request_scopes:
                scope.cancel()

    async def _serve_link_probe(self, stream: trio.abc.Stream) -> None:
        channel = Channel(stream)
        link = await link_probe.measure_link(self._node.stream_manager, (await channel.receive(ProbeLinkRequest)).peer)
        await channel.send(ProbeLinkResponse(link))

    async def _serve_support_query(self, stream: trio.abc.Stream) -> None:
        channel = Channel(stream)
        request = await channel.receive(SupportRequest)
        try:
            await channel.send(SupportResponse(await self._devices.query_support(request.query)))
        except ClusterError as error:
            await channel.send(convert_to_failure(error, self._node.id))
