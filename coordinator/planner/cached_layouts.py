"""Pure functions with which the searches prefer nodes that have a model's weights cached."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from coordinator.planner import load_time
from coordinator.planner.inputs import ClusterResources, ModelRequirements, NodeResources
from worker.protocol.layout import Layout
from worker.protocol.messages import HEAD_TENSORS

# Measured speeds vary from day to day, and every new layout leaves another copy of the weights on some disk. The
# penalty is just below the gain for which a loaded model migrates, so it does not hide such a gain.
_MAX_FETCH_PENALTY = 0.2


def is_model_cached(requirements: ModelRequirements, resources: ClusterResources) -> bool:
    """Return whether any node has cached layers or slices of the model."""
    keys = (key for node in resources.nodes.values() for key in node.cached_layers)
    return any(key.startswith(requirements.weights_key) for key in keys)


def compute_fetch_penalty(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> float:
    """Return a factor for the score of `layout`, which grows from 1 with the fraction of weights that it fetches."""
    missing_bytes = load_time.sum_weights_by_node(requirements, layout, missing_from=resources).total()
    return 1 + _MAX_FETCH_PENALTY * missing_bytes / max(
        1, sum(requirements.weight_bytes) + requirements.head_file_bytes
    )


def generate_cached_rings(
    requirements: ModelRequirements, resources: ClusterResources
) -> Iterator[tuple[list[NodeResources], list[int]]]:
    """Yield rings, head first, with each node's layer count, in which every shard has all of its layers cached.

    Shards are added from the last layer backwards, and the head gets the layers that remain.
    """
    cached = {id: set(node.cached_layers.get(requirements.weights_key, ())) for id, node in resources.nodes.items()}

    def find_first_layer(node: NodeResources, end: int) -> int:
        start = end
        while start > 0 and start - 1 in cached[node.id]:
            if requirements.sum_layer_bytes(start - 1, end) + requirements.compute_bytes > node.available_bytes:
                break
            start -= 1
        return min(point for point in requirements.split_points if point >= start)

    for head in resources.nodes.values():
        if head.id != resources.local_node_id and HEAD_TENSORS not in cached[head.id]:
            continue
        unused = [node for node in resources.nodes.values() if node is not head and cached[node.id]]
        ring, layer_counts = [head], [requirements.layer_count]
        while unused:
            end = layer_counts[0]
            start, _, index = min(
                (find_first_layer(node, end), -node.fastest_device.bytes_per_second, index)
                for index, node in enumerate(unused)
            )
            if start == end:
                break
            ring, layer_counts = [head, unused.pop(index), *ring[1:]], [start, end - start, *layer_counts[1:]]
            yield ring, layer_counts


def sort_by_cached_layers(requirements: ModelRequirements, ring: Sequence[NodeResources]) -> list[NodeResources]:
    """Return `ring` with its shards in the order of their cached layers. Shards with no cache fill the widest gaps."""
    medians, uncached = {}, []
    for node in ring[1:]:
        if layers := [layer for layer in node.cached_layers.get(requirements.weights_key, ()) if layer != HEAD_TENSORS]:
            medians[node.id] = statistics.median(layers)
        else:
            uncached.append(node)
    for node in uncached:
        bounds = sorted([0, *medians.values(), requirements.layer_count])
        medians[node.id] = statistics.mean(max(itertools.pairwise(bounds), key=lambda gap: gap[1] - gap[0]))
    return [ring[0], *sorted(ring[1:], key=lambda node: medians[node.id])]
