"""Properties of the normalisers for histories, templates and JSON schemas."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.chat import history
from coordinator.api.chat.json_schemas import SchemaError, normalize_schema
from coordinator.api.chat.templates import tool_calls, tool_schemas
from coordinator.api.chat.templates.rules import (
    MESSAGE_RULES,
    SCHEMA_RULES,
    USER_AFTER_RESULTS_RULE,
    RequiredRules,
    normalize_chat,
)
from coordinator.serving.assistant_prefill import remove_prefix
from tests.support.random_chats import CHAT, MARKER, build_request, generate_conversation

conversations = st.integers(0, 10**6).map(generate_conversation).filter(lambda chat: not chat.expected_error)
rule_sets = st.builds(
    lambda message_mask, schema_mask: RequiredRules(
        [rule for index, rule in enumerate((*MESSAGE_RULES, USER_AFTER_RESULTS_RULE)) if message_mask[index]],
        [rule for index, rule in enumerate(SCHEMA_RULES) if schema_mask[index]],
    ),
    st.tuples(*[st.booleans()] * (len(MESSAGE_RULES) + 1)),
    st.tuples(*[st.booleans()] * len(SCHEMA_RULES)),
)
STRING = {"type": "string"}


def normalize_messages(messages, rules, tools=()):
    functions = [tool | {"parameters": normalize_schema(tool["parameters"])} for tool in tools]
    chat = {"messages": history.normalize_history(messages), "tools": [{"function": tool} for tool in functions]}
    return normalize_chat(chat, rules)


def get_messages(conversation):
    return build_request(CHAT, conversation)["messages"]


@given(conversations, rule_sets)
def test_normalization_is_pure_lossless_rewrite(conversation, rules):
    messages, tools = get_messages(conversation), conversation.tools
    original = copy.deepcopy([messages, tools])
    chat = normalize_messages(messages, rules, tools)
    assert set(MARKER.findall(json.dumps(chat))) == conversation.markers
    assert [messages, tools] == original
    assert json.dumps(normalize_messages(messages, rules, tools)) == json.dumps(chat)


@given(conversations, rule_sets)
def test_each_request_is_prefix_of_next(conversation, rules):
    messages = get_messages(conversation)
    complete = normalize_messages(messages, rules)["messages"]
    for index, message in enumerate(messages):
        is_response = message["role"] == "assistant" and not history.is_empty_assistant_turn(message)
        if index and is_response and messages[index - 1]["role"] != "assistant":
            earlier = normalize_messages(messages[:index], rules)["messages"]
            assert complete[: len(earlier)] == earlier


@given(conversations)
def test_calls_pair_with_results_by_unique_id(conversation):
    messages = history.normalize_history(get_messages(conversation))
    all_ids = []
    for index, message in enumerate(messages):
        ids = [call["id"] for call in message.get("tool_calls", ())]
        assert [result["tool_call_id"] for result in messages[index + 1 :][: len(ids)]] == ids
        all_ids += ids
    assert len(set(all_ids)) == len(all_ids)
    assert history.normalize_history(messages) == messages


@given(conversations)
def test_all_rules_give_alternating_roles(conversation):
    chat = normalize_messages(get_messages(conversation), RequiredRules(list(MESSAGE_RULES)))
    roles = [message["role"] for message in chat["messages"]]
    assert roles and roles == (["user", "assistant"] * len(roles))[: len(roles)]


def test_result_matching_precedence():
    calls = [{"id": id, "function": {"name": name}} for id, name in (("a", "f"), ("b", "g"), (None, "h"), ("a", "f"))]
    results = [{"content": "position"}, {"content": "name", "name": "h"}, {"content": "id", "tool_call_id": "b"}]
    turns = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool"} | result for result in results),
    ]
    contents = [message["content"] for message in history.normalize_history(turns)[1:]]
    assert contents == ["position", "id", "name", history.MISSING_RESULT]


def test_shorten_call_ids():
    results = [{"role": "tool", "tool_call_id": id} for id in ("a1b2c3d4e", "toolu_0123456789", "toolu_0123456780")]
    ids = [result["tool_call_id"] for result in tool_calls.shorten_call_ids(results)]
    assert ids[0] == "a1b2c3d4e" and len(set(ids)) == 3
    assert all(len(id) == 9 and id.isalnum() for id in ids)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"properties": {"a": True, "b": False, "c": {"enum": []}}}, {"properties": {"a": {}}}),
        ({"items": False}, {"items": {}, "maxItems": 0}),
        ({"prefixItems": [True], "items": False}, {"prefixItems": [{}]}),
        ({"anyOf": [False, STRING]}, {"anyOf": [STRING]}),
        ({"required": None, "default": None, "maxLength": 2.0}, {"default": None, "maxLength": 2}),
        ({"properties": {"type": STRING}, "const": {"items": True}},) * 2,
        ({"$ref": "#/$defs/a", "$defs": {"a": STRING}},) * 2,
        (
            {"$ref": "#/$defs/a~1b", "$defs": {"a/b": STRING}},
            {"$ref": "#/$defs/_ref0", "$defs": {"a/b": STRING, "_ref0": STRING}},
        ),
        (
            {"items": {"$ref": "#"}},
            {"items": {"$ref": "#/$defs/_ref0"}, "$defs": {"_ref0": {"items": {"$ref": "#/$defs/_ref0"}}}},
        ),
    ],
)
def test_valid_schema_is_rewritten(schema, expected):
    assert normalize_schema(schema) == expected


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"type": "int"}}}, "#/properties/a/type is 'int'"),
        ({"properties": ["a"]}, "#/properties must be an object"),
        ({"required": "a"}, "#/required must be a list"),
        ({"items": {"minLength": -1}}, "#/items/minLength is -1"),
        ({"minItems": 3, "maxItems": 2}, "#/minItems is 3; expected at most 2"),
        ({"anyOf": []}, "#/anyOf must not be empty"),
        ({"$ref": "other.json"}, "is 'other.json', which is not a usable schema"),
        (False, "accepts no value"),
    ],
)
def test_invalid_schema_error_has_path(schema, message):
    with pytest.raises(SchemaError, match=message):
        normalize_schema(schema)


_KEYWORDS = st.sampled_from(
    [
        "type",
        "properties",
        "items",
        "prefixItems",
        "required",
        "enum",
        "anyOf",
        "allOf",
        "$ref",
        "$defs",
        "$id",
        "additionalProperties",
        "maxItems",
    ]
)
_LEAVES = st.sampled_from([None, True, False, 0, 1.5, "array", "object", "null", "#", "#/$defs/type", "#/enum/0"])


@given(st.recursive(_LEAVES, lambda child: st.lists(child, max_size=2) | st.dictionaries(_KEYWORDS, child, max_size=3)))
def test_schema_normalization_is_idempotent(value):
    try:
        schema = normalize_schema({"properties": {"a": value}})
    except SchemaError as error:
        assert str(error).startswith("#")
    else:
        assert normalize_schema(schema) == schema
        chat = {"messages": [], "tools": [{"function": {"parameters": schema}}]}
        assert "properties" in json.dumps(normalize_chat(chat, RequiredRules([], list(SCHEMA_RULES))))


def test_nested_type_lists_grow_linearly():
    schema = STRING
    for _ in range(20):
        schema = {"type": ["object", "array", "null"], "properties": {"child": schema}}
    rewritten = tool_schemas.rewrite_subschemas(schema, tool_schemas.convert_type_list)
    assert json.dumps(rewritten).count('"child"') == 20


@pytest.mark.parametrize(
    ("text", "prefill", "expected"),
    [
        ("It is Paris", "It is", " Paris"),
        ("It is Paris", "\nIt is ", "Paris"),
        ("<think></think>aaa", "a", "aa"),
        ('{"json": 1}', "json", '{"json": 1}'),
        (" text", "", " text"),
    ],
)
def test_remove_prefix(text, prefill, expected):
    assert remove_prefix(text, prefill) == expected
