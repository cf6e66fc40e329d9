"""A bounded search for a layer split, fast enough to list hundreds of models. The full search may do better.

A few first-fit packings give a layout. Unless the model then runs on a single device, the first steps of the exhaustive
search try to improve it.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from coordinator.planner import load_time, search
from coordinator.planner.exhaustive_search import search_subsets
from coordinator.planner.inputs import ClusterResources, ModelRequirements, NodeResources
from coordinator.planner.packing import MAX_DEVICES, pack_layers
from coordinator.planner.search import ScoredLayout
from coordinator.settings import SplitMode
from worker.protocol.layout import CPU, Layout

_MAX_ATTEMPTS = 3
_MAX_STEPS = 40  # 1% of the full search's limit


def estimate_placement(
    requirements: ModelRequirements,
    resources: ClusterResources,
    mode: SplitMode = "auto",
    shares: Sequence[float] = (),
    previous_nodes: Sequence[str] = (),
) -> ScoredLayout | None:
    """Approximate `select_split` quickly. A layer split stands for a tensor split if there are at least two nodes."""
    if resources.available_bytes < requirements.min_bytes or (mode == "tensor" and len(resources.nodes) < 2):
        return None
    if shares:
        return search.apply_layer_shares(requirements, resources, shares, previous_nodes)
    selector = search.LayoutSelector(requirements, resources, previous_nodes)
    for order in dict.fromkeys(_generate_node_orders(requirements, resources)):
        for layout in _generate_first_fits(requirements, resources, order):
            selector.update_best(ScoredLayout.from_layout(requirements, resources, layout))
    stages = selector.best.layout.stages if selector.best else ()
    if len(stages) != 1 or stages[0].experts_in_ram:
        nodes = sorted(resources.nodes.values(), key=lambda node: (node.name, node.id))
        search_subsets(requirements, resources, nodes, selector.try_packing, selector.get_bound, _MAX_STEPS)
    return selector.best


def _generate_node_orders(requirements: ModelRequirements, resources: ClusterResources) -> Iterator[tuple[str, ...]]:
    """Yield the node IDs by speed and by memory, with the first eligible head or the local node moved to the front."""
    nodes = resources.nodes.values()
    by_speed = sorted(nodes, key=lambda node: (-node.fastest_device.bytes_per_second, -node.available_bytes))
    for order in (by_speed, sorted(by_speed, key=lambda node: -node.available_bytes)):
        eligible = [node for node in order if node.can_be_head and node.available_bytes >= requirements.head_bytes]
        local = [node for node in eligible if node.id == resources.local_node_id]
        has_disk = [
            node
            for node in eligible
            if node.id == resources.local_node_id
            or node.disk_available_bytes >= min(node.available_bytes, requirements.min_bytes)
        ]
        for head in (has_disk or eligible)[:1] + local:
            yield (head.id, *(node.id for node in order if node is not head))[: MAX_DEVICES + 1]


def _generate_first_fits(
    requirements: ModelRequirements, resources: ClusterResources, order: Sequence[str]
) -> Iterator[Layout]:
    """Yield layouts on two prefixes of `order`: the shortest that fits, and the shortest with all useful GPUs."""
    nodes = [resources.nodes[node_id] for node_id in order]
    gpu_totals = list(itertools.accumulate(_sum_gpu_capacity(requirements, node) for node in nodes))
    gpu_bytes = min(gpu_totals[-1], requirements.min_bytes - requirements.host_bytes)
    totals = list(itertools.accumulate(node.available_bytes for node in nodes))
    min_count = bisect.bisect_left(totals, requirements.min_bytes) + 1
    for first_count in sorted({min_count, max(min_count, bisect.bisect_left(gpu_totals, gpu_bytes) + 1)}):
        counts = range(first_count, len(nodes) + 1)
        for count in dict.fromkeys([*counts[:_MAX_ATTEMPTS], *counts[-1:]]):
            layout = pack_layers(requirements, resources, nodes[:count])
            if layout and load_time.fits_head_disk(requirements, resources, layout):
                yield layout
                break


def _sum_gpu_capacity(requirements: ModelRequirements, node: NodeResources) -> int:
    """Return the bytes that the GPUs of `node` have for layers and the output, after their fixed costs."""
    sizes = (device.available_bytes - device.overhead_bytes for device in node.devices if device.name != CPU)
    return sum(max(0, size - requirements.compute_bytes) for size in sizes)
