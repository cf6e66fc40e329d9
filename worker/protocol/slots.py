"""The response of llama-server's /slots endpoint. The head's watchdog and the coordinator both read it."""

import msgspec


class _NextToken(msgspec.Struct, frozen=True):
    n_decoded: int = 0


class EngineSlotStatus(msgspec.Struct, frozen=True):
    """The status of one slot. The fields change while the engine computes, so they also indicate progress."""

    is_processing: bool
    id_task: int = -1
    n_prompt_tokens: int = 0
    """The number of tokens in the slot, including generated ones."""
    n_prompt_tokens_cache: int = 0
    n_prompt_tokens_processed: int = 0
    next_token: tuple[_NextToken, ...] = ()

    @property
    def has_started(self) -> bool:
        """Whether prefill has started. Before that, the slot may still hold the previous request's tokens."""
        return self.is_processing and self.n_prompt_tokens_cache + self.n_prompt_tokens_processed > 0

    @property
    def output_count(self) -> int:
        return sum(token.n_decoded for token in self.next_token)

    @property
    def is_decoding(self) -> bool:
        return self.is_processing and self.output_count > 0

    @property
    def max_prefill_tokens(self) -> int:
        """The maximum number of prompt tokens that this slot can have in the current batch."""
        return 0 if self.is_decoding else max(1, self.n_prompt_tokens - self.n_prompt_tokens_cache)


def parse_slots(body: bytes) -> tuple[EngineSlotStatus, ...]:
    return msgspec.json.decode(body, type=tuple[EngineSlotStatus, ...])
