"""Parses and corrects the engine's token counts, whose format differs by route."""

from dataclasses import dataclass
from typing import NamedTuple

from coordinator.serving.engine_request import Body


class PriorPrefill(NamedTuple):
    """Prefill that was done for a request before it was sent, and that the engine will wrongly report as cached."""

    cached_tokens: int
    """The number of tokens that were cached before that prefill."""
    seconds: float


@dataclass
class TokenUsage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0
    draft_tokens: int = 0
    has_tool_call: bool = False

    def update_from(self, response: Body) -> None:
        """Update the counts from an unstreamed response or a stream event."""
        usage = _get_usage(response)
        if timings := response.get("timings"):
            self.cached_tokens, self.output_tokens = timings["cache_n"], timings["predicted_n"]
            self.prompt_tokens = self.cached_tokens + timings["prompt_n"]
            self.prefill_seconds, self.decode_seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
            self.draft_tokens = timings.get("draft_n", 0)
        elif "cache_read_input_tokens" in usage:
            self.cached_tokens = usage["cache_read_input_tokens"]
            self.prompt_tokens = self.cached_tokens + usage["input_tokens"]
        elif "input_tokens_details" in usage:
            self.cached_tokens = usage["input_tokens_details"]["cached_tokens"]
            self.prompt_tokens = usage["input_tokens"]
        self.output_tokens = usage.get("output_tokens", self.output_tokens)
        self.has_tool_call |= _has_tool_call(response)


def has_usage(response: Body) -> bool:
    """Return whether `response` has data for `TokenUsage`. This is fast, because most events hold only a token."""
    if choices := response.get("choices"):
        return bool(choices[0]["finish_reason"] or "timings" in response)
    return "usage" in response or "response" in response or "message" in response or "timings" in response


def correct_cached_tokens(response: Body, prior: PriorPrefill) -> None:
    """Edit `response` so that it reports the tokens of the `prior` prefill as computed instead of cached."""
    usage = _get_usage(response)
    for details in filter(None, map(usage.get, ("prompt_tokens_details", "input_tokens_details"))):
        details["cached_tokens"] = min(details["cached_tokens"], prior.cached_tokens)
    if (extra := usage.get("cache_read_input_tokens", 0) - prior.cached_tokens) > 0:
        usage["cache_read_input_tokens"] -= extra
        usage["input_tokens"] += extra
    if (timings := response.get("timings")) and (extra := timings["cache_n"] - prior.cached_tokens) > 0:
        token_count, milliseconds = timings["prompt_n"] + extra, timings["prompt_ms"] + 1000 * prior.seconds
        timings |= {"cache_n": prior.cached_tokens, "prompt_n": token_count, "prompt_ms": milliseconds}
        timings |= {
            "prompt_per_token_ms": milliseconds / token_count,
            "prompt_per_second": 1000 * token_count / milliseconds,
        }


def _has_tool_call(response: Body) -> bool:
    delta = response.get("delta")
    reasons = [choice["finish_reason"] for choice in response.get("choices", ())]
    reasons += [(delta if isinstance(delta, dict) else response).get("stop_reason")]
    reasons += [item["type"] for item in (response.get("response") or response).get("output", ())]
    return any(reason in ("tool_calls", "tool_use", "function_call") for reason in reasons)


def _get_usage(response: Body) -> Body:
    return (response.get("response") or response.get("message") or response).get("usage") or {}
