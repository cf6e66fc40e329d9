"""Predicts the load time of a layout from the bytes that its nodes have not cached."""

import itertools
from collections import Counter

from coordinator.planner.inputs import ClusterResources, ModelRequirements
from worker.protocol.layout import CPU, Layout, get_sparse_key
from worker.protocol.messages import HEAD_TENSORS

DISK_BYTES_PER_SECOND = 500e6  # a SATA SSD, or verifying and copying on one core
HOLE_BYTES_PER_SECOND = 1e9
"""The rate at which the engine reads the shards' tensors from holes and sends them to its proxy, which drops them."""
TOKENS_PER_LOAD = 100_000
"""The number of tokens over which a load is amortized: some hours of a coding agent's work."""
_START_SECONDS = 0.5


def sum_weights_by_node(
    requirements: ModelRequirements, layout: Layout, *, missing_from: ClusterResources | None = None
) -> Counter[str]:
    """Return the file bytes assigned to each node. With `missing_from`, count only those that the node must fetch."""
    model_key = requirements.weights_key

    def is_missing(node_id: str, key: str, layer: int) -> bool:
        if missing_from is None:
            return True
        cached = missing_from.nodes[node_id].cached_layers
        is_local = node_id == missing_from.local_node_id
        return not (is_local or layer in cached.get(key, ()) or layer in cached.get(model_key, ()))

    sizes = Counter({layout.head: requirements.head_file_bytes * is_missing(layout.head, model_key, HEAD_TENSORS)})
    for stage, share in zip(layout.stages, layout.shares or itertools.repeat(1), strict=False):
        key = layout.get_weights_key(model_key, stage.node)
        layers = range(stage.first_layer, stage.first_layer + stage.layer_count)
        size = sum(requirements.weight_bytes[layer] for layer in layers if is_missing(stage.node, key, layer))
        sizes[stage.node] += size * share // (sum(layout.shares) or 1)
    return sizes


def _get_head_layout(layout: Layout) -> Layout:
    """Return a layout in which the head has only the layers that its engine computes itself."""
    return Layout(layout.head, ()) if layout.shares else layout


def fits_head_disk(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> bool:
    """Return whether the head's weights fit its disk. A head maps a file, while a shard can stream its weights."""
    missing = sum_weights_by_node(requirements, _get_head_layout(layout), missing_from=resources)
    return missing[layout.head] <= resources.nodes[layout.head].disk_available_bytes


def predict_transfer_seconds(resources: ClusterResources, assigned: Counter[str], missing: Counter[str]) -> float:
    """Return the load time. Nodes read `assigned` bytes in parallel, but `missing` share the coordinator's link."""
    rates = {node: resources.get_link(resources.coordinator_id, node).bytes_per_second for node in +missing}
    network = max((missing[node] / rate for node, rate in rates.items()), default=0)
    shared = missing.total() / min(DISK_BYTES_PER_SECOND, max(rates.values(), default=1))
    return _START_SECONDS + max(network, shared, max(assigned.values()) / DISK_BYTES_PER_SECOND)


def _sum_uncopied_bytes(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> int:
    """Return the bytes of the head's own weights that are not in its sparse file yet."""
    copied = resources.nodes[layout.head].cached_layers.get(get_sparse_key(requirements.weights_key), ())
    size = sum(requirements.weight_bytes[layer] for layer in layout.get_layers(layout.head) if layer not in copied)
    return size + requirements.head_file_bytes * (HEAD_TENSORS not in copied)


def predict_load_seconds(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> float:
    """Return the load time. In a split, the head builds its sparse file before the engine and the shards start."""
    assigned = sum_weights_by_node(requirements, layout)
    missing = sum_weights_by_node(requirements, layout, missing_from=resources)
    if not layout.shards:
        return predict_transfer_seconds(resources, assigned, missing)
    head, head_layout = resources.nodes[layout.head], _get_head_layout(layout)
    head_bytes, fetched_bytes = assigned[head.id], missing[head.id]
    if layout.shares:  # the head is also a rank
        head_bytes = requirements.head_file_bytes
        fetched_bytes = sum_weights_by_node(requirements, head_layout, missing_from=resources)[head.id]
    assigned[head.id] -= head_bytes
    missing[head.id] -= fetched_bytes

    copied_bytes = max(0, _sum_uncopied_bytes(requirements, resources, head_layout) - fetched_bytes)
    skip_rate = HOLE_BYTES_PER_SECOND
    if copied_bytes > head.disk_available_bytes:  # the engine gets the whole file
        copied_bytes, skip_rate = 0, DISK_BYTES_PER_SECOND
    prepare_seconds = 2 * copied_bytes / DISK_BYTES_PER_SECOND  # a read and a write
    if fetched_bytes:
        link_rate = resources.get_link(resources.coordinator_id, head.id).bytes_per_second
        prepare_seconds += fetched_bytes / min(link_rate, DISK_BYTES_PER_SECOND)

    engine_seconds = assigned.total() / skip_rate
    if assigned.total() + 2 * head_bytes <= head.get_device(CPU).available_bytes:
        # The head verifies its weights first, and the engine finds them in the page cache.
        prepare_seconds += (head_bytes - copied_bytes - fetched_bytes) / DISK_BYTES_PER_SECOND
    else:
        engine_seconds += head_bytes / DISK_BYTES_PER_SECOND
    # In a layer split, a shard starts only when the engine has sent the tensors of the shards before it.
    start_seconds = 0.0
    for node in () if layout.shares else layout.shards:
        engine_seconds = max(engine_seconds, start_seconds + assigned[node] / DISK_BYTES_PER_SECOND)
        start_seconds += assigned[node] / skip_rate
    return prepare_seconds + max(
        _START_SECONDS + engine_seconds, predict_transfer_seconds(resources, assigned, missing)
    )
