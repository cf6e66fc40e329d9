"""The routes of Ollama's API."""

import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from coordinator.api.http.openapi import describe_body
from coordinator.api.http.request_body import read_json_body
from coordinator.api.http.request_schemas import ModelRequest
from coordinator.api.http.streaming_response import Emit, StreamFormat, StreamingResponse, make_json_response
from coordinator.api.inference import InferenceHandler, build_unused_header
from coordinator.api.model_names import find_model
from coordinator.api.ollama import model_info, protocol, request_adapter
from coordinator.api.ollama.response_adapter import GenerationRewriter, encode_line
from coordinator.api.openai.model_routes import get_model_features
from coordinator.errors import ApiError, make_invalid_error
from coordinator.models.model import Model
from coordinator.serving.engine_request import CHAT, Body, EngineRequest, RequestAdapter

_OLLAMA_VERSION = "0.13.5"
"""The reported Ollama version, which apps use for feature detection."""
_ROUTES: dict[str, tuple[type[ModelRequest], RequestAdapter, str]] = {
    "/api/chat": (protocol.OllamaChatRequest, request_adapter.translate_chat, "Chat"),
    "/api/generate": (protocol.OllamaGenerateRequest, request_adapter.translate_generate, "Answer one prompt"),
    "/api/embed": (protocol.OllamaEmbedRequest, request_adapter.translate_embed, "Embed texts"),
    "/api/embeddings": (
        protocol.OllamaEmbeddingsRequest,
        request_adapter.translate_legacy_embed,
        "Embed one text, in the older form",
    ),
}
RouteHandler = Callable[[Request], Awaitable[Response]]


class _OllamaError(ApiError):
    def __init__(self, error: ApiError) -> None:
        super().__init__(error.status, error.code, str(error), error.param)

    def build_body(self) -> Body:
        return {"error": str(self)}


def _convert_errors(handler: RouteHandler) -> RouteHandler:
    @functools.wraps(handler)
    async def wrapped_handler(request: Request) -> Response:
        try:
            return await handler(request)
        except ApiError as error:
            raise _OllamaError(error) from None

    return wrapped_handler


def create_ollama_router(inference: InferenceHandler) -> APIRouter:
    router, scheduler = APIRouter(tags=["Ollama's API"]), inference.scheduler
    versions = protocol.OllamaVersionResponse(_OLLAMA_VERSION, version("localai-cluster"))

    find = functools.partial(find_model, scheduler)

    async def load_or_unload(engine_request: EngineRequest) -> Response:
        model, caller = engine_request.model, engine_request.caller
        if engine_request.keep_alive == 0:
            await scheduler.unload_when_idle(model, caller)
        else:
            async with scheduler.router.acquire_deployment(model.name, caller.owner):
                scheduler.set_keep_alive(model, engine_request.keep_alive, caller)
        if isinstance(engine_request.rewriter, GenerationRewriter):
            final_fields = {"done": True, "done_reason": "unload" if engine_request.keep_alive == 0 else "load"}
            content = encode_line(engine_request.rewriter.make_chunk() | final_fields)
            return Response(content, media_type="application/json")
        return make_json_response(engine_request.rewriter and engine_request.rewriter.rewrite_response({}))

    def add_route(route: str, schema: type[ModelRequest], translate: RequestAdapter, summary: str) -> None:
        @router.post(route, summary=summary, operation_id=f"ollama_{route[5:]}", openapi_extra=describe_body(schema))
        @_convert_errors
        async def handle_request(request: Request) -> Response:
            engine_request = await inference.parse_request(request, CHAT, schema, translate, find)
            context_length = get_model_features(scheduler, engine_request.model).context_length
            if engine_request.requested_context > (context_length or 0):
                engine_request.ignored_fields.add("options.num_ctx")

            async def produce_output(emit: Emit) -> Response | bytes | None:
                try:
                    if engine_request.path == request_adapter.LOAD_ONLY:
                        return await load_or_unload(engine_request)
                    return await inference.generate_response(engine_request, emit)
                except ApiError as error:
                    raise _OllamaError(error) from None

            headers, rewriter = build_unused_header(engine_request), engine_request.rewriter
            if engine_request.path and engine_request.body.get("stream") and isinstance(rewriter, GenerationRewriter):
                ndjson = StreamFormat(b"application/x-ndjson", encode_line(rewriter.make_chunk()))
                return StreamingResponse(produce_output, lambda error: encode_line(error.build_body()), headers, ndjson)
            return StreamingResponse(produce_output, None, headers)

    for route, (schema, translate, summary) in _ROUTES.items():
        add_route(route, schema, translate, summary)

    @router.post(
        "/api/show", summary="Describe a model", name="show", openapi_extra=describe_body(protocol.OllamaShowRequest)
    )
    @_convert_errors
    async def show_model(request: Request) -> Response:
        body = await read_json_body(request, protocol.OllamaShowRequest)
        model = await find(body.model or body.name)
        if not isinstance(model, Model):
            raise make_invalid_error(f"{model.name} is a model for {model.kind}, not a language model.", "model")
        return make_json_response(await model_info.describe_model(scheduler, model))

    @router.get("/api/tags", summary="List the language models", name="tags")
    async def list_models() -> Response:
        return make_json_response(model_info.list_models(scheduler))

    @router.get("/api/ps", summary="List the language models that are loaded", name="ps")
    async def list_loaded_models() -> Response:
        return make_json_response(model_info.list_loaded_models(scheduler))

    @router.get("/api/version", summary="The version of Ollama's API, and this program's", name="api_version")
    @router.head("/", include_in_schema=False)  # the liveness check of Ollama's clients
    async def get_version() -> Response:
        return make_json_response(versions)

    @_convert_errors
    async def reject_management(request: Request) -> Response:
        advice = "Use `localai-coordinator pull` and `rm`, or the dashboard."
        raise ApiError(404, "no_such_route", f"There is no {request.url.path} here. {advice}")

    for verb in ("pull", "push", "create", "copy", "delete"):
        router.add_api_route(f"/api/{verb}", reject_management, methods=["POST", "DELETE"], include_in_schema=False)
    return router
