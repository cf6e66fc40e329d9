"""Tests the protocol adapters, without an engine."""

import base64
import contextlib
import copy
import math
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.anthropic import adapter as anthropic_adapter
from coordinator.api.anthropic.protocol import MessagesRequest
from coordinator.api.chat.adapter import SYSTEM_ROLES, translate_chat
from coordinator.api.chat.templates import rules, turns
from coordinator.api.http.request_body import validate_body
from coordinator.api.ollama import durations, request_adapter
from coordinator.api.ollama.protocol import OllamaChatRequest
from coordinator.api.openai import responses_adapter
from coordinator.api.openai.protocol import ChatRequest, ResponsesRequest
from coordinator.errors import ApiError
from coordinator.models.catalog.model_factory import load_model
from coordinator.models.gguf.metadata import read_metadata
from coordinator.serving import prompt
from coordinator.serving.engine_request import CHAT, MESSAGES, RESPONSES, EngineRequest
from tests.support import tiny_models

ADAPTERS = {
    CHAT: (ChatRequest, translate_chat),
    RESPONSES: (ResponsesRequest, responses_adapter.translate_responses),
    MESSAGES: (MessagesRequest, anthropic_adapter.translate_messages),
    "/api/chat": (OllamaChatRequest, request_adapter.translate_chat),
}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "read", "description": "reads", "parameters": SCHEMA}
USER_MESSAGE = {"role": "user", "content": "hi"}


def make_text_parts(part_type, text):
    return [{"type": part_type, "text": text}]


EQUIVALENT_BODIES = {
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "messages": [
            {"role": "system", "content": "be brief"},
            USER_MESSAGE,
            {
                "role": "assistant",
                "content": "wait",
                "reasoning": "hmm",
                "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": '{"path":"a"}'}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "it says"},
            {"role": "user", "content": make_text_parts("text", "thanks")},
        ],
    },
    RESPONSES: {
        "instructions": "be brief",
        "tools": [{"type": "namespace", "name": "n", "tools": []}, {"type": "function", **FUNCTION}],
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "input": [
            USER_MESSAGE,
            {"type": "reasoning", "summary": [], "content": make_text_parts("reasoning_text", "hmm")},
            {"type": "message", "role": "assistant", "content": make_text_parts("output_text", "wait")},
            {"type": "function_call", "call_id": "1", "name": "read", "arguments": '{"path":"a"}'},
            {"type": "function_call_output", "call_id": "1", "output": make_text_parts("input_text", "it says")},
            {"role": "user", "content": "thanks"},
        ],
    },
    MESSAGES: {
        "system": [
            *make_text_parts("text", "x-anthropic-billing-header: cc_version=2.1; cch=a5145;"),
            *make_text_parts("text", "be brief"),
        ],
        "tools": [{"name": "read", "description": "reads", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hmm"},
                    *make_text_parts("text", "wait"),
                    {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": "it says"},
                    *make_text_parts("text", "thanks"),
                ],
            },
        ],
    },
    "/api/chat": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "options": {"seed": 1, "stop": ["a"], "num_ctx": 9},
        "keep_alive": "1m",
        "messages": [
            {"role": "System", "content": "be brief"},
            USER_MESSAGE,
            {
                "role": "assistant",
                "content": "wait",
                "thinking": "hmm",
                "tool_calls": [{"function": {"name": "read", "arguments": {"path": "a"}}}],
            },
            {"role": "tool", "tool_name": "read", "content": "it says"},
            {"role": "user", "content": "thanks"},
        ],
    },
}


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model, None)


def translate_request(model, route, body):
    schema, translate = ADAPTERS[route]
    validate_body(body, schema)
    translate(request := EngineRequest(model, route, copy.deepcopy(body)))
    return request


def test_all_protocols_give_same_prompt(model):
    requests = [translate_request(model, route, body) for route, body in EQUIVALENT_BODIES.items()]
    (prompt_text,) = {prompt.parse_prompts(request.path, request.body, b"")[0].text for request in requests}
    assert prompt_text.endswith(b'be brief\0user\0hi\0assistant\0hmmwaitread{"path":"a"}\0tool\0it says\0user\0thanks')
    for request in requests:
        assistant_turn, result = request.body["messages"][2:4]
        assert assistant_turn["tool_calls"][0]["id"] == result["tool_call_id"] and not request.ignored_fields


def test_cache_reuse_is_not_forwarded(model):
    request = translate_request(model, CHAT, {"messages": [USER_MESSAGE], "n_cache_reuse": 256})
    assert "n_cache_reuse" not in request.body
    assert request.ignored_fields == {"n_cache_reuse"}


