"""Builds the ASGI application from the routers, the dashboard and the middleware."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse
from starlette.routing import Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.api import reference
from coordinator.api.admin.cluster_routes import create_cluster_router
from coordinator.api.admin.key_routes import create_key_router
from coordinator.api.admin.model_routes import create_model_admin_router
from coordinator.api.admin.node_routes import create_node_router
from coordinator.api.admin.request_routes import create_request_router
from coordinator.api.anthropic.routes import create_anthropic_router
from coordinator.api.http.auth import AuthMiddleware, make_error_response
from coordinator.api.http.redaction import redact_error
from coordinator.api.http.streaming_response import make_json_response
from coordinator.api.inference import InferenceHandler
from coordinator.api.ollama.routes import create_ollama_router
from coordinator.api.openai.media_routes import create_media_router
from coordinator.api.openai.model_routes import create_model_list_router
from coordinator.api.openai.routes import create_openai_router
from coordinator.errors import ApiError
from coordinator.events import EventLogHandler
from coordinator.key_store import KeyStore
from coordinator.management.manager import ModelManager
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving.metrics import Metrics
from coordinator.serving.snapshot_keys import SnapshotKeyring

_DASHBOARD_DIRECTORY = Path(__file__).parent.parent / "dashboard"
_CONTENT_SECURITY_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


class _DashboardFiles(StaticFiles):
    """Static files that a browser must revalidate, so that it never mixes two versions after an upgrade."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


async def _get_dashboard() -> Response:
    headers = {"content-security-policy": _CONTENT_SECURITY_POLICY, "cache-control": "no-cache"}
    return FileResponse(_DASHBOARD_DIRECTORY / "index.html", headers=headers)


async def _get_api_reference() -> Response:
    return FileResponse(_DASHBOARD_DIRECTORY / "reference" / "index.html", headers={"cache-control": "no-cache"})


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = make_error_response(ApiError(error.status_code, "no_such_route", f"{error.detail}. See /docs."))
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, ApiError):
        error = ApiError(500, "internal_error", "The coordinator has a fault. Its log has the details.")
    return make_error_response(redact_error(error, request.scope))


def create_app(
    scheduler: Scheduler,
    metrics: Metrics,
    events: EventLogHandler,
    keys: KeyStore,
    manager: ModelManager,
    keyring: SnapshotKeyring,
) -> ASGIApp:
    app_info: dict[str, Any] = {"title": "localai-cluster", "version": version("localai-cluster")}
    app = FastAPIOffline(**app_info, docs_url=None, redoc_url=None, static_url="/static/docs")
    app.mount("/static", _DashboardFiles(directory=_DASHBOARD_DIRECTORY))
    app.get("/", include_in_schema=False)(_get_dashboard)
    app.get("/docs", include_in_schema=False)(_get_api_reference)
    inference = InferenceHandler(scheduler, metrics, keyring)
    app.include_router(create_openai_router(inference))
    app.include_router(create_anthropic_router(inference))
    app.include_router(create_model_list_router(scheduler))
    app.include_router(create_ollama_router(inference))
    app.include_router(create_media_router(scheduler, metrics))
    app.include_router(create_cluster_router(scheduler, metrics, events))
    app.include_router(create_model_admin_router(manager))
    app.include_router(create_node_router(scheduler.cluster, scheduler.settings))
    app.include_router(create_key_router(keys))
    app.include_router(create_request_router(scheduler, metrics.requests))
    for error_type in (ApiError, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)

    document = app.openapi()
    reference.add_schemas(document, needs_key=keys.requires_key)

    async def get_openapi_document(request: Request) -> Response:
        return make_json_response(reference.add_examples(document, scheduler.models if request.state.trusted else {}))

    # This takes precedence over FastAPI's route, whose document is static.
    app.router.routes.insert(0, Route("/openapi.json", get_openapi_document))

    settings = scheduler.settings
    origins = [origin.lower().rstrip("/") for origin in settings.cors_allow_origins] or ["*"] if settings.cors else []
    auth_app = AuthMiddleware(app, keys, origins)
    cors_app = CORSMiddleware(auth_app, origins or ["*"], allow_methods=["*"], allow_headers=["*"])

    async def select_app(scope: Scope, receive: Receive, send: Send) -> None:
        # Browser-based apps, such as editors, need CORS headers to send a key. The first key may be added at any time.
        await (cors_app if origins or keys.requires_key else auth_app)(scope, receive, send)

    return select_app
