"""Completes the OpenAPI document behind /docs with the schemas, the responses and working examples."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from coordinator.api.admin import key_routes
from coordinator.api.admin import protocol as admin
from coordinator.api.anthropic import protocol as anthropic
from coordinator.api.http.openapi import SCHEMA_REF_PREFIX, describe_content
from coordinator.api.http.request_schemas import JsonObject
from coordinator.api.ollama import protocol as ollama
from coordinator.api.openai import protocol as openai
from coordinator.errors import ErrorResponse
from coordinator.management import responses as management
from coordinator.management.cluster_responses import ClusterStatus
from coordinator.management.request_responses import RequestList
from coordinator.models.model import AnyModel, Model


class RouteDoc(NamedTuple):
    """The documentation of a route: its response schema, and an example of its request body."""

    response_type: type | None
    example: JsonObject | None = None
    model_kind: str | None = None
    """The kind of model that the example needs."""


_QUESTION = "Why is the sky blue?"
_CHAT = {"messages": [{"role": "user", "content": _QUESTION}]}
_TOKEN_LIMIT = {"max_tokens": 64}
_OLLAMA_OPTIONS = {"stream": False, "options": {"num_predict": 64}}
_REPO = {"source": "HuggingFaceTB/SmolLM2-360M-Instruct-GGUF"}
_KEY = {"name": "guest"}
ROUTE_DOCS = {
    "/v1/chat/completions": RouteDoc(openai.ChatResponse, _CHAT | _TOKEN_LIMIT, "text"),
    "/v1/completions": RouteDoc(
        openai.CompletionResponse, {"prompt": "The sky is blue because"} | _TOKEN_LIMIT, "text"
    ),
    "/infill": RouteDoc(
        openai.InfillResponse, {"input_prefix": "def add(a, b):", "input_suffix": "\n"} | _TOKEN_LIMIT, "text"
    ),
    "/v1/responses": RouteDoc(openai.ResponsesResponse, {"input": _QUESTION, "max_output_tokens": 64}, "text"),
    "/v1/messages": RouteDoc(anthropic.MessagesResponse, _CHAT | _TOKEN_LIMIT, "text"),
    "/v1/messages/count_tokens": RouteDoc(anthropic.TokenCountResponse, _CHAT, "text"),
    "/v1/embeddings": RouteDoc(openai.EmbeddingsResponse, {"input": _QUESTION}, "embedding"),
    "/v1/rerank": RouteDoc(openai.RerankResponse, {"query": _QUESTION, "documents": ["Air scatters light."]}, "rerank"),
    "/v1/models": RouteDoc(openai.ModelList),
    "/v1/models/{model}": RouteDoc(openai.ListedModel),
    "/api/chat": RouteDoc(ollama.OllamaChatResponse, _CHAT | _OLLAMA_OPTIONS, "text"),
    "/api/generate": RouteDoc(ollama.OllamaGenerateResponse, {"prompt": _QUESTION} | _OLLAMA_OPTIONS, "text"),
    "/api/embed": RouteDoc(ollama.OllamaEmbedResponse, {"input": _QUESTION}, "embedding"),
    "/api/embeddings": RouteDoc(ollama.OllamaEmbeddingsResponse, {"prompt": _QUESTION}, "embedding"),
    "/api/show": RouteDoc(ollama.OllamaShowResponse, {}, "text"),
    "/api/tags": RouteDoc(ollama.OllamaTagsResponse),
    "/api/ps": RouteDoc(ollama.OllamaPsResponse),
    "/api/version": RouteDoc(ollama.OllamaVersionResponse),
    "/v1/audio/speech": RouteDoc(None, {"input": _QUESTION}, "speech"),
    "/v1/audio/transcriptions": RouteDoc(openai.TranscriptionResponse, {}, "transcription"),
    "/v1/images/generations": RouteDoc(openai.ImagesResponse, {"prompt": "A lighthouse at dusk"}, "image"),
    "/healthz": RouteDoc(admin.HealthResponse),
    "/readyz": RouteDoc(admin.HealthResponse),
    "/api/cluster": RouteDoc(ClusterStatus),
    "/api/requests": RouteDoc(RequestList),
    "/api/join": RouteDoc(admin.JoinResponse),
    "/api/p2p": RouteDoc(admin.P2pNodeList),
    "/api/models": RouteDoc(management.ModelListing),
    "/api/models/{model}": RouteDoc(management.ModelEntry),
    "/api/models/load": RouteDoc(admin.ModelStateResponse, {}, "text"),
    "/api/models/unload": RouteDoc(admin.ModelStateResponse, {}, "text"),
    "/backend/shutdown": RouteDoc(admin.ModelStateResponse, {}, "text"),
    "/api/deployments/{id}/gains": RouteDoc(management.UpgradeOptions),
    "/api/admin/models/remove": RouteDoc(management.RemovalResult, {"unused": True, "dry_run": True}),
    "/api/admin/repo": RouteDoc(management.RepoSummary, _REPO),
    "/api/admin/downloads": RouteDoc(admin.DownloadList),
    "POST /api/admin/downloads": RouteDoc(management.DownloadStatus, _REPO),
    "/api/admin/downloads/{id}": RouteDoc(management.DownloadStatus),
    "/api/admin/downloads/{id}/cancel": RouteDoc(management.DownloadStatus),
    "/api/admin/downloads/{id}/remove": RouteDoc(management.RemovalResult),
    "/api/admin/keys": RouteDoc(key_routes.KeyList),
    "POST /api/admin/keys": RouteDoc(key_routes.NewKey, _KEY),
    "/api/admin/keys/revoke": RouteDoc(key_routes.KeyReference, _KEY),
    "/api/admin/token": RouteDoc(admin.TokenResponse),
    "POST /api/admin/token": RouteDoc(admin.TokenChangeResponse),
    "/api/admin/nodes/forget": RouteDoc(admin.NodeReference),
    "/api/admin/nodes/logs": RouteDoc(admin.NodeLogResponse),
}


def _find_route_doc(method: str, path: str) -> RouteDoc:
    return ROUTE_DOCS.get(f"{method.upper()} {path}") or ROUTE_DOCS.get(path) or RouteDoc(None)


def _build_schemas() -> JsonObject:
    """Return the schemas of all requests and responses, by class name."""
    values = [value for module in (openai, anthropic, ollama, admin, key_routes) for value in vars(module).values()]
    models = [value for value in values if isinstance(value, type) and issubclass(value, BaseModel)]
    _, requests = models_json_schema(
        [(model, "validation") for model in models if model is not BaseModel],
        ref_template=SCHEMA_REF_PREFIX + "{model}",
    )
    response_types = [ErrorResponse, *(route.response_type for route in ROUTE_DOCS.values() if route.response_type)]
    _, responses = msgspec.json.schema_components(response_types, ref_template=SCHEMA_REF_PREFIX + "{name}")
    return {**requests["$defs"], **responses}


def add_schemas(document: JsonObject, *, needs_key: bool) -> None:
    """Add the schemas, the security scheme and each operation's responses to FastAPI's `document`."""
    document["info"]["description"] = "If the API needs a key, choose Authorize. The examples then name your models."
    scheme = {"type": "http", "scheme": "bearer", "description": "An API key or the admin key."}
    document["components"] = {"schemas": _build_schemas(), "securitySchemes": {"key": scheme}}
    document["security"] = [{"key": []}] if needs_key else [{}, {"key": []}]
    error = {"description": "An error, which names its cause.", **describe_content(ErrorResponse)}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            status, response_type = next(iter(operation["responses"])), _find_route_doc(method, path).response_type
            result = {"description": "The result.", **(describe_content(response_type) if response_type else {})}
            operation["responses"] = {status: result, "default": error}


def _get_example_kind(model: AnyModel) -> str:
    return "rerank" if isinstance(model, Model) and model.is_embedding and model.is_reranker else model.kind


def add_examples(document: JsonObject, models: Mapping[str, AnyModel]) -> JsonObject:
    """Return a copy of `document` with examples. Each names the first suitable model, so that it works unedited."""
    model_names = {_get_example_kind(model): name for name, model in reversed(list(models.items()))}
    paths = copy.deepcopy(document["paths"])
    for path, methods in paths.items():
        _, example, kind = _find_route_doc("post", path)
        if example is not None:
            model_field = {"model": model_names[kind]} if kind and kind in model_names else {}
            for content in methods["post"]["requestBody"]["content"].values():
                content["example"] = model_field | example
        if path.endswith("/{model}") and models:
            methods["get"]["parameters"][0]["example"] = next(iter(models))
    return document | {"paths": paths}
