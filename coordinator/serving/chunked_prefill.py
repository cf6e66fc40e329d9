"""Chunked prefill: interleaves the prefill of a long prompt with the other requests on an engine.

The engine fills each batch with as many prompt tokens as fit, and takes prompts in slot order. A stream therefore
decodes only one token per batch, and a new request may make no progress until the long prefill ends.

A long prompt with no competing request is sent whole, so that its batches are pipelined across the shards. When another
request arrives, the prefill is preempted, which leaves the computed tokens in the slot. It continues in chunks, as
requests for successively longer prefixes, until it has no competitor or is nearly complete.

The engine saves only an idle slot, so a prefill also pauses at its lease's `save_points`.
"""

import functools
from array import array
from collections.abc import Awaitable, Callable

import trio

from coordinator.serving import engine_client
from coordinator.serving.prefill_tracker import PrefillTracker
from coordinator.serving.prefix_loader import count_reusable_tokens
from coordinator.serving.slot_manager import SlotManager
from coordinator.serving.slot_table import SlotLease
from p2p.errors import unwrap_exception_group
from worker.protocol.layout import PHYSICAL_BATCH_SIZE

_TARGET_CHUNK_SECONDS = 1
_MIN_CHUNK_TOKENS = 128  # smaller batches underuse a GPU, especially one that copies in experts for each batch
_MIN_CHUNK_COUNT = 12
_DECODE_TIME_RATIO = 1 / 3
"""The time after each chunk that is reserved for other requests to decode, as a fraction of the chunk's time."""
_MAX_SAVE_RATIO, _MAX_PIPELINED_SAVE_RATIO = 0.07, 0.25
"""The longest save that no request has asked for, as a fraction of the prefill's time. A layer split can afford more,
because overlapping its batches has gained more than that."""
_SAVE_POINT_TOLERANCE = 64  # requests that diverge a few tokens apart share one save
_MAX_YIELD_SECONDS = 30  # a prompt that yields to shorter ones still prefills a chunk this often
_POLL_SECONDS = 0.05
_SLOW_POLL_SECONDS = 0.5


