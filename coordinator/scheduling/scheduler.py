"""Assembles the scheduler, and provides its status queries and its load, unload and shutdown commands."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import trio

from coordinator.callers import Caller
from coordinator.cluster.membership_store import MembershipStore
from coordinator.cluster.nodes import Cluster
from coordinator.deployments.deployment import Deployment
from coordinator.errors import ApiError
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.model import AnyModel
from coordinator.planning.model_planner import ModelPlanner
from coordinator.scheduling.lifecycle_rules import RELEASE_TIMEOUT_SECONDS
from coordinator.scheduling.loop import SchedulerLoop
from coordinator.scheduling.model_registry import DeploymentFactory, ModelRegistry
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.request_router import RequestRouter
from coordinator.scheduling.saving_rules import SAVE_TIMEOUT_SECONDS
from coordinator.scheduling.state import DeploymentState, ModelState, SchedulerConfig
from coordinator.settings import CoordinatorSettings

log = logging.getLogger(__name__)

_ERROR_FLUSH_SECONDS = 0.1


def _build_config(settings: CoordinatorSettings) -> SchedulerConfig:
    return SchedulerConfig(
        recovery_timeout=settings.recovery_timeout,
        max_replicas=settings.max_replicas,
        replica_idle_timeout=settings.replica_idle_timeout,
        max_models=1 if settings.single_active_backend else settings.max_active_backends,
        idle_timeout=settings.watchdog_idle_timeout if settings.watchdog_idle else math.inf,
        busy_timeout=settings.watchdog_busy_timeout if settings.watchdog_busy else math.inf,
    )


class Scheduler:
    def __init__(
        self,
        cluster: Cluster,
        catalog: Catalog,
        settings: CoordinatorSettings,
        create_planner: Callable[[AnyModel], ModelPlanner],
        create_deployment: DeploymentFactory,
    ) -> None:
        self.cluster = cluster
        self.catalog = catalog
        self.settings = settings
        self._membership_store = MembershipStore(settings.data_dir / "members.json", cluster)
        self._loop: SchedulerLoop[Deployment] = SchedulerLoop(
            cluster,
            _build_config(settings),
            lambda: [*self._membership_store.list_expected_nodes(), *cluster.list_returning_nodes()],
            cluster.node.suspend_detector.get_remaining_grace,
        )
        cluster.on_change = self._loop.wake_up
        self.registry = ModelRegistry(self._loop, catalog, create_planner, create_deployment)
        self.router = RequestRouter(self._loop, self.registry, cluster, settings.max_queue)

    @property
    def models(self) -> dict[str, AnyModel]:
        return self.registry.models

    @property
    def is_closing(self) -> bool:
        return self._loop.state.closing

    def get_model_state(self, name: str) -> tuple[ModelState, list[DeploymentState]]:
        key = self.models[name].engine_key
        model = self._loop.state.models.get(key) or ModelState(key)
        deployments = self._loop.state.get_deployments(model)
        if not deployments and (reason := self._loop.state.offline_reasons.get(key)):
            model = replace(model, problem=ModelProblem("offline", detail=reason))
        return model, deployments

    def is_loading(self, name: str) -> bool:
        """Return whether a request for the model `name` would wait for a load, and not only for a slot."""
        return name in self.models and all(state.loaded_at is None for state in self.get_model_state(name)[1])

    def count_queued_requests(self) -> int:
        return sum(len(model.queue) for model in self._loop.state.models.values())

    def list_deployments(self) -> list[tuple[DeploymentState, Deployment]]:
        return [(state, self._loop.handles[state.id]) for state in self._loop.state.deployments.values()]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._loop.run)
            nursery.start_soon(self._membership_store.run)
            nursery.start_soon(self.registry.poll_orphans)
            await self.registry.check_changed_files()

    async def load_model(self, model: AnyModel, owner: bytes) -> None:
        """Load `model`, and return once it is ready. It is then reloaded whenever it is lost with a node."""
        if model.name not in self.models or not any(
            deployment.phase == "ready" for deployment in self.get_model_state(model.name)[1]
        ):
            async with self.router.acquire_deployment(model.name, owner):
                pass
        self._loop.set_keep_alive(model.engine_key, None)
        self._loop.keep_loaded(self.registry.ensure_registered(self.models.get(model.name, model)), load_now=False)

    def check_unload_permission(self, model: AnyModel, caller: Caller) -> None:
        """Raise ApiError if `caller` has only an API key, and `model` is pinned or another key is using it."""
        if not caller.is_restricted:
            return
        if (state := self._loop.state.models.get(model.engine_key)) and state.pinned:
            raise ApiError(403, "admin_key_required", f"{model.name} is pinned, so unloading it needs the admin key.")
        if self.router.is_used_by_others(model.engine_key, caller.owner):
            message = f"Another key is using {model.name}, so unloading it needs the admin key."
            raise ApiError(403, "admin_key_required", message)

    async def unload_model(self, model: AnyModel) -> None:
        """Unload `model`, and return once its requests have ended and its memory is released."""
        state, unloading_ids = self._loop.state, self._loop.unload_model(self.registry.ensure_registered(model))
        while unloading_ids & state.deployments.keys():  # no timeout, because every request ends by itself
            await self._loop.idle_waiters.park()
        with trio.move_on_after(RELEASE_TIMEOUT_SECONDS):
            while unloading_ids & state.get_unreleased_ids():
                await self._loop.idle_waiters.park()

    def set_keep_alive(self, model: AnyModel, seconds: float | None, caller: Caller) -> None:
        """Set how long `model` stays loaded once it is idle. If `seconds` is None, the idle watchdog decides.

        An API key's `seconds` is ignored while another key is using the model, because it could cause an unload.
        """
        if (
            seconds is not None
            and caller.is_restricted
            and self.router.is_used_by_others(model.engine_key, caller.owner)
        ):
            return
        self._loop.set_keep_alive(model.engine_key, seconds)

    def record_context_use(self, model: AnyModel, token_count: int) -> None:
        """Record the prompt and output tokens of a request, so that no resize leaves its conversation too little."""
        self._loop.record_context_use(model.engine_key, token_count)

    def get_idle_timeout(self, deployment: DeploymentState) -> float:
        state = self._loop.state
        return math.inf if state.is_pinned(deployment) else deployment.get_idle_timeout(state.config)

    async def unload_when_idle(self, model: AnyModel, caller: Caller) -> None:
        """Unload `model` as soon as it is idle, unless it is pinned. Wait for its save, but not for its requests."""
        self.check_unload_permission(model, caller)
        self.set_keep_alive(model, 0, caller)
        self._loop.wake_up()
        await self._loop.idle_waiters.park()
        state = self._loop.state
        with trio.move_on_after(SAVE_TIMEOUT_SECONDS):
            while any(
                deployment.model == model.engine_key
                and deployment.needs_save
                and deployment.save_requested_at is not None
                for deployment in state.deployments.values()
            ):
                await self._loop.idle_waiters.park()

    async def drain_requests(self) -> None:
        """Stop admitting requests, wait up to the drain timeout for the running ones, and save the conversations."""
        self._loop.close()
        state = self._loop.state
        with trio.move_on_after(self.settings.drain_timeout):
            while not all(map(state.is_idle, state.deployments.values())):
                await self._loop.idle_waiters.park()
        await self.save_conversations()

    async def save_conversations(self) -> None:
        """Stop admitting requests, and save every deployment's conversations without waiting for running requests."""
        if any(deployment.has_unsaved_state for _, deployment in self.list_deployments()):
            log.info("Saving conversations. Press Ctrl-C to stop at once.")
        await self._loop.save_deployments()

    async def stop(self) -> None:
        """Fail all remaining requests, and allow a short time for the errors to reach their clients."""
        self._loop.close()
        for _, deployment in self.list_deployments():
            deployment.abort("shutting_down", "the coordinator is shutting down")
        await trio.sleep(_ERROR_FLUSH_SECONDS)
