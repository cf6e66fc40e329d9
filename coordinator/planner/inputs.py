"""The planner's inputs: a model's memory requirements and the cluster's resources. All are immutable values."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from p2p.streams.link_probe import LinkStats
from worker.protocol.layout import CPU_OVERHEAD_BYTES

DEFAULT_LINK_STATS = LinkStats(0.002, 12e6)
"""The round-trip time and bandwidth assumed for a link that has not been measured."""


def _compute_prefix_sums(sizes: Iterable[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


@dataclass(frozen=True)
class SlicingProfile:
    """How a tensor split (tensor parallelism) slices a model's layers, independent of the choice of ranks."""

    read_groups: tuple[tuple[int, int], ...]
    """Pairs of a slice count, up to 16, and the bytes read per token from tensors that allow that many slices."""
    max_ranks: int
    """With more ranks, one gets an empty slice, and llama.cpp falls back to a slow all-reduce through the head."""
    mirrored_weight_bytes: int
    """The size of the weights that every rank holds in full."""
    mirrored_cache_fraction: float
    """The fraction of the KV cache that every rank holds in full."""
    allreduce_count: int
    """The number of all-reduces in a step."""
    max_allreduce_bytes: int
    """The size of the largest tensor in an all-reduce."""
    splits_output: bool
    logits_bytes: int

    def get_scratch_bytes(self, rank_count: int) -> int:
        """Return the size of llama.cpp's own all-reduce buffers on each rank. It allocates them even if unused."""
        return math.ceil(math.log2(rank_count)) * self.max_allreduce_bytes


@dataclass(frozen=True)
class ModelRequirements:
    """The memory and compute that one model needs at one `ContextConfig`. Tuples of sizes are indexed by layer."""

    weight_bytes: tuple[int, ...]
    expert_bytes: tuple[int, ...]
    """The part of `weight_bytes` that belongs to mixture-of-experts tensors."""
    dense_read_bytes: tuple[int, ...]
    expert_read_bytes: tuple[int, ...]
    """With `dense_read_bytes`, the bytes of each layer that decoding one token reads."""
    cache_bytes: tuple[int, ...]
    compute_bytes: int
    """The compute buffer of each device that holds layers."""
    output_bytes: int
    output_extra_bytes: int
    """Other memory on the output device: the logits, and any draft model or projector."""
    host_bytes: int
    """The RAM that the head needs, regardless of where the layers are."""
    activation_bytes: int
    split_points: tuple[int, ...]
    """The layer indexes at which a stage may begin or end."""
    head_file_bytes: int = 0
    """The file bytes that only the head needs: its own tensors, and any draft model or projector."""
    weights_key: str = ""
    """The key of these weights in `NodeResources.cached_layers`."""
    multiply_count: int = 0
    """The number of multiplications in the layers for one token."""
    slicing: SlicingProfile | None = None
    """None if the model does not support a tensor split."""
    batches_overlap: bool = True
    """False if a draft must read each prefill batch before the next starts, so that shards cannot be pipelined."""
    allows_output_on_ranks: bool = True
    """Whether the ranks of a tensor split may compute the output layer. A draft on the head may share that layer."""
    engine_count: int = 1
    """The number of engines that these sizes are for. Each is a process, with its overhead."""

    @property
    def layer_count(self) -> int:
        return len(self.weight_bytes)

    @property
    def output_device_bytes(self) -> int:
        return self.output_bytes + self.output_extra_bytes

    @property
    def head_bytes(self) -> int:
        """The memory that the head needs even if it holds no layers."""
        return self.host_bytes + self.output_device_bytes

    @functools.cached_property
    def expert_prefix_sums(self) -> list[int]:
        return _compute_prefix_sums(self.expert_bytes)

    @functools.cached_property
    def _layer_prefix_sums(self) -> list[int]:
        return _compute_prefix_sums(map(operator.add, self.weight_bytes, self.cache_bytes, strict=True))

    @functools.cached_property
    def _read_prefix_sums(self) -> list[int]:
        return _compute_prefix_sums(map(operator.add, self.dense_read_bytes, self.expert_read_bytes, strict=True))

    def sum_layer_bytes(self, start: int, end: int) -> int:
        """Return the size of the weights and caches of the layers in `range(start, end)`."""
        return self._layer_prefix_sums[end] - self._layer_prefix_sums[start]

    def sum_expert_bytes(self, start: int, end: int) -> int:
        return self.expert_prefix_sums[end] - self.expert_prefix_sums[start]

    def sum_read_bytes(self, start: int, end: int) -> int:
        """Return the bytes that decoding one token reads from the layers in `range(start, end)`."""
        return self._read_prefix_sums[end] - self._read_prefix_sums[start]

    def get_rank_bytes(self, rank_count: int) -> tuple[int, int]:
        """Return the bytes that each rank of a tensor split needs regardless of its share, and the bytes to divide."""
        slicing = self.slicing
        assert slicing is not None
        mirrored = slicing.mirrored_weight_bytes + int(slicing.mirrored_cache_fraction * sum(self.cache_bytes))
        fixed = mirrored + self.compute_bytes + slicing.get_scratch_bytes(rank_count)
        return fixed, self.sum_layer_bytes(0, self.layer_count) - mirrored

    @functools.cached_property
    def min_bytes(self) -> int:
        """The memory needed to run on a single CPU. Every split needs more."""
        return self.sum_layer_bytes(0, self.layer_count) + self.compute_bytes + self.head_bytes


