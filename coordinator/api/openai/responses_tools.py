"""Converts the namespaced and custom tools of the Responses API to function tools, and converts their calls back."""

from typing import NamedTuple

import msgspec

from coordinator.api.chat import tools
from coordinator.api.chat.fields import get_objects, get_optional, get_required
from coordinator.errors import make_invalid_error
from coordinator.serving import sse
from coordinator.serving.engine_request import Body, ResponseRewriter

_CUSTOM_TOOL_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _ResponsesTool(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool
    """A custom tool takes free text, which the model gives as the argument `input`."""


def get_qualified_name(item: Body, namespace: str | None = None) -> str:
    """Return the function name that the model sees for `item`, which is a tool definition or a tool call."""
    name, namespace = get_required(item, "name", str), namespace or get_optional(item, "namespace", str)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else str(name)


class ResponsesToolRewriter(ResponseRewriter):
    def __init__(self, ignored_fields: set[str]) -> None:
        self._functions: dict[str, Body] = {}
        self._tools: dict[str, _ResponsesTool] = {}
        self._custom_item_ids: set[str] = set()
        self._ignored_fields = ignored_fields

    @property
    def functions(self) -> list[Body]:
        return list(self._functions.values())

    @property
    def has_converted_tools(self) -> bool:
        return any(tool.namespace or tool.is_custom for tool in self._tools.values())

    def add_tools(
        self, definitions: list[Body], namespace: str | None = None, namespace_description: str | None = None
    ) -> None:
        """Register `definitions`. `namespace_description` may be very long, so only the first tool includes it."""
        for tool in definitions:
            tool_type = get_required(tool, "type", str)
            if tool_type == "namespace" and not namespace:
                self.add_tools(
                    get_objects(tool, "tools"), get_required(tool, "name", str), get_optional(tool, "description", str)
                )
            elif tool_type in ("function", "custom"):
                self._add_tool(tool, namespace, namespace_description)
                namespace_description = None
            else:  # not an error: Codex sends OpenAI's web search by default, and a model need not use a tool
                self._ignored_fields.add(f"tools.{tool_type}")

    def _add_tool(self, definition: Body, namespace: str | None, namespace_description: str | None) -> None:
        name = get_qualified_name(definition, namespace)
        tool = _ResponsesTool(definition["name"], namespace, definition["type"] == "custom")
        if self._tools.setdefault(name, tool) != tool:
            raise make_invalid_error(f"Two tools would both be called {name[:200]}. Rename one of them.", "tools")
        paragraphs = [namespace_description, get_optional(definition, "description", str)]
        if grammar := get_optional(get_optional(definition, "format", dict) or {}, "definition", str):
            paragraphs.append(f"The input must follow this grammar:\n{grammar}")
        parameters = _CUSTOM_TOOL_SCHEMA if tool.is_custom else get_optional(definition, "parameters", dict)
        self._functions[name] = tools.make_function_tool(name, "\n\n".join(filter(None, paragraphs)), parameters)

    def rewrite_response(self, response: Body) -> Body:
        for item in response.get("output", ()):
            self._restore_call(item)
        return response

    def rewrite_event(self, event: sse.ServerSentEvent) -> bytes:
        data = event.data
        if "item" in data:
            self._restore_call(data["item"])
            if data["item"]["type"] == "custom_tool_call" and event.name == b"response.output_item.done":
                return _encode_input_delta(data) + event.encode()
        elif "response" in data:
            self.rewrite_response(data["response"])
        elif data.get("item_id") in self._custom_item_ids:  # a delta of the JSON arguments that wrap the input
            return b""
        return event.encode()

    def _restore_call(self, item: Body) -> None:
        if item["type"] != "function_call" or not (tool := self._tools.get(item["name"])):
            return
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            self._custom_item_ids.add(item["id"])
            item.update(type="custom_tool_call", input=_extract_input(item.pop("arguments")))


def _extract_input(arguments: str) -> str:
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])["input"]
    except msgspec.DecodeError, KeyError:  # the arguments are incomplete or truncated
        return arguments


def _encode_input_delta(done_event: Body) -> bytes:
    name, item = "response.custom_tool_call_input.delta", done_event["item"]
    data = {"type": name, "item_id": item["id"], "output_index": done_event["output_index"], "delta": item["input"]}
    return sse.ServerSentEvent(name.encode(), data).encode()
