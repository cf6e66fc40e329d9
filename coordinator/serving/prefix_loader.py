"""Fills a newly leased slot with the longest prefix of its prompt that any conversation of its API key has computed.

The engine cannot copy one slot to another, so every shared prefix passes through a snapshot. If another slot has more
of the prompt than any snapshot does, that slot is saved first. A request that is still computing the prefix pauses for
the save, so requests that arrive together compute their common prefix once.
"""

import math
from array import array
from collections.abc import Callable
from typing import NamedTuple

import trio

from coordinator.serving import engine_client
from coordinator.serving.prompt import Prompt, build_system_prompt
from coordinator.serving.slot_selection import is_same_conversation
from coordinator.serving.slot_table import SlotLease, SlotTable
from coordinator.serving.snapshot_client import SnapshotClient
from coordinator.serving.snapshot_saver import SnapshotSaver
from worker.common.sequences import count_common_prefix
from worker.protocol.layout import PHYSICAL_BATCH_SIZE
from worker.protocol.snapshots import BLOCK_TOKENS, SnapshotKey

_MIN_GAIN_TOKENS = BLOCK_TOKENS // 2
_MIN_LONG_TOKENS = 2048
"""The gain for which a request waits for another's decoding, or a next turn looks beyond its own slot."""
_MIN_SYSTEM_TOKENS = 1024
_FORKS_PER_SAVE = 4  # sub-agents come in groups, which share one save
_LAST_CHECKPOINT_DISTANCE = 4  # the engine saves a checkpoint this many tokens before the end of each prompt


class _PrefixSource(NamedTuple):
    """Another slot, which has `shared_count` tokens of the prompt or will once its prefill is done."""

    slot: int
    shared_count: int
    lease: SlotLease | None


async def count_reusable_tokens(table: SlotTable, lease: SlotLease, tokens: array[int]) -> int:
    """Return the number of `tokens` that the leased slot has cached, before any request has been sent."""
    if lease.reusable_count is None:
        lease.reusable_count, previous = 0, lease.previous_prefix
        if previous and lease.shared_bytes:
            slot_count = (await engine_client.fetch_slot_state(table.deployment, lease.slot)).n_prompt_tokens
            previous_tokens = await engine_client.tokenize_prompt(table.deployment, previous.prompt)
            shared_count = count_common_prefix(previous_tokens, tokens)
            # The next turn repeats the previous output, and a chunk that ended inside that output would truncate it.
            is_extension = shared_count == len(previous_tokens) and not previous.prompt.has_media
            lease.reusable_count = min(slot_count, len(tokens) if is_extension else shared_count)
            needs_checkpoint = shared_count < len(previous_tokens) - _LAST_CHECKPOINT_DISTANCE
            has_checkpoint = (
                is_same_conversation(previous, lease.shared_bytes) and shared_count >= previous.min_rewind_count
            )
            if table.context_config.checkpoint_count and needs_checkpoint and not has_checkpoint:
                lease.reusable_count = 0
    return lease.reusable_count


