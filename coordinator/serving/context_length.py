"""Rejects a prompt that cannot fit the context, before the engine tokenizes it at 35 bytes of RAM per input byte.

The count is a lower bound that covers only text that is certain to be rendered, so the engine may still reject a prompt
that passes.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from coordinator.models.effective_settings import resolve_settings
from coordinator.models.model import Model
from coordinator.planner.plan import PlanConstraints
from coordinator.serving.engine_errors import make_context_length_error
from coordinator.serving.engine_request import Body
from coordinator.settings import CoordinatorSettings

_MARKUP = re.compile(r"[<\[◁]")
_TEXT_PARTS = ("text", "input_text", "output_text")


def get_context_upper_bound(model: Model, settings: CoordinatorSettings) -> int:
    """Return the largest context size that any plan for `model` can have."""
    return PlanConstraints(model.max_context, resolve_settings(model, settings).context_size).context_sizes[0]


def check_prompt_length(path: str, body: Body, model: Model, context_length: int) -> None:
    """Raise ApiError if a prompt in `body` must exceed `context_length`. Malformed parts of `body` count as 0."""
    for bounds in _iter_prompt_bounds(path, body, model):
        for token_count in itertools.accumulate(bounds):
            if token_count >= context_length + 1:
                raise make_context_length_error(int(token_count), context_length, model, exact=False)


def _iter_prompt_bounds(path: str, body: Body, model: Model) -> Iterator[Iterable[float]]:
    """Yield, for each prompt in `body`, numbers whose sum is a lower bound on its token count. Each must fit alone."""

    def bound_raw_prompt(prompt: object) -> Iterable[float]:
        if isinstance(prompt, str):
            return model.metadata.vocabulary.iter_min_token_counts(prompt, count_whitespace=True)
        return [len(_as_list(prompt))]

    if path == "/v1/rerank":
        query = sum(bound_raw_prompt(body.get("query")))
        yield from (
            itertools.chain([query], bound_raw_prompt(document)) for document in _as_list(body.get("documents"))
        )
    elif path in ("/v1/completions", "/completion", "/v1/embeddings"):
        batch = body.get("input" if path == "/v1/embeddings" else "prompt")
        is_batch = isinstance(batch, list) and batch and not isinstance(batch[0], int)
        yield from map(bound_raw_prompt, _as_list(batch) if is_batch else [batch])
    else:
        yield _iter_chat_bounds(path, body, model)


def _iter_chat_bounds(path: str, body: Body, model: Model) -> Iterator[float]:
    """Yield lower bounds on a chat's token count. Skip old reasoning and text beside tool calls, as templates may."""
    template = model.template
    keeps_spaces = not re.search("trim|strip|replace|split", template)
    has_tools = "tool" in template
    has_turn_tokens = "role" in template  # a template that distinguishes roles puts a token between turns

    def bound_texts(texts: Iterable[str]) -> Iterator[float]:
        for text in texts:
            yield from model.metadata.vocabulary.iter_min_token_counts(text, count_whitespace=keeps_spaces)

    turns = _get_turns(path, body)
    if not re.search(r"\bfor\b.*\bin\b", template) or re.search(r"messages\[\s*-[^\]]*:|loop\.revindex", template):
        turns = turns[-1:]  # the template may render only the end of the conversation
    for index, turn in enumerate(turns):
        role, content = turn.get("role"), turn.get("content")
        if role in ("user", "system", "developer"):
            yield from bound_texts(_get_texts(content))
        elif role == "assistant" and not _has_tool_call(turn, turns[index + 1 : index + 2]):
            yield from bound_texts(text for text in _get_texts(content) if not _MARKUP.search(text))
        if has_tools:
            yield from bound_texts(_iter_tool_results(turn))
        if role == "user" and (isinstance(content, str) or _get_texts(content)) and has_turn_tokens:
            yield 1

    # A request with tools is rejected anyway if the template does not support tools.
    if _as_dict(body.get("tool_choice")).get("type", body.get("tool_choice")) != "none":
        for tool in map(_as_dict, _as_list(body.get("tools"))):
            if tool.get("type", "function") in ("function", "custom") and (function := tool.get("function", tool)):
                yield from bound_texts(_get_texts(_as_dict(function).get("description")))
                yield 1  # the tool's name


def _get_turns(path: str, body: Body) -> list[Body]:
    """Return the turns of `body`, which is either the client's request or the chat that was derived from it."""
    messages = body.get("input" if path == "/v1/responses" and "input" in body else "messages")
    turns = (
        [{"role": "user", "content": messages}]
        if isinstance(messages, str)
        else list(map(_as_dict, _as_list(messages)))
    )
    system = None if path == "/v1/chat/completions" else body.get("instructions" if "responses" in path else "system")
    return [{"role": "system", "content": system}, *turns] if system else turns


def _has_tool_call(turn: Body, following: list[Body]) -> bool:
    has_block = any(_as_dict(part).get("type") == "tool_use" for part in _as_list(turn.get("content")))
    return bool(turn.get("tool_calls")) or has_block or any("role" not in item for item in following)


def _iter_tool_results(turn: Body) -> Iterator[str]:
    """Yield the tool results in `turn`, in the Chat, Responses or Messages format."""
    if turn.get("role") == "tool":
        yield from _get_texts(turn.get("content"))
    elif turn.get("type") == "function_call_output":
        yield from _get_texts(turn.get("output"))
    else:
        for part in map(_as_dict, _as_list(turn.get("content"))):
            if part.get("type") == "tool_result":
                yield from _get_texts(part.get("content"))


def _get_texts(content: object) -> list[str]:
    """Return the text parts of `content`. The byte size of images and audio does not predict their token count."""
    if isinstance(content, str):
        return [content]
    texts = (part.get("text") for part in map(_as_dict, _as_list(content)) if part.get("type") in _TEXT_PARTS)
    return [text for text in texts if isinstance(text, str)]


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_dict(value: object) -> Body:
    return value if isinstance(value, dict) else {}
