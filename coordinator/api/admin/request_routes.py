"""The route that lists running and recent requests."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from coordinator.api.http.openapi import describe_query
from coordinator.api.http.request_body import validate_body
from coordinator.api.http.streaming_response import make_json_response
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving.request_log import MAX_RECENT_REQUESTS, RequestLog


class RequestListQuery(BaseModel):
    limit: Annotated[int, Field(ge=0, le=MAX_RECENT_REQUESTS, description="How many of the recent requests.")] = 20


def create_request_router(scheduler: Scheduler, request_log: RequestLog) -> APIRouter:
    router = APIRouter(tags=["Cluster"])

    @router.get(
        "/api/requests",
        summary="Running and recent requests. An API key gets only its own",
        openapi_extra=describe_query(RequestListQuery),
    )
    async def list_requests(request: Request) -> Response:
        query = validate_body(dict(request.query_params), RequestListQuery, strict=False)
        requests = await request_log.list_requests(request.state.caller, query.limit)
        queued_names = {entry.model for entry in requests.running if entry.phase == "queued"}
        loading_names = set(filter(scheduler.is_loading, queued_names))
        for entry in requests.running:
            if entry.phase == "queued" and entry.model in loading_names:
                entry.phase = "loading"
        return make_json_response(requests)

    return router