@dataclass(frozen=True)
class DeviceResources:
    """The available memory and measured speed of one CPU or GPU."""

    name: str
    available_bytes: int
    bytes_per_second: float
    pool: str
    head_only: bool = False
    """Whether the device lacks an operation of the model. A head falls back to its CPU for that; a shard cannot."""
    multiplies_per_second: float = 0
    overhead_bytes: int = CPU_OVERHEAD_BYTES
    """The memory that each process that uses the device needs on it. llama.cpp's dry run does not count this."""
    host_overhead_bytes: int = 0
    """The RAM that each such process needs for a GPU's driver."""

    @property
    def is_usable(self) -> bool:
        return self.available_bytes > self.overhead_bytes

    def with_available_bytes(self, size: int) -> DeviceResources:
        return replace(self, available_bytes=size)

    @property
    def prefill_speed(self) -> float:
        """Multiplications per second. The default for an unmeasured device is typical of a CPU."""
        return self.multiplies_per_second or 8 * self.bytes_per_second


@dataclass(frozen=True)
class NodeResources:
    """The devices of one node: a CPU and any GPUs."""

    id: str
    name: str
    devices: tuple[DeviceResources, ...]
    backends: tuple[str, ...] = ()
    can_be_head: bool = True
    cached_layers: Mapping[str, Collection[int]] = field(default_factory=dict)
    """The layer indexes that the node can load from its own disk, by weights key."""
    disk_available_bytes: float = math.inf

    @functools.cached_property
    def available_bytes(self) -> int:
        """An upper bound for the searches. `ClusterResources.sum_available_bytes` counts shared memory only once."""
        return sum(device.available_bytes for device in self.devices)

    @functools.cached_property
    def fastest_device(self) -> DeviceResources:
        return max(self.devices, key=lambda device: (device.is_usable, device.bytes_per_second))

    def get_device(self, name: str) -> DeviceResources:
        return next(device for device in self.devices if device.name == name)


@dataclass(frozen=True)
class ClusterResources:
    """The nodes, memory pools and links that a plan may use."""

    nodes: Mapping[str, NodeResources]
    pools: Mapping[str, int]
    """The available bytes in each physical memory, which several devices may share."""
    get_link: Callable[[str, str], LinkStats] = lambda *_: DEFAULT_LINK_STATS
    local_node_id: str | None = None
    """The ID of the worker that can read the model's files directly, if there is one."""
    coordinator_id: str = ""
    """The ID of the node from which the other workers fetch the model's files."""
    occupied_nodes: frozenset[str] = frozenset()
    """The nodes that run other models. A plan does not add these nodes only to gain speed."""
    batch_exponent: float | None = None
    """The power of its token count with which the time of the model's decode step grows, if that is measured."""

    def get_device(self, node_id: str, name: str) -> DeviceResources:
        return self.nodes[node_id].get_device(name)

    def map_devices(self, transform: Callable[[str, DeviceResources], DeviceResources]) -> ClusterResources:
        """Return a copy in which each device is replaced by `transform(node_id, device)`."""
        nodes = {
            id: replace(node, devices=tuple(transform(id, device) for device in node.devices))
            for id, node in self.nodes.items()
        }
        return replace(self, nodes=nodes)

    def subtract_memory(self, memory: Mapping[str, Mapping[str, int]]) -> ClusterResources:
        """Return a copy without the bytes in `memory`, which is keyed by node ID and device name."""
        pools = dict(self.pools)
        for node_id, sizes in memory.items():
            for name, size in sizes.items():
                pool = self.get_device(node_id, name).pool
                pools[pool] = max(0, pools[pool] - size)

        def reduce_device(node_id: str, device: DeviceResources) -> DeviceResources:
            remaining = device.available_bytes - memory.get(node_id, {}).get(device.name, 0)
            return device.with_available_bytes(max(0, min(remaining, pools[device.pool])))

        return replace(self.map_devices(reduce_device), pools=pools)

    def limit_to(self, limit: ClusterResources) -> ClusterResources:
        """Return a copy with at most the memory of `limit`, which has the same nodes, and with its occupied nodes."""

        def limit_device(node_id: str, device: DeviceResources) -> DeviceResources:
            max_bytes = limit.get_device(node_id, device.name).available_bytes
            return device.with_available_bytes(min(device.available_bytes, max_bytes))

        pools = {pool: min(size, limit.pools[pool]) for pool, size in self.pools.items()}
        return replace(self.map_devices(limit_device), pools=pools, occupied_nodes=limit.occupied_nodes)

    @property
    def available_bytes(self) -> int:
        return self.sum_available_bytes(self.nodes)

    def sum_available_bytes(self, node_ids: Iterable[str]) -> int:
        bytes_by_pool: dict[str, int] = {}
        for device in (device for node_id in node_ids for device in self.nodes[node_id].devices):
            bytes_by_pool[device.pool] = bytes_by_pool.get(device.pool, 0) + device.available_bytes
        return sum(min(size, self.pools[pool]) for pool, size in bytes_by_pool.items())
