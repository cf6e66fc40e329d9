"""Converts a chat's tool definitions, `tool_choice` and past tool calls to the engine's format."""

import msgspec

from coordinator.api.chat.fields import drop_nulls, get_objects, get_optional, get_required
from coordinator.api.chat.json_schemas import SchemaError, normalize_schema
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.serving.engine_request import Body, EngineRequest


def make_function_tool(
    name: str, description: str | None, parameters: Body | None, *, deferred: object = False
) -> Body:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | ({"defer_loading": True} if deferred else {})}


def make_tool_call(id: str | None, name: str, arguments: object) -> Body:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": _encode_arguments(arguments)}}


def _encode_arguments(arguments: object) -> str:
    """Return `arguments` as the text of a JSON object. Invalid arguments are wrapped in `invalid_arguments`.

    The engine rejects arguments that are not a JSON object, such as truncated ones. The tool call stays in every later
    request, so the prompt shows the model its invalid output, and the model can retry.
    """
    if isinstance(arguments, str) and arguments.strip():
        try:
            msgspec.json.decode(arguments, type=dict)
        except msgspec.DecodeError, RecursionError:
            pass
        else:
            return arguments
    elif isinstance(arguments, str | None):
        return "{}"
    return msgspec.json.encode(arguments if isinstance(arguments, dict) else {"invalid_arguments": arguments}).decode()


def parse_tool_calls(message: Body) -> list[Body]:
    tool_calls = []
    for tool_call in get_objects(message, "tool_calls"):
        if tool_call.get("type") not in (None, "function"):
            raise make_unsupported_error("tool_calls", "each must be of type function")
        function = get_required(tool_call, "function", dict)
        tool_calls.append(
            make_tool_call(
                get_optional(tool_call, "id", str), get_required(function, "name", str), function.get("arguments")
            )
        )
    return tool_calls


def resolve_tools(request: EngineRequest) -> None:
    """Normalise `tools`, and reduce `tool_choice` to auto, none or required, which are all that the engine accepts."""
    body = request.body
    tools = [_normalize_tool(tool) for tool in get_objects(body, "tools")]
    choice = get_optional(body, "tool_choice", str, dict) or "auto"
    if isinstance(choice, dict):  # the engine cannot force a named tool, so remove the other tools
        allowed = get_optional(choice, "allowed_tools", dict)
        names = {_get_tool_name(tool) for tool in (get_objects(allowed, "tools") if allowed else [choice])}
        tools = [tool for tool in tools if _get_tool_name(tool) in names]
        if names != set(map(_get_tool_name, tools)):
            raise make_unsupported_error("tool_choice", "it must name one of the functions in `tools`")
        choice = (allowed.get("mode") or "auto") if allowed else "required"
        if not allowed:
            body["parallel_tool_calls"] = False
    if choice not in ("auto", "none", "required"):
        raise make_invalid_error("`tool_choice` must be auto, none or required, or name a function.", "tool_choice")
    if choice == "required" and not tools:
        raise make_invalid_error("`tool_choice` requires a call, but `tools` has no function.", "tool_choice")
    if choice == "required":  # the schema applies only to final text, and would prevent a tool call
        body.pop("json_schema", None)
    body.update(tools=tools, tool_choice=choice)


def _normalize_tool(tool: Body) -> Body:
    if tool.get("type") not in (None, "function"):
        raise make_unsupported_error("tools", f"each must be of type function, and one is {str(tool['type'])[:60]}")
    function = drop_nulls(get_required(tool, "function", dict))
    name = get_required(function, "name", str)
    get_optional(function, "description", str)
    try:
        function["parameters"] = normalize_schema(function.get("parameters") or {})
    except SchemaError as error:
        raise make_invalid_error(
            f"The parameters of the tool {name[:200]} are not a valid JSON Schema: {error}.", "tools"
        ) from None
    return drop_nulls(tool) | {"type": "function", "function": function}


def _get_tool_name(tool: Body) -> str | None:
    name: str | None = get_optional(get_optional(tool, "function", dict) or tool, "name", str)
    return name
