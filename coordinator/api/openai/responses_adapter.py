"""Translates requests of OpenAI's Responses API into chat requests."""

from coordinator.api.chat import adapter, content_parts, tools
from coordinator.api.chat.fields import get_objects, get_optional, get_required
from coordinator.api.openai.responses_tools import ResponsesToolRewriter, get_qualified_name
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.serving.engine_request import Body, EngineRequest


def translate_responses(request: EngineRequest) -> None:
    body, tool_rewriter = request.body, ResponsesToolRewriter(request.ignored_fields)
    if body.get("prompt") is not None:
        raise make_unsupported_error("prompt", "this server stores no prompts")
    if "message.output_text.logprobs" in (body.pop("include", None) or ()):
        raise make_unsupported_error("include", "only /v1/chat/completions gives logprobs")
    tool_rewriter.add_tools(get_objects(body, "tools"))
    items, instructions = body.pop("input"), body.pop("instructions", None) or request.model.config.system_prompt
    turns: list[Body] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if item.get("type") == "additional_tools":
            tool_rewriter.add_tools(get_objects(item, "tools"))
        else:
            _add_input_item(request, turns, item)
    body |= {
        "messages": turns,
        "tools": tool_rewriter.functions,
        "tool_choice": _convert_tool_choice(body.get("tool_choice")),
    }
    text = body.pop("text", None) or {}
    if text.get("verbosity") not in (None, "medium"):
        request.ignored_fields.add("text.verbosity")
    if output_format := text.get("format"):
        body["response_format"] = output_format
    request.rewriter = tool_rewriter if tool_rewriter.has_converted_tools else None
    adapter.finalize_chat(request)


def _convert_tool_choice(choice: str | Body | None) -> str | Body | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools":
        allowed = list(map(_convert_tool_choice, get_objects(choice, "tools")))
        return {"allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}
    if choice.get("type") not in ("function", "custom"):
        raise make_unsupported_error(
            "tool_choice", "it must name one of the functions in `tools`; there are no built-in tools"
        )
    return {"name": get_qualified_name(get_optional(choice, "function", dict) or choice)}


def _add_input_item(request: EngineRequest, turns: list[Body], item: Body) -> None:
    match item_type := get_optional(item, "type", str) or "message":
        case "message" if item.get("role") == "assistant":
            turn = _ensure_assistant_turn(turns)
            turn["content"] = content_parts.join_contents(turn["content"], content_parts.read_content(request, item))
        case "message" if item.get("role") in ("user", *adapter.SYSTEM_ROLES):
            turns.append({"role": item["role"], "content": content_parts.read_content(request, item)})
        case "message":
            raise make_invalid_error("A message's `role` must be user, assistant, system or developer.", "input")
        case "agent_message":  # from another of Codex's agents
            heading = f"A message from {get_required(item, 'author', str)}:"
            content = content_parts.read_content(request, item, from_tool=True)
            turns.append({"role": "user", "content": content_parts.join_contents(heading, content)})
        case "reasoning":
            reasoning_parts = get_objects(item, "content") or get_objects(item, "summary")
            if reasoning := "\n\n".join(get_required(part, "text", str) for part in reasoning_parts):
                turn = _ensure_assistant_turn(turns)
                turn["reasoning_content"] = content_parts.join_contents(turn.get("reasoning_content", ""), reasoning)
            elif item.get("encrypted_content"):  # only OpenAI's servers can read it
                request.ignored_fields.add("encrypted_content")
        case "function_call" | "custom_tool_call":
            arguments = (
                item.get("arguments") if item_type == "function_call" else {"input": get_required(item, "input", str)}
            )
            tool_call = tools.make_tool_call(_get_call_id(item), get_qualified_name(item), arguments)
            _ensure_assistant_turn(turns).setdefault("tool_calls", []).append(tool_call)
        case "function_call_output" | "custom_tool_call_output":
            result = content_parts.read_content(request, item, "output", from_tool=True)
            turns.append({"role": "tool", "tool_call_id": _get_call_id(item), "content": result})
        case _:
            raise make_unsupported_error(item_type[:60], "a model cannot read an input item of this type")


def _get_call_id(item: Body) -> str:
    """Return the ID as the model wrote it. The engine adds a prefix to it in the Responses API."""
    return str(get_required(item, "call_id", str)).removeprefix("call_")


def _ensure_assistant_turn(turns: list[Body]) -> Body:
    """Return the trailing assistant turn, appending one if needed. One turn has reasoning, text and tool call items."""
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]
