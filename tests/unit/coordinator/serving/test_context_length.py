"""The limits that reject a request before parsing or tokenization, and the requests that must pass them."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.http import json_limits
from coordinator.errors import ApiError
from coordinator.models.catalog.model_factory import load_model
from coordinator.models.gguf.metadata import read_metadata
from coordinator.models.gguf.vocabulary import build_token_estimator
from coordinator.serving import context_length
from tests.support.tiny_models import CHATML

FILLER = "a" * 5000
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
WITH_TOOLS = "{{ tools }}" + CHATML
special_strings = st.text('\\"[]{},a ', max_size=8)
documents = st.recursive(
    special_strings | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(special_strings, inner),
    max_leaves=8,
)


def is_json_prefix(document, part):
    if isinstance(document, dict):
        document, part = ([list(item) for item in mapping.items()] for mapping in (document, part))
    if not isinstance(document, list) or not part:
        return document == part
    return part[:-1] == document[: len(part) - 1] and is_json_prefix(document[len(part) - 1], part[-1])


def count_commas(value):
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return max(0, len(items) - 1) + sum(map(count_commas, items))


@given(documents, st.integers(1, 9), st.integers(0, 6))
def test_oversized_json_truncates_to_valid_prefix(document, block, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_BLOCK_BYTES", block)
        patch.setattr(json_limits, "MAX_VALUES", limit)
        part = json_limits.truncate_to_limits(json.dumps(document).encode())
    assert (part is None) == (count_commas(document) <= limit)
    assert part is None or is_json_prefix(document, json.loads(part))


def make_turn(role, content=FILLER, **fields):
    return {"role": role, "content": content, **fields}


GREETING = make_turn("user", "hi")
IMAGE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{FILLER}"}}
TOOL = {"type": "function", "function": {"name": "f", "description": FILLER}}
TOOL_RESULT = {"type": "tool_result", "content": [{"type": "text", "text": FILLER}]}


@pytest.mark.parametrize(
    ("is_rejected", "template", "path", "body"),
    [
        (True, CHATML, CHAT, {"messages": [make_turn("user"), GREETING]}),
        (True, CHATML, CHAT, {"messages": [GREETING, make_turn("assistant"), GREETING]}),
        (True, CHATML, CHAT, {"messages": [make_turn("user", "")] * 5000}),
        (True, CHATML, CHAT, {"messages": [make_turn("system"), GREETING]}),
        (True, CHATML, MESSAGES, {"system": FILLER, "messages": [GREETING]}),
        (True, WITH_TOOLS, CHAT, {"messages": [GREETING, make_turn("tool")]}),
        (True, WITH_TOOLS, CHAT, {"messages": [GREETING], "tools": [TOOL]}),
        (True, WITH_TOOLS, MESSAGES, {"messages": [make_turn("user", [TOOL_RESULT])]}),
        (True, WITH_TOOLS, RESPONSES, {"input": [GREETING, {"type": "function_call_output", "output": FILLER}]}),
        (False, CHATML, CHAT, {"messages": [make_turn("user", [IMAGE])]}),
        (
            False,
            CHATML,
            CHAT,
            {"messages": [GREETING, make_turn("assistant", f"<think>{FILLER}</think>yes"), GREETING]},
        ),
        (
            False,
            CHATML,
            CHAT,
            {"messages": [GREETING, make_turn("assistant", "yes", reasoning_content=FILLER), GREETING]},
        ),
        (False, CHATML, CHAT, {"messages": [GREETING, make_turn("assistant", tool_calls=[{}]), GREETING]}),
        (True, CHATML, CHAT, {"messages": [GREETING, make_turn("system"), GREETING]}),
        (False, CHATML, CHAT, {"messages": [GREETING, make_turn("tool")], "tools": [TOOL], "tool_choice": "none"}),
        (False, CHATML.replace("content", "content | trim"), CHAT, {"messages": [make_turn("user", " " * 5000)]}),
        (
            False,
            CHATML.replace("messages", "messages[-2:]"),
            CHAT,
            {"messages": [make_turn("user"), GREETING, GREETING]},
        ),
        (False, CHATML, CHAT, {"messages": [1, None, {"role": [], "content": [2]}], "tools": 3}),
        (False, "", "/v1/embeddings", {"input": [[1] * 2000] * 9}),
        (False, "", "/v1/rerank", {"query": "a", "documents": ["a" * 2000] * 9}),
    ],
    ids=range(20),
)
def test_only_rendered_text_counts(tiny_model, is_rejected, template, path, body):
    model = load_model(tiny_model, None)
    model = replace(model, metadata=replace(model.metadata, template=template))
    if is_rejected:
        with pytest.raises(ApiError, match=r"prompt is too long: at least \d+ tokens > 2048 maximum"):
            context_length.check_prompt_length(path, body, model, 2048)
    else:
        assert context_length.check_prompt_length(path, body, model, 2048) is None


def test_normalizing_tokenizer_counts_words():
    vocabulary = build_token_estimator([b"[UNK]", "▁a".encode()], [], {"tokenizer.ggml.model": "bert"})
    assert sum(vocabulary.iter_min_token_counts("x" * 5000 + " " * 5000, count_whitespace=True)) == 0
    assert sum(vocabulary.iter_min_token_counts(" a" * 5000, count_whitespace=True)) == 5000


@pytest.mark.full
def test_bound_never_exceeds_engine_count(harness, model, tiny_model):
    for path in (model, tiny_model):
        server, vocabulary = harness.start_llama_server(path, "-c", 256, name=path.stem), read_metadata(path).vocabulary
        fragments = [*map(chr, range(256)), "<|im_start|>", "\r\n", " the", "▁", "Ġ", "你好", "😀", "\n" + " " * 40]
        for text in (fragment * 300 for fragment in fragments):
            tokens = server.http.post("/tokenize", json={"content": text}).json()["tokens"]
            assert sum(vocabulary.iter_min_token_counts(text, count_whitespace=True)) < len(tokens) + 1, repr(text[:20])
        assert sum(vocabulary.iter_min_token_counts("the quick brown fox " * 1000, count_whitespace=True)) > 500
