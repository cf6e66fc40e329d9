"""Memory reservations of the deployments on this worker, and enforcement of --memory."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rpc.shard.proxy import ShardStats
from worker.common.errors import ClusterError
from worker.common.units import ByteSize, format_size
from worker.hardware.devices import DeviceManager
from worker.hardware.process_overhead import WORKSPACE_BYTES
from worker.processes.children import ChildProcess
from worker.protocol.failures import OutOfMemoryError
from worker.protocol.layout import CPU, CPU_OVERHEAD_BYTES
from worker.protocol.messages import DeviceStatus, ReservationStatus
from worker.system import machine

log = logging.getLogger(__name__)

_ROUNDING_BYTES = 16 << 20  # sizes are rounded to this, so that an idle worker's status seldom changes
_PROXY_BYTES = 64 << 20  # RAM that the worker process needs to proxy a shard's traffic


@dataclass(eq=False)
class Reservation:
    deployment: str
    reserved_bytes: dict[str, int] = field(default_factory=dict)
    children: list[ChildProcess] = field(default_factory=list)
    model: str = "a model"
    """The model's display name, if this node knows it."""
    reference_count: int = 0
    """The head of a tensor split is also one of its shards, and both roles share one reservation."""
    gpu_allocated_bytes: dict[str, int] = field(default_factory=dict)
    """Bytes known to be allocated on each GPU. `reserved_bytes` is the upper limit."""
    stats: ShardStats = field(default_factory=ShardStats)
    unresponsive_peers: set[str] = field(default_factory=set)

    activity_checks: list[Callable[[], bool]] = field(default_factory=list)
    """Functions that return whether a part of the deployment on this node is loading or has a request."""

    def mark_loaded(self) -> None:
        """Record the reserved GPU memory as allocated, which it is once the engine is ready.

        The processes' workspace is excluded. They take it later, so it must not be offered to another model as free.
        """
        for name in self.reserved_bytes.keys() - {CPU}:
            size = self.reserved_bytes[name] - WORKSPACE_BYTES * len(self.children)
            self.gpu_allocated_bytes[name] = max(size, self.gpu_allocated_bytes.get(name, 0))

    def get_used_ram_bytes(self) -> int:
        return sum(child.get_private_bytes() for child in self.children) + self.stats.checkpoint_bytes

    def build_status(self) -> ReservationStatus:
        stats, unresponsive = self.stats, tuple(sorted(self.unresponsive_peers))
        return ReservationStatus(
            self.deployment,
            dict(self.reserved_bytes),
            stats.weight_bytes,
            copy.deepcopy(stats.step_times),
            unresponsive,
            stats.forwarded_count,
            stats.checkpoint_bytes,
            stats.load_meter.build_report(),
        )


class MemoryTracker:
    def __init__(
        self,
        devices: DeviceManager,
        limit: ByteSize | None,
        on_change: Callable[[], None],
        *,
        log_changes: bool = False,
    ) -> None:
        self._log_changes = log_changes
        self._devices = devices
        self._limit = limit
        self._on_change = on_change
        self.reservations: list[Reservation] = []

    def get_allocated_bytes(self, name: str) -> int:
        """Return the bytes that this worker's deployments have allocated on device `name`."""
        if name != CPU:
            return sum(reservation.gpu_allocated_bytes.get(name, 0) for reservation in self.reservations)
        # An integrated GPU's buffers may also appear in its process's RAM. Subtract them, so that they count once.
        ram_devices = list(filter(self._devices.uses_ram, self._devices.by_name))
        return sum(
            max(
                0,
                reservation.get_used_ram_bytes()
                - sum(reservation.gpu_allocated_bytes.get(gpu, 0) for gpu in ram_devices),
            )
            for reservation in self.reservations
        )

    def describe_device(self, name: str) -> DeviceStatus:
        free, total = self._devices.get_memory(name)
        # `free` and `used` must be read at the same moment. Their sum is the total that this worker could use, and it
        # stays correct even if a model has been unloaded since the reading.
        is_polled = self._devices.is_memory_polled(name)
        used = self._devices.allocated_at_listing.get(name, 0) if is_polled else self.get_allocated_bytes(name)
        limit = min(total, self._limit.to_bytes(total)) if self._limit else total
        if name == CPU and (available_bytes := machine.get_cgroup_available_bytes()) is not None:
            limit = min(limit, max(0, available_bytes + used - _PROXY_BYTES) // _ROUNDING_BYTES * _ROUNDING_BYTES)
        free, used = free // _ROUNDING_BYTES * _ROUNDING_BYTES, used // _ROUNDING_BYTES * _ROUNDING_BYTES
        if name == CPU and self._devices.has_free_carve_out():
            limit = min(limit, free + used)
        description, speed = self._devices.by_name[name].description, self._devices.decode_speeds[name]
        pool, overhead = self._devices.get_pool_id(name), self._devices.overheads.get(name)
        return DeviceStatus(
            *(name, description, pool, total, free, limit, used, speed, self._devices.prefill_speeds[name]),
            overhead_bytes=overhead.device_bytes + WORKSPACE_BYTES if overhead else CPU_OVERHEAD_BYTES,
            host_overhead_bytes=overhead.host_bytes if overhead else 0,
        )

    @contextlib.contextmanager
    def reserve_memory(self, deployment: str, memory: dict[str, int]) -> Iterator[Reservation]:
        reservation = next(
            (existing for existing in self.reservations if existing.deployment == deployment), None
        ) or Reservation(deployment)
        reservation.reference_count += 1
        try:
            if reservation.reference_count == 1:
                self._add_reservation(reservation, memory)
            yield reservation
        finally:
            reservation.reference_count -= 1
            if not reservation.reference_count:
                self.reservations.remove(reservation)
                if self._log_changes and reservation.reserved_bytes:
                    log.info("Freed %s.", format_size(sum(reservation.reserved_bytes.values())))
                self._on_change()

    def _add_reservation(self, reservation: Reservation, memory: dict[str, int]) -> None:
        self.reservations.append(reservation)
        for device, size in memory.items():
            self.grow_reservation(reservation, device, size)
        self._on_change()
        if self._log_changes:
            log.info("Reserved %s.", ", ".join(f"{format_size(size)} of {name}" for name, size in memory.items()))

    def grow_reservation(self, reservation: Reservation, name: str, size: int) -> None:
        """Raise `reservation` to `size` bytes on device `name`. Raise OutOfMemoryError if that does not fit."""
        if size <= reservation.reserved_bytes.get(name, 0):
            return
        if name not in self._devices.by_name:
            raise ClusterError(f"it has no device {name}")
        device = self.describe_device(name)
        pool = [other for other in map(self.describe_device, self._devices.by_name) if other.pool == device.pool]

        def get_reserved_bytes(device_name: str) -> int:
            return sum(
                other.reserved_bytes.get(device_name, 0)
                for other in self.reservations
                if (other, device_name) != (reservation, name)
            )

        free_bytes = max(other.free_bytes for other in pool)
        pool_bytes = free_bytes + sum(other.used_bytes - get_reserved_bytes(other.name) for other in pool)
        available_bytes = min(device.limit_bytes - get_reserved_bytes(name), pool_bytes)
        if size > available_bytes:
            raise OutOfMemoryError(device=name, required_bytes=size, available_bytes=max(0, available_bytes))
        reservation.reserved_bytes[name] = size
