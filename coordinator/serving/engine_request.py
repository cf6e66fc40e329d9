"""A request in the engine's format, and the hook that converts the response to the client's protocol."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from coordinator.callers import Caller
from coordinator.models.model import Model
from coordinator.serving import sse

Body = dict[str, Any]

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
CHAT_ROUTES = (CHAT, RESPONSES, MESSAGES, COUNT_TOKENS)
"""The engine's routes that take a chat. They differ only in their response formats."""
COMPLETION, NATIVE_COMPLETION = "/v1/completions", "/completion"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
SEED_COUNT = 2**32 - 1  # the engine's seeds have 32 bits, and the last one means "random"
_TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


class ResponseRewriter:
    """A hook that converts responses for the client. Most requests have none, which avoids a per-token cost."""

    def rewrite_response(self, response: Body) -> Body:
        return response

    def rewrite_event(self, event: sse.ServerSentEvent) -> bytes:
        """Return the bytes to send instead of `event`, which may be empty."""
        return event.encode()

    def finish_stream(self) -> bytes | None:
        """Return the final bytes of the stream, or None to end it as the engine does."""
        return None


@dataclass
class EngineRequest:
    """A request to an engine. It starts with the client's body, which a protocol adapter then edits in place."""

    model: Model
    path: str
    """The engine's route."""
    body: Body
    model_name: str = ""
    """The model name that the client sent."""
    body_bytes: int = 0
    """The size of the client's request body."""
    caller: Caller = field(default_factory=lambda: Caller("local"))
    rewriter: ResponseRewriter | None = None
    ignored_fields: set[str] = field(default_factory=set)
    """The names of the request fields that have no effect. The response lists them."""
    should_truncate: bool = False
    """Whether an embedding input that exceeds the context is truncated instead of rejected."""
    is_too_long: bool = False
    """Whether an input is known to exceed the context. Only then is each input tokenized, at one round trip each."""
    requested_context: int = 0
    """The context size that the client requires, or 0 if it does not specify one."""
    keep_alive: float | None = None
    """The seconds that the model stays loaded once it is idle, which overrides the idle watchdog's timeout."""
    start_time: float = field(default_factory=time.monotonic)


RequestAdapter = Callable[[EngineRequest], None]


def get_token_limit(body: Body) -> int | None:
    limits = [body[name] for name in _TOKEN_LIMIT_FIELDS if isinstance(body.get(name), int) and body[name] >= 0]
    return min(limits, default=None)


def replace_token_limit(body: Body, limit: int | None) -> Body:
    other_fields = {name: value for name, value in body.items() if name not in _TOKEN_LIMIT_FIELDS}
    return other_fields if limit is None else other_fields | {"max_tokens": limit}


def build_engine_body(path: str, body: Body) -> Body:
    """Wrap the chat `body` so that the engine's route `path` uses it unchanged.

    The engine's own translations of Responses and Messages requests silently drop many fields. Both end by copying
    `extra_params` over the translated chat, which lets `body` replace it.
    """
    if path == RESPONSES:
        return {"input": "", "extra_params": body}
    if path in (MESSAGES, COUNT_TOKENS):
        return {"messages": [], "max_tokens": -1, "extra_params": body}
    return body
