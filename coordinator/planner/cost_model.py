"""Predicts the decode time and the prefill time of one token.

Decode is bound by memory bandwidth, so a device's time follows from the bytes that it reads. Prefill is bound by
arithmetic.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from coordinator.planner.inputs import ClusterResources, DeviceResources, ModelRequirements
from worker.protocol.layout import CPU, Layout

_SAMPLING_SECONDS = 0.0005
LAYER_SECONDS = 0.00006  # the small operations between a layer's matrix multiplications
_LAYER_BYTES = 5e6  # on a slow device, those operations take as long as reading this many bytes
_PROXY_SECONDS = 0.001
_DEVICE_SWITCH_SECONDS = 0.0003  # from a GPU to its node's CPU and back
_ALLREDUCE_SECONDS = 0.0002  # a rank's CPU time in an all-reduce, per peer
_DISPATCH_SECONDS = 0.0007  # CPU time of the engine and the head proxy in a tensor split, per step and rank
_COPY_BYTES_PER_SECOND = 500e6  # the rate at which a proxy reads, sums, encrypts and writes back a large tensor
_PREFILL_BATCHES = 4  # the batches of a typical uncached prompt suffix, which a layer split pipelines
_MAX_SLICE_UNITS = 16


def predict_hop_seconds(
    requirements: ModelRequirements, resources: ClusterResources, source: str, target: str
) -> float:
    link = resources.get_link(source, target)
    return link.round_trip / 2 + requirements.activation_bytes / link.bytes_per_second + _PROXY_SECONDS


def predict_ring_seconds(requirements: ModelRequirements, resources: ClusterResources, ring: Sequence[str]) -> float:
    """Return a token's network time around `ring`, which starts at the head and returns to it."""
    if len(ring) == 1:
        return 0
    return sum(predict_hop_seconds(requirements, resources, *pair) for pair in itertools.pairwise([*ring, ring[0]]))


def _find_slowest_link(resources: ClusterResources, nodes: Sequence[str]) -> tuple[float, float]:
    """Return the highest one-way latency and the lowest bandwidth between any two of `nodes`."""
    links = [resources.get_link(*pair) for pair in itertools.combinations(nodes, 2)]
    return max(link.round_trip for link in links) / 2, min(link.bytes_per_second for link in links)


def predict_allreduce_seconds(
    requirements: ModelRequirements, resources: ClusterResources, ranks: Sequence[str]
) -> float:
    """Return the time of one all-reduce in decode, using one round of messages or two, whichever is faster."""
    (delay, rate), peer_count = _find_slowest_link(resources, ranks), len(ranks) - 1
    round_seconds = delay + peer_count * _ALLREDUCE_SECONDS
    send_seconds = peer_count * requirements.activation_bytes / rate
    return min(round_seconds + send_seconds, 2 * (round_seconds + send_seconds / len(ranks)))


def _predict_layer_overhead(device: DeviceResources) -> float:
    """Return the seconds that `device` spends on one layer's small operations."""
    return max(LAYER_SECONDS, _LAYER_BYTES / device.bytes_per_second)


def predict_output_seconds(requirements: ModelRequirements, output: DeviceResources) -> float:
    return _SAMPLING_SECONDS + requirements.output_bytes / output.bytes_per_second


def get_rank_speeds(devices: Sequence[DeviceResources], *, for_prefill: bool = False) -> list[float]:
    """Return each device's effective speed. Devices in one pool share cores and memory, so they divide its speed."""
    pool_counts = Counter(device.pool for device in devices)
    speeds = [device.prefill_speed if for_prefill else device.bytes_per_second for device in devices]
    return [speed / pool_counts[device.pool] for speed, device in zip(speeds, devices, strict=True)]


def _predict_rank_seconds(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout, *, for_prefill: bool = False
) -> list[list[float]]:
    """Return each rank's time for each group of tensors. A tensor with few attention heads is sliced unevenly."""
    assert requirements.slicing is not None
    devices = [resources.get_device(stage.node, stage.device) for stage in layout.stages]
    speeds, total = get_rank_speeds(devices, for_prefill=for_prefill), sum(layout.shares)
    groups = list(requirements.slicing.read_groups)
    scale = requirements.multiply_count / max(1, sum(size for _, size in groups)) if for_prefill else 1
    if layout.output_on_ranks and not for_prefill:
        groups.append((_MAX_SLICE_UNITS if requirements.slicing.splits_output else 1, requirements.output_bytes))

    def get_fraction(share: int, units: int) -> float:
        return share / total if units >= _MAX_SLICE_UNITS else math.ceil(share * units / total) / units

    overheads = (
        [] if for_prefill else [[requirements.layer_count * _predict_layer_overhead(device) for device in devices]]
    )
    return overheads + [
        [scale * size * get_fraction(share, units) / speed for share, speed in zip(layout.shares, speeds, strict=True)]
        for units, size in groups
    ]


