"""The /v1/models routes, which list the models with their context lengths and capabilities."""

from typing import NamedTuple

from fastapi import APIRouter, Response

from coordinator.api.http.streaming_response import make_json_response
from coordinator.api.model_names import find_model
from coordinator.api.openai.protocol import ListedModel, ModelList
from coordinator.models.catalog.capabilities import get_capabilities
from coordinator.models.model import AnyModel, Model
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving.context_length import get_context_upper_bound


class ModelFeatures(NamedTuple):
    context_length: int | None
    """The loaded context size, or else the size that a load gets if memory allows. None for speech and image models."""
    capabilities: list[str]


def get_model_features(scheduler: Scheduler, model: AnyModel) -> ModelFeatures:
    if not isinstance(model, Model):
        return ModelFeatures(None, get_capabilities(model))
    deployments = [
        deployment
        for state, deployment in scheduler.list_deployments()
        if state.model == model.engine_key and not state.ended
    ]
    contexts = [deployment.plan.context_config.context_size for deployment in deployments]
    has_tools = next(
        (deployment.capabilities.get("supports_tools") for deployment in deployments if deployment.is_loaded), None
    )
    context = min(contexts, default=get_context_upper_bound(model, scheduler.settings))
    return ModelFeatures(context, get_capabilities(model, has_tools))


def create_model_list_router(scheduler: Scheduler) -> APIRouter:
    router = APIRouter(tags=["Language models"])

    def build_entry(name: str, model: AnyModel) -> ListedModel:
        context_length, capabilities = get_model_features(scheduler, model)
        return ListedModel(id=name, created=model.created, context_length=context_length, capabilities=capabilities)

    @router.get("/v1/models", summary="List the models, with their context lengths and capabilities", name="models")
    @router.get("/models", include_in_schema=False)
    async def list_models() -> Response:
        return make_json_response(ModelList(data=[build_entry(*item) for item in scheduler.models.items()]))

    @router.get("/v1/models/{model:path}", summary="Describe a model", name="model")
    async def get_model(model: str) -> Response:
        resolved_model = await find_model(scheduler, model)
        return make_json_response(build_entry(model or resolved_model.name, resolved_model))

    return router
