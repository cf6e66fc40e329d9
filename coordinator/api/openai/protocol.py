"""Request and response schemas of OpenAI's API, and of llama.cpp's /infill and /v1/rerank."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Struct
from pydantic import Field

from coordinator.api.http.request_schemas import Generation, Int32Count, Items, JsonObject, ModelRequest, Open

TokenIds = Annotated[Items[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Texts = Annotated[Items[str], Field(min_length=1, max_length=2048)]
PromptBatch = str | Texts | TokenIds | Annotated[Items[TokenIds], Field(min_length=1, max_length=2048)]
MAX_IMAGE_SIDE = 2048


class StreamOptions(Open):
    include_usage: bool | None = None


class OpenAiGeneration(Generation):
    max_tokens: Int32Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stop: str | Items[str] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    logit_bias: Annotated[dict[str, float | bool], Field(fail_fast=True)] | Items[list[Any]] | None = None
    stream_options: StreamOptions | None = None


# Messages are TypedDicts, which pydantic validates several times faster than models.
class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: NotRequired[str | Items[JsonObject] | None]


class ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonObject | None = None


class ChatRequest(OpenAiGeneration):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Int32Count | None = None
    tools: Items[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    reasoning_effort: str | None = None
    functions: Items[JsonObject] | None = None
    function_call: Literal["none", "auto"] | JsonObject | None = None


class CompletionRequest(OpenAiGeneration):
    prompt: PromptBatch
    suffix: str | None = Field(None, description="The text after the gap to fill in.")
    logprobs: Annotated[int, Field(ge=0, le=100)] | None = None


class InfillRequest(OpenAiGeneration):
    input_prefix: str
    input_suffix: str
    input_extra: Items[JsonObject] | None = Field(None, description="Other files, each with a `filename` and a `text`.")
    prompt: str | None = Field(None, description="What follows the prefix, such as the start of the current line.")
    n_predict: Int32Count | None = None
    response_fields: Items[str] | None = None


class ResponsesRequest(Generation):
    input: str | Items[JsonObject]
    instructions: str | None = None
    max_output_tokens: Int32Count | None = None
    tools: Items[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    text: JsonObject | None = None
    reasoning: JsonObject | None = None
    include: Items[str] | None = None


class EmbeddingsRequest(ModelRequest):
    input: PromptBatch
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None


class RerankRequest(ModelRequest):
    query: str
    documents: Texts
    top_n: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    return_documents: bool | None = None


class SpeechRequest(ModelRequest):
    input: Annotated[str, Field(min_length=1, max_length=20_000)]
    voice: str | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] | None = None
    instructions: str | None = None
    language: str | None = None


class TranscriptionRequest(ModelRequest):
    file: Annotated[bytes, Field(min_length=1)]
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"


class ImageRequest(ModelRequest):
    prompt: Annotated[str, Field(min_length=1, max_length=20_000, description="What follows a | is what to avoid.")]
    negative_prompt: str | None = None
    n: Annotated[int, Field(ge=1, le=10)] | None = None
    size: Annotated[str, Field(pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")] | None = None
    step: Annotated[int, Field(ge=1, le=500)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31 - 10)] | None = None
    response_format: Literal["b64_json", "url"] | None = None


class ListedModel(Struct, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "localai-cluster"
    context_length: int | None
    capabilities: list[str]


class ModelList(Struct, kw_only=True):
    object: str = "list"
    data: list[ListedModel]


class TranscriptionResponse(Struct, omit_defaults=True):
    """Only `verbose_json` gives more than `text`."""

    text: str
    task: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[JsonObject] | None = None


class GeneratedImage(Struct, omit_defaults=True):
    b64_json: str | None = None
    url: str | None = None


class ImagesResponse(Struct):
    created: int
    data: list[GeneratedImage]


# The engine builds the responses below, so these classes only document their main fields.


class UsageInfo(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[JsonObject] = []


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    finish_reason: str


class ChatResponse(Struct):
    """With `stream`, the response is server-sent events, whose choices have a `delta` in place of `message`."""

    id: str
    model: str
    choices: list[ChatChoice]
    usage: UsageInfo


class CompletionChoice(Struct):
    index: int
    text: str
    finish_reason: str


class CompletionResponse(Struct):
    id: str
    model: str
    choices: list[CompletionChoice]
    usage: UsageInfo


class InfillResponse(Struct):
    content: str


class ResponsesUsage(Struct):
    input_tokens: int
    output_tokens: int


class ResponsesResponse(Struct):
    id: str
    model: str
    status: str
    output: list[JsonObject]
    usage: ResponsesUsage


class Embedding(Struct):
    index: int
    embedding: list[float] | str


class EmbeddingsResponse(Struct):
    model: str
    data: list[Embedding]
    usage: UsageInfo


class RerankResult(Struct):
    index: int
    relevance_score: float


class RerankResponse(Struct):
    results: list[RerankResult]
