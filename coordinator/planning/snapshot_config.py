"""Derives from a model's dry runs which cache tensors its shards can keep, for checkpoints and for snapshots."""

import re
from collections.abc import Collection, Mapping

from coordinator.planner.plan import Plan
from worker.protocol.queries import GraphProfile, TensorPartition

_KV_PATTERN = re.compile(r"cache_[kv]_l\d+")


def find_paged_tensors(profile: GraphProfile, context_size: int) -> list[str]:
    """Return the caches that have a row for each token. `profile` is of one slot with a long context.

    A checkpoint never includes such a cache. A sliding window of nearly `context_size` would look like one.
    """
    caches = list(zip(profile.cache_tensors, profile.cache_row_counts, strict=True))
    excluded = {name for name, row_count in caches if row_count != context_size or not _KV_PATTERN.fullmatch(name)}
    return [name for name, _ in caches if name not in excluded and 2 * profile.sliding_window < context_size]


def select_shard_tensors(
    caches: Collection[str], plan: Plan, partitions: Mapping[str, TensorPartition]
) -> dict[str, bool]:
    """Return whether each of `caches` is transposed, as a V cache is with plain attention.

    A cache that every rank mirrors is saved from one rank and restored to all, so it is left out.
    """
    mirrored = {name for name, partition in partitions.items() if partition.slices is None}
    is_plain = plan.context_config.attention == "plain"
    return {name: is_plain and bool(re.search(r"v_l\d+$", name)) for name in sorted({*caches} - mirrored)}


def select_checkpoint_tensors(
    caches: Collection[str], plan: Plan, partitions: Mapping[str, TensorPartition]
) -> tuple[str, ...]:
    """Return those of `caches` whose checkpoints a shard can keep. A transposed one has no row to hold a handle."""
    tensors = select_shard_tensors(caches, plan, partitions) if plan.checkpoint_budgets else {}
    return tuple(name for name, is_transposed in tensors.items() if not is_transposed)
