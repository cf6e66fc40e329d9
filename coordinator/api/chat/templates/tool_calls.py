"""Rewrites the calls and results of a chat for a template that would refuse them, or omit them silently.

Each function is pure, and expects the pairing of `chat/history.py`: one result directly after each call, in order.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator

from coordinator.api.chat import content_parts
from coordinator.serving.engine_request import Body

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def _iter_exchanges(messages: list[Body]) -> Iterator[tuple[Body, list[Body]]]:
    """Yield each message with the results of its calls. A result that is yielded as a message has no call."""
    remaining = iter(messages)
    for message in remaining:
        yield message, list(itertools.islice(remaining, len(message.get("tool_calls", ()))))


def _make_results_turn(results: list[Body]) -> Body:
    return {
        "role": "user",
        "content": content_parts.join_contents("The tools returned:", *(result["content"] for result in results)),
    }


def _describe_call(call: Body) -> str:
    return f"I call {call['function']['name']} with {call['function']['arguments']}"


def _prepend_quote(result: Body, quote: content_parts.Content) -> Body:
    return result | {"content": content_parts.join_contents("<assistant>", quote, "</assistant>", result["content"])}


def quote_calls_in_results(messages: list[Body]) -> list[Body]:
    """Describe each tool call in its result, for a template that supports tools but omits past calls.

    If the description were in the assistant turn, the model would imitate it.
    """
    rewritten: list[Body] = []
    for message, results in _iter_exchanges(messages):
        descriptions = map(_describe_call, message.get("tool_calls", ()))
        rewritten += [message, *map(_prepend_quote, results, descriptions, strict=True)]
    return rewritten


def convert_orphan_results(messages: list[Body]) -> list[Body]:
    """Turn each result whose call is not in the history into a user turn."""
    rewritten: list[Body] = []
    for message, results in _iter_exchanges(messages):
        rewritten += [_make_results_turn([message])] if message["role"] == "tool" else [message, *results]
    return rewritten


def convert_calls_to_text(messages: list[Body]) -> list[Body]:
    rewritten: list[Body] = []
    for message, results in _iter_exchanges(convert_orphan_results(messages)):
        if results:
            lines = map(_describe_call, message["tool_calls"])
            rewritten.append({"role": "assistant", "content": content_parts.join_contents(message["content"], *lines)})
            rewritten.append(_make_results_turn(results))
        else:
            rewritten.append(message)
    return rewritten


def quote_call_text_in_result(messages: list[Body]) -> list[Body]:
    """Quote the text of a turn with calls in its first result.

    As a turn of its own, the text would be an example for the model of ending its turn before it makes a call.
    """
    rewritten: list[Body] = []
    for message, results in _iter_exchanges(messages):
        if results and message["content"]:
            rewritten += [message | {"content": ""}, _prepend_quote(results[0], message["content"]), *results[1:]]
        else:
            rewritten += [message, *results]
    return rewritten


def split_parallel_calls(messages: list[Body]) -> list[Body]:
    """Give each call a turn of its own, followed by its result."""
    rewritten: list[Body] = []
    for message, results in _iter_exchanges(messages):
        if not results:
            rewritten.append(message)
        for index, result in enumerate(results):
            turn = {"role": "assistant", "content": ""} if index else message
            rewritten += [turn | {"tool_calls": [message["tool_calls"][index]]}, result]
    return rewritten


def shorten_call_ids(messages: list[Body]) -> list[Body]:
    """Replace each ID that is not nine letters and digits with a hash. Responses never contain the history's IDs."""
    rewritten: list[Body] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            rewritten.append(message | {"tool_calls": [call | {"id": _shorten_id(call["id"])} for call in calls]})
        elif message["role"] == "tool":
            rewritten.append(message | {"tool_call_id": _shorten_id(message.get("tool_call_id", ""))})
        else:
            rewritten.append(message)
    return rewritten


def _shorten_id(call_id: str) -> str:
    return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
