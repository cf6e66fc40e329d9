"""Packs a model's layers into a given ring of nodes, fastest devices first."""

import bisect
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from coordinator.planner.inputs import ClusterResources, DeviceResources, ModelRequirements, NodeResources
from worker.protocol.layout import CPU, Layout, Stage

MAX_DEVICES = 14
"""The maximum devices in a layout. An engine allows 16 backends, two of which are its own CPU and BLAS."""


DeviceKey = tuple[str, str]
"""A node's ID and a device's name."""


@dataclass
class _DeviceBin:
    """One device's capacity for layers during packing."""

    node: str
    device: str
    available_bytes: int
    on_head: bool
    spill_bytes: int = 0
    """The node's RAM that is available for the experts of this GPU's layers."""
    spills_layers: bool = False
    """Whether that RAM also takes whole layers whose attention does not fit the GPU."""

    def assign_layers(self, requirements: ModelRequirements, start: int, end: int) -> list[Stage] | None:
        """Return the stages that hold the layers in `range(start, end)`, or None if the layers do not fit."""
        first, stop = start, end

        def exceeds_device(lower: int, upper: int) -> bool:
            dense_bytes = requirements.sum_layer_bytes(lower, upper) - requirements.sum_expert_bytes(lower, upper)
            return dense_bytes > self.available_bytes

        if self.spills_layers and exceeds_device(start, end):
            points = requirements.split_points
            points = points[points.index(start) : points.index(end) + 1]
            if self.on_head:  # llama.cpp gives the first layers to the head's CPU
                first = points[bisect.bisect(points, False, key=lambda point: not exceeds_device(point, end))]
            else:
                stop = points[bisect.bisect(points, False, key=lambda point: exceeds_device(start, point)) - 1]
        spilled = first
        if (excess := requirements.sum_layer_bytes(first, stop) - self.available_bytes) > 0:
            expert_sums = requirements.expert_prefix_sums
            spilled = bisect.bisect_left(expert_sums, expert_sums[first] + excess, first)
        if spilled > stop:
            return None
        cpu_layer_bytes = requirements.sum_layer_bytes(start, first) + requirements.sum_layer_bytes(stop, end)
        if cpu_layer_bytes + requirements.sum_expert_bytes(first, spilled) > self.spill_bytes:
            return None
        spans = ((CPU, start, first, 0), (self.device, first, stop, spilled - first), (CPU, stop, end, 0))
        return [Stage(self.node, device, low, high - low, in_ram) for device, low, high, in_ram in spans if high > low]

    @property
    def sort_key(self) -> tuple[int, int]:
        """The order within a node: the CPU is first on a head and last on a shard, next to the largest GPU."""
        is_cpu = self.device == CPU
        return (-is_cpu, -self.available_bytes) if self.on_head else (is_cpu, self.available_bytes)


class _MemoryBudget:
    """Tracks allocations by device and by pool, so that shared memory is not counted twice."""

    def __init__(self, resources: ClusterResources) -> None:
        self._resources = resources
        self._allocated: dict[object, int] = {}
        self._used_devices: set[DeviceKey] = set()

    def get_available_bytes(self, node_id: str, device: DeviceResources, extra_processes: int = 0) -> int:
        """Return the bytes left for buffers. A device's first use takes a process's overhead, on it and in RAM."""
        process_count = extra_processes + ((node_id, device.name) not in self._used_devices)
        pool_overhead_bytes = 0
        if host_bytes := process_count * device.host_overhead_bytes:
            cpu = self._resources.get_device(node_id, CPU)
            if self._get_free_bytes(node_id, cpu) < host_bytes:
                return -1
            pool_overhead_bytes = host_bytes * (cpu.pool == device.pool)
        return self._get_free_bytes(node_id, device, pool_overhead_bytes) - process_count * device.overhead_bytes

    def allocate_bytes(self, node_id: str, device: DeviceResources, size: int, extra_processes: int = 0) -> None:
        process_count = extra_processes + ((node_id, device.name) not in self._used_devices)
        self._used_devices.add((node_id, device.name))
        self._add_allocation(node_id, device, size + process_count * device.overhead_bytes)
        if host_bytes := process_count * device.host_overhead_bytes:
            self._add_allocation(node_id, self._resources.get_device(node_id, CPU), host_bytes)

    def _get_free_bytes(self, node_id: str, device: DeviceResources, pool_overhead_bytes: int = 0) -> int:
        in_pool = self._resources.pools[device.pool] - self._allocated.get(device.pool, 0) - pool_overhead_bytes
        return min(device.available_bytes - self._allocated.get((node_id, device.name), 0), in_pool)

    def _add_allocation(self, node_id: str, device: DeviceResources, size: int) -> None:
        for key in (device.pool, (node_id, device.name)):
            self._allocated[key] = self._allocated.get(key, 0) + size


