"""The time that a shard's server has spent on steps, by kind of batch."""

import msgspec

MIN_PREFILL_TOKENS = 64  # more than the draft tokens of one slot


class StepTotals(msgspec.Struct, array_like=True):
    count: int = 0
    tokens: int = 0
    seconds: float = 0

    @property
    def mean_seconds(self) -> float:
        return self.seconds / self.count

    def add_steps(self, count: int, tokens: int, seconds: float) -> None:
        self.count, self.tokens, self.seconds = self.count + count, self.tokens + tokens, self.seconds + seconds

    def subtract(self, other: StepTotals) -> StepTotals:
        return StepTotals(self.count - other.count, self.tokens - other.tokens, self.seconds - other.seconds)


class StepTimes(msgspec.Struct, array_like=True):
    single: StepTotals = msgspec.field(default_factory=StepTotals)
    """Decode steps of one token."""
    batched: StepTotals = msgspec.field(default_factory=StepTotals)
    """Decode steps of several requests, or with draft tokens."""
    prefill: StepTotals = msgspec.field(default_factory=StepTotals)

    @property
    def decode(self) -> StepTotals:
        return StepTotals(*map(sum, zip(*map(msgspec.structs.astuple, (self.single, self.batched)), strict=True)))

    def record_step(self, token_count: int, seconds: float) -> None:
        totals = self.single if token_count <= 1 else self.batched if token_count < MIN_PREFILL_TOKENS else self.prefill
        totals.add_steps(1, max(1, token_count), seconds)
