"""Maps model names to the scheduler loop's models, and keeps that mapping in step with the catalog."""

import logging
from collections.abc import Callable

import trio

from coordinator.deployments.deployment import Deployment
from coordinator.errors import ApiError
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.model import AnyModel
from coordinator.planner.plan import Plan
from coordinator.planning.model_planner import ModelPlanner
from coordinator.scheduling.interfaces import ModelRegistration
from coordinator.scheduling.loop import SchedulerLoop
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import ModelKey

log = logging.getLogger(__name__)

_ORPHAN_GRACE_SECONDS = 900

DeploymentFactory = Callable[[str, AnyModel, ModelPlanner, Plan, Callable[[], None]], Deployment]


class ModelRegistry:
    def __init__(
        self,
        loop: SchedulerLoop[Deployment],
        catalog: Catalog,
        create_planner: Callable[[AnyModel], ModelPlanner],
        create_deployment: DeploymentFactory,
    ) -> None:
        self.models: dict[str, AnyModel] = {}
        self._loop = loop
        self._catalog = catalog
        self._create_planner = create_planner
        self._create_deployment = create_deployment
        self._orphans: dict[ModelKey, tuple[str, float]] = {}
        """The models that no name refers to any longer, each with its last name and the deadline for unloading it."""
        self._catalog_changed = trio.Event()
        catalog.on_change = self._sync_with_catalog
        self._sync_with_catalog()
        for name in filter(self.models.__contains__, catalog.startup_names):
            loop.keep_loaded(self.ensure_registered(self.models[name]), load_now=True)

    async def check_changed_files(self) -> None:
        """After each catalog change, abort the deployments whose model files were overwritten."""
        while True:
            await self._catalog_changed.wait()
            self._catalog_changed = trio.Event()
            for deployment in list(self._loop.handles.values()):
                await deployment.check_files()

    async def poll_orphans(self) -> None:
        while True:
            await trio.sleep(1)
            if self._orphans:
                self._unload_orphans()

    async def resolve_model(self, name: str | None) -> AnyModel:
        """Return the model called `name`, or the only model if `name` is empty. Raise ApiError if there is none."""
        if self._loop.state.closing:
            raise ModelProblem("closing").to_api_error("", {})
        if not name and not self.models:  # the only model's file may just have been rewritten
            await self._catalog.refresh()
        if not name and len(self.models) == 1:
            (name,) = self.models
        if name not in self.models or not await self._catalog.is_intact(self.models[name]):
            await self._catalog.refresh()
        if name in self.models:
            return self.models[name]
        if name in self._catalog.problems:
            raise ApiError(503, "model_unavailable", self._catalog.problems[name], "model")
        if name in self._catalog.disabled:
            advice = f"Remove `disabled` from {self._catalog.origins[name]} to serve it."
            raise ApiError(404, "model_not_found", f"{name} is disabled. {advice}", "model")
        known = f"The models are: {', '.join(self.models)}." if self.models else "The models directory is empty."
        problem = f"There is no model {name[:200]!r}." if name else "The request names no `model`."
        raise ApiError(404, "model_not_found", f"{problem} {known}", "model")

    def ensure_registered(self, model: AnyModel) -> ModelKey:
        """Return the key of `model`, registering it on first use so that unused models cost the loop nothing."""
        key = model.engine_key
        if key not in self._loop.registrations:
            self._register_model(model, self._create_planner(model))
        elif self._loop.state.models[key].retired and model.name in self.models:  # an edit was reverted
            self._loop.unload_model(key)
        return key

    def _register_model(self, model: AnyModel, model_planner: ModelPlanner) -> None:
        def create_deployment(id: str, plan: Plan) -> Deployment:
            return self._create_deployment(id, model, model_planner, plan, self._loop.wake_up)

        registration = ModelRegistration(model.name, model_planner, create_deployment, model.kind == "text")
        self._loop.register_model(model.engine_key, registration)

    def _sync_with_catalog(self) -> None:
        loop, previous_models, self.models = self._loop, self.models, dict(self._catalog.models)
        in_use = {model.engine_key: model for model in self.models.values()}
        for name, model in previous_models.items():
            key, updated = model.engine_key, self.models.get(name)
            if key not in loop.registrations or updated == model:
                continue
            state, registration = loop.state.models[key], loop.registrations[key]
            if updated and updated.engine_key != key:
                log.info("%s has changed on disk.", name)
                model_planner = loop.registrations[self.ensure_registered(updated)].model_planner
                model_planner.previous_nodes = registration.model_planner.previous_nodes
                if state.is_persistent:
                    loop.keep_loaded(updated.engine_key, load_now=state.load_requested)
            if key not in in_use:
                self._orphans[key] = name, trio.current_time() + _ORPHAN_GRACE_SECONDS
            elif registration.name == name:
                # Loaded deployments are kept, and later loads use a name and a path that still exist.
                model_planner = self._create_planner(in_use[key])
                model_planner.previous_nodes = registration.model_planner.previous_nodes
                self._register_model(in_use[key], model_planner)
        online = {model.engine_key for name, model in self.models.items() if name not in self._catalog.offline}
        reasons = {self.models[name].engine_key: reason for name, reason in self._catalog.offline.items()}
        loop.set_offline({key: reason for key, reason in reasons.items() if key not in online})
        self._unload_orphans()
        pinned = {model.engine_key: model for model in self.models.values() if model.config.pinned}
        for key in [*map(self.ensure_registered, pinned.values()), *loop.registrations]:
            loop.set_pinned(key, pinned=key in pinned)
        self._catalog_changed.set()

    def _unload_orphans(self) -> None:
        """Unload the models that no name refers to. An invalid YAML file gets a grace period, as loads are slow."""
        state, in_use = self._loop.state, {model.engine_key for model in self.models.values()}
        for key, (name, deadline) in list(self._orphans.items()):
            if key not in in_use and key in state.models:
                is_loaded = any(deployment.phase == "ready" for deployment in state.get_deployments(state.models[key]))
                if is_loaded and name in self._catalog.problems and trio.current_time() < deadline:
                    continue
                self._loop.unload_model(key, retire=True)
            del self._orphans[key]
