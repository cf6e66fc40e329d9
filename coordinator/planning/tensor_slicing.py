"""Queries llama.cpp for how a tensor split partitions one model's tensors among ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from coordinator.models.gguf.metadata import ModelMetadata
from coordinator.planner.inputs import SlicingProfile
from coordinator.planning import dry_run
from worker.common.errors import ClusterError
from worker.protocol.queries import DryRunContext, GraphProfile, TensorPartition

_FINEST_SHARES = (1,) * 16
_MAX_CACHE_ENTRIES = 8


class SlicingProfiler:
    def __init__(self, runtime: Path, metadata: ModelMetadata) -> None:
        self._runtime, self._metadata = runtime, metadata
        self._partitions: dict[tuple[tuple[int, ...], DryRunContext], dict[str, TensorPartition]] = {}
        self.slicing: SlicingProfile | None = None
        self.unsupported_reason: str | None = None
        """Why the model does not support a tensor split."""

    async def profile_slicing(self, graph_profile: GraphProfile, context: DryRunContext) -> None:
        """Set `slicing` or `unsupported_reason`. If llama.cpp aborts here, a layer split remains possible."""
        if self.slicing or self.unsupported_reason:
            return
        try:
            partitions = await self.get_partitions(_FINEST_SHARES, context)
        except ClusterError as error:
            self.unsupported_reason = str(error)
            return
        if not any(partition.needs_allreduce for partition in partitions.values()):
            self.unsupported_reason = "llama.cpp has none for its architecture"
        elif indivisible := [name for name, count in _count_slices(partitions, graph_profile).items() if count == 1]:
            self.unsupported_reason = _describe_indivisible(indivisible)  # llama.cpp would abort in load or prefill
        else:
            self.slicing = _build_slicing_profile(partitions, graph_profile)

    async def get_partitions(self, shares: tuple[int, ...], context: DryRunContext) -> dict[str, TensorPartition]:
        if (partitions := self._partitions.get((shares, context))) is None:
            if len(self._partitions) >= _MAX_CACHE_ENTRIES:
                self._partitions.clear()
            partitions = self._partitions[shares, context] = await dry_run.query_partitions(
                self._runtime, self._metadata, shares, context
            )
        return partitions


def _count_slices(partitions: Mapping[str, TensorPartition], graph_profile: GraphProfile) -> dict[str, int]:
    """Return the number of ranks that get a slice of each layer tensor. Mirrored tensors are omitted."""
    return {
        name: sum(map(bool, partition.slices))
        for name, partition in partitions.items()
        if partition.slices and name not in graph_profile.host_weights
    }


def _describe_indivisible(tensor_names: Sequence[str]) -> str:
    """Explain why tensors have one slice. llama.cpp slices all-reduced matrices at heads and quantisation blocks."""
    if feed_forward := [name for name in tensor_names if "ffn_down" in name]:
        return f"a row of {feed_forward[0]} is too short for llama.cpp to slice"
    return f"llama.cpp cannot slice its attention, which has too few KV heads to divide {tensor_names[0]}"


def _build_slicing_profile(partitions: Mapping[str, TensorPartition], graph_profile: GraphProfile) -> SlicingProfile:
    layer_partitions = {
        name: partition for name, partition in partitions.items() if name not in graph_profile.host_weights
    }
    units = _count_slices(partitions, graph_profile)
    reads: Counter[int] = Counter()
    for name, partition in layer_partitions.items():
        reads[units.get(name, 1)] += partition.read_bytes
    caches = [layer_partitions.pop(name) for name in graph_profile.cache_tensors if name in layer_partitions]
    output = partitions.get("output.weight")
    mirrored_cache_bytes = sum(cache.size_bytes for cache in caches if cache.slices is None)
    return SlicingProfile(
        read_groups=tuple((+reads).items()),
        max_ranks=min(units.values()),
        mirrored_weight_bytes=sum(tensor.size_bytes for tensor in layer_partitions.values() if tensor.slices is None),
        mirrored_cache_fraction=mirrored_cache_bytes / (1 + sum(cache.size_bytes for cache in caches)),
        allreduce_count=sum(partition.needs_allreduce for partition in layer_partitions.values()),
        max_allreduce_bytes=graph_profile.max_allreduce_bytes,
        splits_output=output is not None and output.slices is not None,
        logits_bytes=4 * graph_profile.vocabulary_size,
    )