def predict_compute_seconds(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout
) -> dict[str, float]:
    """Return each node's compute time per decoded token. Nodes run in sequence, or in parallel in a tensor split."""
    seconds = {layout.head: _predict_head_output(requirements, resources, layout)}
    if layout.shares:
        times_by_rank = zip(*_predict_rank_seconds(requirements, resources, layout), strict=True)
        for stage, times in zip(layout.stages, times_by_rank, strict=True):
            seconds[stage.node] = seconds.get(stage.node, 0) + sum(times)
        return seconds
    layer_seconds = predict_layer_seconds(requirements, resources, layout)
    return layer_seconds | {layout.head: seconds[layout.head] + layer_seconds.get(layout.head, 0)}


def predict_layer_seconds(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout
) -> dict[str, float]:
    """Return the time per decoded token of each node's layers in a layer split."""
    seconds: dict[str, float] = {}
    for stage in layout.stages:
        node, start = resources.nodes[stage.node], stage.first_layer
        in_ram = sum(requirements.expert_read_bytes[start : start + stage.experts_in_ram])
        on_device = requirements.sum_read_bytes(start, start + stage.layer_count) - in_ram
        device = node.get_device(stage.device)
        time = on_device / device.bytes_per_second + stage.layer_count * _predict_layer_overhead(device)
        time += in_ram / node.get_device(CPU).bytes_per_second + stage.experts_in_ram * _DEVICE_SWITCH_SECONDS
        seconds[stage.node] = seconds.get(stage.node, 0) + time
    return seconds


def _predict_head_output(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> float:
    output = resources.get_device(layout.head, layout.output_device)
    return _SAMPLING_SECONDS if layout.output_on_ranks else predict_output_seconds(requirements, output)


def predict_decode_seconds(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> float:
    """Return the time to decode one token, including the network."""
    if not layout.shares:
        network = predict_ring_seconds(requirements, resources, [layout.head, *layout.shards])
        return network + sum(predict_compute_seconds(requirements, resources, layout).values())
    assert requirements.slicing is not None
    ranks, (delay, rate) = layout.rpc_nodes, _find_slowest_link(resources, [layout.head, *layout.shards])
    network = requirements.slicing.allreduce_count * predict_allreduce_seconds(requirements, resources, ranks)
    logits_seconds = layout.output_on_ranks * requirements.slicing.logits_bytes / rate
    network += 2 * delay + len(ranks) * _DISPATCH_SECONDS + logits_seconds
    compute = sum(map(max, _predict_rank_seconds(requirements, resources, layout)))
    return network + compute + _predict_head_output(requirements, resources, layout)


def predict_prefill_seconds(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout, batch_count: float = _PREFILL_BATCHES
) -> float:
    """Return the prefill time per token, for a prompt of `batch_count` batches."""
    if layout.shares:
        assert requirements.slicing is not None
        rank_count, (_, rate) = len(layout.shares), _find_slowest_link(resources, layout.rpc_nodes)
        seconds_per_byte = 2 * (rank_count - 1) / rank_count / rate + 1 / _COPY_BYTES_PER_SECOND
        compute = sum(map(max, _predict_rank_seconds(requirements, resources, layout, for_prefill=True)))
        return compute + requirements.slicing.allreduce_count * (requirements.activation_bytes * seconds_per_byte)
    per_byte = requirements.multiply_count / max(1, requirements.sum_read_bytes(0, requirements.layer_count))
    seconds = dict.fromkeys([layout.head, *layout.shards], 0.0)
    for stage in layout.stages:
        node, start = resources.nodes[stage.node], stage.first_layer
        in_ram = sum(requirements.expert_read_bytes[start : start + stage.experts_in_ram])
        on_device = requirements.sum_read_bytes(start, start + stage.layer_count) - in_ram
        seconds[stage.node] += per_byte * on_device / node.get_device(stage.device).prefill_speed
        seconds[stage.node] += per_byte * in_ram / node.get_device(CPU).prefill_speed
    links = itertools.starmap(resources.get_link, itertools.pairwise(seconds))
    steps = [*seconds.values(), *(requirements.activation_bytes / link.bytes_per_second for link in links)]
    batch_count = batch_count if requirements.batches_overlap else 1
    return (sum(steps) + (batch_count - 1) * max(steps)) / batch_count
