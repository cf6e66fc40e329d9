"""Resolves the name of a model in a request, in the same way on every route."""

from coordinator.models.model import AnyModel
from coordinator.scheduling.scheduler import Scheduler

_DEFAULT_TAG = ":latest"


async def find_model(scheduler: Scheduler, name: str | None) -> AnyModel:
    """Return the model called `name`, or raise ApiError.

    Apps add Ollama's default tag to a name that has none. It is ignored unless it is part of a name in the catalog.
    """
    if name and name != _DEFAULT_TAG and name not in scheduler.catalog.origins:
        name = name.removesuffix(_DEFAULT_TAG)
    return await scheduler.registry.resolve_model(name)
