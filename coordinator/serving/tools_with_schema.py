"""Serves a request that has both tools and a JSON schema. The engine's grammar for a schema allows no tool call.

The model first generates without the schema. If that output has no tool call it is discarded, and the model generates
again with the schema, reusing the cached prompt.
"""

from collections.abc import Awaitable, Callable

from coordinator.serving import sse, usage
from coordinator.serving.engine_request import Body
from coordinator.serving.sse import EventCallback

SendRequest = Callable[[Body, EventCallback], Awaitable[Body | None]]
"""A function that returns an unstreamed response, or passes each stream event to the callback and returns None."""


def has_tools_with_schema(body: Body) -> bool:
    return bool(body.get("tools")) and body["tool_choice"] == "auto" and body.get("json_schema") is not None


async def generate_call_or_json(
    body: Body, send: SendRequest, emit_event: EventCallback, slot_usage: usage.TokenUsage
) -> Body | None:
    """Generate a tool call or else JSON, and return as `send` does. Each call of `send` must update `slot_usage`."""
    events: list[sse.ServerSentEvent] = []
    response = await send({name: value for name, value in body.items() if name != "json_schema"}, events.append)
    payloads = [response] if response else [event.data for event in events]
    if len({index for payload in payloads for index in _find_calling_choices(payload)}) == body.get("n", 1):
        for event in events:
            emit_event(event)
        return response

    # The second request finds the whole prompt cached, so report the cached token count of the first.
    prior_prefill = usage.PriorPrefill(slot_usage.cached_tokens, slot_usage.prefill_seconds)

    def emit_corrected(event: sse.ServerSentEvent) -> None:
        usage.correct_cached_tokens(event.data, prior_prefill)
        emit_event(event)

    # Some of the engine's parsers would silently use the tools' grammar in place of the schema's.
    if response := await send(body | {"tool_choice": "none"}, emit_corrected):
        usage.correct_cached_tokens(response, prior_prefill)
    return response


def _find_calling_choices(payload: Body) -> list[int]:
    """Return the indexes of the choices that have a tool call, in a response or an event of any protocol."""
    if "choices" in payload:
        choices = payload["choices"]
        return [
            choice["index"] for choice in choices if choice.get("delta", choice.get("message", {})).get("tool_calls")
        ]
    blocks = [
        *payload.get("output", ()),
        *payload.get("content", ()),
        payload.get("item"),
        payload.get("content_block"),
    ]
    return [0] if any(block and block["type"] in ("function_call", "tool_use") for block in blocks) else []