def _fill_bins(
    requirements: ModelRequirements, bins: Sequence[_DeviceBin], slowest: _DeviceBin, start: int, end: int
) -> list[Stage] | None:
    """Fill the bins on both sides of `slowest`, which gets the remaining layers. Return None if they do not fit."""
    points = requirements.split_points
    low, high = points.index(start), points.index(end)
    spans: dict[int, tuple[int, int]] = {}
    slowest_index = next(index for index, device_bin in enumerate(bins) if device_bin is slowest)
    for index in [*range(slowest_index), *range(len(bins) - 1, slowest_index, -1)]:
        assign_layers, counts = functools.partial(bins[index].assign_layers, requirements), range(1, high - low + 1)
        if index < slowest_index:
            count = bisect.bisect(counts, False, key=lambda n: assign_layers(points[low], points[low + n]) is None)
            spans[index], low = (points[low], points[low + count]), low + count
        else:
            count = bisect.bisect(counts, False, key=lambda n: assign_layers(points[high - n], points[high]) is None)
            spans[index], high = (points[high - count], points[high]), high - count
    spans[slowest_index] = (points[low], points[high])
    stages = []
    for index, device_bin in enumerate(bins):
        if (assigned := device_bin.assign_layers(requirements, *spans[index])) is None:
            return None
        stages += assigned
    return stages


def sort_devices(nodes: Sequence[NodeResources], head: str) -> list[tuple[str, DeviceResources]]:
    """Return the devices that may hold layers, with their node IDs, in fill order: GPUs first, then by speed."""
    devices = [
        (node.id, device) for node in nodes for device in node.devices if node.id == head or not device.head_only
    ]
    return sorted(devices, key=lambda pair: (pair[1].name == CPU, -pair[1].bytes_per_second))


def _assign_devices(
    requirements: ModelRequirements,
    budget: _MemoryBudget,
    devices: Sequence[tuple[str, DeviceResources]],
    ring: Sequence[str],
    start: int,
    end: int,
) -> list[Stage] | None:
    """Add `devices` one at a time until the layers in `range(start, end)` fit. Return the stages, or None."""
    bins: list[_DeviceBin] = []
    required = requirements.sum_layer_bytes(start, end)
    for node_id, device in devices:
        available = budget.get_available_bytes(node_id, device) - requirements.compute_bytes
        if available <= 0:
            continue
        gpus = [device_bin for device_bin in bins if device_bin.node == node_id]
        if device.name == CPU and gpus and any(requirements.expert_bytes):
            newest = gpus[0 if node_id == ring[0] else -1]
            newest.spill_bytes = available
        else:
            bins.append(newest := _DeviceBin(node_id, device.name, available, on_head=node_id == ring[0]))
            bins.sort(key=lambda device_bin: (ring.index(device_bin.node), device_bin.sort_key))
        if sum(device_bin.available_bytes + device_bin.spill_bytes for device_bin in bins) >= required:
            for spills_layers in (False, True) if any(device_bin.spill_bytes for device_bin in bins) else (False,):
                for device_bin in bins:
                    device_bin.spills_layers = spills_layers and device_bin.spill_bytes > 0
                if stages := _fill_bins(requirements, bins, newest, start, end):
                    budget.allocate_bytes(node_id, device, min(available, required) + requirements.compute_bytes)
                    return stages
        budget.allocate_bytes(node_id, device, available + requirements.compute_bytes)
    return None


def pack_layers(
    requirements: ModelRequirements,
    resources: ClusterResources,
    ring: Sequence[NodeResources],
    shares: Sequence[float] = (),
    allowed_devices: Collection[DeviceKey] | None = None,
    output: DeviceResources | None = None,
) -> Layout | None:
    """Return a layout on `ring`, whose first node is the head, or None if the model does not fit.

    `shares` fixes each node's fraction of the layers. `allowed_devices` restricts the devices that get layers. `output`
    is the output layer's device, by default the head's best allowed device.
    """

    def is_allowed(node_id: str, device: DeviceResources) -> bool:
        return allowed_devices is None or (node_id, device.name) in allowed_devices

    head, budget, output_bytes = ring[0], _MemoryBudget(resources), requirements.output_device_bytes
    # One engine computes the head's layers itself. Several are processes in addition to the shard that does.
    cpu, extra_processes = head.get_device(CPU), requirements.engine_count * (requirements.engine_count > 1)
    if not head.can_be_head or budget.get_available_bytes(head.id, cpu, extra_processes) < requirements.host_bytes:
        return None
    budget.allocate_bytes(head.id, cpu, requirements.host_bytes, extra_processes)
    allowed = [output] if output else [d for d in head.devices if d.name == CPU or is_allowed(head.id, d)]
    eligible = [
        device
        for device in allowed
        if budget.get_available_bytes(head.id, device, extra_processes * (device.name != CPU)) >= output_bytes
    ]
    if not eligible:
        return None
    output = max(eligible, key=lambda device: (device.name != CPU, device.bytes_per_second))
    budget.allocate_bytes(head.id, output, output_bytes, extra_processes * (output.name != CPU))

    ends = divide_layers(requirements, shares) if shares else [requirements.layer_count]
    groups = [[node] for node in ring] if shares else [list(ring)]
    node_ids = [node.id for node in ring]
    stages: list[Stage] = []
    for nodes, start, end in zip(groups, [0, *ends], ends, strict=False):
        devices = [pair for pair in sort_devices(nodes, head.id) if is_allowed(*pair)]
        assigned = _assign_devices(requirements, budget, devices, node_ids, start, end) if end > start else []
        if assigned is None:
            return None
        stages += assigned
    layout = Layout(head.id, tuple(stages), output.name)
    return layout if len(layout.engine_devices) <= MAX_DEVICES else None


def divide_layers(requirements: ModelRequirements, shares: Sequence[float]) -> list[int]:
    """Return the end index of each share's layers, rounded to a split point."""
    ideal = [requirements.layer_count * sum(shares[: index + 1]) / sum(shares) for index in range(len(shares))]
    return [min(requirements.split_points, key=lambda point: (abs(point - end), -point)) for end in ideal]
