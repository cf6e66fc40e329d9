"""The routes for health checks, the cluster status and the metrics."""

from fastapi import APIRouter, Request, Response

from coordinator.api.admin.cluster_status import build_cluster_status, get_not_ready_reason
from coordinator.api.admin.protocol import HealthResponse
from coordinator.api.http.redaction import redact_cluster_status
from coordinator.api.http.streaming_response import make_json_response
from coordinator.errors import ApiError
from coordinator.events import EventLogHandler
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving.metrics import Metrics


def create_cluster_router(scheduler: Scheduler, metrics: Metrics, events: EventLogHandler) -> APIRouter:
    router = APIRouter(tags=["Cluster"])

    @router.get("/healthz", name="healthz", summary="200 while the process serves")
    async def get_health() -> Response:
        return make_json_response(HealthResponse("ok"))

    @router.get("/readyz", name="readyz", summary="200 once the models named on the command line can answer")
    async def get_readiness(request: Request) -> Response:
        if scheduler.is_closing:
            raise ModelProblem("closing").to_api_error("", {})
        for name in scheduler.catalog.startup_names:
            if reason := get_not_ready_reason(scheduler, name):
                raise ApiError(503, "not_ready", reason if request.state.trusted else "A model is not ready.")
        return make_json_response(HealthResponse("ready"))

    @router.get("/api/cluster", name="cluster", summary="Nodes, links, deployments and recent events")
    async def get_cluster_status(request: Request) -> Response:
        status, rate = build_cluster_status(scheduler), metrics.history.latest_decode_rate
        status.events, status.history = list(events.recent_events), list(metrics.history.samples)
        status.latest_tokens_per_second, status.queue = rate and round(rate, 1), scheduler.count_queued_requests()
        return make_json_response(redact_cluster_status(status) if request.state.caller.is_restricted else status)

    @router.get("/metrics", name="prometheus", summary="For Prometheus")
    async def get_metrics() -> Response:
        return Response(metrics.prometheus.render_exposition(scheduler), media_type="text/plain; version=0.0.4")

    return router
