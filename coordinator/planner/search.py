"""The layer split search (pipeline parallelism): chooses the nodes, their order and the head. It is pure."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from coordinator.planner import cached_layouts, cost_model, load_time
from coordinator.planner.exhaustive_search import search_subsets
from coordinator.planner.inputs import ClusterResources, DeviceResources, ModelRequirements, NodeResources
from coordinator.planner.packing import MAX_DEVICES, DeviceKey, pack_layers
from worker.protocol.layout import CPU, Layout

LOCAL_HEAD_DISCOUNT = 0.93  # prefer a head that has the model's files unless another is clearly faster
_PREVIOUS_ORDER_TOLERANCE = 1.05  # likewise prefer the previous node order, whose weights are cached
_MAX_HEADS = 3
PREFILL_TO_DECODE_RATIO = 4
"""The approximate number of uncached prompt tokens per output token in a coding agent's workload."""


@dataclass(frozen=True)
class ScoredLayout:
    """A layout with its predicted times. Decode and prefill times are per token."""

    layout: Layout
    decode_seconds: float
    load_seconds: float
    prefill_seconds: float
    uses_extra_nodes: bool = False
    """Whether the layout uses more nodes than its memory requires, to gain speed."""

    @classmethod
    def from_layout(cls, requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> ScoredLayout:
        decode_seconds = cost_model.predict_decode_seconds(requirements, resources, layout)
        prefill_seconds = cost_model.predict_prefill_seconds(requirements, resources, layout)
        load_seconds = load_time.predict_load_seconds(requirements, resources, layout)
        return cls(layout, decode_seconds, load_seconds, prefill_seconds)

    @property
    def workload_seconds(self) -> float:
        """The time to decode one token and to prefill the prompt tokens that typically accompany it."""
        return self.decode_seconds + PREFILL_TO_DECODE_RATIO * self.prefill_seconds

    @property
    def amortized_seconds(self) -> float:
        """`workload_seconds` plus one token's share of the load time."""
        return self.workload_seconds + self.load_seconds / load_time.TOKENS_PER_LOAD


class LayoutSelector:
    """Evaluates layouts and keeps the best one so far."""

    def __init__(
        self, requirements: ModelRequirements, resources: ClusterResources, previous_nodes: Sequence[str]
    ) -> None:
        self._requirements, self._resources, self._previous_nodes = requirements, resources, previous_nodes
        self._rings: dict[tuple[str, ...], Sequence[NodeResources]] = {}
        self._is_cached = cached_layouts.is_model_cached(requirements, resources)
        self.best: ScoredLayout | None = None
        self._best_score = (math.inf, 0)

    def _get_head_discount(self, head: str) -> float:
        return LOCAL_HEAD_DISCOUNT if head in (self._resources.local_node_id, *self._previous_nodes[:1]) else 1

    def get_bound(self, head: str) -> float:
        """Return the decode time above which a layout with this `head` cannot become the best."""
        return (self._best_score[0] + 1e-6) / self._get_head_discount(head)

    def evaluate_nodes(
        self,
        node_ids: Sequence[str],
        allowed_devices: Collection[DeviceKey] | None = None,
        output: DeviceResources | None = None,
    ) -> ScoredLayout | None:
        """Order `node_ids` into a ring, pack the layers and score the layout. The first node is the head."""
        if (key := (node_ids[0], *sorted(node_ids[1:]))) not in self._rings:
            ring = [self._resources.nodes[node_id] for node_id in node_ids]
            self._rings[key] = _order_ring(self._requirements, self._resources, ring, self._previous_nodes)
        return _evaluate_ring(self._requirements, self._resources, self._rings[key], (), allowed_devices, output)

    def try_packing(
        self, node_ids: Sequence[str], allowed_devices: Collection[DeviceKey], output: DeviceResources
    ) -> bool:
        """Evaluate one subset of the devices, and return whether the model fits it."""
        choice = self.evaluate_nodes(node_ids, allowed_devices, output)
        if choice and len(choice.layout.shards) == len(node_ids) - 1:  # otherwise a smaller subset gives this layout
            self.update_best(choice)
        return choice is not None

    def update_best(self, choice: ScoredLayout | None) -> bool:
        """Keep `choice` and return True if it is the best so far. Ties go to fewer nodes without cached weights."""
        if choice is None:
            return False
        layout = choice.layout
        uncached_count = sum(node_id not in self._previous_nodes for node_id in layout.shards)
        uncached_count += layout.head != self._resources.local_node_id
        decode_seconds = choice.decode_seconds * self._get_head_discount(layout.head)
        if self._is_cached:
            decode_seconds *= cached_layouts.compute_fetch_penalty(self._requirements, self._resources, layout)
        score = (round(decode_seconds + choice.load_seconds / load_time.TOKENS_PER_LOAD, 6), uncached_count)
        if is_better := score < self._best_score:
            self.best, self._best_score = choice, score
        return is_better


def find_layer_split(
    requirements: ModelRequirements, resources: ClusterResources, previous_nodes: Sequence[str] = ()
) -> ScoredLayout | None:
    """Return the layer split with the least decode and amortized load time, or None if the model does not fit.

    `previous_nodes` is the model's last ring, head first. Those nodes have its weights cached.
    """
    selector = LayoutSelector(requirements, resources, previous_nodes)
    nodes = sorted(resources.nodes.values(), key=lambda node: (node.id not in previous_nodes, node.name, node.id))
    for ring, layer_counts in cached_layouts.generate_cached_rings(requirements, resources):
        selector.update_best(_evaluate_ring(requirements, resources, ring, layer_counts, None))
    if not search_subsets(requirements, resources, nodes, selector.try_packing, selector.get_bound):
        _search_heuristically(requirements, resources, nodes, previous_nodes, selector, None)
        if selector.best is None:  # GPUs may prevent a fit, by exceeding MAX_DEVICES or by sharing the RAM
            cpus = {(node.id, CPU) for node in nodes}
            _search_heuristically(requirements, resources, nodes, previous_nodes, selector, cpus)
        _prune_devices(selector)
    return selector.best


def _search_heuristically(
    requirements: ModelRequirements,
    resources: ClusterResources,
    nodes: list[NodeResources],
    previous_nodes: Sequence[str],
    selector: LayoutSelector,
    allowed_devices: Collection[DeviceKey] | None,
) -> None:
    """Try a few heads, each with a growing number of other nodes. This serves clusters with too many subsets."""
    tried: dict[tuple[str, ...], ScoredLayout | None] = {}
    for head in _select_heads(requirements, resources, nodes, previous_nodes):
        for others in _generate_orderings(requirements, resources, head, nodes):
            best, regression_count = math.inf, 0
            for count in range(len(others) + 1):
                ring = [head, *others[:count]]
                if (key := (head.id, *sorted(node.id for node in ring[1:]))) not in tried:
                    fits = sum(node.available_bytes for node in ring) >= requirements.min_bytes
                    tried[key] = selector.evaluate_nodes([node.id for node in ring], allowed_devices) if fits else None
                    selector.update_best(tried[key])
                if choice := tried[key]:
                    regression_count += choice.decode_seconds >= best
                    best = min(best, choice.decode_seconds)
                    if regression_count == 2:
                        break


def _prune_devices(selector: LayoutSelector) -> None:
    """Remove shards and GPUs while that improves the best layout. A device added early may end up slowing it."""
    improved = selector.best is not None
    while improved and selector.best:
        layout, improved = selector.best.layout, False
        node_ids = [layout.head, *layout.shards]
        used = [*dict.fromkeys([*layout.engine_devices, *((node_id, CPU) for node_id in node_ids)])]
        for node_id in node_ids[1:]:
            improved |= selector.update_best(selector.evaluate_nodes([id for id in node_ids if id != node_id]))
        for gpu in (device for device in used if device[1] != CPU):
            improved |= selector.update_best(selector.evaluate_nodes(node_ids, set(used) - {gpu}))


def apply_layer_shares(
    requirements: ModelRequirements,
    resources: ClusterResources,
    shares: Sequence[float],
    previous_nodes: Sequence[str] = (),
) -> ScoredLayout | None:
    """Return a layer split with one of `shares` per node, the head's first, or None if it does not fit.

    The other nodes are taken in order of name, except that `previous_nodes` keep their positions.
    """
    preferred = sorted(resources.nodes.values(), key=lambda node: (node.id not in previous_nodes, node.name, node.id))
    for nodes in (preferred, sorted(preferred, key=lambda node: -node.available_bytes)):
        head = min(nodes, key=lambda node: (not node.can_be_head, node.id != resources.local_node_id), default=None)
        if head is None or len(nodes) < len(shares):
            return None
        ring = preserve_positions([head, *(node for node in nodes if node is not head)][: len(shares)], previous_nodes)
        for allowed_devices in (None, {(node.id, CPU) for node in ring}):
            if choice := _evaluate_ring(requirements, resources, ring, shares, allowed_devices):
                return choice
    return None


def _evaluate_ring(
    requirements: ModelRequirements,
    resources: ClusterResources,
    ring: Sequence[NodeResources],
    shares: Sequence[float],
    allowed_devices: Collection[DeviceKey] | None,
    output: DeviceResources | None = None,
) -> ScoredLayout | None:
    layout = pack_layers(requirements, resources, ring, shares, allowed_devices, output)
    if layout is None or not load_time.fits_head_disk(requirements, resources, layout):
        return None
    return ScoredLayout.from_layout(requirements, resources, layout)


def _select_heads(
    requirements: ModelRequirements,
    resources: ClusterResources,
    nodes: list[NodeResources],
    previous_nodes: Sequence[str],
) -> list[NodeResources]:
    eligible = [node for node in nodes if node.can_be_head and node.available_bytes >= requirements.head_bytes]
    fits_node = [node for node in eligible if node.available_bytes >= requirements.min_bytes]
    device_bytes = requirements.min_bytes - requirements.host_bytes
    fits_device = [node for node in fits_node if node.fastest_device.available_bytes >= device_bytes]
    heads = [node for node in eligible if node.id in (resources.local_node_id, *previous_nodes[:1])]
    speeds = {node.id: (node.fastest_device.bytes_per_second, node.fastest_device.available_bytes) for node in eligible}
    for group in (eligible, fits_node, fits_device):
        heads += heapq.nlargest(_MAX_HEADS, group, key=lambda node: speeds[node.id])
    heads += heapq.nlargest(1, eligible, key=lambda node: node.available_bytes)
    return list({node.id: node for node in heads}.values())


def _generate_orderings(
    requirements: ModelRequirements, resources: ClusterResources, head: NodeResources, nodes: list[NodeResources]
) -> Iterator[list[NodeResources]]:
    """Yield the other nodes sorted by speed, by memory, and by decode time per byte held, including the hop."""
    others = [node for node in nodes if node is not head and node.available_bytes > requirements.compute_bytes]
    hop = {node.id: cost_model.predict_hop_seconds(requirements, resources, head.id, node.id) for node in others}
    layer_count = requirements.layer_count
    read_fraction = requirements.sum_read_bytes(0, layer_count) / max(1, requirements.sum_layer_bytes(0, layer_count))
    keys: list[Callable[[NodeResources], tuple[float, ...]]] = [
        lambda node: (-node.fastest_device.bytes_per_second, hop[node.id]),
        lambda node: (-node.available_bytes, hop[node.id]),
        lambda node: (
            read_fraction / node.fastest_device.bytes_per_second
            + hop[node.id] / max(1, min(node.fastest_device.available_bytes, requirements.min_bytes)),
        ),
    ]
    for key in keys:
        yield heapq.nsmallest(MAX_DEVICES, others, key=key)


def _order_ring(
    requirements: ModelRequirements,
    resources: ClusterResources,
    ring: Sequence[NodeResources],
    previous_nodes: Sequence[str],
) -> Sequence[NodeResources]:
    """Return the nodes of `ring` in the order with the least network time, keeping the head first."""

    def predict_seconds(order: Sequence[NodeResources]) -> float:
        return cost_model.predict_ring_seconds(requirements, resources, [node.id for node in order])

    if len(ring) <= 3:
        order = list(ring)
    elif len(ring) <= 5:
        order = min(([ring[0], *remaining] for remaining in itertools.permutations(ring[1:])), key=predict_seconds)
    else:
        order, remaining = [ring[0]], list(ring[1:])
        while remaining:
            remaining.sort(key=lambda node: resources.get_link(order[-1].id, node.id).round_trip)
            order.append(remaining.pop(0))
    if ring[0].id in previous_nodes[:1]:
        previous_order = preserve_positions(ring, previous_nodes)
        if predict_seconds(previous_order) <= predict_seconds(order) * _PREVIOUS_ORDER_TOLERANCE:
            return previous_order
    if len(ring) > 2 and any(requirements.weights_key in node.cached_layers for node in ring[1:]):
        cached_order = cached_layouts.sort_by_cached_layers(requirements, ring)
        if predict_seconds(cached_order) <= predict_seconds(order) * _PREVIOUS_ORDER_TOLERANCE:
            return cached_order
    return order


def preserve_positions(ring: Sequence[NodeResources], previous_nodes: Sequence[str]) -> list[NodeResources]:
    """Reorder `ring` so that `previous_nodes` keep their positions, and new nodes take those of missing ones."""
    if not ring:
        return []
    retained = {node.id: node for node in ring[1:] if node.id in previous_nodes[1:]}
    added = [node for node in ring[1:] if node.id not in retained]
    positions = [retained.get(node_id) or (added.pop(0) if added else None) for node_id in previous_nodes[1:]]
    return [ring[0], *filter(None, positions), *added]
