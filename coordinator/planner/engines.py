"""Predicts what several engines gain for a layer split, and what memory they cost.

One engine keeps one batch in the pipeline, so all stages but one are idle. More engines keep more stages busy, but each
has a smaller batch. That pays if a batch's time grows with its size, as it does when more tokens read more experts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from coordinator.planner import cost_model
from coordinator.planner.inputs import ClusterResources, ModelRequirements
from coordinator.planner.packing import DeviceKey
from worker.protocol.layout import CPU, Layout

MAX_ENGINES = 8  # each costs the head a process, and a thread for each shard
MIN_GAIN = 1.15
_CLIENT_COUNTS = (4, 16)
_EXPERTS_EXPONENT, _DENSE_EXPONENT = 0.62, 0.17
"""Until it is measured, a step of n tokens is assumed to take n to this power times as long as one token. The values
fit llama.cpp's published results for gpt-oss-120b and for a dense 7B, on a DGX Spark and an M2 Ultra."""


def _predict_batch_seconds(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout, batch_size: float
) -> dict[str, float]:
    """Return the time that a decode step of `batch_size` tokens takes of each memory pool's devices."""
    if (exponent := resources.batch_exponent) is None:
        exponent = _EXPERTS_EXPONENT if any(requirements.expert_bytes) else _DENSE_EXPONENT
    seconds, layer_multiplies = defaultdict[str, float](float), requirements.multiply_count / requirements.layer_count
    devices = {layout.head: layout.output_device} | {stage.node: stage.device for stage in layout.stages}
    for node_id, token_seconds in cost_model.predict_compute_seconds(requirements, resources, layout).items():
        device = resources.get_device(node_id, devices[node_id])
        arithmetic_seconds = batch_size * layer_multiplies * len(layout.get_layers(node_id)) / device.prefill_speed
        seconds[device.pool] += max(token_seconds * batch_size**exponent, arithmetic_seconds)
    return seconds


def predict_throughput(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout, engine_count: int, client_count: int
) -> float:
    """Return the total tokens per second of `client_count` clients, which are divided evenly among the engines."""
    busy_count = min(engine_count, client_count)
    seconds = _predict_batch_seconds(requirements, resources, layout, client_count / busy_count)
    network_seconds = cost_model.predict_ring_seconds(requirements, resources, [layout.head, *layout.shards])
    return client_count / max(sum(seconds.values()) + network_seconds, busy_count * max(seconds.values()))


def predict_gain(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout, engine_count: int
) -> float:
    """Return the throughput of `engine_count` engines relative to one. A loss at any concurrency counts in full."""
    gains = [
        predict_throughput(requirements, resources, layout, engine_count, client_count)
        / predict_throughput(requirements, resources, layout, 1, client_count)
        for client_count in _CLIENT_COUNTS
    ]
    return min(gains) if min(gains) < 1 else sum(gains) / len(gains)


def rank_engine_counts(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout, slot_count: int
) -> Iterator[int]:
    """Yield the engine counts that are worth having, best first. Each engine needs a full context of its own.

    llama.cpp moves a prefill's work on weights in the head's RAM to the head's GPU, but it cannot do so in a shard.
    """
    uses_head_ram = any(
        stage.device == CPU or stage.experts_in_ram for stage in layout.stages if stage.node == layout.head
    )
    if not layout.shares and not (uses_head_ram and layout.local_devices):
        pools = {stage.node: resources.get_device(stage.node, stage.device).pool for stage in layout.stages}
        counts = range(2, min(len(set(pools.values())), slot_count, MAX_ENGINES) + 1)  # a pool's nodes share its cores
        gains = {count: predict_gain(requirements, resources, layout, count) for count in counts}
        yield from sorted((count for count in gains if gains[count] >= MIN_GAIN), key=lambda count: -gains[count])


def scale_requirements(requirements: ModelRequirements, engine_count: int) -> ModelRequirements:
    """Return the requirements of several engines, given one's. They share only the layers' weights."""
    output_bytes = requirements.output_device_bytes + requirements.compute_bytes
    return replace(
        requirements,
        cache_bytes=tuple(size * engine_count for size in requirements.cache_bytes),
        compute_bytes=requirements.compute_bytes * engine_count,
        output_extra_bytes=engine_count * output_bytes - requirements.output_bytes,
        host_bytes=requirements.host_bytes * engine_count,
        engine_count=engine_count,
    )


def scale_memory(
    memory: Mapping[DeviceKey, int],
    weight_bytes: Mapping[DeviceKey, int],
    layout: Layout,
    engine_count: int,
    shard_compute_bytes: int,
) -> Counter[DeviceKey]:
    """Return the buffers of several engines, given those of one which computes the head's layers in its own process.

    `weight_bytes` has the layers' weights on each device. The head's shard has a compute buffer of
    `shard_compute_bytes` for each engine.
    """
    scaled = Counter[DeviceKey]()
    for (node_id, name), size in memory.items():
        shared_bytes = weight_bytes.get((node_id, name), 0)
        scaled[node_id, name] = shared_bytes + engine_count * (size - shared_bytes)
        if node_id == layout.head and shared_bytes:
            scaled[node_id, name] += engine_count * shard_compute_bytes
    return scaled


def sum_layer_weights(requirements: ModelRequirements, layout: Layout) -> Counter[DeviceKey]:
    sizes = Counter[DeviceKey]()
    for stage in layout.stages:
        start = stage.first_layer
        in_ram = requirements.sum_expert_bytes(start, start + stage.experts_in_ram)
        sizes[stage.node, stage.device] += sum(requirements.weight_bytes[start : start + stage.layer_count]) - in_ram
        sizes[stage.node, CPU] += in_ram
    return sizes
