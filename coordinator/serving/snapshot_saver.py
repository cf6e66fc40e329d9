"""Decides when an engine's slots are saved as snapshots, and runs those saves.

A save blocks the engine for a time that grows with the whole conversation. So one that delays a request must be cheaper
than computing its new tokens again, and all others wait until the engine is idle and yield to the next request.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import trio

from coordinator.errors import ApiError
from coordinator.serving import engine_client
from coordinator.serving.slot_selection import CachedPrefix
from coordinator.serving.slot_table import SlotLease, SlotTable
from coordinator.serving.snapshot_client import SnapshotClient
from worker.protocol.snapshots import BLOCK_TOKENS, SaveProgress, SnapshotKey

SHORT_IDLE_SECONDS = 1
"""The idle time after which a slot is saved, if that is cheaper than computing its new tokens again."""
LONG_IDLE_SECONDS = 30
"""The idle time after which any new tokens are saved. An agent's turns come faster, which spares the disks."""


@dataclass(eq=False)
class _SaveJob:
    is_optional: bool
    """Whether no request and no unload waits for this save."""
    cancel_scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    blocks_engine: bool = True
    slot_released: trio.Event = field(default_factory=trio.Event)
    finished: trio.Event = field(default_factory=trio.Event)

    def record_progress(self, progress: SaveProgress) -> None:
        self.blocks_engine = False
        if progress.released == "slot":
            self.slot_released.set()


