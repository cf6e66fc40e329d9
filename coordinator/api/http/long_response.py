"""Responses for long-running operations, which may take hours."""

from collections.abc import Awaitable, Callable

import msgspec
from fastapi import Request, Response

from coordinator.api.http.streaming_response import Emit, StreamingResponse, make_json_response
from coordinator.errors import ApiError
from coordinator.serving import sse
from worker.common.errors import ClusterError


def make_long_response(request: Request, operation: Callable[[], Awaitable[object]]) -> Response:
    """Return a response that runs `operation`, and cancels it if the client disconnects.

    A client that accepts `text/event-stream` gets keep-alives, and then the result or the error as one event. It can
    then distinguish a slow operation from an unresponsive coordinator, and no proxy closes the connection as idle.
    """
    as_event = "text/event-stream" in request.headers.get("accept", "")

    async def produce_response(emit: Emit) -> Response | None:
        try:
            result = await operation()
        except ApiError:
            raise
        except ClusterError as error:
            raise ApiError(400, "invalid_value", str(error)) from None
        if not as_event:
            return make_json_response(result)
        emit(sse.ServerSentEvent(b"", msgspec.to_builtins(result)).encode())
        return None

    return StreamingResponse(produce_response, _encode_error if as_event else None)


def _encode_error(error: ApiError) -> bytes:
    return sse.ServerSentEvent(b"error", error.build_body()).encode()
