"""The routes of Anthropic's Messages API."""

from fastapi import APIRouter

from coordinator.api.anthropic.adapter import translate_messages
from coordinator.api.anthropic.protocol import MessagesRequest
from coordinator.api.inference import InferenceHandler
from coordinator.api.inference_routes import add_inference_route
from coordinator.errors import ApiError
from coordinator.serving import sse
from coordinator.serving.engine_request import COUNT_TOKENS, MESSAGES


def _encode_error(error: ApiError) -> bytes:
    """Encode `error` as an event named `error`, on which Anthropic's clients raise."""
    return sse.ServerSentEvent(b"error", error.build_body()).encode()


def create_anthropic_router(inference: InferenceHandler) -> APIRouter:
    router = APIRouter(tags=["Language models"])
    for route, summary in ((MESSAGES, "Chat, in Anthropic's form"), (COUNT_TOKENS, "Count a prompt's tokens")):
        add_inference_route(router, inference, route, MessagesRequest, translate_messages, summary, _encode_error)
    return router
