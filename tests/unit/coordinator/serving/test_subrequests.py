"""Splitting a request into engine requests, and merging their responses."""

from coordinator.serving.engine_request import COMPLETION
from coordinator.serving.prompt import parse_prompts
from coordinator.serving.subrequests import merge_responses, split_request

BODY = {"prompt": ["first", "second"], "n": 2, "seed": 7}


def summarize_subrequests(subrequests):
    return [(part.body["prompt"], part.body["n"], part.body["seed"], part.first_choice_index) for part in subrequests]


def test_split_by_prompt():
    subrequests = split_request(BODY, parse_prompts(COMPLETION, BODY, b""), separate_choices=False)
    assert summarize_subrequests(subrequests) == [("first", 2, 7, 0), ("second", 2, 7, 2)]


def test_split_by_choice_gives_distinct_seeds():
    subrequests = split_request(BODY, parse_prompts(COMPLETION, BODY, b""), separate_choices=True)
    assert summarize_subrequests(subrequests) == [
        ("first", 1, 7, 0),
        ("first", 1, 8, 1),
        ("second", 1, 7, 2),
        ("second", 1, 8, 3),
    ]


def test_merge_counts_each_prompt_once():
    subrequests = split_request(BODY, parse_prompts(COMPLETION, BODY, b""), separate_choices=True)
    usage = {"prompt_tokens": 10, "completion_tokens": 3}
    merged = merge_responses(
        subrequests, [{"choices": [{"index": 0, "text": text}], "usage": usage} for text in "abcd"]
    )
    assert merged["choices"] == [{"index": index, "text": text} for index, text in enumerate("abcd")]
    assert merged["usage"] == {"prompt_tokens": 20, "completion_tokens": 12, "total_tokens": 32}
