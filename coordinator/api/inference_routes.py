"""Registers a language model route of OpenAI's or Anthropic's API, which handle requests in the same way."""

import functools
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from coordinator.api.http.openapi import describe_body
from coordinator.api.http.request_schemas import ModelRequest
from coordinator.api.http.streaming_response import StreamingResponse
from coordinator.api.inference import InferenceHandler, build_unused_header
from coordinator.api.model_names import find_model
from coordinator.errors import ApiError
from coordinator.models.model import AnyModel
from coordinator.serving.engine_request import RequestAdapter

_CLAUDE_ADVICE = (
    "Claude Code asks for Anthropic's models unless ANTHROPIC_MODEL and the ANTHROPIC_DEFAULT_*_MODEL variables name "
    "one of these."
)


def add_inference_route(
    router: APIRouter,
    inference: InferenceHandler,
    route: str,
    schema: type[ModelRequest],
    translate: RequestAdapter,
    summary: str,
    encode_error: Callable[[ApiError], bytes],
    engine_path: str | None = None,
) -> None:
    """Add `route` to `router`, both with and without the /v1 prefix, as in LocalAI.

    `encode_error` encodes an error as an event of a streamed response. `engine_path` defaults to `route`.
    """

    async def find_language_model(name: str | None) -> AnyModel:
        try:
            return await find_model(inference.scheduler, name)
        except ApiError as error:
            if error.status == 404 and str(name).startswith("claude-"):
                raise ApiError(404, error.code, f"{error} {_CLAUDE_ADVICE}", error.param) from None
            raise

    async def handle_request(request: Request) -> Response:
        path = engine_path or route
        engine_request = await inference.parse_request(request, path, schema, translate, find_language_model)
        produce = functools.partial(inference.generate_response, engine_request)
        is_stream = engine_request.body.get("stream")
        return StreamingResponse(produce, encode_error if is_stream else None, build_unused_header(engine_request))

    unprefixed = route.removeprefix("/v1")
    operation_id = unprefixed[1:].replace("/", "_")
    router.post(route, summary=summary, operation_id=operation_id, openapi_extra=describe_body(schema))(handle_request)
    router.post(unprefixed if unprefixed != route else f"/v1{route}", include_in_schema=False)(handle_request)
