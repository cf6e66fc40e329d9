"""A pure function that chooses between a layer split and a tensor split."""

from collections.abc import Sequence
from dataclasses import replace

from coordinator.planner import search, tensor_split
from coordinator.planner.inputs import ClusterResources, ModelRequirements
from coordinator.planner.search import ScoredLayout
from coordinator.settings import SplitMode

EXTRA_NODES_THRESHOLD = 0.8
"""A plan uses extra nodes only if its time falls to this fraction, because each node is a point of failure."""
_TENSOR_SPLIT_THRESHOLD = 0.9  # predictions are inexact, and a layer split tolerates a busy network far better


def select_split(
    requirements: ModelRequirements,
    resources: ClusterResources,
    mode: SplitMode,
    shares: Sequence[float] = (),
    previous_nodes: Sequence[str] = (),
) -> ScoredLayout | None:
    """Return the best layout that `mode` allows, or None if there is none. In "auto", `shares` give a layer split."""
    if shares:
        apply_shares = tensor_split.apply_tensor_shares if mode == "tensor" else search.apply_layer_shares
        return apply_shares(requirements, resources, shares, previous_nodes)
    if mode == "tensor":
        return tensor_split.find_tensor_split(requirements, resources)
    layer_choice = search.find_layer_split(requirements, resources, previous_nodes)
    if layer_choice is None or mode == "layer":
        return layer_choice
    required_nodes = {layer_choice.layout.head, *layer_choice.layout.shards}
    excluded_nodes = resources.occupied_nodes - required_nodes
    nodes = {id: node for id, node in resources.nodes.items() if id not in excluded_nodes}
    if (tensor_choice := tensor_split.find_tensor_split(requirements, replace(resources, nodes=nodes))) is None:
        return layer_choice
    uses_extra_nodes = len(tensor_choice.layout.stages) > len(required_nodes)
    threshold = EXTRA_NODES_THRESHOLD if uses_extra_nodes else _TENSOR_SPLIT_THRESHOLD
    is_faster = (
        tensor_choice.decode_seconds < layer_choice.decode_seconds * threshold
        and tensor_choice.amortized_seconds < layer_choice.amortized_seconds * threshold
    )
    return replace(tensor_choice, uses_extra_nodes=uses_extra_nodes) if is_faster else layer_choice
