"""The routes that list, load, download and remove models."""

import functools
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from coordinator.api.admin.cluster_status import build_cluster_status
from coordinator.api.admin.protocol import DownloadList, LoadRequest, ModelStateResponse, RemovalRequest, SourceRequest
from coordinator.api.http.auth import ADMIN_PREFIX
from coordinator.api.http.long_response import make_long_response
from coordinator.api.http.openapi import describe_body
from coordinator.api.http.redaction import redact_model_entries
from coordinator.api.http.request_body import read_json_body
from coordinator.api.http.streaming_response import make_json_response
from coordinator.api.model_names import find_model
from coordinator.errors import make_invalid_error
from coordinator.management.manager import ModelManager
from coordinator.management.responses import ModelEntry
from coordinator.models.model import AnyModel


def create_model_admin_router(manager: ModelManager) -> APIRouter:
    router = APIRouter(tags=["Models"])
    get_cluster_status = functools.partial(build_cluster_status, manager.scheduler)

    async def change_state(
        request: Request,
        operation: Callable[[AnyModel], Awaitable[None]],
        pending_state: str,
        final_state: str,
        check_permission: Callable[[AnyModel], None] = lambda _: None,
    ) -> Response:
        body = await read_json_body(request, LoadRequest)
        model = await find_model(manager.scheduler, body.model)
        check_permission(model)
        if not body.wait:
            await manager.start_background_job(operation, model)
            return make_json_response(ModelStateResponse(model.name, pending_state), 202)

        async def run_operation() -> ModelStateResponse:
            await operation(model)
            return ModelStateResponse(model.name, final_state)

        return make_long_response(request, run_operation)

    @router.post("/api/models/load", name="load", summary="Load a model", openapi_extra=describe_body(LoadRequest))
    async def load_model(request: Request) -> Response:
        load = functools.partial(manager.scheduler.load_model, owner=request.state.caller.owner)
        return await change_state(request, load, "loading", "ready")

    @router.post(
        "/api/models/unload",
        name="unload",
        summary="Unload a model once it is idle",
        openapi_extra=describe_body(LoadRequest),
    )
    @router.post(
        "/backend/shutdown",
        name="unload",
        summary="Unload a model once it is idle, under LocalAI's name",
        openapi_extra=describe_body(LoadRequest),
    )
    async def unload_model(request: Request) -> Response:
        check = functools.partial(manager.scheduler.check_unload_permission, caller=request.state.caller)
        return await change_state(request, manager.scheduler.unload_model, "draining", "unloaded", check)

    @router.get(
        "/api/models",
        name="models",
        summary="The models, with their sizes, where they are loaded and how they would fit",
    )
    async def list_models(request: Request, model: str | None = None) -> Response:
        listing = await manager.list_models(get_cluster_status, model, is_admin=request.state.caller.is_admin)
        if request.state.caller.is_restricted:
            redact_model_entries(listing.models)
        return make_json_response(listing)

    @router.get("/api/models/{model:path}", name="model", summary="One model, with its fit from llama.cpp's dry run")
    async def get_model(request: Request, model: str) -> Response:
        async def describe_model() -> ModelEntry:
            entry = await manager.describe_model(model, get_cluster_status, is_admin=request.state.caller.is_admin)
            if request.state.caller.is_restricted:
                redact_model_entries([entry])
            return entry

        return make_long_response(request, describe_model)

    @router.get("/api/deployments/{id}/gains", name="gains", summary="What wired links, or another machine, would gain")
    async def get_gains(request: Request, id: str) -> Response:
        return make_long_response(request, lambda: manager.estimate_upgrades(id))

    @router.post(
        f"{ADMIN_PREFIX}/models/remove",
        name="remove",
        summary="Unload and delete models",
        openapi_extra=describe_body(RemovalRequest),
    )
    async def remove_models(request: Request) -> Response:
        body = await read_json_body(request, RemovalRequest)
        if not body.models and not body.unused:
            raise make_invalid_error("Give `models`, or set `unused`.", "models")
        return make_long_response(
            request, lambda: manager.remove_models(body.models, unused=body.unused, dry_run=body.dry_run)
        )

    @router.post(
        f"{ADMIN_PREFIX}/repo",
        name="repo",
        summary="A repo's quantisations, and their fit",
        openapi_extra=describe_body(SourceRequest),
    )
    async def inspect_repo(request: Request) -> Response:
        body = await read_json_body(request, SourceRequest)
        return make_long_response(request, lambda: manager.describe_repo(body.source, body.hf_token))

    @router.post(
        f"{ADMIN_PREFIX}/downloads",
        summary="Start a download",
        openapi_extra=describe_body(SourceRequest),
        status_code=202,
    )
    async def start_download(request: Request) -> Response:
        body = await read_json_body(request, SourceRequest)
        return make_json_response(await manager.pulls.start_download(body.source, body.hf_token), 202)

    @router.get(
        f"{ADMIN_PREFIX}/downloads",
        name="downloads",
        summary="The downloads that are running, and the last that have ended",
    )
    async def list_downloads() -> Response:
        return make_json_response(DownloadList(await manager.pulls.list_downloads()))

    @router.get(f"{ADMIN_PREFIX}/downloads/{{id}}", name="download", summary="A download's progress")
    async def get_download(id: str) -> Response:
        return make_json_response(await manager.pulls.describe_download(id))

    @router.post(f"{ADMIN_PREFIX}/downloads/{{id}}/cancel", summary="Stop a download, and keep what has arrived")
    async def cancel_download(id: str) -> Response:
        return make_json_response(await manager.pulls.cancel_download(id))

    @router.post(f"{ADMIN_PREFIX}/downloads/{{id}}/remove", summary="Stop a download, and delete what has arrived")
    async def remove_download(id: str) -> Response:
        return make_json_response(await manager.remove_download(id))

    return router
