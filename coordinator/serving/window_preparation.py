"""Sends the engine the prefill requests that `WindowCheckpoints` needs before a request to a sliding-window model."""

from collections.abc import Sequence

from coordinator.deployments.deployment import Deployment
from coordinator.serving import engine_client
from coordinator.serving.prefill_tracker import PrefillTracker
from coordinator.serving.slot_table import SlotLease


async def prepare_window(deployment: Deployment, lease: SlotLease, tracker: PrefillTracker) -> None:
    """Make sure that the next request in `lease` restores no incomplete checkpoint. Other models need nothing."""
    if not lease.window_checkpoints:
        return
    tracker.are_checkpoints_current = False

    async def prefill_prefix(prefix: Sequence[int]) -> int | None:
        if not (timings := await engine_client.prefill_slot(deployment, lease.slot, prefix)):
            return None
        tracker.cached_count = int(timings["cache_n"])
        tracker.record_prior_prefill()
        return tracker.cached_count

    tokens = (await engine_client.tokenize_prompt(deployment, lease.prompt) or None) if lease.prompt.can_chunk else None
    if tokens is None or len(tokens) < deployment.plan.context_config.context_size:  # a longer prompt is rejected
        previous_length = len(lease.previous_prefix.prompt.text) if lease.previous_prefix else 0
        may_rewind = lease.shared_bytes > 0 and not lease.shared_bytes == previous_length < len(lease.prompt.text)
        slot_token_count = (await engine_client.wait_for_idle_slot(deployment, lease.slot)).n_prompt_tokens
        await lease.window_checkpoints.prepare_slot(tokens, slot_token_count, prefill_prefix, may_rewind=may_rewind)
