"""Slot selection, prompt parsing and usage accounting, without an engine."""

import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.serving import prompt as prompts
from coordinator.serving import slot_selection, usage
from coordinator.serving.chunked_prefill import compute_chunk_size
from coordinator.serving.slot_selection import CachedPrefix
from worker.common.sequences import count_common_prefix

CHAT = "/v1/chat/completions"


def parse_prompt(path, body):
    (prompt,) = prompts.parse_prompts(path, body, b"")
    return prompt


def make_chat(system, *turns):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    return parse_prompt(CHAT, {"messages": [{"role": "system", "content": system}, *messages]})


class FakePrefixCache:
    """Slots that cache a prefix as llama-server's do, with one request per second. Snapshots are not simulated."""

    def __init__(self, count, min_fork_bytes=1024):
        self.slots, self.now, self.min_fork_bytes = dict.fromkeys(range(count)), 0, min_fork_bytes

    def send_prompt(self, prompt, has_free_cache=True):
        """Assign `prompt` to a slot, and return the number of bytes that the slot lacks."""
        self.now += 1
        best = slot_selection.find_own_slot(prompt, self.slots, self.min_fork_bytes)
        best = best or slot_selection.select_new_slot(prompt, self.slots, self.now, has_free_cache=has_free_cache)
        self.slots[best.slot] = CachedPrefix(prompt, self.now)
        return len(prompt.text) - best.shared_bytes


def run_interleaved_chats(cache, system, length, turns):
    """Interleave eight chats. Return the recomputed bytes and the total prompt bytes, excluding first turns."""
    chats, sizes, recomputed, total = [[] for _ in range(8)], [0] * 8, 0, 0
    for turn, (index, history) in itertools.product(range(turns), enumerate(chats)):
        history.append(str(index) * length)
        prompt = make_chat("s" * system, *history)
        prefilled = cache.send_prompt(prompt)
        if turn:
            recomputed += prefilled - (len(prompt.text) - sizes[index])
            total += len(prompt.text)
        sizes[index] = len(prompt.text)
        history.append("ok")
    return recomputed, total


@given(st.integers(0, 80_000), st.integers(100, 2000), st.integers(2, 8))
def test_interleaved_chats_recompute_nothing(system, length, turns):
    assert run_interleaved_chats(FakePrefixCache(8), system, length, turns)[0] == 0


def test_stale_chats_are_replaced_first():
    cache = FakePrefixCache(16)
    for index in range(16):
        cache.send_prompt(make_chat(chr(65 + index) * 50_000, "hi"))
    assert run_interleaved_chats(cache, 400, 100, 4)[0] <= 0


def test_short_requests_do_not_evict_long_chat():
    cache = FakePrefixCache(4)
    cache.send_prompt(make_chat("s" * 80_000, "hi"))
    for index in range(100):
        cache.send_prompt(make_chat(f"{index} title", "hi"))
    assert cache.send_prompt(make_chat("s" * 80_000, "hi", "yes", "more")) < 30


def test_full_kv_cache_reuses_oldest_slot():
    cache = FakePrefixCache(4)
    for question in "ab":
        cache.send_prompt(make_chat("s" * 20_000, question))
    assert cache.send_prompt(make_chat("s" * 20_000, "c"), has_free_cache=False) == 1
    assert [prefix and prefix.prompt.text[-1:] for prefix in cache.slots.values()] == [b"c", b"b", None, None]


@pytest.mark.parametrize(
    ("min_fork_bytes", "awaits_tool", "expected_slot"), [(1024, False, None), (None, False, 0), (None, True, None)]
)
def test_new_chat_overwrites_another_only_without_snapshots(min_fork_bytes, awaits_tool, expected_slot):
    slots = {0: CachedPrefix(make_chat("s" * 60_000, "search"), last_used_at=0, awaits_tool=awaits_tool), 1: None}
    candidate = slot_selection.find_own_slot(make_chat("s" * 60_000, "edit"), slots, min_fork_bytes)
    assert (candidate and candidate.slot) == expected_slot


