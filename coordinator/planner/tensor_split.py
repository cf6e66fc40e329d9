"""The tensor split search (tensor parallelism): chooses the ranks and their shares. It is pure.

Every rank holds a slice of every layer and all ranks compute in parallel, so a step takes as long as the slowest slice.
Each layer has two all-reduces, which take as long as the slowest link.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from coordinator.planner import cached_layouts, cost_model, load_time
from coordinator.planner.inputs import ClusterResources, DeviceResources, ModelRequirements, NodeResources
from coordinator.planner.layout_memory import estimate_memory
from coordinator.planner.packing import MAX_DEVICES
from coordinator.planner.search import LOCAL_HEAD_DISCOUNT, ScoredLayout, preserve_positions
from worker.protocol.layout import CPU, Layout, Stage, parse_slices_key

_MAX_HEADS = 3
_SHARE_TOTALS = (16, 64)
# New shares need a full reload, and measured speeds vary from day to day, so finer shares must be clearly faster.
_MIN_REFINEMENT_SPEEDUP = 1.05

RankDevice = tuple[NodeResources, DeviceResources]


def find_tensor_split(requirements: ModelRequirements, resources: ClusterResources) -> ScoredLayout | None:
    """Return the tensor split with the least `amortized_seconds`, or None if there is none."""
    if requirements.slicing is None:
        return None
    choices = []
    for ranks, shares in (cached := list(_find_cached_splits(requirements, resources))):
        heads = [node for node, _ in ranks]
        choices += [_evaluate_ranks(requirements, resources, head, ranks, shares) for head in heads]
    for head, ranks in _generate_rank_sets(requirements, resources):
        best: ScoredLayout | None = None
        for total in (len(ranks), *_SHARE_TOTALS):
            shares = _allocate_shares(requirements, head, ranks, total)
            candidate = _evaluate_ranks(requirements, resources, head, ranks, shares)
            if candidate and (best is None or candidate.decode_seconds * _MIN_REFINEMENT_SPEEDUP < best.decode_seconds):
                best = candidate
        choices.append(best)

    def compute_score(choice: ScoredLayout) -> float:
        score = choice.amortized_seconds * (LOCAL_HEAD_DISCOUNT if choice.layout.head == resources.local_node_id else 1)
        return score * (cached_layouts.compute_fetch_penalty(requirements, resources, choice.layout) if cached else 1)

    return min(filter(None, choices), key=compute_score, default=None)


def apply_tensor_shares(
    requirements: ModelRequirements,
    resources: ClusterResources,
    shares: Sequence[float],
    previous_nodes: Sequence[str] = (),
) -> ScoredLayout | None:
    """Return a tensor split with one of `shares` per node, the head's first. A node with a share of 0 is not a rank."""
    nodes = sorted(resources.nodes.values(), key=lambda node: (node.id not in previous_nodes, node.name, node.id))
    head = min(nodes, key=lambda node: (not node.can_be_head, node.id != resources.local_node_id), default=None)
    if requirements.slicing is None or head is None or len(nodes) < len(shares):
        return None
    ring = preserve_positions([head, *(node for node in nodes if node is not head)][: len(shares)], previous_nodes)
    node_shares = [(node, share) for node, share in zip(ring, shares, strict=True) if share]
    min_share = min((share for _, share in node_shares), default=1)
    integer_shares = _reduce_shares([max(1, round(share / min_share * 60)) for _, share in node_shares])
    for on_cpus in (False, True):
        ranks = [(node, node.get_device(CPU) if on_cpus else _select_device(node)) for node, _ in node_shares]
        if choice := _evaluate_ranks(requirements, resources, head, ranks, integer_shares):
            return choice
    return None


def _select_device(node: NodeResources) -> DeviceResources:
    eligible = [device for device in node.devices if device.is_usable and not device.head_only]
    return max(eligible, key=lambda device: device.bytes_per_second, default=node.get_device(CPU))


def _find_cached_splits(
    requirements: ModelRequirements, resources: ClusterResources
) -> Iterator[tuple[list[RankDevice], tuple[int, ...]]]:
    """Yield the ranks and shares of splits with cached slices. The fastest other nodes replace missing ranks."""
    nodes_by_shares: defaultdict[tuple[int, ...], dict[int, NodeResources]] = defaultdict(dict)
    for node in resources.nodes.values():
        for key, shares, rank in filter(None, map(parse_slices_key, node.cached_layers)):
            if key == requirements.weights_key and node not in nodes_by_shares[shares].values():
                nodes_by_shares[shares].setdefault(rank, node)
    by_speed = sorted(resources.nodes.values(), key=lambda node: -_select_device(node).bytes_per_second)
    for shares, by_rank in nodes_by_shares.items():
        spares = (node for node in by_speed if node not in by_rank.values())
        nodes = list(filter(None, (by_rank.get(rank) or next(spares, None) for rank in range(len(shares)))))
        if len(nodes) == len(shares):
            yield [(node, _select_device(node)) for node in nodes], shares
            yield [(node, node.get_device(CPU)) for node in nodes], shares


