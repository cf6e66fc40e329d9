"""Keeps llama-server from restoring an incomplete checkpoint of a sliding-window model.

The engine steps back one token after it restores a checkpoint, so it needs one more token than it checks for. A
checkpoint that it saves at the start of a prefill can lack that token: always after a restore, and otherwise if another
conversation has reused the cell. Each retry or edit would then lose one more token of the window.

So before a request that rewinds, the coordinator prefills the shared prefix by itself. The engine's count of cached
tokens shows which checkpoint it restored. If that one may be incomplete, a shorter prefix makes the engine delete it.
"""

import enum
from collections.abc import Awaitable, Callable, Sequence

from worker.common.sequences import count_common_prefix
from worker.protocol.layout import PHYSICAL_BATCH_SIZE

_TAIL_TOKEN_COUNTS = (PHYSICAL_BATCH_SIZE, 4)
"""The distances from the end of each prompt at which the engine saves a complete checkpoint."""

PrefillPrefix = Callable[[Sequence[int]], Awaitable[int | None]]
"""A function that leaves exactly the given tokens in the slot, and returns the cached count, or None if rejected."""


class _CheckpointStatus(enum.Enum):
    COMPLETE = enum.auto()
    MAYBE_INCOMPLETE = enum.auto()
    INCOMPLETE = enum.auto()


class WindowCheckpoints:
    """The positions at which the engine may have saved checkpoints for one slot."""

    def __init__(self) -> None:
        self._tokens: Sequence[int] | None = ()
        """The slot's latest prompt, or None if it has media."""
        self._shared_count = 0
        self._checkpoints: dict[int, _CheckpointStatus] = {}
        """The status of each checkpoint by token count, oldest first. The engine restores the newest usable one."""

    def reset(self, tokens: Sequence[int]) -> None:
        """Record that the slot has been replaced by one that has `tokens` and no checkpoints."""
        self._tokens, self._shared_count, self._checkpoints = tokens, len(tokens), {}

    def record_prefill(self, start: int, end: int) -> None:
        """Record that the engine reused `start` tokens of a prompt of `end` tokens."""
        saved = {
            start: _CheckpointStatus.INCOMPLETE if start < self._shared_count else _CheckpointStatus.MAYBE_INCOMPLETE
        }
        saved |= {end - count: _CheckpointStatus.COMPLETE for count in _TAIL_TOKEN_COUNTS if end - count > start}
        saved.pop(0, None)
        retained = {key: kind for key, kind in self._checkpoints.items() if key <= start + 1 and key not in saved}
        self._checkpoints, self._shared_count = retained | saved, end

    async def prepare_slot(
        self, tokens: Sequence[int] | None, slot_token_count: int, prefill_prefix: PrefillPrefix, *, may_rewind: bool
    ) -> None:
        """Make sure that a request for the prompt `tokens` restores no incomplete checkpoint.

        `tokens` is None for a prompt with media. `may_rewind` is an estimate from the text, which is used in that case.
        """
        previous_tokens, self._tokens = self._tokens, tokens
        if tokens is None or previous_tokens is None:
            self._shared_count = slot_token_count if may_rewind else 0
            if may_rewind and _CheckpointStatus.INCOMPLETE in self._checkpoints.values():
                await prefill_prefix([0])  # empties the slot
                self._checkpoints.clear()
            return
        self._shared_count = min(count_common_prefix(previous_tokens, tokens), slot_token_count)
        usable = [kind for position, kind in self._checkpoints.items() if position <= self._shared_count + 1]
        if self._shared_count == min(len(previous_tokens), slot_token_count) < len(tokens):
            is_safe = not usable or usable[-1] is _CheckpointStatus.COMPLETE  # the engine has not yet evicted that one
        else:  # with more than a batch to compute, the engine saves no checkpoint at the start
            is_safe = len(tokens) - self._shared_count > PHYSICAL_BATCH_SIZE and set(usable) <= {
                _CheckpointStatus.COMPLETE
            }
        length = 0 if is_safe else min(self._shared_count, len(tokens) - _TAIL_TOKEN_COUNTS[-1])
        while (length := self._align_prefix_length(length)) > 0:
            if (start := await prefill_prefix(tokens[:length])) is None:
                return
            restored = self._checkpoints.get(start + 1, _CheckpointStatus.COMPLETE)
            self.record_prefill(start, length)
            # The engine's own check is exact for a checkpoint at the end of the prompt.
            length = 0 if start + 1 == length or restored is _CheckpointStatus.COMPLETE else max(1, start - 1)

    def _align_prefix_length(self, length: int) -> int:
        """Shorten a prefix of `length` tokens to one for which the engine checks its newest checkpoint exactly."""
        while length + 1 in self._checkpoints:  # the engine would step back two tokens from that one
            length -= 1
        position = next((key for key in reversed(self._checkpoints) if key <= length), None)
        if position and self._checkpoints[position] is _CheckpointStatus.MAYBE_INCOMPLETE:
            return self._align_prefix_length(position) if 0 < length - position <= PHYSICAL_BATCH_SIZE else length
        return length
