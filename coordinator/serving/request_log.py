"""The running and recent requests, with the time that each has spent in each phase. No prompt text is kept."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator

import trio

from coordinator.callers import Caller
from coordinator.errors import ApiError
from coordinator.management.request_responses import RequestEntry, RequestList, RequestPhase
from coordinator.serving.slot_progress import SlotProgress
from coordinator.serving.usage import TokenUsage

MAX_RECENT_REQUESTS = 1000
_POLL_TIMEOUT_SECONDS = 0.5


class RequestRecord:
    """One running request."""

    def __init__(self, id: int, model_name: str, caller: Caller) -> None:
        self.caller = caller
        self._event_count = 0
        """The number of stream events, which stands for the output tokens until the engine has counted them."""
        self.slots: list[SlotProgress] = []
        self._id, self._model_name, self._started_at = id, model_name, time.time()
        self._phase: RequestPhase = "queued"
        self._phase_start = time.monotonic()
        self._seconds = dict.fromkeys(("queued", "prefill", "decode"), 0.0)
        self._usage = TokenUsage()
        """The totals of the engine requests that have ended."""

    def set_phase(self, phase: RequestPhase) -> None:
        now = time.monotonic()
        self._seconds[self._phase] += now - self._phase_start
        self._phase, self._phase_start = phase, now

    def count_event(self) -> None:
        self._event_count += 1
        if self._phase == "prefill":
            self.set_phase("decode")

    @contextlib.contextmanager
    def track_slot(self, progress: SlotProgress) -> Iterator[None]:
        self.slots.append(progress)
        try:
            yield
        finally:
            self.slots.remove(progress)
            self.add_usage(progress.get_usage())

    def add_usage(self, usage: TokenUsage) -> None:
        self._usage.prompt_tokens += usage.prompt_tokens
        self._usage.cached_tokens += usage.cached_tokens
        self._usage.output_tokens += usage.output_tokens
        self._usage.decode_seconds = max(self._usage.decode_seconds, usage.decode_seconds)

    def build_entry(self, outcome: str | None = None) -> RequestEntry:
        """Describe the request as it is now, or with `outcome` as it has ended."""
        self.set_phase(self._phase)
        usages, seconds = [self._usage, *(slot.get_usage() for slot in self.slots)], dict(self._seconds)
        if not self._event_count:  # only the engine knows when a response that is not streamed began to decode
            seconds["decode"] = min(seconds["prefill"], max(usage.decode_seconds for usage in usages))
            seconds["prefill"] -= seconds["decode"]
        is_decoding = self._phase == "prefill" and self.slots and all(slot.is_decoding for slot in self.slots)
        output_count = sum(usage.output_tokens for usage in usages)
        entry = RequestEntry(
            id=self._id,
            key=self.caller.name,
            model=self._model_name,
            phase="done" if outcome else "decode" if is_decoding else self._phase,
            outcome=outcome,
            started_at=self._started_at,
            prompt_tokens=sum(usage.prompt_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
            output_tokens=output_count if outcome == "ok" else max(output_count, self._event_count),
            queue_seconds=round(seconds["queued"], 3),
            prefill_seconds=round(seconds["prefill"], 3),
            decode_seconds=round(seconds["decode"], 3),
        )
        if entry.phase == "prefill" and self.slots:
            entry.prefilled_tokens = self._usage.prompt_tokens + sum(slot.prefilled_count for slot in self.slots)
            entry.predicted_seconds_left = round(sum(slot.predict_seconds_left() for slot in self.slots), 1)
        return entry

    @property
    def needs_polling(self) -> bool:
        return self._phase == "prefill"


class RequestLog:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._running: dict[RequestRecord, None] = {}
        self._recent = deque[tuple[Caller, RequestEntry]](maxlen=MAX_RECENT_REQUESTS)

    @contextlib.contextmanager
    def track_request(self, model_name: str, caller: Caller, on_end: Callable[[str], None]) -> Iterator[RequestRecord]:
        """Yield a request's record. When the block ends, add the request to the history and to its key's usage.

        `on_end` receives the outcome: `ok`, `cancelled` or an error's code.
        """
        record, outcome = RequestRecord(next(self._ids), model_name, caller), "cancelled"
        self._running[record] = None
        try:
            yield record
            outcome = "ok"
        except ApiError as error:
            outcome = error.code
            raise
        finally:
            del self._running[record]
            on_end(outcome)
            if outcome != "queue_full":  # a flood would displace the whole history
                self._recent.append((caller, entry := record.build_entry(outcome)))
                caller.usage.add_request(entry.prompt_tokens, entry.cached_tokens, entry.output_tokens)

    async def list_requests(self, viewer: Caller, limit: int) -> RequestList:
        """Return the running requests that `viewer` may see, oldest first, and its `limit` latest, newest first."""

        def is_visible(caller: Caller) -> bool:
            return caller is viewer or not viewer.is_restricted

        with trio.move_on_after(_POLL_TIMEOUT_SECONDS):
            async with trio.open_nursery() as nursery:
                for record in self._running:
                    for slot in record.slots if record.needs_polling and is_visible(record.caller) else ():
                        nursery.start_soon(slot.poll_engine)
        recent = (entry for caller, entry in reversed(self._recent) if is_visible(caller))
        running = [record.build_entry() for record in self._running if is_visible(record.caller)]
        return RequestList(running, list(itertools.islice(recent, limit)))
