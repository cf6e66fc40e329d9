"""Translates requests of Anthropic's Messages API into chat requests."""

import re

from coordinator.api.chat import adapter, content_parts, tools
from coordinator.api.chat.fields import get_objects, get_optional, get_required
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.serving import sse
from coordinator.serving.engine_request import MESSAGES, Body, EngineRequest, ResponseRewriter

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:( *\w+=[^;\n]*;)*\s*")
"""A prefix of Claude Code's system prompt. It is not for the model, and its changes invalidate the prefix cache."""
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


def translate_messages(request: EngineRequest) -> None:
    body = request.body
    system = [
        part | {"text": _BILLING_HEADER.sub("", part["text"])} if part["type"] == "text" else part
        for part in content_parts.to_parts(content_parts.read_content(request, body, "system"))
    ]
    turns = [{"role": "system", "content": content_parts.join_contents(system)}] if body.pop("system", None) else []
    for message in body["messages"]:
        turns += _convert_message(request, message)
    body |= {"messages": turns, "tools": [_convert_tool(tool) for tool in get_objects(body, "tools")]}
    if choice := body.pop("tool_choice", None):
        body |= _convert_tool_choice(choice)
    if stops := body.pop("stop_sequences", None):
        body["stop"] = stops
        request.rewriter = _StopReasonRewriter() if request.path == MESSAGES else None
    config = body.pop("output_config", None) or {}
    request.ignored_fields.update(f"output_config.{name}" for name in config.keys() - {"effort", "format"})
    if config.get("effort"):
        body["reasoning_effort"] = config["effort"]
    if output_format := body.pop("output_format", None) or config.get("format"):
        body["response_format"] = output_format
    if _has_no_context_edits(body):
        body.pop("context_management", None)
    adapter.finalize_chat(request)
    if request.path != MESSAGES:
        request.body.pop("stream", None)


def _has_no_context_edits(body: Body) -> bool:
    """Return whether every `context_management` edit is a no-op, like the edit that Claude Code sends."""
    edits = get_objects(get_optional(body, "context_management", dict) or {}, "edits")
    return all(edit.get("keep") == "all" for edit in edits)


def _convert_tool(tool: Body) -> Body:
    if "input_schema" not in tool:
        raise make_unsupported_error(
            "tools", f"{str(tool.get('name'))[:60]} has no `input_schema`; there are no built-in tools"
        )
    name, description = get_required(tool, "name", str), get_optional(tool, "description", str)
    if examples := get_objects(tool, "input_examples"):
        example_texts = (tools.make_tool_call(None, name, example)["function"]["arguments"] for example in examples)
        description = "\n".join([description or "", "Examples of its input:", *example_texts])
    return tools.make_function_tool(
        name, description, get_required(tool, "input_schema", dict), deferred=tool.get("defer_loading")
    )


def _convert_tool_choice(choice: Body) -> Body:
    choice_type = get_required(choice, "type", str)
    if choice_type != "tool" and choice_type not in _TOOL_CHOICES:
        raise make_invalid_error("The type of `tool_choice` must be auto, none, any or tool.", "tool_choice")
    fields = {"tool_choice": _TOOL_CHOICES.get(choice_type) or {"name": choice.get("name")}}
    return fields | {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else dict(fields)


def _convert_message(request: EngineRequest, message: Body) -> list[Body]:
    """Convert a message to chat turns. Its tool results become the first turns, as they must follow their calls."""
    if isinstance(message["content"], str):
        return [{"role": message["role"], "content": message["content"]}]
    content: list[Body] = []
    tool_calls, results, reasoning = [], [], []
    for block in message["content"]:
        match block.get("type"):
            case "thinking":
                reasoning.append(get_required(block, "thinking", str))
            case "redacted_thinking":  # only Anthropic's servers can read it
                request.ignored_fields.add("redacted_thinking")
            case "tool_use":
                name = get_required(block, "name", str)
                tool_calls.append(tools.make_tool_call(get_optional(block, "id", str), name, block.get("input")))
            case "tool_result":
                result = content_parts.read_content(request, block, from_tool=True)
                result = content_parts.join_contents("The tool failed.", result) if block.get("is_error") else result
                call_id = get_required(block, "tool_use_id", str)
                results.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case _:
                content += content_parts.convert_part(request, block)
    extras = {"tool_calls": tool_calls, "reasoning_content": "".join(reasoning)}
    fields = {name: value for name, value in extras.items() if value}
    return [*results, {"role": message["role"], "content": content or "", **fields}] if content or fields else results


class _StopReasonRewriter(ResponseRewriter):
    """Corrects `stop_reason`, which the engine sets to `end_turn` even at a stop sequence."""

    def rewrite_response(self, response: Body) -> Body:
        if response.get("stop_sequence") and response.get("stop_reason") == "end_turn":
            response["stop_reason"] = "stop_sequence"
        return response

    def rewrite_event(self, event: sse.ServerSentEvent) -> bytes:
        if event.name == b"message_delta":
            self.rewrite_response(event.data["delta"])
        return event.encode()
