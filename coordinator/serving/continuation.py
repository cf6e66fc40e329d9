"""Resumes a plain text stream on another deployment, with no text repeated or dropped."""

from typing import Any

import msgspec

from coordinator.deployments.deployment import Deployment
from coordinator.models.model import Model
from coordinator.serving import engine_errors
from coordinator.serving.engine_request import CHAT, COMPLETION, Body, get_token_limit, replace_token_limit
from coordinator.serving.sse import ServerSentEvent

_NON_RESUMABLE_PARAMETERS = (
    "tools",
    "grammar",
    "json_schema",
    "logprobs",
    "n_probs",
    "mirostat",
    "continue_final_message",
)


class StreamContinuation:
    """A record of the text streamed to a client, used to resume the stream and to rewrite the resumed chunks."""

    def __init__(self, path: str, body: Body) -> None:
        self._path = path
        self._body = body
        self._text: list[str] = []
        self._first_chunk: dict[str, Any] = {}
        self._resumed_token_count: int | None = None
        self.is_finished = False
        self.non_resumable_reason = _find_non_resumable_reason(path, body)
        """The reason that the stream cannot be resumed exactly, or None if it can."""

    def process_event(self, event: ServerSentEvent) -> ServerSentEvent:
        """Record the text of `event`, and return the event to send to the client."""
        chunk = event.data
        if self._resumed_token_count is not None:
            chunk = self._rewrite_chunk(chunk, self._resumed_token_count)
        if self.non_resumable_reason:
            return event
        self._first_chunk = self._first_chunk or chunk
        for choice in chunk.get("choices", ()):
            delta = choice.get("delta", {})
            self._text.append(delta.get("content") or choice.get("text") or "")
            self.is_finished = bool(choice.get("finish_reason"))
            if delta.get("reasoning_content") or delta.get("tool_calls"):
                self.non_resumable_reason = "it has reasoning or a tool call"
        return ServerSentEvent(event.name, chunk)

    async def build_resume_request(self, deployment: Deployment) -> tuple[str, Body]:
        """Return the path and body of a text completion that continues the output so far.

        A prefilled assistant turn would not do, because the engine trims and re-renders its text.
        """
        body, output_text = self._body, "".join(self._text)
        if not output_text:
            self._resumed_token_count = 0
            return self._path, body
        prompt = (await _post_json(deployment, "/apply-template", body) if self._path == CHAT else body)["prompt"]

        async def tokenize_text(content: str, **options: bool) -> list[int]:
            return list((await _post_json(deployment, "/tokenize", {"content": content, **options}))["tokens"])

        prefix = await tokenize_text(prompt, add_special=True)
        joined = await tokenize_text(prompt + output_text, add_special=True)
        suffix = await tokenize_text(output_text, parse_special=False)
        # Tokenizing the prompt and the output together best matches the generated tokens. That fails if the output
        # merges with the prompt's last token, or is parsed as special tokens.
        is_joined_valid = joined[: len(prefix)] == prefix and len(joined) - len(prefix) >= len(suffix) - 1
        tokens = joined if is_joined_valid else prefix + suffix
        as_text = isinstance(deployment.model, Model) and deployment.model.mmproj  # multimodal engines take only text
        self._resumed_token_count = len(joined if as_text else tokens) - len(prefix)
        limit = get_token_limit(body)
        new_body = {name: value for name, value in body.items() if name != "messages"}
        new_body["prompt"] = prompt + output_text if as_text else tokens
        remaining_count = None if limit is None else max(0, limit - self._resumed_token_count)
        return COMPLETION, replace_token_limit(new_body, remaining_count)

    def _rewrite_chunk(self, chunk: Body, resumed_token_count: int) -> Body:
        chunk |= {name: self._first_chunk[name] for name in ("id", "created", "object") if name in self._first_chunk}
        if usage := chunk.get("usage"):
            usage["prompt_tokens"] -= resumed_token_count
            usage["completion_tokens"] += resumed_token_count
            usage.pop("prompt_tokens_details", None)
        for choice in chunk["choices"] if self._path == CHAT else ():
            if "text" in choice:
                text = choice.pop("text")
                choice["delta"] = {"content": text} if text else {}
        return chunk


def _find_non_resumable_reason(path: str, body: Body) -> str | None:
    if path not in (CHAT, COMPLETION):
        return "only chat and text completions are continued"
    if parameter := next((name for name in _NON_RESUMABLE_PARAMETERS if body.get(name)), None):
        return "it follows a JSON schema" if parameter == "json_schema" else f"it uses `{parameter}`"
    if body.get("seed", -1) != -1 and body.get("temperature") != 0:
        return "its sampling is seeded"
    if body.get("n", 1) > 1 or (path == COMPLETION and not isinstance(body["prompt"], str)):
        return "it has several answers"
    contents = [message.get("content") for message in body.get("messages", ())]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return "it has media" if path == CHAT and any(part.get("type") != "text" for part in parts) else None


async def _post_json(deployment: Deployment, path: str, body: Body) -> Any:
    async with deployment.post_request(path, msgspec.json.encode(body)) as exchange:
        response = await exchange.read_body()
    if exchange.status != 200:
        raise engine_errors.parse_error_response(response, deployment.model)
    return msgspec.json.decode(response)
