"""Leases a slot of one of a deployment's engines to each request, with as much of its prompt cached as possible.

A slot is erased before another API key gets it. The rest is a heuristic: the engine compares the tokens itself, so a
wrong choice costs only time.
"""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace

import trio

from coordinator.deployments.deployment import Deployment
from coordinator.errors import make_invalid_error
from coordinator.serving import engine_client, slot_selection
from coordinator.serving.engine_capacity import EngineCapacity
from coordinator.serving.prefix_loader import PrefixLoader
from coordinator.serving.prompt import Prompt
from coordinator.serving.slot_selection import CachedPrefix, SlotCandidate
from coordinator.serving.slot_table import SlotLease, SlotTable
from coordinator.serving.snapshot_client import SnapshotClient
from coordinator.serving.snapshot_keys import SnapshotKeyring
from coordinator.serving.snapshot_saver import SnapshotSaver
from coordinator.serving.window_checkpoints import WindowCheckpoints
from worker.protocol.layout import PHYSICAL_BATCH_SIZE
from worker.protocol.snapshots import BLOCK_TOKENS, SnapshotKey

_TYPICAL_OUTPUT_TOKENS = 1024
_MAX_MOVABLE_TOKENS = 512
_POLL_SECONDS = 0.05

SnapshotCounter = Callable[[str, str, bool], None]
"""A function that counts a snapshot operation, given the model's name, the operation and whether it succeeded."""