class PrefixLoader:
    def __init__(
        self, table: SlotTable, client: SnapshotClient, saver: SnapshotSaver, on_result: Callable[[bool], None]
    ) -> None:
        """`on_result` receives whether each restore has succeeded."""
        self._table, self._client, self._saver, self._on_result = table, client, saver, on_result

    async def load_prefix(self, lease: SlotLease) -> None:
        """Restore a snapshot into the slot if that pays, and choose the point at which its prefill is to be saved."""
        table, prompt = self._table, lease.prompt
        if not lease.key or not prompt.tokenize_body or not self._may_gain(lease):
            return
        tokens = await engine_client.tokenize_prompt(table.deployment, prompt)
        if not _MIN_GAIN_TOKENS <= len(tokens) < table.context_config.context_size:
            return
        cached_count = await count_reusable_tokens(table, lease, tokens)
        stored_count, shared_count = await self._collect_prefix(lease, lease.key, tokens, cached_count)
        if self._is_worthwhile(stored_count - cached_count, self._client.estimate_restore_seconds(stored_count)):
            cached_count = await self._restore_prefix(lease, lease.key, tokens)
        if prompt.has_media:
            return
        lease.pending_tokens = max(1, len(tokens) - cached_count)
        if not self._client.can_save:
            return
        if table.context_config.checkpoint_count and shared_count - cached_count > PHYSICAL_BATCH_SIZE:
            # No checkpoint was near the point where two conversations diverge. A third is likely to diverge there too.
            lease.save_points[min(shared_count, len(tokens) - 1)] = True
        elif lease.pending_tokens > _MIN_SYSTEM_TOKENS and (system := build_system_prompt(prompt, _MIN_SYSTEM_TOKENS)):
            system_count = count_common_prefix(await engine_client.tokenize_prompt(table.deployment, system), tokens)
            if system_count - cached_count >= _MIN_SYSTEM_TOKENS:
                lease.save_points[min(system_count, len(tokens) - 1)] = False

    def _may_gain(self, lease: SlotLease) -> bool:
        """Return False for a short prompt or an ordinary next turn, which then cost no tokenization."""
        previous = lease.previous_prefix
        is_next_turn = previous and previous.is_complete and lease.shared_bytes == len(previous.prompt.text)
        if previous and is_next_turn and not previous.min_rewind_count:
            return lease.pending_tokens >= _MIN_LONG_TOKENS
        return len(lease.prompt.text) >= _MIN_GAIN_TOKENS

    def _is_worthwhile(self, gain_count: int, cost_seconds: float) -> bool:
        return gain_count >= _MIN_GAIN_TOKENS and cost_seconds < self._table.estimate_recompute_seconds(gain_count)

    async def _collect_prefix(
        self, lease: SlotLease, key: SnapshotKey, tokens: array[int], cached_count: int
    ) -> tuple[int, int]:
        """Have other slots saved while that lengthens the stored prefix. Return that, and the longest shared prefix."""
        tried_slots, deadline, shared_count = {lease.slot}, math.inf, 0
        while True:
            stored_count = await self._client.look_up_prefix(key, tokens)
            available_count = max(stored_count, cached_count)
            if not (source := await self._find_source(lease, tokens, available_count, tried_slots)):
                return stored_count, shared_count
            shared_count, other = max(shared_count, source.shared_count), source.lease
            if other and other.is_loading:
                await self._wait_while(other, lambda lease: lease.is_loading)
                continue
            if other and other.is_chunking:
                if not await self._pause_source(other, source.shared_count):
                    continue
            elif other and not self._saver.is_saving(source.slot):
                # Waiting for a decode is worth at most the time of the prefill that it would save.
                gain_count = source.shared_count - available_count
                timeout = self._table.estimate_recompute_seconds(gain_count) * (gain_count >= _MIN_LONG_TOKENS)
                with trio.move_on_at(deadline := min(deadline, trio.current_time() + timeout)):
                    await self._table.wait_for_change()
                    continue
            await self._saver.wait_until_saved(source.slot)
            tried_slots.add(source.slot)

    async def _wait_while(self, source: SlotLease, condition: Callable[[SlotLease], bool]) -> None:
        while self._table.leases.get(source.slot) is source and condition(source):
            await self._table.wait_for_change()

    async def _pause_source(self, source: SlotLease, shared_count: int) -> bool:
        """Have `source` saved once it has `shared_count` tokens. Return False if it was too late for that."""
        save_point, save_count = min(shared_count, len(source.prompt.tokens) - 1), source.save_count
        source.save_points[save_point] = True
        self._table.notify_change()
        await self._wait_while(source, lambda lease: save_point in lease.save_points)
        return source.save_count > save_count

    async def _find_source(
        self, lease: SlotLease, tokens: array[int], available_count: int, tried_slots: set[int]
    ) -> _PrefixSource | None:
        """Return a slot that is worth saving for this request. Slots that need no wait for a decode come first."""
        table, candidates = self._table, list[tuple[bool, int, int, Prompt]]()
        for slot, prefix in enumerate(table.prefixes):
            if slot in tried_slots or not prefix or prefix.key != lease.key or not self._client.can_save:
                continue
            other = table.leases.get(slot)
            if other and other.is_loading and other.sequence_number > lease.sequence_number:
                continue  # it may be waiting for this request
            is_decoding = other is not None and not (other.is_loading or other.is_chunking)
            shared_bytes = count_common_prefix(prefix.prompt.text, lease.prompt.text)
            # A snapshot that has all of the slot is no better than the lookup, unless it lacks a checkpoint.
            may_help = other or self._saver.is_unsaved(prefix) or self._saver.is_saving(slot)
            if shared_bytes >= _MIN_GAIN_TOKENS and (may_help or table.context_config.checkpoint_count):
                candidates.append((is_decoding, -shared_bytes, slot, prefix.prompt))
        for _, negative_bytes, slot, prompt in sorted(candidates):
            if -negative_bytes < available_count * len(lease.prompt.text) / len(tokens) * 0.9:
                continue  # the text is enough to show that it has nothing to add
            source_tokens = await engine_client.tokenize_prompt(table.deployment, prompt)
            shared_count = count_common_prefix(source_tokens, tokens)
            gain_count = shared_count - available_count
            seconds = self._client.estimate_save_seconds(len(source_tokens), gain_count) / _FORKS_PER_SAVE
            is_current = (prefix := table.prefixes[slot]) and prefix.prompt is prompt
            if is_current and self._is_worthwhile(
                gain_count, seconds + self._client.estimate_restore_seconds(shared_count)
            ):
                return _PrefixSource(slot, shared_count, table.leases.get(slot))
        return None

    async def _restore_prefix(self, lease: SlotLease, key: SnapshotKey, tokens: array[int]) -> int:
        if lease.follows_abandoned:
            await engine_client.wait_for_idle_slot(self._table.deployment, lease.slot)
        self._saver.yield_engine()
        lease.previous_prefix, lease.shared_bytes, lease.awaits_save = None, 0, False
        if lease.window_checkpoints:
            lease.window_checkpoints.reset(())
        lease.reusable_count = lease.saved_count = count = await self._client.restore_slot(key, tokens, lease.slot)
        if lease.window_checkpoints:
            lease.window_checkpoints.reset(tokens[:count])
        if self._table.context_config.checkpoint_count:  # a restored slot has no checkpoints
            lease.min_rewind_count = count and len(tokens) - _LAST_CHECKPOINT_DISTANCE
        self._on_result(count > 0)
        return count
