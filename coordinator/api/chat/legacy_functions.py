"""Converts OpenAI's deprecated `functions`, `function_call` and role `function` to tools, and tool calls back."""

from coordinator.api.chat.fields import get_objects, get_optional
from coordinator.errors import make_invalid_error
from coordinator.serving import sse
from coordinator.serving.engine_request import Body, EngineRequest, ResponseRewriter


def convert_to_tools(request: EngineRequest) -> None:
    body = request.body
    for message in body["messages"]:
        if message["role"] == "function":
            message["role"] = "tool"
        elif (function_call := message.pop("function_call", None)) and not message.get("tool_calls"):
            message["tool_calls"] = [{"function": function_call}]
    functions, choice = get_objects(body, "functions"), get_optional(body, "function_call", str, dict)
    body.pop("functions", None)
    body.pop("function_call", None)
    if functions and body.get("tools"):
        raise make_invalid_error("Give `tools` or `functions`, but not both.", "functions")
    if choice and body.get("tool_choice") is None:
        body["tool_choice"] = choice
    if functions:
        body |= {"tools": [{"function": function} for function in functions], "parallel_tool_calls": False}
        request.rewriter = _FunctionCallRewriter()


class _FunctionCallRewriter(ResponseRewriter):
    def rewrite_response(self, response: Body) -> Body:
        for choice in response["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            if tool_calls := message.pop("tool_calls", None):
                message["function_call"] = tool_calls[0].get("function", {})
            if choice["finish_reason"] == "tool_calls":
                choice["finish_reason"] = "function_call"
        return response

    def rewrite_event(self, event: sse.ServerSentEvent) -> bytes:
        self.rewrite_response(event.data)
        return event.encode()
