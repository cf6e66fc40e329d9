"""Removes a prefilled assistant turn from a response.

The engine omits the prefilled text from a stream's deltas, but repeats it wherever it returns the complete text.
"""

from coordinator.errors import ApiError, make_invalid_error
from coordinator.serving.engine_request import CHAT_ROUTES, Body


class AssistantPrefillRemover:
    def __init__(self, turn: Body) -> None:
        self._text = turn["content"] if isinstance(turn["content"], str) else ""
        self._reasoning = turn.get("reasoning_content", "")

    @classmethod
    def from_request(cls, path: str, body: Body) -> AssistantPrefillRemover | None:
        """Return a remover if the normalised `body` ends in an assistant turn, and otherwise None."""
        messages = body["messages"] if path in CHAT_ROUTES else []
        return cls(messages[-1]) if messages and messages[-1]["role"] == "assistant" else None

    def remove_from_response(self, response: Body) -> None:
        """Edit an unstreamed response of any protocol in place."""
        for choice in response.get("choices", ()):
            message = choice["message"]
            message["content"] = remove_prefix(message.get("content") or "", self._text)
            if reasoning := remove_prefix(message.pop("reasoning_content", ""), self._reasoning):
                message["reasoning_content"] = reasoning
        if "content" in response:
            response["content"] = [block for block in response["content"] if self._trim_block(block)]
        if "output" in response:
            response["output"] = [item for item in response["output"] if self._trim_item(item)]

    def remove_from_event(self, event: Body) -> None:
        """Edit `event` in place. Only the closing events of a Responses stream contain the complete text."""
        match event.get("type"):
            case "response.output_text.done":
                event["text"] = remove_prefix(event["text"], self._text)
            case "response.content_part.done":
                self._trim_block(event["part"])
            case "response.output_item.done":
                self._trim_item(event["item"])
            case "response.completed" | "response.incomplete":
                for item in event["response"]["output"]:
                    self._trim_item(item)

    def _trim_item(self, item: Body) -> bool:
        """Remove the prefilled text from `item`, and return whether any content remains."""
        remaining = [block for block in item.get("content", ()) if self._trim_block(block)]
        return bool(remaining) or "content" not in item

    def _trim_block(self, block: Body) -> bool:
        """Remove the prefilled text from `block`, and return whether any content remains."""
        key = "thinking" if block["type"] == "thinking" else "text"
        if key not in block:
            return True
        is_reasoning = block["type"] in ("thinking", "reasoning_text")
        block[key] = remove_prefix(block[key], self._reasoning if is_reasoning else self._text)
        return bool(block[key])


def make_syntax_error() -> ApiError:
    """Return the error for a prefilled turn that the engine cannot parse.

    The engine parses the turn together with its continuation, and some templates allow no prose there.
    """
    advice = "Remove that turn, or write it as the model would."
    return make_invalid_error(
        f"The prefilled assistant turn does not fit the chat template's syntax. {advice}", "messages"
    )


def remove_prefix(text: str, prefill: str) -> str:
    """Return `text` without its leading `prefill`.

    The engine's parser may have trimmed whitespace from `prefill`, or left reasoning tags before it.
    """
    stripped = prefill.strip()
    before, separator, after = text.partition(stripped) if stripped else ("", "", "")
    if not separator or before.rstrip()[-1:] not in ("", ">", "]"):
        return text
    trailing_whitespace = prefill[len(prefill.rstrip()) :]
    return after.removeprefix(trailing_whitespace)
