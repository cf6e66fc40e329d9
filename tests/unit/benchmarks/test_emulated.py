"""Tests of the emulated benchmark's prompts and table."""

import pytest

from benchmarks.emulated.conversation import Conversation, build_system_message
from benchmarks.emulated.table import render_table
from benchmarks.runner import BenchmarkResult


def split_into_tokens(messages):
    """Return the tokens of `messages` in ChatML. Each word has three letters, and a role has a token per letter."""
    tokens = ["<s>"]
    for message in messages:
        words = [message["content"][start : start + 3] for start in range(0, len(message["content"]), 3)]
        tokens += ["<|im_start|>", *message["role"], "\n", *words, "<|im_end|>", "\n"]
    return tokens


def test_prompts_have_requested_token_counts_and_share_only_the_system_message():
    system_message = build_system_message("agent", 8000)
    assert len(split_into_tokens([system_message])) == 8000
    first, second = (Conversation(seed, [system_message]) for seed in ("first", "second"))
    for conversation in (first, second):
        conversation.add_user_message(8400)
        assert len([*split_into_tokens(conversation.messages), "<|im_start|>", *"assistant\n"]) == 8400
    assert first.messages[1]["content"][:9] != second.messages[1]["content"][:9]


def test_prompt_shorter_than_the_template_is_rejected():
    with pytest.raises(ValueError, match="at least 21, not 20"):
        Conversation("short", []).add_user_message(20)


def test_table_has_ratios_for_speeds_only():
    results = [
        BenchmarkResult("decode", "lan", "tokens/s", {"whole": [40], "tuned": [20], "ours-single": [30]}),
        BenchmarkResult("session", "lan", "s", {"tuned": [140], "ours-single": [35]}),
        BenchmarkResult("cached", "lan", "tokens", {"tuned": [8006, 0], "ours-single": [8006, 8006]}),
    ]
    assert render_table("Title", ["whole", "tuned", "ours-single"], results).splitlines()[2:] == [
        "| work (emulated) | unit | whole | tuned | ours-single |",
        "| --- | --- | --- | --- | --- |",
        "| decode | tokens/s | 40 (2.00x tuned) | 20 | 30 (1.50x tuned, 0.75x whole) |",
        "| session | s |  | 140 | 35 (4.00x tuned) |",
        "| cached | tokens |  | 8,006 / 0 | 8,006 / 8,006 |",
    ]
