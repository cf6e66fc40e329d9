"""Accounts for the prefill that is done before a request is sent, so that its response has correct token counts."""

import trio

from coordinator.serving import usage
from coordinator.serving.engine_request import Body
from coordinator.serving.slot_table import SlotLease


class PrefillTracker:
    """The prefill history of one lease. The engine reports earlier chunks and window preparation as cached tokens."""

    def __init__(self, lease: SlotLease) -> None:
        self.cached_count = 0
        """The number of prompt tokens that the slot had cached before the lease."""
        self.are_checkpoints_current = False
        """Whether `SlotLease.window_checkpoints` already reflects the prefill of the latest request."""
        self.engine = lease.engine
        self._lease = lease
        self._start_time = trio.current_time()
        self._prior_prefill: usage.PriorPrefill | None = None

    def observe_cached_count(self, cached_count: int) -> None:
        """Set `cached_count`, unless an earlier prefill for this lease has already inflated the observed value."""
        if not self._prior_prefill:
            self.cached_count = cached_count

    def record_prior_prefill(self) -> None:
        """Record that the tokens beyond `cached_count` in the slot were computed for this lease."""
        self._prior_prefill = usage.PriorPrefill(self.cached_count, trio.current_time() - self._start_time)

    def mark_rejected(self) -> None:
        """Record that the engine returned an error and no output."""
        self._lease.is_rejected = not self._prior_prefill

    def record_usage(self, response: Body) -> None:
        """Correct and record the token counts in an unstreamed response or a stream event."""
        if usage.has_usage(response):
            self._update_checkpoints(response)
            if self._prior_prefill:
                usage.correct_cached_tokens(response, self._prior_prefill)
            self._lease.usage.update_from(response)

    def _update_checkpoints(self, response: Body) -> None:
        """Report the engine's uncorrected counts to the window checkpoints once, though a stream may repeat them."""
        if (checkpoints := self._lease.window_checkpoints) and not self.are_checkpoints_current:
            engine_usage = usage.TokenUsage()
            engine_usage.update_from(response)
            if engine_usage.prompt_tokens:
                checkpoints.record_prefill(engine_usage.cached_tokens, engine_usage.prompt_tokens)
                self.are_checkpoints_current = True