class SlotManager:
    def __init__(self, deployment: Deployment, keyring: SnapshotKeyring, count_snapshot: SnapshotCounter) -> None:
        self.deployment = deployment
        self.table = table = SlotTable(deployment)
        self._keyring = keyring
        self._context_config, self._capacity = table.context_config, EngineCapacity(table)
        self.snapshots = client = SnapshotClient(
            deployment,
            lambda slot: any(lease.slot != slot and not lease.awaits_save for lease in table.leases.values()),
        )
        count_result = functools.partial(count_snapshot, deployment.model.name)
        self.saver = SnapshotSaver(table, client, keyring.is_current, functools.partial(count_result, "save"))
        self._loader = PrefixLoader(table, client, self.saver, functools.partial(count_result, "restore"))
        self._owners: dict[int, bytes] = {}
        """The owner of each slot that may have tokens, even ones that `SlotTable.prefixes` does not describe."""
        self._window_checkpoints = [WindowCheckpoints() for _ in table.prefixes]
        self._is_stale = False
        self._admission_lock = trio.Lock()
        deployment.state_saver, deployment.on_engine_change = self.saver, self._reset_engine
        deployment.start_task(self.saver.run)

    def check_choice_count(self, choice_count: int) -> None:
        """Raise ApiError if the request's `n` exceeds the number of slots that run at once."""
        if choice_count > (slot_count := self.deployment.plan.context_config.slot_count):
            advice = "Ask for fewer, or raise `parallel`."
            raise make_invalid_error(f"`n` is {choice_count}, but only {slot_count} answers run at once. {advice}", "n")

    @contextlib.asynccontextmanager
    async def acquire_slot(self, prompt: Prompt) -> AsyncIterator[SlotLease]:
        """Lease the best slot for `prompt` for the duration of the block.

        No timeout is needed: every wait is for other requests or for the head, and those all end with the deployment.
        """
        self.check_choice_count(prompt.choice_count)
        self.saver.stop_flush()
        key = await self._keyring.get_key(self.deployment, prompt.owner)
        async with self._admission_lock:  # FIFO, so that a request with several choices does not starve
            engines = await self._wait_for_capacity(prompt)
            candidate = self._select_slot(prompt, engines, can_fork=key is not None and self.snapshots.can_save)
            await self._prepare_slot(prompt, candidate)
            await self._evict_idle_slots(prompt, candidate.slot)
            lease = self._create_lease(prompt, key, candidate)
        has_finished = False
        try:
            await self._loader.load_prefix(lease)
            lease.is_loading = lease.awaits_save = False
            lease.is_chunking = lease.pending_tokens > PHYSICAL_BATCH_SIZE and prompt.can_chunk
            self.saver.yield_engine()
            self.table.notify_change()
            yield lease
            has_finished = True
        finally:
            self._release_lease(lease, has_finished=has_finished)

    def _select_slot(self, prompt: Prompt, engines: Sequence[int], *, can_fork: bool) -> SlotCandidate:
        """Return the conversation's own slot, or else one of the least busy engine. A short one is cheap to move."""
        table = self.table

        def get_load(engine: int) -> tuple[int, int]:
            leases = table.list_leases(engine)
            return len(leases), sum(lease.pending_tokens > PHYSICAL_BATCH_SIZE for lease in leases)

        def get_idle_slots(engines: Iterable[int]) -> dict[int, CachedPrefix | None]:
            return {
                n: table.prefixes[n] for engine in engines for n in table.get_slots(engine) if n not in table.leases
            }

        least_busy = [engine for engine in engines if get_load(engine) == min(map(get_load, engines))]
        is_long = table.estimate_tokens(len(prompt.text)) > _MAX_MOVABLE_TOKENS
        min_fork_bytes = int(BLOCK_TOKENS / table.tokens_per_byte) if can_fork else None
        if own := slot_selection.find_own_slot(
            prompt, get_idle_slots(engines if is_long else least_busy), min_fork_bytes
        ):
            return own
        excess_counts = {engine: self._count_excess_tokens(prompt, engine, None) for engine in least_busy}
        engine = min(least_busy, key=excess_counts.__getitem__)
        return slot_selection.select_new_slot(
            prompt, get_idle_slots([engine]), trio.current_time(), has_free_cache=excess_counts[engine] <= 0
        )

    async def _prepare_slot(self, prompt: Prompt, candidate: SlotCandidate) -> None:
        """Save what `prompt` would overwrite in the slot, and erase the slot if another API key has used it."""
        prefix = self.table.prefixes[candidate.slot]
        lost_count = 0
        if prefix and candidate.shared_bytes < len(prefix.prompt.text):
            lost_count = prefix.token_count - prefix.estimate_shared_tokens(candidate.shared_bytes)
        await self.saver.release_slot(candidate.slot, lost_count)
        if self._owners.get(candidate.slot, prompt.owner) != prompt.owner:
            await self._erase_slot(candidate.slot)

    async def _erase_slot(self, slot: int) -> None:
        self.table.prefixes[slot] = None
        self.saver.yield_engine()
        if slot in self.table.abandoned:
            await engine_client.wait_for_idle_slot(self.deployment, slot)
        await self.snapshots.erase_slot(slot)
        self._owners.pop(slot, None)
        self._window_checkpoints[slot].reset(())

    async def _wait_for_capacity(self, prompt: Prompt) -> list[int]:
        """Return the engines that can run `prompt`, once there is one."""
        table, capacity = self.table, self._capacity
        if self._is_stale:
            self._is_stale = False
            await self._sync_with_engine(0)  # only a sole engine copies slots
        while not (engines := capacity.list_available_engines(prompt)):
            if await capacity.refine_bounds(prompt) or capacity.list_available_engines(prompt):
                continue
            if blocked_engines := capacity.list_available_engines(prompt, counts_abandoned=False):
                for engine in blocked_engines:
                    await self._sync_with_engine(engine)
                await trio.sleep(0 if capacity.list_available_engines(prompt) else _POLL_SECONDS)
            else:
                await table.wait_for_change()
        return engines

    def _reset_engine(self, engine: int) -> None:
        """Forget the slots of an engine that has started or failed."""
        for slot in self.table.get_slots(engine):
            self.table.prefixes[slot] = None
            self.table.abandoned.pop(slot, None)
            self._window_checkpoints[slot].reset(())
        self.table.notify_change()

    async def _sync_with_engine(self, engine: int) -> None:
        """Query `engine` for the abandoned slots that are now idle, and for the slots that it has evicted."""
        table = self.table
        idle_slots = set(table.get_slots(engine)) - table.leases.keys()
        states = await engine_client.fetch_slot_states(self.deployment, engine)
        for slot, state in zip(table.get_slots(engine), states, strict=True):
            if slot in idle_slots and not state.is_processing:
                table.abandoned.pop(slot, None)
                if prefix := table.prefixes[slot]:
                    count = state.n_prompt_tokens
                    saved_count = count if prefix.saved_count >= prefix.token_count else prefix.saved_count
                    table.prefixes[slot] = (
                        replace(prefix, token_count=count, saved_count=saved_count) if count else None
                    )

    def _estimate_kv_tokens(self, prompt: Prompt) -> int:
        """Return the number of KV cache tokens that `prompt` and its output are likely to occupy."""
        output_tokens = _TYPICAL_OUTPUT_TOKENS
        if prompt.max_tokens is not None:
            output_tokens = min(output_tokens, prompt.max_tokens)
        prompt_tokens = max(len(prompt.tokens), self.table.estimate_tokens(len(prompt.text)))
        restored_tokens = math.ceil(prompt_tokens / BLOCK_TOKENS) * BLOCK_TOKENS  # the engine truncates the last block
        return min(self._context_config.context_size, max(prompt_tokens + output_tokens, restored_tokens))

    def _get_idle_prefixes(self, engine: int, excluded_slot: int | None) -> dict[int, CachedPrefix]:
        slots = self.table.get_slots(engine)
        return {n: prefix for n, prefix in self.table.get_idle_prefixes().items() if n in slots and n != excluded_slot}

    def _count_excess_tokens(self, prompt: Prompt, engine: int, slot: int | None) -> int:
        """Return the number of tokens by which the KV cache overflows if `prompt` replaces the content of `slot`."""
        prompts = (prompt, *(lease.prompt for lease in self.table.list_leases(engine)))
        idle_tokens = sum(prefix.token_count for prefix in self._get_idle_prefixes(engine, slot).values())
        return sum(map(self._estimate_kv_tokens, prompts)) + idle_tokens - self._context_config.kv_cache_tokens

    async def _evict_idle_slots(self, prompt: Prompt, slot: int) -> None:
        """Evict idle slots in LRU order until `prompt` fits in `slot`. The engine would go by index, and save none."""
        engine, _ = self.deployment.locate_slot(slot)
        is_nearly_full = self._count_excess_tokens(prompt, engine, slot) > -self._estimate_kv_tokens(prompt) // 2
        if is_nearly_full and self._get_idle_prefixes(engine, slot):
            # An estimate is too rough for a full cache, because the engine fails a restore instead of evicting for it.
            await engine_client.tokenize_prompt(self.deployment, prompt)
        if self._count_excess_tokens(prompt, engine, slot) > 0:
            await self._sync_with_engine(engine)
            idle = self._get_idle_prefixes(engine, slot)
            for victim in slot_selection.select_evictions(idle, self._count_excess_tokens(prompt, engine, slot)):
                if victim not in self.table.abandoned:
                    await self.saver.release_slot(victim, idle[victim].token_count)
                    await self._erase_slot(victim)

    def _create_lease(self, prompt: Prompt, key: SnapshotKey | None, candidate: SlotCandidate) -> SlotLease:
        table, slot = self.table, candidate.slot
        previous = table.prefixes[slot]
        shared_bytes = candidate.shared_bytes if previous else 0
        cached_bytes = shared_bytes if previous and previous.is_complete else 0
        pending_tokens = max(1, table.estimate_tokens(len(prompt.text) - cached_bytes))
        lease = SlotLease(
            slot,
            self.deployment.locate_slot(slot)[0],
            prompt,
            key,
            previous,
            shared_bytes,
            pending_tokens,
            slot in table.abandoned,
        )
        if previous and shared_bytes:
            lease.min_rewind_count = previous.min_rewind_count
            if previous.key == key:
                lease.saved_count = min(previous.saved_count, previous.estimate_shared_tokens(shared_bytes))
        if self.deployment.plan.has_sliding_window and not self.deployment.plan.is_recurrent:
            lease.window_checkpoints = self._window_checkpoints[slot]
        table.leases[slot], self._owners[slot] = lease, prompt.owner
        for running in table.leases.values():
            running.is_alone &= len(table.leases) == 1
        table.prefixes[slot] = CachedPrefix(prompt, trio.current_time(), key=key)
        table.notify_change()
        return lease

    def _release_lease(self, lease: SlotLease, *, has_finished: bool) -> None:
        table, prompt, usage = self.table, lease.prompt, lease.usage
        del table.leases[lease.slot]
        is_untouched = lease.is_rejected or lease.is_loading  # the engine has run no request in the slot
        if lease.engine not in self.deployment.ready_engines:
            is_untouched, table.prefixes[lease.slot] = True, None
        elif is_untouched:
            table.prefixes[lease.slot] = lease.previous_prefix
        else:
            table.prefixes[lease.slot] = CachedPrefix(
                prompt,
                trio.current_time(),
                token_count=usage.prompt_tokens + usage.output_tokens or self._estimate_kv_tokens(prompt),
                output_tokens=usage.output_tokens,
                is_complete=has_finished or not lease.pending_tokens,
                awaits_tool=usage.has_tool_call,
                key=lease.key,
                saved_count=lease.saved_count,
                min_rewind_count=lease.min_rewind_count,
            )
        if has_finished:
            table.abandoned.pop(lease.slot, None)
            table.update_estimates(lease)
        elif not is_untouched:
            table.abandoned[lease.slot] = max(prompt.choice_count, table.abandoned.get(lease.slot, 0))
        self._is_stale |= prompt.choice_count > 1  # the engine has taken and cleared slots for the other choices
        table.notify_change()


class SlotManagerRegistry:
    """The slot manager of each deployment that has served a generation request."""

    def __init__(self, keyring: SnapshotKeyring, count_snapshot: SnapshotCounter) -> None:
        self._keyring, self._count_snapshot = keyring, count_snapshot
        self._managers: dict[str, SlotManager] = {}

    def get_manager(self, deployment: Deployment) -> SlotManager:
        if deployment.id not in self._managers:
            self._managers = {id: manager for id, manager in self._managers.items() if not manager.deployment.has_ended}
            self._managers[deployment.id] = SlotManager(deployment, self._keyring, self._count_snapshot)
        return self._managers[deployment.id]
