"""The adapter for OpenAI's Chat Completions. Other chat protocols convert to this format and call `finalize_chat`."""

from coordinator.api.chat import content_parts, history, legacy_functions, parameters, reasoning, response_format, tools
from coordinator.api.chat.fields import drop_nulls, get_optional
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.serving.engine_request import CHAT, COUNT_TOKENS, MESSAGES, Body, EngineRequest

SYSTEM_ROLES = ("system", "developer")
_ENGINE_PARAMETERS = (
    # This follows oaicompat_chat_params_parse, in the engine's tools/server/server-common.cpp.
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "reasoning_format"),
    *("add_generation_prompt", "continue_final_message"),
)


def translate_chat(request: EngineRequest) -> None:
    legacy_functions.convert_to_tools(request)
    request.body["messages"] = [_convert_message(request, message) for message in request.body["messages"]]
    finalize_chat(request)


def finalize_chat(request: EngineRequest) -> None:
    """Resolve the parameters, tools and history of a chat whose content parts and tool calls are already converted."""
    model = request.model
    reasoning_options = reasoning.pop_options(
        request.body, effort_enables_reasoning=request.path not in (MESSAGES, COUNT_TOKENS)
    )
    response_format.resolve_json_schema(request.body)
    parameters.resolve_generation_parameters(request, _ENGINE_PARAMETERS)
    if not (model.metadata.has_template or model.config.chat_template):
        advice = "Use /v1/completions, or give it a Jinja `chat_template` in a model YAML."
        raise make_invalid_error(f"{model.name} has no chat template. {advice}", "model", "no_chat_template")
    body = request.body
    reasoning.apply_options(body, reasoning_options, model)
    tools.resolve_tools(request)
    if body["messages"] and history.is_empty_assistant_turn(body["messages"][-1]):  # there is nothing to continue
        body.pop("continue_final_message", None)
        body.pop("add_generation_prompt", None)
    body["messages"] = history.normalize_history(body["messages"])
    if request.path != CHAT:
        for name, default in (("n", 1), ("logprobs", False), ("top_logprobs", 0)):
            if body.pop(name, default) != default:
                raise make_unsupported_error(name, f"use {CHAT}")
    if body.get("logprobs") and not body.get("top_logprobs"):
        body["top_logprobs"] = 1  # with 0, the engine returns no logprobs
    if model.config.system_prompt and not any(message["role"] in SYSTEM_ROLES for message in body["messages"]):
        body["messages"].insert(0, {"role": "system", "content": model.config.system_prompt})


def _convert_message(request: EngineRequest, original: Body) -> Body:
    """Convert a message for the engine, which rejects the null fields that clients copy from earlier responses."""
    message = drop_nulls(original)
    message["content"] = content_parts.read_content(request, original, from_tool=original["role"] == "tool")
    if len(message) > 2:
        if "audio" in message:
            raise make_unsupported_error("audio", "models answer in text")
        if isinstance(refusal := message.pop("refusal", None), str):
            message["content"] = content_parts.join_contents(message["content"], refusal)
        for name in ("reasoning", "thinking"):  # other servers' names for `reasoning_content`
            if isinstance(message.get(name), str):
                message.setdefault("reasoning_content", message.pop(name))
        for name in ("reasoning_content", "name", "tool_call_id"):
            get_optional(message, name, str)
        if tool_calls := tools.parse_tool_calls(message):
            message["tool_calls"] = tool_calls
        else:
            message.pop("tool_calls", None)
    return message
