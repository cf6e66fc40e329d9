"""Pure functions that choose an engine's slot for a prompt, and the cached prefixes to evict.

The engine reuses the prefix that a slot shares with the new prompt, and discards the rest. So a conversation keeps its
own slot, and a new one gets another, into which a snapshot brings the shared prefix. Sizes are in bytes of
`Prompt.text`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.serving.prompt import BYTES_PER_TOKEN, Prompt
from worker.common.sequences import count_common_prefix
from worker.protocol.snapshots import SnapshotKey

# Each weight is the minimum ratio of reused bytes to discarded bytes at which a prompt overwrites the end of a slot.
_FORKABLE_EDIT_WEIGHT = 8
"""The weight for an edit that a snapshot could serve instead. Two live branches thus soon get a slot each."""
_EDIT_WEIGHT = 0.5
_UNFORKABLE_CHAT_WEIGHT = 4
"""The weight for a new conversation when there are no snapshots."""
_DECAY_SECONDS = 3600
"""The idle time after which a conversation is a quarter as likely to continue."""
_PROTECTED_SIZE_RATIO = 4


@dataclass(frozen=True)
class CachedPrefix:
    """The prompt and output that one slot has cached."""

    prompt: Prompt
    last_used_at: float
    token_count: int = 0
    output_tokens: int = 0
    is_complete: bool = False
    """Whether the engine is known to have prefilled the whole prompt."""
    awaits_tool: bool = False
    """Whether the output was a tool call. The next turn is then certain, however long a sub-agent takes."""
    key: SnapshotKey | None = None
    saved_count: int = 0
    """The estimated number of its tokens that a snapshot has."""
    min_rewind_count: int = 0
    """The token count below which the engine has no checkpoint, because the slot was restored from a snapshot."""

    @property
    def size_bytes(self) -> int:
        return len(self.prompt.text) + self.output_tokens * BYTES_PER_TOKEN

    def estimate_shared_tokens(self, shared_bytes: int) -> int:
        """Return the number of tokens that remain if a prompt shares `shared_bytes`. A next turn repeats the output."""
        if shared_bytes >= len(self.prompt.text):
            return self.token_count
        return (self.token_count - self.output_tokens) * shared_bytes // len(self.prompt.text)


class SlotCandidate(NamedTuple):
    slot: int
    shared_bytes: int


def is_same_conversation(prefix: CachedPrefix, shared_bytes: int) -> bool:
    return shared_bytes > prefix.prompt.first_turn_end + len("\0assistant\0")


def _count_shared_bytes(prompt: Prompt, prefix: CachedPrefix) -> int:
    return count_common_prefix(prompt.text, prefix.prompt.text) if prefix.prompt.owner == prompt.owner else 0


def find_own_slot(
    prompt: Prompt, slots: Mapping[int, CachedPrefix | None], min_fork_bytes: int | None
) -> SlotCandidate | None:
    """Return the best of the idle `slots` whose conversation `prompt` continues or may overwrite, if there is one.

    A snapshot can bring a shared prefix of `min_fork_bytes` or more to any slot. None means that there are none.
    """
    used = {slot: prefix for slot, prefix in slots.items() if prefix}
    shared = {slot: _count_shared_bytes(prompt, prefix) for slot, prefix in used.items()}
    scores = {slot: _score_reuse(prefix, shared[slot], min_fork_bytes) for slot, prefix in used.items()}
    if scores and scores[best := max(scores, key=scores.__getitem__)] > 0:
        return SlotCandidate(best, shared[best])
    return None


def select_new_slot(
    prompt: Prompt, slots: Mapping[int, CachedPrefix | None], now: float, *, has_free_cache: bool
) -> SlotCandidate:
    """Return an empty one of the idle `slots` if `prompt` fits without an eviction, or else the one to replace."""
    used = {slot: prefix for slot, prefix in slots.items() if prefix}
    if len(used) < len(slots) and (has_free_cache or not used):
        return SlotCandidate(min(slots.keys() - used.keys()), 0)
    victim = _select_replacement(used, len(prompt.text), now)
    return SlotCandidate(victim, _count_shared_bytes(prompt, used[victim]))


def _score_reuse(prefix: CachedPrefix, shared_bytes: int, min_fork_bytes: int | None) -> float:
    """Return the gain from overwriting the end of `prefix`, less the weighted loss."""
    if shared_bytes == len(prefix.prompt.text):  # the next turn, or a retry
        return shared_bytes
    can_fork = min_fork_bytes is not None and shared_bytes >= min_fork_bytes
    weight: float = _FORKABLE_EDIT_WEIGHT
    if is_same_conversation(prefix, shared_bytes):
        weight = _FORKABLE_EDIT_WEIGHT if can_fork else _EDIT_WEIGHT
    elif prefix.prompt.is_chat:
        if min_fork_bytes is not None or prefix.awaits_tool:
            return 0
        weight = _UNFORKABLE_CHAT_WEIGHT
    return shared_bytes - weight * (prefix.size_bytes - shared_bytes)


def _select_replacement(slots: Mapping[int, CachedPrefix], prompt_bytes: int, now: float) -> int:
    """Return the LRU slot, except that short prompts cannot displace the larger half of the conversations."""
    values = {
        slot: prefix.size_bytes / (1 + (now - prefix.last_used_at) / _DECAY_SECONDS) ** 2
        for slot, prefix in slots.items()
    }
    larger = sorted(values, key=lambda slot: -values[slot])[: len(values) // 2]
    protected = {slot for slot in larger if values[slot] > _PROTECTED_SIZE_RATIO * prompt_bytes}
    return min(slots, key=lambda slot: (slot in protected, slots[slot].last_used_at))


def select_evictions(idle: Mapping[int, CachedPrefix], excess_tokens: int) -> list[int]:
    """Return the least recently used slots in `idle` whose eviction frees `excess_tokens` of the KV cache."""
    victims = []
    for slot in sorted(idle, key=lambda slot: idle[slot].last_used_at):
        if excess_tokens <= 0:
            break
        victims.append(slot)
        excess_tokens -= idle[slot].token_count
    return victims
