"""Corrects the finish reason where the engine would report a truncated or failed generation as a success."""

from coordinator.errors import make_invalid_error
from coordinator.serving.engine_request import Body, get_token_limit
from coordinator.serving.sse import ServerSentEvent


class FinishReasonChecker:
    """A checker of one response's finish reason. It takes each stream event, or an unstreamed response as one event."""

    def __init__(self, body: Body, context_length: int) -> None:
        self._needs_tool_call = body.get("tool_choice") == "required"
        self._token_limit = get_token_limit(body)
        self._context_length = context_length

    def check_event(self, event: ServerSentEvent) -> ServerSentEvent:
        data = event.data
        response = data["response"] if event.name == b"response.completed" else data
        is_response = response.get("object") == "response"
        if self._needs_tool_call:
            self._check_tool_call(data, response if is_response else None)
        if is_response and self._is_truncated(response["usage"]):  # the engine always reports "completed"
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            if event.name:
                return ServerSentEvent(b"response.incomplete", data | {"type": "response.incomplete"})
        return event

    def _is_truncated(self, usage: Body) -> bool:
        return bool(usage["output_tokens"] == self._token_limit or usage["total_tokens"] >= self._context_length)

    def _check_tool_call(self, data: Body, response: Body | None) -> None:
        """Raise ApiError if generation ends without the required tool call.

        The engine's grammar allows text before the call, so that text can exhaust the token limit.
        """
        choices, stop_reason = data.get("choices", ()), data.get("delta", data)
        stop_reason = stop_reason.get("stop_reason") if isinstance(stop_reason, dict) else None
        calls = [choice.get("delta", choice.get("message", {})).get("tool_calls") for choice in choices]
        calls += [item["type"] == "function_call" for item in (response or {}).get("output", ())]
        if any(calls) or stop_reason == "tool_use":
            self._needs_tool_call = False
        elif response or stop_reason or any(choice["finish_reason"] for choice in choices):
            advice = "Allow it more, or use a model that is trained to call tools."
            raise make_invalid_error(
                f"The model ran out of tokens before it called a tool. {advice}", "tool_choice", "no_tool_call"
            )
