"""Tracks the activity of a llama-server for its watchdog."""

import contextlib
import math
from collections.abc import Awaitable, Callable

import msgspec
import trio

from p2p.network_errors import STREAM_ERRORS
from worker.engines.llama.arguments import MAX_IMAGE_TOKENS
from worker.processes.watchdog import PendingWork, WatchdogTimeouts, compute_timeouts
from worker.protocol.layout import LOGICAL_BATCH_SIZE
from worker.protocol.messages import LlamaEngineSpec
from worker.protocol.slots import EngineSlotStatus, parse_slots

_POLL_INTERVAL_SECONDS = 3
_MIN_LOAD_BYTES_PER_SECOND = 100e6  # the slowest expected load: one slow core that repacks weights
_MAX_IMAGE_PATCHES = 4 * MAX_IMAGE_TOKENS  # most projectors merge four patches into a token
_TOKENIZATION_TIMEOUTS = WatchdogTimeouts(idle_seconds=math.inf, busy_seconds=300)


class EngineMonitor:
    def __init__(self, spec: LlamaEngineSpec, bytes_per_second: float, *, on_gpu: bool) -> None:
        """Create a monitor. `bytes_per_second` is the speed of the slowest device that the engine computes on."""
        self._bytes_per_second = bytes_per_second
        self._spec = spec
        self._on_gpu = on_gpu
        self._slots: tuple[EngineSlotStatus, ...] = ()
        self._has_poll_succeeded = False
        self.is_loading = True
        self.request_count = 0

    def get_activity(self, packet_count: int) -> PendingWork | None:
        """Return the pending work, or None if the engine is idle. A change in `packet_count` counts as progress."""
        return (
            PendingWork((self._slots, packet_count), self._compute_timeouts)
            if self.is_loading or self.request_count
            else None
        )

    def _compute_timeouts(self) -> WatchdogTimeouts:
        spec = self._spec
        if self.is_loading:
            size = sum(file.size for file in (*spec.parts, *spec.draft, spec.projector) if file)
            return compute_timeouts(size / _MIN_LOAD_BYTES_PER_SECOND, on_gpu=self._on_gpu)
        busy_slots = [slot for slot in self._slots if slot.is_processing]
        if self._has_poll_succeeded and not busy_slots:  # the engine is tokenizing, or blocked on writing a response
            return _TOKENIZATION_TIMEOUTS
        # If the last poll failed, the engine may have started a full batch since the last known status.
        prefill_tokens = (
            min(LOGICAL_BATCH_SIZE, sum(slot.max_prefill_tokens for slot in busy_slots))
            if self._has_poll_succeeded
            else LOGICAL_BATCH_SIZE
        )
        tokens = prefill_tokens + len(busy_slots) * (1 + spec.engine_options.max_draft_tokens)
        image_bytes = _MAX_IMAGE_PATCHES * spec.projector.size if prefill_tokens and spec.projector else 0
        return compute_timeouts((tokens * spec.token_bytes + image_bytes) / self._bytes_per_second, on_gpu=self._on_gpu)

    async def poll_slots(self, get_slots: Callable[[], Awaitable[bytes]]) -> None:
        """Poll /slots while requests are active. The engine responds even in the middle of a batch."""
        while True:
            await trio.sleep(_POLL_INTERVAL_SECONDS)
            slots = None
            if self.request_count:
                with (
                    trio.move_on_after(_POLL_INTERVAL_SECONDS),
                    contextlib.suppress(OSError, msgspec.DecodeError, *STREAM_ERRORS),
                ):
                    slots = self._slots = parse_slots(await get_slots())
            self._has_poll_succeeded = slots is not None