class SnapshotSaver:
    def __init__(
        self,
        table: SlotTable,
        client: SnapshotClient,
        is_key_current: Callable[[SnapshotKey], bool],
        on_result: Callable[[bool], None],
    ) -> None:
        """`on_result` receives whether each save that ran to its end has stored anything."""
        self._table, self._client, self._deployment = table, client, table.deployment
        self._is_key_current, self._on_result = is_key_current, on_result
        self._jobs: list[tuple[int, _SaveJob]] = []
        self._is_flushing = False

    def is_unsaved(self, prefix: CachedPrefix) -> bool:
        has_new_tokens = prefix.token_count >= BLOCK_TOKENS and prefix.token_count > prefix.saved_count
        return bool(has_new_tokens and self._client.can_save and prefix.key and self._is_key_current(prefix.key))

    def _is_worth_saving(self, prefix: CachedPrefix, lost_count: int) -> bool:
        unsaved_count = prefix.token_count - prefix.saved_count
        save_seconds = self._client.estimate_save_seconds(prefix.token_count, unsaved_count)
        return self.is_unsaved(prefix) and save_seconds < self._table.estimate_recompute_seconds(
            min(lost_count, unsaved_count)
        )

    def _list_unsaved_slots(self) -> list[int]:
        """Return the idle slots that have new tokens, most recently used first."""
        unsaved = {slot: prefix for slot, prefix in self._table.get_idle_prefixes().items() if self.is_unsaved(prefix)}
        return sorted(unsaved, key=lambda slot: -unsaved[slot].last_used_at)

    @property
    def has_unsaved_state(self) -> bool:
        return bool(self._jobs or self._list_unsaved_slots())

    def save_state(self) -> None:
        """Save every idle slot now, because the deployment is about to stop."""
        self._is_flushing = True
        for _, job in self._jobs:
            job.is_optional = False
        self._table.notify_change()

    def stop_flush(self) -> None:
        """Leave the rest of the slots to the idle rule, because a request has arrived."""
        self._is_flushing = False

    async def run(self) -> None:
        """Save slots while the engine is idle, and after `save_state`."""
        table = self._table
        while True:
            slots, delay = self._list_unsaved_slots(), None
            if slots and (self._is_flushing or not table.leases):
                prefixes = table.get_idle_prefixes()
                worthwhile = [
                    slot for slot in slots if self._is_worth_saving(prefixes[slot], prefixes[slot].token_count)
                ]
                idle_seconds = trio.current_time() - max(prefix.last_used_at for prefix in prefixes.values())
                delay = (SHORT_IDLE_SECONDS if worthwhile else LONG_IDLE_SECONDS) - idle_seconds
                if self._is_flushing or delay <= 0:
                    slot = slots[0] if self._is_flushing else (worthwhile or slots)[0]  # a flush may run out of time
                    await self._start_idle_save(slot, is_optional=not self._is_flushing).finished.wait()
                    continue
            self._is_flushing &= bool(self._jobs)
            with contextlib.nullcontext() if delay is None else trio.move_on_after(delay):
                await table.wait_for_change()

    def yield_engine(self) -> None:
        """Cancel any optional save that blocks the engine, which a request is about to need."""
        for _, job in self._jobs:
            if job.is_optional and job.blocks_engine:
                job.cancel_scope.cancel()

    async def release_slot(self, slot: int, lost_count: int) -> None:
        """Return once the idle `slot` may change. If that loses `lost_count` tokens, first save them if it pays."""
        if (prefix := self._table.prefixes[slot]) and self._is_worth_saving(prefix, lost_count):
            self._start_idle_save(slot, is_optional=False)
        for job in self._list_jobs(slot):
            if job.is_optional and not job.slot_released.is_set():
                job.cancel_scope.cancel()
            await job.slot_released.wait()

    async def wait_until_saved(self, slot: int) -> None:
        """Save `slot` if it is idle and has new tokens, and wait for all of its saves to end."""
        if (prefix := self._table.get_idle_prefixes().get(slot)) and self.is_unsaved(prefix):
            self._start_idle_save(slot, is_optional=False)
        for job in self._list_jobs(slot):
            job.is_optional = False
            await job.finished.wait()

    def is_saving(self, slot: int) -> bool:
        return bool(self._list_jobs(slot))

    async def save_leased_slot(self, lease: SlotLease, token_count: int) -> None:
        """Save the slot of `lease`, which is idle and has `token_count` tokens. Return once it may change."""
        if lease.key and self._client.can_save:
            await self._start_job(lease.slot, lease.key, token_count, None, is_optional=False).slot_released.wait()
            lease.saved_count = token_count

    def _list_jobs(self, slot: int) -> list[_SaveJob]:
        return [job for job_slot, job in self._jobs if job_slot == slot]

    def _start_idle_save(self, slot: int, *, is_optional: bool) -> _SaveJob:
        """Return the job that saves the present content of `slot`, which is started if there is none."""
        for job in self._list_jobs(slot):
            if not (job.slot_released.is_set() or job.cancel_scope.cancel_called):
                job.is_optional &= is_optional
                return job
        prefix = self._table.prefixes[slot]
        assert prefix is not None
        assert prefix.key is not None
        return self._start_job(slot, prefix.key, prefix.token_count, prefix, is_optional=is_optional)

    def _start_job(
        self, slot: int, key: SnapshotKey, token_count: int, prefix: CachedPrefix | None, *, is_optional: bool
    ) -> _SaveJob:
        job, table = _SaveJob(is_optional), self._table

        def mark_attempted() -> None:
            """Record the save even if it has failed, so that it is not repeated until the slot changes."""
            if (
                prefix
                and slot not in table.leases
                and (current := table.prefixes[slot])
                and current.prompt is prefix.prompt
            ):
                table.prefixes[slot] = replace(current, saved_count=max(current.token_count, token_count))

        def record_progress(progress: SaveProgress) -> None:
            if progress.released == "slot":
                mark_attempted()
            job.record_progress(progress)

        def finish_job() -> None:
            if not job.cancel_scope.cancel_called:
                mark_attempted()
            self._jobs.remove((slot, job))
            job.slot_released.set()
            job.finished.set()
            table.notify_change()
            self._deployment.notify_change()

        async def run_job() -> None:
            try:
                with job.cancel_scope, contextlib.suppress(ApiError):
                    if prefix and slot in table.abandoned:
                        await engine_client.wait_for_idle_slot(self._deployment, slot)
                    self._on_result(await self._client.save_slot(key, slot, token_count, record_progress) > 0)
            finally:
                finish_job()

        if not is_optional:
            self.yield_engine()
        self._jobs.append((slot, job))
        if not self._deployment.start_task(run_job):
            finish_job()
        return job
