"""The rewrites that a template may need, each with the probes that show whether it does.

Rules are probed and applied in the order of their lists, because a rewrite may produce what a later one handles.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.api.chat.templates import tool_calls, tool_schemas, turns
from coordinator.serving.engine_request import Body


class MessageRule(NamedTuple):
    rewrite: Callable[[list[Body]], list[Body]]
    probes: tuple[str, ...]
    """Chats in the notation of `probing.build_probe`. The rule is required unless the template renders all of them."""
    has_tools: bool | None = None
    """If set, the rule is only for requests that do, or do not, offer tools."""


class SchemaRule(NamedTuple):
    rewrite: tool_schemas.Rewrite
    probe: Body
    """The schema of one parameter. The rule is required if the template fails on it."""


_CALL_PROBES = ("user call tool call tool", "user call tool assistant user")
_SYSTEM_WITH_CALL = "system user call tool"

MESSAGE_RULES = (
    MessageRule(turns.flatten_text_parts, ("user:parts", "system:parts user assistant user:parts")),
    MessageRule(turns.drop_reasoning, ("user assistant:reasoning user",)),
    MessageRule(tool_calls.quote_calls_in_results, _CALL_PROBES, has_tools=True),
    MessageRule(tool_calls.convert_calls_to_text, _CALL_PROBES, has_tools=True),
    MessageRule(tool_calls.convert_calls_to_text, (*_CALL_PROBES, _SYSTEM_WITH_CALL), has_tools=False),
    MessageRule(tool_calls.convert_orphan_results, ("user assistant tool assistant user tool call tool tool",)),
    MessageRule(tool_calls.quote_call_text_in_result, ("user call:text tool assistant user call:reasoning tool",)),
    MessageRule(tool_calls.split_parallel_calls, ("user call:parallel tool tool",)),
    MessageRule(tool_calls.shorten_call_ids, ("user call:long_id tool",)),
    MessageRule(turns.rename_developer_role, ("developer user",)),
    MessageRule(turns.merge_system_turns, ("system developer user assistant system user system",)),
    MessageRule(turns.insert_first_user_turn, ("system", "system assistant user", "assistant user")),
    MessageRule(turns.fill_empty_history, ("assistant", "")),
    MessageRule(turns.move_system_to_user_turn, ("system user assistant user", _SYSTEM_WITH_CALL)),
    MessageRule(turns.join_user_turns, ("user user assistant user user",)),
    MessageRule(turns.acknowledge_results, ("user call tool user",)),
)
USER_AFTER_RESULTS_RULE = MessageRule(turns.add_user_turn_after_results, ())
"""This rule fixes the parsing of a response, not the prompt, so `probing.py` has a separate check for it."""
SCHEMA_RULES = (
    SchemaRule(tool_schemas.convert_type_list, {"type": ["string", "null"]}),
    SchemaRule(tool_schemas.convert_array, {"type": "array", "items": {"type": "string"}}),
    SchemaRule(tool_schemas.convert_null, {"type": "null"}),
    SchemaRule(tool_schemas.convert_tuple, {"type": "array", "items": [{"type": "string"}]}),
    SchemaRule(tool_schemas.add_array_items, {"type": "array"}),
    SchemaRule(tool_schemas.define_required_properties, {"type": "object", "required": ["name"]}),
    SchemaRule(tool_schemas.add_type, {}),
)


@dataclass
class RequiredRules:
    message_rules: list[MessageRule] = field(default_factory=list)
    schema_rules: list[SchemaRule] = field(default_factory=list)
    prefill_opening_tag: str = ""
    """The tag that begins an assistant's text, if the engine omits it from a prefill."""


def normalize_chat(body: Body, rules: RequiredRules) -> Body:
    """Return the rewritten chat, or `body` itself if no rule changes it."""
    messages, tools = body["messages"], body["tools"]
    for message_rule in rules.message_rules:
        messages = message_rule.rewrite(messages)
    if rules.prefill_opening_tag:
        messages = turns.add_prefill_tag(messages, rules.prefill_opening_tag)
    for schema_rule in rules.schema_rules:
        tools = [_rewrite_tool(tool, schema_rule.rewrite) for tool in tools]
    changes = {"messages": messages, "tools": tools}
    return body if all(body[name] == value for name, value in changes.items()) else body | changes


def _rewrite_tool(tool: Body, rewrite: tool_schemas.Rewrite) -> Body:
    parameters = tool["function"]["parameters"]
    if rewrite is tool_schemas.define_required_properties:  # the others would hide the root's properties
        parameters = rewrite(parameters)
    return tool | {"function": tool["function"] | {"parameters": tool_schemas.rewrite_subschemas(parameters, rewrite)}}
