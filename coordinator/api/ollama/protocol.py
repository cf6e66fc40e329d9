"""Request and response schemas of Ollama's API."""

import datetime
from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Struct
from pydantic import Field

from coordinator.api.http.request_schemas import Items, JsonObject, ModelRequest, Open


class OllamaOptions(Open):
    num_ctx: int | None = None
    num_predict: Annotated[int, Field(ge=-2, lt=2**31)] | None = None


class OllamaRequest(ModelRequest):
    options: OllamaOptions | None = None
    keep_alive: float | str | None = Field(None, description="Seconds, or a duration such as 5m.")


class OllamaGeneration(OllamaRequest):
    stream: bool | None = Field(None, description="It is true if it is left out.")
    format: Literal["", "json"] | JsonObject | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None


class OllamaMessage(TypedDict):
    role: str
    content: NotRequired[str | None]
    images: NotRequired[Items[str] | None]


class OllamaChatRequest(OllamaGeneration):
    messages: Items[OllamaMessage] | None = None
    tools: Items[JsonObject] | None = None


class OllamaGenerateRequest(OllamaGeneration):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: Items[str] | None = None
    raw: bool | None = None


class OllamaEmbeddingsRequest(OllamaRequest):
    prompt: str
    truncate: bool | None = Field(None, description="It is true if it is left out.")
    dimensions: Annotated[int, Field(ge=0)] | None = None


class OllamaEmbedRequest(OllamaRequest):
    input: str | Annotated[Items[str], Field(max_length=2048)] | None = None
    truncate: bool | None = Field(None, description="It is true if it is left out.")
    dimensions: Annotated[int, Field(ge=0)] | None = None


class OllamaShowRequest(ModelRequest):
    name: str | None = Field(None, description="An older word for `model`.")


class OllamaModelDetails(Struct):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(Struct):
    name: str
    model: str
    digest: str
    details: OllamaModelDetails
    size: int


class OllamaStoredModel(OllamaModel):
    modified_at: datetime.datetime
    capabilities: list[str]


class OllamaLoadedModel(OllamaModel):
    size_vram: int
    expires_at: datetime.datetime
    context_length: int


class OllamaTagsResponse(Struct):
    models: list[OllamaStoredModel]


class OllamaPsResponse(Struct):
    models: list[OllamaLoadedModel]


class OllamaShowResponse(Struct):
    modelfile: str
    parameters: str
    template: str
    system: str
    details: OllamaModelDetails
    model_info: JsonObject
    capabilities: list[str]
    modified_at: datetime.datetime


class OllamaVersionResponse(Struct):
    version: str
    localai_cluster: str


# The responses below are the engine's, as `response_adapter.py` rewrites them. These classes document the main fields.


class OllamaChatResponse(Struct):
    """Unless `stream` is false, the response has one such object on each line."""

    model: str
    message: JsonObject
    done: bool


class OllamaGenerateResponse(Struct):
    """Unless `stream` is false, the response has one such object on each line."""

    model: str
    response: str
    done: bool


class OllamaEmbedResponse(Struct):
    embeddings: list[list[float]]


class OllamaEmbeddingsResponse(Struct):
    embedding: list[float]
