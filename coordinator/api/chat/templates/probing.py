"""Finds which rules a deployment's template needs, by having the engine render small chats."""

import itertools
import re
import weakref

import trio

from coordinator.api.chat import content_parts, tools
from coordinator.api.chat.templates.rules import (
    MESSAGE_RULES,
    SCHEMA_RULES,
    USER_AFTER_RESULTS_RULE,
    RequiredRules,
    normalize_chat,
)
from coordinator.deployments.deployment import Deployment
from coordinator.serving import engine_client
from coordinator.serving.engine_request import Body

_MARKER = re.compile(r"marker\d\dx")
_TOOL_NAME = "probe"
_STRING = {"type": "string"}

_cache: weakref.WeakKeyDictionary[Deployment, tuple[trio.Lock, dict[bool, RequiredRules]]] = weakref.WeakKeyDictionary()


async def get_required_rules(deployment: Deployment, *, has_tools: bool) -> RequiredRules:
    """Return the rules that the template requires. The cache is per `has_tools`, as tools may switch templates."""
    lock, cached = _cache.setdefault(deployment, (trio.Lock(), {}))
    if has_tools not in cached:
        async with lock:  # the requests that waited for the load all arrive at once
            if has_tools not in cached:
                cached[has_tools] = await _probe_template(deployment, has_tools=has_tools)
    return cached[has_tools]


async def _probe_template(deployment: Deployment, *, has_tools: bool) -> RequiredRules:
    required = RequiredRules()

    async def render_prompt(messages: list[Body], parameter: Body, **options: bool) -> str:
        """Render a probe after applying the rules found so far, so that it fails only if its own rule is required."""
        properties = {"text": parameter | {"description": "A text."}}
        tool = tools.make_function_tool(
            _TOOL_NAME, "A probe.", {"type": "object", "properties": properties, "required": ["text"]}
        )
        chat = normalize_chat({"messages": messages, "tools": [tool] * has_tools}, required)
        return await engine_client.apply_chat_template(deployment, chat | options)

    async def is_rendered(notation: str, parameter: Body) -> bool:
        messages = build_probe(notation)
        prompt = await render_prompt(messages, parameter)
        return bool(prompt) and set(_MARKER.findall(prompt)) == set(_MARKER.findall(str(messages)))

    if not await is_rendered("user", _STRING):  # no rule can help, and the request will get the template's own error
        return required
    for message_rule in MESSAGE_RULES:
        for notation in message_rule.probes if message_rule.has_tools in (None, has_tools) else ():
            if not await is_rendered(notation, _STRING):
                required.message_rules.append(message_rule)
                break
    for schema_rule in SCHEMA_RULES if has_tools else ():
        if not await is_rendered("user", schema_rule.probe):
            required.schema_rules.append(schema_rule)
    history, prefill = [
        await render_prompt(build_probe(notation), _STRING) for notation in ("user assistant user", "user assistant")
    ]
    required.prefill_opening_tag = _find_missing_tag(history, prefill)
    history = await render_prompt(build_probe("user call tool"), _STRING, add_generation_prompt=False)
    prompts = [await render_prompt(build_probe(f"user call tool {ending}"), _STRING) for ending in ("", "assistant")]
    if _has_conflicting_headers(history, *prompts):
        required.message_rules.append(USER_AFTER_RESULTS_RULE)
    return required


def _has_conflicting_headers(history: str, prompt: str, prefill: str) -> bool:
    """Return whether the assistant turn after `history` begins with different tags in `prompt` and in `prefill`.

    The engine writes the header of a prefill as its parser expects it, so it could then parse no response to `prompt`.
    """
    if not (history and prompt.startswith(history) and prefill.startswith(history)):
        return False
    first, second = (re.match(r"\s*(<[^<>]+>)", text[len(history) :]) for text in (prompt, prefill))
    return bool(first and second and first[1] != second[1])


def _find_missing_tag(history: str, prefill: str) -> str:
    """Return the tag before the assistant's text in the prompt `history`, if the prompt `prefill` has none like it."""
    match = re.search(r"(<[^<>/]+>)marker01x", history)
    return match[1] if match and prefill and match[1] not in prefill.partition("marker00x")[2] else ""


def build_probe(notation: str) -> list[Body]:
    """Build a chat that has a different marker in each text.

    Each word of `notation` is a role, or `call` for an assistant turn with a call. A variant may follow a colon.
    """
    markers = (f"marker{number:02}x" for number in itertools.count())
    messages: list[Body] = []
    pending_ids: list[str] = []
    for word in notation.split():
        role, _, variant = word.partition(":")
        message: Body = {"role": role}
        if role == "call":
            id_prefix = "call_with_a_long_id_" if variant == "long_id" else "call"
            pending_ids = [f"{id_prefix}{len(messages):04}{index}" for index in range(1 + (variant == "parallel"))]
            message = {"role": "assistant", "content": next(markers) if variant in ("text", "reasoning") else ""}
            message["tool_calls"] = [
                tools.make_tool_call(id, _TOOL_NAME, {"text": next(markers)}) for id in pending_ids
            ]
        elif variant == "parts":
            message["content"] = [
                content_parts.make_text_part(next(markers)),
                content_parts.make_text_part(next(markers)),
            ]
        else:
            message["content"] = next(markers)
        if variant == "reasoning":
            message["reasoning_content"] = "Templates may omit reasoning."
        if role == "tool" and pending_ids:
            message |= {"tool_call_id": pending_ids.pop(0), "name": _TOOL_NAME}
        messages.append(message)
    return messages