def iter_locations(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_locations(value[key])


@pytest.mark.parametrize("route", ADAPTERS)
def test_mutated_body_never_crashes_adapter(model, route):
    part_types = [
        "image",
        "image_url",
        "document",
        "file",
        "tool_reference",
        "custom",
        "allowed_tools",
        "agent_message",
    ]
    body, rejected_count = copy.deepcopy(EQUIVALENT_BODIES[route]), 0
    for parent, key in list(iter_locations(body)):
        original = parent[key]
        for parent[key] in (None, True, 1, "", "tool", [], [1], [[]], [{}], {}, {"type": []}, *part_types):
            try:
                request = translate_request(model, route, body)
            except ApiError as error:
                rejected_count += error.status == 400
            else:
                for rule in rules.MESSAGE_RULES:
                    assert isinstance(rule.rewrite(request.body.get("messages", [])), list)
        parent[key] = original
    assert rejected_count > 100


@pytest.mark.parametrize(
    ("route", "options", "is_enabled"),
    [
        (CHAT, {}, False),
        (CHAT, {"reasoning_effort": "low"}, True),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, True),
        (RESPONSES, {"reasoning": {"effort": "high"}}, True),
        (RESPONSES, {"reasoning": {"summary": "auto"}}, False),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, True),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        (MESSAGES, {"output_config": {"effort": "high"}}, False),
        ("/api/chat", {"think": True}, True),
    ],
)
def test_request_overrides_reasoning_default(model, route, options, is_enabled):
    defaults = {"chat_template_kwargs": {"enable_thinking": False, "style": "plain"}}
    model = replace(model, config=replace(model.config, defaults=copy.deepcopy(defaults), chat_template="<think>"))
    body = translate_request(
        model, route, {"input" if route == RESPONSES else "messages": [USER_MESSAGE], **options}
    ).body
    assert body["chat_template_kwargs"] == {"enable_thinking": is_enabled, "style": "plain"}
    assert body.get("reasoning_budget_tokens") == (None if is_enabled else 0)
    assert model.config.defaults == defaults


@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), max_size=8))
def test_merge_system_turns(roles):
    merged = turns.merge_system_turns([{"role": role, "content": f"[{index}]"} for index, role in enumerate(roles)])
    assert all(message["role"] not in SYSTEM_ROLES for message in merged[1:])
    all_text = "".join(message["content"] for message in merged)
    offsets = [all_text.index(f"[{index}]") for index in range(len(roles))]
    assert offsets == sorted(offsets)

    def count_user_pairs(names):
        return sum(pair == ("user", "user") for pair in zip(names, names[1:], strict=False))  # noqa: RUF007

    others = [role for role in roles if role not in SYSTEM_ROLES]
    assert count_user_pairs([message["role"] for message in merged]) <= count_user_pairs(others)


@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 999), st.text("0123456789.-hms x", max_size=8))
def test_parse_duration(hours, minutes, milliseconds, random_text):
    expected = hours * 3600 + minutes * 60 + milliseconds / 1000
    assert durations.parse_duration(f" {hours}H{minutes}m{milliseconds}ms") == pytest.approx(expected)
    assert durations.parse_duration(f"-{hours + 1}m") == durations.parse_duration(-1) == math.inf
    assert durations.parse_duration(str(minutes)) == durations.parse_duration(minutes) == minutes
    with contextlib.suppress(ApiError):
        assert durations.parse_duration(random_text) >= 0


@pytest.mark.parametrize(("dimensions", "width"), [(None, tiny_models.WIDTH), (0, tiny_models.WIDTH), (8, 8)])
def test_ollama_zero_dimensions_gives_full_vector(model, dimensions, width):
    model = replace(model, config=replace(model.config, embeddings=True))
    request_adapter.translate_embed(request := EngineRequest(model, CHAT, {"input": "hi", "dimensions": dimensions}))
    data = msgspec.json.encode([{"embedding": base64.b64encode(bytes(4 * tiny_models.WIDTH)).decode()}])
    assert len(request.rewriter.rewrite_response({"data": data})["embeddings"][0]) == width


def test_infill_tokens_from_token_ids(tmp_path, tiny_model, monkeypatch):
    vocabulary = tiny_models._write_vocabulary

    def add_infill_tokens(writer):
        for token_id, key in enumerate(("fim_pre", "suffix", "fim_mid"), 260):
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token_id)
        return vocabulary(writer)

    monkeypatch.setattr(tiny_models, "_write_vocabulary", add_infill_tokens)
    assert read_metadata(tiny_models.write_model(tmp_path / "m.gguf", layers=1)).fim_tokens == {
        "prefix": "a",
        "suffix": "b",
        "middle": "c",
    }
    assert not read_metadata(tiny_model).fim_tokens
