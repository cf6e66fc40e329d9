"""Parses a request's prompts to a form whose prefixes can be compared without an engine request."""

import hashlib
import itertools
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from coordinator.scheduling.request_router import ConversationAffinity
from coordinator.serving.engine_request import (
    CHAT,
    COMPLETION,
    MESSAGES,
    NATIVE_COMPLETION,
    RESPONSES,
    Body,
    get_token_limit,
)

BYTES_PER_TOKEN = 4
"""The average bytes per token of ordinary text, and the exact size of a token ID in `Prompt.text`."""
_MIN_BYTES_PER_TOKEN = 3  # typical of code
_TEXT_PARTS = ("text", "tool_reference")
_MEDIA_BYTES = 256 * BYTES_PER_TOKEN  # the nominal size of an image or audio clip, whatever its file size
_LONG_PROMPT_BYTES = 1024 * BYTES_PER_TOKEN


@dataclass(frozen=True)
class Prompt:
    text: bytes = b""
    """A route-independent serialization. The shared prefix of two texts approximates the prompts' shared tokens."""
    first_turn_end: int = 0
    """The offset in `text` of the first assistant turn, or the length of `text` if there is none."""
    tokenize_body: bytes | None = None
    """The body for /apply-template or /tokenize that yields the tokens, or None if the request declines the cache."""
    is_chat: bool = False
    choice_count: int = 1
    """The request's `n`. Each choice occupies one engine slot."""
    max_tokens: int | None = None
    """The maximum number of output tokens per choice."""
    has_media: bool = False
    """Whether the prompt has images or audio. `tokenize_body` omits them, so it is right only up to the first."""
    owner: bytes = b""
    """A digest of the request's API key. Only prompts with the same owner share cached tokens."""
    tokens: array[int] = field(default_factory=lambda: array("i"), compare=False)
    """The result of `engine_client.tokenize_prompt`, which fills it on first use."""

    @property
    def can_chunk(self) -> bool:
        return self.tokenize_body is not None and not self.has_media

    @property
    def affinity(self) -> ConversationAffinity:
        key = hash((self.owner, self.text[: self.first_turn_end if self.is_chat else _LONG_PROMPT_BYTES]))
        is_bounded = self.max_tokens is not None and self.can_chunk
        token_count = len(self.text) / _MIN_BYTES_PER_TOKEN + (self.max_tokens or 0) if is_bounded else math.inf
        return ConversationAffinity(key, len(self.text) > min(self.first_turn_end, _LONG_PROMPT_BYTES), token_count)


def parse_prompts(path: str, body: Body, owner: bytes) -> list[Prompt]:
    """Return the prompts of the adapted `body`: several for a batch of completions, none if nothing is generated."""
    if path not in (CHAT, RESPONSES, MESSAGES, COMPLETION, NATIVE_COMPLETION):
        return []
    try:
        is_completion = path in (COMPLETION, NATIVE_COMPLETION)
        prompts = _parse_completion_prompts(body["prompt"]) if is_completion else [_parse_chat(body)]
    except LookupError, TypeError, AttributeError:  # the engine reports the malformed request
        prompts = [Prompt()]
    if body.get("cache_prompt") is False:  # the engine would discard each prefilled chunk
        prompts = [replace(prompt, tokenize_body=None) for prompt in prompts]
    n = body.get("n")
    choice_count = int(n) if isinstance(n, int | float) and n > 1 else 1
    return [
        replace(prompt, choice_count=choice_count, max_tokens=get_token_limit(body), owner=owner) for prompt in prompts
    ]


def _parse_completion_prompts(value: Any) -> list[Prompt]:
    def parse_prompt(prompt: str | list[int]) -> Prompt:
        text = prompt.encode() if isinstance(prompt, str) else array("i", prompt).tobytes()
        return Prompt(text, len(text), msgspec.json.encode({"content": prompt, "add_special": True}))

    return list(map(parse_prompt, value if isinstance(value, list) and not isinstance(value[0], int) else [value]))


def _parse_chat(chat: Body) -> Prompt:
    # Templates render the tools in or beside the system prompt, so chats with different tools share almost no prefix.
    text, first_turn_end, has_media = bytearray(msgspec.json.encode(chat.get("tools") or [])), None, False
    for message in chat["messages"]:
        if first_turn_end is None and message["role"] == "assistant":
            first_turn_end = len(text)
        text += b"\0" + message["role"].encode() + b"\0"
        for part in _iter_content_parts(message):
            if part["type"] in _TEXT_PARTS:
                text += (part.get("text") or part.get("name") or "").encode()
            else:
                encoded = msgspec.json.encode({name: value for name, value in part.items() if name != "cache_control"})
                text += hashlib.blake2b(encoded).digest().ljust(_MEDIA_BYTES)
                has_media = True
    text_chat = chat | {"messages": list(map(_remove_media, chat["messages"]))} if has_media else chat
    return Prompt(
        bytes(text), first_turn_end or len(text), msgspec.json.encode(text_chat), is_chat=True, has_media=has_media
    )


def _remove_media(message: Body) -> Body:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [part for part in content if part["type"] in _TEXT_PARTS] or ""}


def build_system_prompt(prompt: Prompt, min_bytes: int) -> Prompt | None:
    """Return another chat with the same system prompt and tools, or None unless those have at least `min_bytes`."""
    if not prompt.is_chat or not prompt.tokenize_body or prompt.text.find(b"\0user\0") < min_bytes:
        return None
    chat = msgspec.json.decode(prompt.tokenize_body)
    system = itertools.takewhile(lambda message: message["role"] not in ("user", "assistant"), chat["messages"])
    return _parse_chat(chat | {"messages": [*system, {"role": "user", "content": "\N{SECTION SIGN}"}]})


def _iter_content_parts(message: Body) -> Iterator[Body]:
    content = message.get("content") or ""
    yield {"type": "text", "text": message.get("reasoning_content")}
    yield from [{"type": "text", "text": content}] if isinstance(content, str) else content
    for tool_call in message.get("tool_calls") or ():
        yield {"type": "text", "text": f"{tool_call['function']['name']}{tool_call['function']['arguments']}"}
