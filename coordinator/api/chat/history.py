"""Normalises a chat's history in the ways that do not depend on the template.

Afterwards no assistant turn is empty or follows another. Each call has a unique ID, and an assistant turn's calls are
followed directly by one result each, in the order of the calls.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator

from coordinator.api.chat import content_parts
from coordinator.errors import make_invalid_error
from coordinator.serving.engine_request import Body

MISSING_RESULT = "[The call returned no result.]"


def normalize_history(messages: list[Body]) -> list[Body]:
    """Return the normalised messages, leaving `messages` unchanged. Raise ApiError if they end in unanswered calls."""
    normalized: list[Body] = []
    used_ids: set[str] = set()
    calls: list[Body] = []
    non_empty = itertools.filterfalse(is_empty_assistant_turn, messages)
    for is_assistant, group in itertools.groupby(non_empty, lambda message: message["role"] == "assistant"):
        turns = list(group)
        if not is_assistant:
            if any("tool_calls" in turn for turn in turns):
                raise make_invalid_error("Only a message whose `role` is assistant may have `tool_calls`.", "messages")
            normalized += _pair_results(calls, normalized[-1]["tool_calls"], turns) if calls else turns
            calls = []
            continue
        turn = _join_assistant_turns(turns)
        if calls := turn.get("tool_calls", []):
            turn["tool_calls"] = [call | {"id": _assign_unique_id(call["id"], used_ids)} for call in calls]
            turn.pop("name", None)  # some templates render this field as the tool's name
        normalized.append(turn)
    if calls:
        name = calls[0]["function"]["name"][:200]
        raise make_invalid_error(f"The last message calls the tool {name}, so its result must follow.", "messages")
    return normalized


def is_empty_assistant_turn(message: Body) -> bool:
    if message["role"] != "assistant" or message.get("tool_calls") or message.get("reasoning_content"):
        return False
    return all(
        part["type"] == "text" and not part["text"].strip() for part in content_parts.to_parts(message["content"])
    )


def _join_assistant_turns(turns: list[Body]) -> Body:
    joined = turns[0] | {"content": content_parts.join_contents(*(turn["content"] for turn in turns))}
    if len(turns) > 1:
        if reasoning := content_parts.join_contents(*(turn.get("reasoning_content", "") for turn in turns)):
            joined["reasoning_content"] = reasoning
        if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
            joined["tool_calls"] = calls
    return joined


def _assign_unique_id(call_id: str | None, used_ids: set[str]) -> str:
    """Return `call_id`, or a new ID if it is missing or in `used_ids`. A new ID depends only on the earlier calls."""
    number = len(used_ids)
    while not call_id or call_id in used_ids:
        number += 1
        call_id = f"call{number:05}"
    used_ids.add(call_id)
    return call_id


def _pair_results(original_calls: list[Body], calls: list[Body], following: list[Body]) -> Iterator[Body]:
    """Yield a result for each of `calls`, and then the rest of `following`. `original_calls` has the client's IDs.

    A result is matched by its ID, else by its tool's name, and else by its position.
    """
    unmatched = {index: message for index, message in enumerate(following) if message["role"] == "tool"}
    results: dict[int, Body] = {}
    call_keys = {
        "tool_call_id": [call["id"] for call in original_calls],
        "name": [call["function"]["name"] for call in calls],
        "role": ["tool"] * len(calls),
    }
    for field, keys in call_keys.items():
        pending: dict[str, deque[int]] = defaultdict(deque)
        for call_index, key in enumerate(keys):
            if key and call_index not in results:
                pending[key].append(call_index)
        for index, message in list(unmatched.items()):
            if call_indexes := pending.get(message.get(field, "")):
                results[call_indexes.popleft()] = unmatched.pop(index)
    for call_index, call in enumerate(calls):
        result = results.get(call_index) or {"role": "tool", "content": MISSING_RESULT}
        yield result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
    yield from (message for index, message in enumerate(following) if message["role"] != "tool" or index in unmatched)
