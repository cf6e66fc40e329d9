"""Schemas of Anthropic's Messages API. The engine builds the responses, so they list only the main fields."""

from typing import Annotated, Literal, TypedDict

from msgspec import Struct
from pydantic import Field

from coordinator.api.http.request_schemas import Generation, Int32Count, Items, JsonObject


class AnthropicMessage(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[JsonObject]


class MessagesRequest(Generation):
    messages: Annotated[Items[AnthropicMessage], Field(min_length=1)]
    max_tokens: Int32Count | None = None
    system: str | Items[JsonObject] | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[JsonObject] | None = None
    tool_choice: JsonObject | None = None
    thinking: JsonObject | None = None
    output_config: JsonObject | None = None


class TokenCountResponse(Struct):
    input_tokens: int


class MessagesUsage(TokenCountResponse):
    output_tokens: int


class MessagesResponse(Struct):
    id: str
    model: str
    content: list[JsonObject]
    stop_reason: str
    usage: MessagesUsage