def compute_chunk_size(token_count: int, token_seconds: float) -> int:
    """Return the chunk size for a prefill of `token_count` tokens that take `token_seconds` each."""
    target_size = int(_TARGET_CHUNK_SECONDS / max(token_seconds, 1e-6))
    return max(_MIN_CHUNK_TOKENS, min(target_size, token_count // _MIN_CHUNK_COUNT, PHYSICAL_BATCH_SIZE))


class ChunkedPrefillScheduler:
    def __init__(self, slot_manager: SlotManager, lease: SlotLease, tracker: PrefillTracker) -> None:
        self.tracker = tracker
        self._slot_manager, self._table = slot_manager, slot_manager.table
        self._deployment = slot_manager.deployment
        self._lease = lease
        self._tokens = array("i")
        self._prefilled_count = 0
        """The number of `_tokens` that the slot holds now."""
        self._is_request_sent = False
        self.is_decoding = False

    async def run[T](self, send: Callable[[], Awaitable[T]]) -> T:
        """Prefill the prompt in chunks as necessary, and return the result of `send`, which makes the real request.

        `send` may be cancelled and called again until it has awaited `start_decoding`.
        """
        lease = self._lease
        if lease.is_chunking and lease.follows_abandoned and not lease.window_checkpoints:  # `prepare_window` waits
            await engine_client.wait_for_idle_slot(self._deployment, lease.slot)
        while lease.is_chunking or lease.save_points:
            self._is_request_sent = False
            if not self._tokens and (lease.save_points or self._list_higher_priority()):
                await self._load_tokens()
            elif lease.save_points and self._prefilled_count >= min(lease.save_points):
                await self._save_prefix()
            elif lease.is_chunking and self._list_higher_priority():
                await self._prefill_chunk()
            elif lease.save_points:
                await self._run_preemptible(functools.partial(self._prefill_until, min(lease.save_points)))
            else:
                self._is_request_sent = True
                if results := await self._run_preemptible(send):
                    return results[0]
        self._is_request_sent = True
        self._stop_chunking()
        return await send()

    async def _run_preemptible[T](self, function: Callable[[], Awaitable[T]]) -> list[T]:
        """Return the result of `function` in a list, or an empty list once it was preempted and the slot is idle."""
        results: list[T] = []
        with unwrap_exception_group():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._preempt_on_contention, nursery.cancel_scope)
                results.append(await function())
                nursery.cancel_scope.cancel()
        if not results:
            self._is_request_sent = False
            status = await engine_client.wait_for_idle_slot(self._deployment, self._lease.slot)
            self._record_progress(status.n_prompt_tokens)
        return results

    async def start_decoding(self) -> None:
        """Disable preemption. This must be awaited before any output reaches the client."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.is_decoding, self._lease.pending_tokens = True, 0
        self._stop_chunking()

    def _stop_chunking(self) -> None:
        self._lease.is_chunking = False
        self._lease.pending_tokens = min(self._lease.pending_tokens, PHYSICAL_BATCH_SIZE)
        if self._is_request_sent:
            self._lease.save_points.clear()
        self._table.notify_change()

    def _list_higher_priority(self) -> list[SlotLease]:
        """Return the engine's leases with fewer pending prompt tokens than this one, even those that are decoding."""
        priority, leases = (self._lease.pending_tokens, self._lease.slot), self._table.list_leases(self._lease.engine)
        return [lease for lease in leases if not lease.is_loading and (lease.pending_tokens, lease.slot) < priority]

    @property
    def _chunk_size(self) -> int:
        return compute_chunk_size(len(self._tokens) - self.tracker.cached_count, self._table.token_seconds)

    def _record_progress(self, prefilled_count: int) -> None:
        self._prefilled_count = prefilled_count
        self.tracker.record_prior_prefill()
        if self._lease.is_chunking:
            self._lease.pending_tokens = max(1, len(self._tokens) - prefilled_count)
            if self._lease.pending_tokens <= self._chunk_size:
                self._stop_chunking()
            self._table.notify_change()

    async def _tokenize_prompt(self) -> None:
        """Tokenize the prompt. Give up on chunks if that fails, or if the engine will reject the prompt as too long."""
        tokens = await engine_client.tokenize_prompt(self._deployment, self._lease.prompt)
        if 0 < len(tokens) < self._table.context_config.context_size:
            self._tokens = tokens
        else:
            self._abandon_chunks()

    def _abandon_chunks(self) -> None:
        self._lease.save_points.clear()
        self._stop_chunking()

    async def _load_tokens(self) -> None:
        """Tokenize the prompt and find how much of it the slot has, before any request has been sent."""
        await self._tokenize_prompt()
        if self._tokens:
            self._prefilled_count = await count_reusable_tokens(self._table, self._lease, self._tokens)
            self.tracker.observe_cached_count(self._prefilled_count)
            self._lease.pending_tokens = max(1, len(self._tokens) - self._prefilled_count)
            if self._lease.pending_tokens <= PHYSICAL_BATCH_SIZE:
                self._stop_chunking()

    async def _prefill_until(self, end: int) -> float:
        """Leave the first `end` tokens in the slot, and return the seconds that this took."""
        start_time = trio.current_time()
        if not (timings := await engine_client.prefill_slot(self._deployment, self._lease.slot, self._tokens[:end])):
            self._abandon_chunks()
            return 0
        seconds = trio.current_time() - start_time
        if timings["prompt_n"] >= _MIN_CHUNK_TOKENS:
            self._table.measured_token_seconds = seconds / timings["prompt_n"]
        self.tracker.observe_cached_count(int(timings["cache_n"]))
        if self._lease.window_checkpoints:
            self._lease.window_checkpoints.record_prefill(int(timings["cache_n"]), end)
        self._record_progress(end)
        return seconds

    async def _prefill_chunk(self) -> None:
        """Prefill one chunk, and then pause so that other requests can decode."""
        # Of two long prompts the shorter runs first, at full speed. Interleaving would finish neither any sooner.
        with trio.move_on_after(_MAX_YIELD_SECONDS):
            while (others := self._list_higher_priority()) and all(
                lease.pending_tokens > PHYSICAL_BATCH_SIZE for lease in others
            ):
                await self._table.wait_for_change()
        end = min(self._prefilled_count + self._chunk_size, len(self._tokens) - 1, *self._lease.save_points)
        if self._list_higher_priority() and end > self._prefilled_count:
            with trio.move_on_after(await self._prefill_until(end) * _DECODE_TIME_RATIO):
                while self._list_higher_priority():
                    await self._table.wait_for_change()

    async def _save_prefix(self) -> None:
        """Save the slot if a request waits for that, or if the delay is small. A later fork may find the slot busy."""
        lease, layout, count = self._lease, self._deployment.plan.layout, self._prefilled_count
        reached = [point for point in lease.save_points if point < count + _SAVE_POINT_TOLERANCE]
        computed_count = count - self.tracker.cached_count
        ratio = _MAX_PIPELINED_SAVE_RATIO if layout.shards and not layout.shares else _MAX_SAVE_RATIO
        save_seconds = self._slot_manager.snapshots.estimate_save_seconds(count, computed_count)
        is_cheap = save_seconds < ratio * self._table.estimate_recompute_seconds(computed_count)
        # A later save includes the checkpoint that the engine has just made.
        if any(map(lease.save_points.get, reached)) or (is_cheap and len(reached) == len(lease.save_points)):
            await self._slot_manager.saver.save_leased_slot(lease, count)
            lease.save_count += 1
            reached = [point for point in lease.save_points if point < count + _SAVE_POINT_TOLERANCE]
        for point in reached:
            del lease.save_points[point]
        self._table.notify_change()

    async def _preempt_on_contention(self, request_scope: trio.CancelScope) -> None:
        """Cancel `request_scope` if its prefill delays another request. Poll the engine only while there are others."""
        lease = self._lease
        while lease.is_chunking:
            if len(self._table.list_leases(lease.engine)) == 1 and not (self._is_request_sent and lease.save_points):
                await self._table.wait_for_change()
                continue
            if not self._tokens:
                await self._tokenize_prompt()
                continue
            state = await engine_client.fetch_slot_state(self._deployment, lease.slot)
            must_pause = self._is_request_sent and bool(lease.save_points)
            if state.is_decoding and self._is_request_sent:
                self._stop_chunking()
            elif state.has_started and lease.is_chunking:
                self.tracker.observe_cached_count(state.n_prompt_tokens_cache)
                lease.pending_tokens = max(1, len(self._tokens) - state.n_prompt_tokens)
                if (
                    lease.pending_tokens <= self._chunk_size
                    or len(self._tokens) - self.tracker.cached_count <= PHYSICAL_BATCH_SIZE
                ):
                    self._stop_chunking()
                elif must_pause or self._list_higher_priority():
                    request_scope.cancel()
            with trio.move_on_after(
                _POLL_SECONDS if must_pause or self._list_higher_priority() else _SLOW_POLL_SECONDS
            ):
                await self._table.wait_for_change()
