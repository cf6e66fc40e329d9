"""Estimates the memory that a layout needs on each device."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from coordinator.planner.inputs import ClusterResources, ModelRequirements
from coordinator.planner.packing import DeviceKey
from worker.protocol.layout import CPU, Layout


def estimate_memory(
    requirements: ModelRequirements, resources: ClusterResources, layout: Layout
) -> dict[str, dict[str, int]]:
    """Return the bytes that `layout` needs, by node ID and device name."""
    sizes = (_estimate_ranks if layout.shares else _estimate_stages)(requirements, layout)
    sizes[layout.head, CPU] += requirements.host_bytes
    engine_count = requirements.engine_count
    return add_overheads(
        sizes, count_processes(replace(layout, has_head_shard=engine_count > 1), engine_count), resources
    )


def count_processes(layout: Layout, engine_count: int) -> Counter[DeviceKey]:
    """Return the number of engines and shards that use each device."""
    engines = [(layout.head, CPU), *layout.local_devices] * engine_count
    shards = [(node, name) for node in layout.rpc_nodes for name in dict.fromkeys(layout.get_shard_devices(node))]
    return Counter(engines + shards)


def add_overheads(
    sizes: Counter[DeviceKey], process_counts: Mapping[DeviceKey, int], resources: ClusterResources
) -> dict[str, dict[str, int]]:
    """Return `sizes` plus the overhead of the processes, by node ID and device name."""
    totals = sizes.copy()
    for (node_id, name), count in process_counts.items():
        device = resources.get_device(node_id, name)
        totals[node_id, name] += count * device.overhead_bytes
        totals[node_id, CPU] += count * device.host_overhead_bytes
    memory: dict[str, dict[str, int]] = {}
    for (node_id, name), size in (+totals).items():
        memory.setdefault(node_id, {})[name] = size
    return memory


def _estimate_stages(requirements: ModelRequirements, layout: Layout) -> Counter[DeviceKey]:
    sizes, experts = Counter[DeviceKey](), Counter[DeviceKey]()
    for stage in layout.stages:
        start = stage.first_layer
        in_ram = requirements.sum_expert_bytes(start, start + stage.experts_in_ram)
        sizes[stage.node, stage.device] += requirements.sum_layer_bytes(start, start + stage.layer_count) - in_ram
        experts[stage.node, CPU] += in_ram
    sizes = Counter({key: size + requirements.compute_bytes for key, size in (sizes + experts).items()})
    sizes[layout.head, layout.output_device] += requirements.output_device_bytes
    return sizes


def _estimate_ranks(requirements: ModelRequirements, layout: Layout) -> Counter[DeviceKey]:
    assert requirements.slicing is not None
    fixed, divided = requirements.get_rank_bytes(len(layout.shares))
    sizes = Counter({(layout.head, CPU): requirements.output_extra_bytes})
    if not layout.output_on_ranks:
        sizes[layout.head, CPU] += requirements.output_bytes
    elif requirements.slicing.splits_output:
        divided += requirements.output_bytes
    else:
        fixed += requirements.output_bytes
    for stage, share in zip(layout.stages, layout.shares, strict=True):
        sizes[stage.node, stage.device] += fixed + divided * share // sum(layout.shares)
    return sizes