@pytest.mark.parametrize("slot_count", [1, 2])
def test_other_api_key_shares_nothing(slot_count):
    cache, prompt = FakePrefixCache(slot_count), make_chat("s" * 2000, "hi")
    cache.send_prompt(prompt)
    assert cache.send_prompt(dataclasses.replace(prompt, owner=b"other")) == len(prompt.text)


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"finish_reason": "tool_calls"}]},
        {"response": {"output": [{"type": "function_call"}]}},
        {"delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 3}},
    ],
)
def test_usage_detects_tool_call(response):
    counts = usage.TokenUsage()
    counts.update_from(response)
    assert usage.has_usage(response) and counts.has_tool_call


def test_long_branches_get_separate_slots():
    cache, trunk = FakePrefixCache(4), ("s" * 1000, "q" * 1000, "yes")
    for branch in "ab":
        cache.send_prompt(make_chat(*trunk, branch * 1000))
    for branch in "abab":
        assert cache.send_prompt(make_chat(*trunk, branch * 1000, "ok", "more")) < 30


def test_short_edit_stays_in_its_slot():
    cache, trunk = FakePrefixCache(4), ("s" * 9000, "q", "yes")
    cache.send_prompt(make_chat(*trunk, "a" * 100))
    assert cache.send_prompt(make_chat(*trunk, "b" * 100)) == 100


def test_evictions_follow_lru_order():
    idle = {slot: CachedPrefix(make_chat(""), used, token_count=100) for slot, used in enumerate((3, 1, 2))}
    victims = [slot_selection.select_evictions(idle, excess) for excess in (0, 100, 101, 999)]
    assert victims == [[], [1], [1, 2], [1, 2, 0]]


def test_affinity_key_is_stable_across_turns():
    first = make_chat("be brief", "hi").affinity
    later = make_chat("be brief", "hi", "yes", "more").affinity
    assert later.key == first.key != make_chat("be brief", "ho").affinity.key
    assert later.is_sticky and not first.is_sticky


def test_image_is_represented_by_digest():
    first, other = (make_chat("", [{"type": "image_url", "image_url": {"url": data * 10**6}}]) for data in "ab")
    assert (
        first.text != other.text and len(first.text) < 2000 and not first.can_chunk and len(first.tokenize_body) < 200
    )


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "user", "assistant", "text", "tool_use", "tool_result", "image"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "type", "content", "text", "tool_calls", "function", "id"]), inner)
    ),
)


@given(st.sampled_from([CHAT, "/v1/responses", "/v1/messages"]), st.lists(JSON, max_size=3), JSON)
def test_malformed_request_does_not_raise(path, items, other):
    items = [{"role": "user", "content": item} for item in items] + items
    assert parse_prompt(
        path, {"messages": items, "input": items, "tools": other, "system": other, "n": 2}
    ).choice_count in (1, 2)


@given(st.binary(), st.binary(), st.binary())
def test_count_common_prefix(start, first, other):
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, other, strict=False))
    assert count_common_prefix(start + first, start + other) == len(start) + len(list(same))


def test_chunk_size_targets_one_second():
    assert [compute_chunk_size(20_000, 1 / rate) for rate in (10, 300, 5000)] == [128, 300, 512]
    assert compute_chunk_size(2500, 1 / 5000) < 2500 / 10


@pytest.mark.parametrize(
    "response",
    [
        {"timings": {"cache_n": 900, "prompt_n": 100, "predicted_ms": 1, "prompt_ms": 50, "predicted_n": 0}},
        {"response": {"usage": {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}}}},
        {"message": {"usage": {"input_tokens": 100, "cache_read_input_tokens": 900}}},
    ],
)
def test_chunks_are_not_reported_as_cached(response):
    usage.correct_cached_tokens(response, usage.PriorPrefill(cached_tokens=200, seconds=1))
    counts = usage.TokenUsage()
    counts.update_from(response)
    assert (counts.prompt_tokens, counts.cached_tokens) == (1000, 200)
