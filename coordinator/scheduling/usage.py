"""A model's history of use, which outlives its deployments."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

RECENT_USE_SECONDS = 1800
_ALTERNATION_TTL_SECONDS = 7 * 24 * 3600
_EVICTION_TTL_SECONDS = 3600
_EVICTION_TTL_LOADS = 4  # a cycle of two large models takes two loads and two time slices


@dataclass(frozen=True)
class ModelUsage:
    last_used_at: float = -math.inf
    """The time at which the latest request arrived or ended."""
    alternation_times: Mapping[Hashable, float] = field(default_factory=dict)
    """The latest time at which requests alternated between this model and another, by that model's key."""
    context_times: Mapping[int, float] = field(default_factory=dict)
    """The latest time at which a conversation needed each context size. The sizes are powers of two."""
    eviction_expires_at: float = -math.inf
    evicted_step_count: float = 0
    """The work of the deployment that was evicted last, as a number of decode steps."""

    def is_recent(self, now: float) -> bool:
        return now - self.last_used_at < RECENT_USE_SECONDS

    def alternates_with(self, key: Hashable, now: float) -> bool:
        return now - self.alternation_times.get(key, -math.inf) < _ALTERNATION_TTL_SECONDS

    def was_recently_evicted(self, now: float) -> bool:
        return now < self.eviction_expires_at

    def get_needed_context(self, now: float) -> int:
        """Return the context size that the recent conversations need, or 0 if there are none."""
        return max((size for size, time in self.context_times.items() if now - time < RECENT_USE_SECONDS), default=0)

    def with_alternation(self, key: Hashable, now: float) -> ModelUsage:
        return replace(self, alternation_times={**self.alternation_times, key: now})

    def with_needed_context(self, token_count: int, now: float) -> ModelUsage:
        return replace(self, context_times={**self.context_times, 1 << (token_count - 1).bit_length(): now})

    def without_contexts_above(self, context_size: int) -> ModelUsage:
        times = {size: time for size, time in self.context_times.items() if size <= context_size}
        return replace(self, context_times=times)

    def with_eviction(self, step_count: float, load_seconds: float, now: float) -> ModelUsage:
        ttl_seconds = max(_EVICTION_TTL_SECONDS, _EVICTION_TTL_LOADS * load_seconds)
        return replace(self, eviction_expires_at=now + ttl_seconds, evicted_step_count=step_count)