def _generate_rank_sets(
    requirements: ModelRequirements, resources: ClusterResources
) -> Iterator[tuple[NodeResources, list[RankDevice]]]:
    """Yield a few heads, each with a growing number of other nodes, ordered by speed or by link latency."""
    assert requirements.slicing is not None
    max_ranks, nodes = min(MAX_DEVICES, requirements.slicing.max_ranks), list(resources.nodes.values())
    seen = set()
    fastest_devices = {node.id: _select_device(node) for node in nodes}
    for devices in (fastest_devices, {node.id: node.get_device(CPU) for node in nodes}):

        def get_speed_key(node: NodeResources, devices: dict[str, DeviceResources] = devices) -> tuple[float, str]:
            return -devices[node.id].bytes_per_second, node.name

        usable = [node for node in nodes if devices[node.id].available_bytes > requirements.compute_bytes]
        heads = heapq.nsmallest(_MAX_HEADS, (node for node in usable if node.can_be_head), key=get_speed_key)
        for head in [*(node for node in usable if node.id == resources.local_node_id), *heads]:
            others = [node for node in usable if node is not head]
            delay = {
                other.id: cost_model.predict_allreduce_seconds(requirements, resources, [head.id, other.id])
                for other in others
            }
            near = [other for other in others if delay[other.id] < 2 * min(delay.values())]
            nearest = heapq.nsmallest(max_ranks - 1, others, key=lambda other, delay=delay: delay[other.id])  # type: ignore[misc]
            fastest = [heapq.nsmallest(max_ranks - 1, group, key=get_speed_key) for group in (others, near)]
            for order in (*fastest, nearest):
                for count in range(1, len(order) + 1):
                    members = [head, *sorted(order[:count], key=lambda node: (node.name, node.id))]
                    if (key := tuple((node.id, devices[node.id].name) for node in members)) not in seen:
                        seen.add(key)
                        yield head, [(node, devices[node.id]) for node in members]


def _allocate_shares(
    requirements: ModelRequirements, head: NodeResources, ranks: Sequence[RankDevice], total: int
) -> tuple[int, ...]:
    """Divide `total` parts among `ranks` and return the shares, or an empty tuple if the model does not fit.

    Each rank starts with enough parts to hold a slice of every tensor. Each further part goes to the rank that would
    finish first and has memory for it.
    """
    assert requirements.slicing is not None
    parts = [math.ceil(total / requirements.slicing.max_ranks)] * len(ranks)
    speeds = cost_model.get_rank_speeds([device for _, device in ranks])
    fixed, divided = requirements.get_rank_bytes(len(ranks))
    head_bytes = requirements.head_bytes + head.get_device(CPU).overhead_bytes  # the engine is a process of its own
    capacities = [
        device.available_bytes - device.overhead_bytes - head_bytes * (node is head and device.name == CPU)
        for node, device in ranks
    ]
    limits = [(capacity - fixed) * total // max(1, divided) for capacity in capacities]
    if sum(parts) > total or sum(limits) < total:
        return ()
    for _ in range(total - sum(parts)):
        best = min(range(len(ranks)), key=lambda rank: (parts[rank] >= limits[rank], (parts[rank] + 1) / speeds[rank]))
        parts[best] += 1
    return _reduce_shares(parts)


def _reduce_shares(parts: Sequence[int]) -> tuple[int, ...]:
    """Return `parts` divided by their greatest common divisor."""
    divisor = math.gcd(*parts)
    return tuple(part // divisor for part in parts)


def _evaluate_ranks(
    requirements: ModelRequirements,
    resources: ClusterResources,
    head: NodeResources,
    ranks: Sequence[RankDevice],
    shares: tuple[int, ...],
) -> ScoredLayout | None:
    if len(shares) < 2 or len(shares) > MAX_DEVICES or not head.can_be_head:
        return None
    stages = tuple(Stage(node.id, device.name, 0, requirements.layer_count) for node, device in ranks)
    layouts = [
        Layout(head.id, stages, CPU, shares, on_ranks) for on_ranks in {False, requirements.allows_output_on_ranks}
    ]

    def compute_score(layout: Layout) -> float:
        return cost_model.predict_decode_seconds(requirements, resources, layout) * (1 + 0.01 * layout.output_on_ranks)

    fitting = [layout for layout in layouts if _fits_resources(requirements, resources, layout)]
    return ScoredLayout.from_layout(requirements, resources, min(fitting, key=compute_score)) if fitting else None


def _fits_resources(requirements: ModelRequirements, resources: ClusterResources, layout: Layout) -> bool:
    pools: Counter[str] = Counter()
    for node_id, sizes in estimate_memory(requirements, resources, layout).items():
        for name, size in sizes.items():
            device = resources.get_device(node_id, name)
            pools[device.pool] += size
            if size > device.available_bytes or pools[device.pool] > resources.pools[device.pool]:
                return False
    return load_time.fits_head_disk(requirements, resources, layout)
