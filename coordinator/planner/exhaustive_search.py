"""A branch-and-bound search over every head and every subset of the devices.

Each subset is packed independently of the devices outside it. An additional device therefore only adds candidates, and
can never make a model slower or stop it from fitting.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from coordinator.planner import cost_model
from coordinator.planner.inputs import ClusterResources, DeviceResources, ModelRequirements, NodeResources
from coordinator.planner.packing import MAX_DEVICES, DeviceKey, sort_devices
from worker.protocol.layout import CPU

MAX_SEARCH_DEVICES = 24
_MAX_STEPS = 4000  # about a tenth of a second
_STEPS_PER_PACKING = 6

TryPacking = Callable[[Sequence[str], Collection[DeviceKey], DeviceResources], bool]
"""A callback that packs the layers, given node IDs, allowed devices and the output device. True if they fit."""


class _CandidateDevice(NamedTuple):
    node_id: str
    name: str
    available_bytes: int
    speed: float


class _DecodeLowerBound:
    """A lower bound on decode time: the most-read bytes go to the fastest devices, as if layers were divisible."""

    def __init__(self, requirements: ModelRequirements) -> None:
        sizes = zip(requirements.weight_bytes, requirements.expert_bytes, requirements.cache_bytes, strict=True)
        dense = [weights - experts + cache for weights, experts, cache in sizes]
        reads = (*requirements.dense_read_bytes, *requirements.expert_read_bytes)
        pairs = zip((*dense, *requirements.expert_bytes), reads, strict=True)
        segments = sorted(((size, read) for size, read in pairs if size), key=lambda segment: -segment[1] / segment[0])
        self._size_sums = [0, *itertools.accumulate(size for size, _ in segments)]
        self._read_sums = [0, *itertools.accumulate(read for _, read in segments)]
        self.total_bytes = self._size_sums[-1]

    def compute_seconds(self, fastest_first: Sequence[_CandidateDevice]) -> float:
        capacity, read, seconds = 0, 0.0, 0.0
        for candidate in fastest_first:
            capacity += candidate.available_bytes
            if capacity >= self.total_bytes:
                return seconds + (self._read_sums[-1] - read) / candidate.speed
            index = bisect.bisect(self._size_sums, capacity)
            fraction = (capacity - self._size_sums[index - 1]) / (self._size_sums[index] - self._size_sums[index - 1])
            next_read = self._read_sums[index - 1] + fraction * (self._read_sums[index] - self._read_sums[index - 1])
            read, seconds = next_read, seconds + (next_read - read) / candidate.speed
        return math.inf


class _SubsetSearch:
    def __init__(
        self,
        requirements: ModelRequirements,
        resources: ClusterResources,
        try_packing: TryPacking,
        get_bound: Callable[[str], float],
        max_steps: int,
    ) -> None:
        self._requirements, self._try_packing, self._get_bound = requirements, try_packing, get_bound
        self._lower_bound = _DecodeLowerBound(requirements)
        pairs = itertools.combinations(resources.nodes, 2)
        hops = (cost_model.predict_hop_seconds(requirements, resources, *pair) for pair in pairs)
        self._min_hop_seconds = min(hops, default=0)
        self.remaining_steps = max_steps

    def search_from_head(self, head: NodeResources, output: DeviceResources, nodes: Sequence[NodeResources]) -> None:
        requirements, head_cpu, candidates = self._requirements, head.get_device(CPU), []
        for node_id, device in sort_devices(nodes, head.id):
            capacity = device.available_bytes - device.overhead_bytes - requirements.compute_bytes
            if node_id == head.id:
                capacity -= requirements.host_bytes * (device is head_cpu)
                capacity -= requirements.output_device_bytes * (device is output)
            if capacity > 0:
                candidates.append(_CandidateDevice(node_id, device.name, capacity, device.bytes_per_second))
        layer_seconds = requirements.layer_count * cost_model.LAYER_SECONDS
        fixed_seconds = cost_model.predict_output_seconds(requirements, output) + layer_seconds
        self._extend_subset(head.id, output, fixed_seconds, [], candidates)

    def _extend_subset(
        self,
        head: str,
        output: DeviceResources,
        fixed_seconds: float,
        selected: list[_CandidateDevice],
        remaining: list[_CandidateDevice],
    ) -> None:
        """Try each device of `remaining` as the next addition to `selected`, which does not hold the model yet."""
        for index, candidate in enumerate(remaining):
            self.remaining_steps -= 1
            if self.remaining_steps < 0 or not self._can_improve(head, fixed_seconds, selected, remaining[index:]):
                return
            subset, later = [*selected, candidate], remaining[index + 1 :]
            has_capacity = sum(device.available_bytes for device in subset) >= self._lower_bound.total_bytes
            if has_capacity and self._can_improve(head, fixed_seconds, subset, later):
                self.remaining_steps -= _STEPS_PER_PACKING
                node_ids = list(dict.fromkeys([head, *(device.node_id for device in subset)]))
                if self._try_packing(node_ids, {(device.node_id, device.name) for device in subset}, output):
                    continue
            if len(subset) <= MAX_DEVICES:
                self._extend_subset(head, output, fixed_seconds, subset, later)

    def _can_improve(
        self, head: str, fixed_seconds: float, selected: list[_CandidateDevice], remaining: list[_CandidateDevice]
    ) -> bool:
        """Return whether adding devices of `remaining` to `selected` could beat the best layout so far.

        Each additional node costs one hop, and adds at most the memory of the largest remaining node.
        """
        node_ids = {head, *(device.node_id for device in selected)}
        local = [*selected, *(device for device in remaining if device.node_id in node_ids)]
        remote_bytes: dict[str, int] = {}
        for device in remaining:
            if device.node_id not in node_ids:
                remote_bytes[device.node_id] = remote_bytes.get(device.node_id, 0) + device.available_bytes
        budget = self._get_bound(head) - fixed_seconds

        def is_within_budget(devices: list[_CandidateDevice], count: int) -> bool:
            seconds = self._lower_bound.compute_seconds(sorted(devices, key=lambda device: -device.speed))
            return seconds < math.inf and seconds + self._min_hop_seconds * count * (count > 1) <= budget

        if is_within_budget(local, len(node_ids)):
            return True
        missing = self._lower_bound.total_bytes - sum(device.available_bytes for device in local)
        return bool(remote_bytes) and is_within_budget(
            [*selected, *remaining], len(node_ids) + max(1, -(-missing // max(remote_bytes.values())))
        )


def search_subsets(
    requirements: ModelRequirements,
    resources: ClusterResources,
    nodes: Sequence[NodeResources],
    try_packing: TryPacking,
    get_bound: Callable[[str], float],
    max_steps: int = _MAX_STEPS,
) -> bool:
    """Call `try_packing` on each subset that could be the best. Return False if `max_steps` were too few.

    `get_bound(head_id)` returns the decode time that a layout with that head must not exceed.
    """
    if sum(len(node.devices) for node in nodes) > MAX_SEARCH_DEVICES:
        return False
    subset_search = _SubsetSearch(requirements, resources, try_packing, get_bound, max_steps)
    outputs = [(node, device) for node in nodes if node.can_be_head for device in node.devices]
    for head, output in sorted(outputs, key=lambda pair: -pair[1].bytes_per_second):
        fits_output = output.available_bytes >= requirements.output_device_bytes
        if fits_output and head.get_device(CPU).available_bytes >= requirements.host_bytes:
            subset_search.search_from_head(head, output, nodes)
    return subset_search.remaining_steps >= 0
