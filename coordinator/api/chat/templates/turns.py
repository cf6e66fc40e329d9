"""Rewrites the roles of a chat for a template that would refuse some turns, or omit them silently.

Each function is pure, and rewrites a turn in the same way whatever later turns follow, so the prefix cache is kept.
"""

import itertools

from coordinator.api.chat import content_parts
from coordinator.api.chat.adapter import SYSTEM_ROLES
from coordinator.serving.engine_request import Body

FIRST_USER_TEXT = "Begin."
ACKNOWLEDGEMENT_TEXT = "OK."
CONTINUATION_TEXT = "Continue."


def flatten_text_parts(messages: list[Body]) -> list[Body]:
    """Join text parts with a newline, as the engine does for a template that takes only strings."""
    return [
        message | {"content": "\n".join(part["text"] for part in message["content"])}
        if isinstance(message["content"], list) and all(part["type"] == "text" for part in message["content"])
        else message
        for message in messages
    ]


def drop_reasoning(messages: list[Body]) -> list[Body]:
    """Remove past reasoning, for a template that omits the text of a turn with reasoning. A prefill is unchanged."""
    history = [
        {key: value for key, value in message.items() if key != "reasoning_content"} for message in messages[:-1]
    ]
    return history + messages[-1:]


def rename_developer_role(messages: list[Body]) -> list[Body]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def merge_system_turns(messages: list[Body]) -> list[Body]:
    """Merge the leading system turns into one, and each later system turn into an adjacent user or tool turn.

    Moving a later system turn to the start would change the prompt's prefix, and so invalidate the prefix cache.
    """
    groups: list[list[Body]] = []
    for message in messages:
        roles = [turn["role"] for turn in groups[-1][:1]] if groups else []
        is_system, after_system = message["role"] in SYSTEM_ROLES, bool(roles) and roles[0] in SYSTEM_ROLES
        if (is_system and roles and roles != ["assistant"]) or (
            message["role"] == "user" and after_system and len(groups) > 1
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_merge_turns(group, is_first=not index) for index, group in enumerate(groups)]


def _merge_turns(group: list[Body], *, is_first: bool) -> Body:
    first = group[0]
    if first["role"] in SYSTEM_ROLES and not is_first:
        first = first | {"role": "user"}
    if len(group) == 1 and first is group[0]:
        return first
    contents = []
    for turn in group:
        needs_tags = turn["role"] in SYSTEM_ROLES and first["role"] not in SYSTEM_ROLES
        contents += ["<system>", turn["content"], "</system>"] if needs_tags else [turn["content"]]
    return first | {"content": content_parts.join_contents(*contents)}


def insert_first_user_turn(messages: list[Body]) -> list[Body]:
    """Insert a user turn after the leading system turns, unless one is there."""
    index = next((index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), None)
    if index is not None and messages[index]["role"] == "user":
        return messages
    index = len(messages) if index is None else index
    return [*messages[:index], {"role": "user", "content": FIRST_USER_TEXT}, *messages[index:]]


def fill_empty_history(messages: list[Body]) -> list[Body]:
    """Insert a user turn if the template would get no message. The engine removes a prefill before it renders."""
    is_empty = [message["role"] for message in messages[:2]] in ([], ["assistant"])
    return insert_first_user_turn(messages) if is_empty else messages


def move_system_to_user_turn(messages: list[Body]) -> list[Body]:
    """Put the text of a leading system turn at the start of the first user turn."""
    if not messages or messages[0]["role"] not in SYSTEM_ROLES:
        return messages
    system, user, *rest = insert_first_user_turn(merge_system_turns(messages))
    return [user | {"content": content_parts.join_contents(system["content"], user["content"])}, *rest]


def join_user_turns(messages: list[Body]) -> list[Body]:
    joined: list[Body] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        turns = list(group)
        if role == "user" and len(turns) > 1:
            turns = [turns[0] | {"content": content_parts.join_contents(*(turn["content"] for turn in turns))}]
        joined += turns
    return joined


def acknowledge_results(messages: list[Body]) -> list[Body]:
    """Insert an assistant turn between a tool's result and a user turn, for a template whose roles must alternate."""
    rewritten: list[Body] = []
    for message in messages:
        if message["role"] == "user" and rewritten and rewritten[-1]["role"] == "tool":
            rewritten.append({"role": "assistant", "content": ACKNOWLEDGEMENT_TEXT})
        rewritten.append(message)
    return rewritten


def add_user_turn_after_results(messages: list[Body]) -> list[Body]:
    """Insert a user turn wherever an assistant turn would directly follow a tool result."""
    rewritten: list[Body] = []
    last_role = None
    for message in [*messages, None]:
        role = message["role"] if message else "assistant"
        if role == "assistant" and last_role == "tool":
            rewritten.append({"role": "user", "content": CONTINUATION_TEXT})
        rewritten += [message] if message else []
        last_role = last_role if role in SYSTEM_ROLES else role
    return rewritten


def add_prefill_tag(messages: list[Body], tag: str) -> list[Body]:
    """Begin the text of a final assistant turn with `tag`."""
    text = messages[-1]["content"] if messages and messages[-1]["role"] == "assistant" else ""
    if not text or not isinstance(text, str) or text.startswith(tag):
        return messages
    return [*messages[:-1], messages[-1] | {"content": tag + text}]
