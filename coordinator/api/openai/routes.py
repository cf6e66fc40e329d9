"""The language model routes of OpenAI's API, and llama.cpp's /infill and /v1/rerank."""

from fastapi import APIRouter

from coordinator.api.chat.adapter import translate_chat
from coordinator.api.http.request_schemas import ModelRequest
from coordinator.api.inference import InferenceHandler
from coordinator.api.inference_routes import add_inference_route
from coordinator.api.openai import protocol
from coordinator.api.openai.completions_adapter import translate_completion, translate_infill
from coordinator.api.openai.embeddings_adapter import translate_embeddings, translate_rerank
from coordinator.api.openai.responses_adapter import translate_responses
from coordinator.errors import ApiError
from coordinator.serving import sse
from coordinator.serving.engine_request import (
    CHAT,
    COMPLETION,
    EMBEDDINGS,
    NATIVE_COMPLETION,
    RERANK,
    RESPONSES,
    RequestAdapter,
)

_INFILL = "/infill"
_ROUTES: dict[str, tuple[type[ModelRequest], RequestAdapter, str]] = {
    CHAT: (protocol.ChatRequest, translate_chat, "Chat"),
    COMPLETION: (protocol.CompletionRequest, translate_completion, "Continue a text, or fill in its middle"),
    _INFILL: (protocol.InfillRequest, translate_infill, "Fill in the middle of a text, in llama.cpp's form"),
    RESPONSES: (protocol.ResponsesRequest, translate_responses, "Chat, in OpenAI's Responses form"),
    EMBEDDINGS: (protocol.EmbeddingsRequest, translate_embeddings, "Embed texts"),
    RERANK: (protocol.RerankRequest, translate_rerank, "Rank documents against a query"),
}


def _encode_error(error: ApiError) -> bytes:
    """Encode `error` as an event with an `error` field, on which OpenAI's clients raise."""
    return sse.ServerSentEvent(b"", error.build_body()).encode()


def _encode_responses_error(error: ApiError) -> bytes:
    """Encode `error` as an `error` event, and as a `response.failed` event, which is the only one that Codex reads."""
    details = {"code": error.code, "message": str(error)}
    failed = {"type": "response.failed", "response": {"object": "response", "status": "failed", "error": details}}
    error_event = sse.ServerSentEvent(b"error", error.build_body() | details | {"param": error.param})
    return error_event.encode() + sse.ServerSentEvent(b"response.failed", failed).encode()


def create_openai_router(inference: InferenceHandler) -> APIRouter:
    router = APIRouter(tags=["Language models"])
    for route, (schema, translate, summary) in _ROUTES.items():
        encode_error = _encode_responses_error if route == RESPONSES else _encode_error
        engine_path = NATIVE_COMPLETION if route == _INFILL else route
        add_inference_route(router, inference, route, schema, translate, summary, encode_error, engine_path)
    return router
