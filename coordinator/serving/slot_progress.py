"""The progress of a request in its slot. The engine is asked only while someone lists the requests."""

import contextlib
import math
import time

from coordinator.serving import engine_client
from coordinator.serving.slot_table import SlotLease, SlotTable
from coordinator.serving.usage import TokenUsage
from p2p.network_errors import NETWORK_ERRORS
from worker.common.errors import ClusterError
from worker.protocol.layout import PHYSICAL_BATCH_SIZE

_MIN_POLL_SECONDS = 0.5
_MIN_RATE_TOKENS = 2 * PHYSICAL_BATCH_SIZE  # the engine counts a batch when it starts, so fewer give no true rate


class SlotProgress:
    def __init__(self, table: SlotTable, lease: SlotLease) -> None:
        self._table, self._lease = table, lease
        self._start_time, self._polled_at = time.monotonic(), -math.inf
        self._cached_count = lease.reusable_count
        self._slot_count = self._output_count = 0
        """The tokens in the slot and the output tokens, at the latest poll."""
        self._decode_start: float | None = None

    @property
    def is_decoding(self) -> bool:
        return self._decode_start is not None

    @property
    def prefilled_count(self) -> int:
        """The number of prompt tokens that are cached or computed, not counting the batch in progress."""
        submitted_count = min(self._slot_count, self._prompt_count)
        cached_count = self._cached_count or 0
        return max(cached_count, submitted_count - (submitted_count - cached_count - 1) % PHYSICAL_BATCH_SIZE - 1)

    @property
    def _prompt_count(self) -> int:
        prompt = self._lease.prompt
        return len(prompt.tokens) or self._table.estimate_tokens(len(prompt.text))

    async def poll_engine(self) -> None:
        if time.monotonic() - self._polled_at < _MIN_POLL_SECONDS:
            return
        self._polled_at, deployment = time.monotonic(), self._table.deployment
        with contextlib.suppress(ClusterError, *NETWORK_ERRORS):  # the request itself reports a lost deployment
            await engine_client.tokenize_prompt(deployment, self._lease.prompt)
            if (state := await engine_client.fetch_slot_state(deployment, self._lease.slot)).has_started:
                self._slot_count, self._output_count = state.n_prompt_tokens, state.output_count
                if self._cached_count is None:
                    self._cached_count = self._lease.reusable_count
                if self._cached_count is None:
                    self._cached_count = state.n_prompt_tokens_cache
                if state.is_decoding and self._decode_start is None:
                    self._decode_start = time.monotonic()

    def predict_seconds_left(self) -> float:
        """Extrapolate the prefill from its own rate, or at first from the deployment's."""
        seconds, computed_count = time.monotonic() - self._start_time, self.prefilled_count - (self._cached_count or 0)
        remaining_count = self._prompt_count - self.prefilled_count
        if computed_count >= _MIN_RATE_TOKENS:
            return remaining_count * seconds / computed_count
        return remaining_count * max(self._table.token_seconds, seconds / _MIN_RATE_TOKENS)

    def get_usage(self) -> TokenUsage:
        """Return the engine's counts once it has reported them, and until then what is known."""
        if self._lease.usage.prompt_tokens:
            return self._lease.usage
        if self._lease.is_rejected:
            return TokenUsage()
        decode_seconds = 0 if self._decode_start is None else time.monotonic() - self._decode_start
        return TokenUsage(self._prompt_count, self._cached_count or 0, self._output_count, 0, decode_seconds)
