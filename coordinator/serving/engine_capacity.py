"""Admits requests to engines by the tokens that they can really use.

An engine's slots share a KV cache. When that is full the engine evicts idle slots, and it fails every running request
only if that is not enough. No request can therefore fail another while their upper bounds fit in the cache together. A
request's bound is a whole context, or its prompt and `max_tokens` if it has that limit.
"""

from collections import Counter

from coordinator.serving import engine_client
from coordinator.serving.prompt import Prompt
from coordinator.serving.slot_table import SlotTable

_MARGIN_TOKENS = 128  # for draft tokens, and for a prompt that the engine renders slightly differently


class EngineCapacity:
    def __init__(self, table: SlotTable) -> None:
        self._table, self._config = table, table.context_config

    def get_token_bound(self, prompt: Prompt) -> int:
        """Return the most KV cache tokens that `prompt` can occupy. A smaller bound needs `refine_bounds` first."""
        size = self._config.context_size
        if prompt.max_tokens is not None and prompt.can_chunk and prompt.tokens:
            size = min(size, len(prompt.tokens) + prompt.max_tokens + _MARGIN_TOKENS)
        return size * prompt.choice_count

    async def refine_bounds(self, prompt: Prompt) -> bool:
        """Tokenize `prompt` and the running prompts if that may lower their bounds. Return whether it has."""
        prompts = [prompt, *(lease.prompt for lease in self._table.leases.values())]
        total_bound = sum(map(self.get_token_bound, prompts))
        for other in prompts if self._config.request_limit > self._config.slot_count else ():
            if other.max_tokens is not None and other.max_tokens < self._config.context_size and other.can_chunk:
                await engine_client.tokenize_prompt(self._table.deployment, other)
        return sum(map(self.get_token_bound, prompts)) < total_bound

    def list_available_engines(self, prompt: Prompt, *, counts_abandoned: bool = True) -> list[int]:
        """Return the ready engines that can run `prompt` beside their other requests.

        A leased slot that also has an abandoned request counts once, because the engine runs the two in order.
        """
        table, config = self._table, self._config
        sequences = Counter(table.abandoned if counts_abandoned else {})
        tokens = Counter({slot: count * config.context_size for slot, count in sequences.items()})
        sequences |= Counter({slot: lease.prompt.choice_count for slot, lease in table.leases.items()})
        tokens |= Counter({slot: self.get_token_bound(lease.prompt) for slot, lease in table.leases.items()})

        def has_capacity(engine: int) -> bool:
            slots = table.get_slots(engine)
            sequence_count = prompt.choice_count + sum(sequences[slot] for slot in slots)
            token_count = self.get_token_bound(prompt) + sum(tokens[slot] for slot in slots)
            return sequence_count <= config.request_limit and token_count <= config.kv_cache_tokens

        return list(filter(has_capacity, sorted(table.deployment.ready_engines)))
