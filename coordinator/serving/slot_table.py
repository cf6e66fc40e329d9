"""The coordinator's record of a deployment's slots: what each has cached, and which request has leased it."""

import itertools
import math
from dataclasses import dataclass, field

import trio

from coordinator.deployments.deployment import Deployment
from coordinator.serving.prompt import BYTES_PER_TOKEN, Prompt
from coordinator.serving.slot_selection import CachedPrefix
from coordinator.serving.usage import TokenUsage
from coordinator.serving.window_checkpoints import WindowCheckpoints
from worker.protocol.snapshots import SnapshotKey

# These bound the prefill time per token when it is weighed against a snapshot's cost. A prediction that is too fast
# would prevent saves and restores, which on every real machine are several times as fast as prefill.
_MIN_PREDICTED_TOKEN_SECONDS, _MIN_MEASURED_TOKEN_SECONDS = 1e-3, 1e-4
_MIN_SAMPLE_TOKENS = 64  # the timings of a shorter prompt are mostly overhead
_MAX_DRAFT_FRACTION = 0.1  # with more draft tokens, the time of a token is not that of a step


@dataclass(eq=False)
class SlotLease:
    """One request's exclusive use of a slot."""

    slot: int
    engine: int
    prompt: Prompt
    key: SnapshotKey | None
    previous_prefix: CachedPrefix | None
    shared_bytes: int
    """The length of the prefix that `prompt` shares with `previous_prefix`."""
    pending_tokens: int
    """The estimated number of prompt tokens that remain to be prefilled."""
    follows_abandoned: bool
    """Whether the engine may still be processing a disconnected client's request in this slot."""
    window_checkpoints: WindowCheckpoints | None = None
    is_alone: bool = True
    """Whether no other request has run on the deployment meanwhile."""
    is_rejected: bool = False
    """Whether the engine rejected the request before it prefilled any token."""
    usage: TokenUsage = field(default_factory=TokenUsage)
    sequence_number: int = field(default_factory=itertools.count().__next__)
    is_loading: bool = True
    """Whether the request is still obtaining its prefix from snapshots, and so does not compete for the engine."""
    awaits_save: bool = True
    """Whether it has not begun to restore or to compute, and so slows no other transfer."""
    is_chunking: bool = False
    """Whether its prefill can still be paused, for other requests or for a save."""
    reusable_count: int | None = None
    """The number of prompt tokens that the slot has before the prefill, once that has been computed."""
    min_rewind_count: int = 0
    saved_count: int = 0
    """These two carry over to the slot's `CachedPrefix`."""
    save_points: dict[int, bool] = field(default_factory=dict)
    """The token counts at which the prefill is to pause, each with whether the slot must then be saved."""
    save_count: int = 0


class SlotTable:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.context_config = deployment.plan.context_config.per_engine
        slot_count = deployment.plan.context_config.engine_count * self.context_config.sequence_count
        self.leases: dict[int, SlotLease] = {}
        self.prefixes: list[CachedPrefix | None] = [None] * slot_count
        self.abandoned: dict[int, int] = {}
        """The choice count, by slot, of disconnected clients' requests that the engine may still be processing."""
        self.measured_token_seconds: float | None = None
        self.tokens_per_byte = 1.0
        self._change_event = trio.Event()

    def get_slots(self, engine: int) -> range:
        """Return the slots of `engine`. Slots are numbered across all engines."""
        return range(engine * self.context_config.sequence_count, (engine + 1) * self.context_config.sequence_count)

    def list_leases(self, engine: int) -> list[SlotLease]:
        return [lease for lease in self.leases.values() if lease.engine == engine]

    def notify_change(self) -> None:
        """Wake the tasks that are blocked in `wait_for_change`."""
        self._change_event.set()
        self._change_event = trio.Event()

    async def wait_for_change(self) -> None:
        await self._change_event.wait()

    @property
    def token_seconds(self) -> float:
        """The estimated prefill time per token."""
        return self.measured_token_seconds or self.deployment.plan.prefill_seconds

    def estimate_recompute_seconds(self, token_count: int) -> float:
        """Return the time that a snapshot of `token_count` tokens saves."""
        minimum = _MIN_MEASURED_TOKEN_SECONDS if self.measured_token_seconds else _MIN_PREDICTED_TOKEN_SECONDS
        return token_count * max(minimum, self.token_seconds)

    def update_estimates(self, lease: SlotLease) -> None:
        """Record the timings and the token count of a request that has finished."""
        usage, prompt = lease.usage, lease.prompt
        if usage.prefill_seconds and usage.prompt_tokens - usage.cached_tokens >= _MIN_SAMPLE_TOKENS:
            self.measured_token_seconds = usage.prefill_seconds / (usage.prompt_tokens - usage.cached_tokens)
        if lease.is_alone and prompt.choice_count == 1 and prompt.can_chunk and usage.prefill_seconds:
            if not lease.save_count:
                self.deployment.timings.record_prefill(usage.prompt_tokens - usage.cached_tokens, usage.prefill_seconds)
            if usage.draft_tokens < _MAX_DRAFT_FRACTION * usage.output_tokens:  # the first token comes from the prefill
                self.deployment.timings.record_decode(usage.output_tokens - 1, usage.decode_seconds)
        is_sample = (
            usage.prompt_tokens >= _MIN_SAMPLE_TOKENS and len(prompt.text) >= _MIN_SAMPLE_TOKENS * BYTES_PER_TOKEN
        )
        if is_sample and prompt.can_chunk:
            self.tokens_per_byte = min(1, max(usage.prompt_tokens / len(prompt.text), 1 / BYTES_PER_TOKEN))

    def estimate_tokens(self, text_bytes: int) -> int:
        return min(self.context_config.context_size, math.ceil(text_bytes * self.tokens_per_byte))

    def get_idle_prefixes(self) -> dict[int, CachedPrefix]:
        return {slot: prefix for slot, prefix in enumerate(self.prefixes) if prefix and slot not in self.leases}
