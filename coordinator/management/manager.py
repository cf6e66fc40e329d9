"""Manages the models of a running coordinator."""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import trio

from coordinator.errors import ApiError
from coordinator.management import disk_usage, load_progress, offline_listing, stored_state
from coordinator.management.cluster_responses import ClusterStatus
from coordinator.management.environment import hash_download_variables
from coordinator.management.errors import build_not_found_error
from coordinator.management.estimates import EstimateInputs, build_fit, estimate_fit, quantize_resources
from coordinator.management.model_entries import CatalogSnapshot
from coordinator.management.pulls import PullManager
from coordinator.management.removal import ModelRemover
from coordinator.management.responses import (
    FitEstimate,
    ModelEntry,
    ModelListing,
    RemovalResult,
    RepoSummary,
    UpgradeEstimate,
    UpgradeOptions,
)
from coordinator.models.model import AnyModel, Model
from coordinator.models.source import parse_source
from coordinator.planner import hypothetical_clusters
from coordinator.planner.inputs import ClusterResources
from coordinator.planning.media_planner import MediaPlanner
from coordinator.planning.model_planner import ModelPlanner
from coordinator.scheduling.scheduler import Scheduler
from worker.common.errors import ClusterError
from worker.common.units import format_size

log = logging.getLogger(__name__)

_CATALOG_POLL_SECONDS = 2
_MAX_CACHED_ESTIMATES = 4096
_run_in_thread = functools.partial(trio.to_thread.run_sync, abandon_on_cancel=True)


class ModelManager:
    def __init__(self, scheduler: Scheduler, create_planner: Callable[[AnyModel], ModelPlanner]) -> None:
        self.scheduler = scheduler
        self._catalog, self._settings = scheduler.catalog, scheduler.settings
        self._models_directory = self._settings.models_directory
        self._create_planner = create_planner
        self.pulls = PullManager(self._catalog, self._models_directory, self._settings.data_dir)
        self._estimates: dict[EstimateInputs, FitEstimate] = {}
        self._estimates_key: object = None
        self._dry_run_lock = trio.Lock()  # each dry run is a process, so clients must not start many at once
        self._job_sender, self._job_receiver = trio.open_memory_channel[Callable[[], Awaitable[None]]](0)
        self._removal_lock = trio.Lock()
        self._download_variables = hash_download_variables()
        stored_state.save_models_directory(self._settings)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.pulls.run)
            nursery.start_soon(load_progress.report_loads, self.scheduler)
            nursery.start_soon(self._run_jobs, nursery)
            saved_state: object = None
            while True:
                if saved_state != (state := (self._catalog.models, self._catalog.origins)):
                    saved_state = state
                    with contextlib.suppress(OSError, ValueError):  # the next `list` then scans the directory itself
                        await offline_listing.scan_models(self._catalog, self._models_directory, self._settings)
                await trio.sleep(_CATALOG_POLL_SECONDS)

    async def start_background_job(self, operation: Callable[[AnyModel], Awaitable[None]], model: AnyModel) -> None:
        """Run a load or unload without waiting for it. A failure is reported in the model's `problem` field."""

        async def run_job() -> None:
            with contextlib.suppress(ApiError):
                await operation(model)

        await self._job_sender.send(run_job)

    async def _run_jobs(self, nursery: trio.Nursery) -> None:
        async for job in self._job_receiver:
            nursery.start_soon(job)

    def _get_resources(self, model: AnyModel | None = None) -> ClusterResources:
        """Return the resources available after unloading `model` and every model that is not pinned."""
        pinned = {other.engine_key for other in self.scheduler.models.values() if other.config.pinned}
        pinned -= {model.engine_key} if model else set()
        retained = {
            state.id: state.plan.memory for state, _ in self.scheduler.list_deployments() if state.model in pinned
        }
        cluster = self.scheduler.cluster
        return cluster.get_resources(retained, excluded_ids=cluster.get_reserved_deployments() - retained.keys())

    async def _build_entries(self, name_filter: str | None = None) -> list[ModelEntry]:
        return await _run_in_thread(CatalogSnapshot.from_catalog(self._catalog).build_entries, name_filter)

    async def list_models(
        self, get_status: Callable[[], ClusterStatus], name_filter: str | None, *, is_admin: bool
    ) -> ModelListing:
        """List the models without waiting for a dry run, a node or the hub. `get_status` returns /api/cluster."""
        entries = await self._build_entries(name_filter)
        await self._add_fit_estimates(entries)
        listing = ModelListing(entries)
        if is_admin:
            listing.folder, listing.downloads = str(self._models_directory), self.pulls.running
            listing.download_variables = self._download_variables
            if name_filter is None and not listing.downloads:
                listing.unused_bytes = await _run_in_thread(
                    disk_usage.count_unused_bytes, entries, self._models_directory
                )
        cluster = get_status()
        states = {model.name: model for model in cluster.models}
        loading = {
            s.id: load_progress.get_load_progress(s, d)
            for s, d in self.scheduler.list_deployments()
            if s.phase == "loading"
        }
        for entry in entries:
            if state := states.get(entry.name):
                entry.state, entry.problem = state.state, state.problem
            entry.deployments = [deployment for deployment in cluster.deployments if entry.name in deployment.models]
            if entry.state == "loading" and entry.deployments:
                entry.progress = round(max(loading.get(deployment.id, 0) for deployment in entry.deployments), 3)
            if not is_admin:
                entry.defined_by, entry.files = None, []
        return listing

    async def _add_fit_estimates(self, entries: Sequence[ModelEntry]) -> None:
        resources, models = quantize_resources(self._get_resources()), self.scheduler.models
        cache_key = (self.scheduler.cluster.epoch, resources.nodes, resources.pools)
        if cache_key != self._estimates_key or len(self._estimates) > _MAX_CACHED_ESTIMATES:
            self._estimates_key, self._estimates = cache_key, {}
        cached, inputs_by_name = self._estimates, {}
        for entry in entries:
            if (model := models.get(entry.name)) is None:
                continue
            if not isinstance(model, Model):
                entry.fit = await self._predict_fit(model, MediaPlanner(model))
            elif model.config.pinned:
                entry.fit = estimate_fit(EstimateInputs.from_model(model, self._settings), self._get_resources(model))
            else:
                inputs_by_name[entry.name] = EstimateInputs.from_model(model, self._settings)
        if missing := set(inputs_by_name.values()) - cached.keys():
            cached |= await _run_in_thread(lambda: {inputs: estimate_fit(inputs, resources) for inputs in missing})
        for entry in entries:
            entry.fit = cached[inputs_by_name[entry.name]] if entry.name in inputs_by_name else entry.fit

    async def describe_model(self, name: str, get_status: Callable[[], ClusterStatus], *, is_admin: bool) -> ModelEntry:
        """Return one model's entry, with a fit from llama.cpp's dry runs and the full search, as for a load."""
        if name not in self._catalog.models:
            await self._catalog.refresh()
        if not (entries := (await self.list_models(get_status, name, is_admin=is_admin)).models):
            raise build_not_found_error(name, self._catalog.models)
        if isinstance(model := self.scheduler.models.get(name), Model):
            async with self._dry_run_lock:
                fit = await self._predict_fit(model, self._create_planner(model))
            fit.needs_bytes, entries[0].fit = entries[0].fit.needs_bytes if entries[0].fit else None, fit
        return entries[0]

    async def _predict_fit(self, model: AnyModel, planner: ModelPlanner) -> FitEstimate:
        try:
            await planner.profile_model()
            resources = self._get_resources(model)
            # If there is no candidate, `create_plan` raises an error with the required and available sizes.
            candidate = await planner.find_candidate(resources) or await planner.create_plan(resources)
        except ClusterError as error:
            return FitEstimate(False, basis="dry_run", reason=str(error))
        return build_fit(candidate, resources, model.kind == "text")

    async def estimate_upgrades(self, id: str) -> UpgradeOptions:
        """Predict the gain for deployment `id` from gigabit links, and from a clone of its fastest node."""
        deployment = next((active for _, active in self.scheduler.list_deployments() if active.id == id), None)
        if deployment is None:
            raise ApiError(404, "no_such_deployment", "No model is loaded under that ID. /api/cluster lists them.")
        planner, resources = deployment.model_planner, self._get_resources(deployment.model)

        async def estimate_upgrade(
            upgraded: ClusterResources, cloned_name: str | None = None
        ) -> UpgradeEstimate | None:
            if baseline is None or (candidate := await planner.find_candidate(upgraded)) is None:
                return None
            context_size = candidate.context_config.context_size
            context = context_size if context_size > baseline.context_config.context_size else None
            return UpgradeEstimate(round(baseline.decode_seconds / candidate.decode_seconds, 2), context, cloned_name)

        async with self._dry_run_lock:
            baseline = await planner.find_candidate(resources)
            upgrades = UpgradeOptions(await estimate_upgrade(hypothetical_clusters.with_gigabit_links(resources)))
            nodes = [resources.nodes[node] for node in deployment.nodes if node in resources.nodes]
            if nodes and not (planner.has_fixed_shares or deployment.model.config.nodes):
                fastest = max(nodes, key=lambda node: (node.fastest_device.bytes_per_second, node.available_bytes))
                enlarged = hypothetical_clusters.with_cloned_node(resources, fastest.id)
                upgrades.another = await estimate_upgrade(enlarged, fastest.name)
        return upgrades

    async def describe_repo(self, text: str, hub_token: str | None) -> RepoSummary:
        def build_summary(resources: ClusterResources) -> RepoSummary:
            from coordinator.management.repos import describe_repo  # too slow to import in the event loop

            return describe_repo(text, self._settings, resources, hub_token)

        return await _run_in_thread(build_summary, self._get_resources())

    async def remove_download(self, id: str) -> RemovalResult:
        """Cancel download `id`, delete its files unless a model uses them, and stop listing it."""
        await self.pulls.cancel_download(id)
        paths = [Path(file.path) for file in (await self.pulls.describe_download(id)).files]
        async with self._removal_lock:
            await self._catalog.refresh()
            entries, data_dir = await self._build_entries(), self._settings.data_dir
            result = await trio.to_thread.run_sync(
                lambda: ModelRemover([], entries, self._models_directory, data_dir, cached_files=paths).delete_files()
            )
        await self.pulls.forget_downloads([id])
        return result

    async def remove_models(self, targets: Sequence[str], *, unused: bool, dry_run: bool) -> RemovalResult:
        """Delete `targets`. Unload each model first, unless a remaining model shares its deployment."""

        async def create_remover() -> ModelRemover:
            await self._catalog.refresh()
            entries = await self._build_entries()
            return await _run_in_thread(
                functools.partial(
                    ModelRemover, targets, entries, self._models_directory, self._settings.data_dir, unused=unused
                )
            )

        remover = await create_remover()  # validate first: a rejected removal must not cancel a download
        if dry_run:
            return await _run_in_thread(remover.preview_removal)
        sources = {str(parse_source(target, self._models_directory)) for target in targets}
        for download in self.pulls.running:
            if download.source in sources:
                await self.pulls.cancel_download(download.id)
        await _run_in_thread(remover.check_no_download)
        models = self.scheduler.models
        retained_keys = {model.engine_key for name, model in models.items() if name not in remover.names}
        for name in remover.names:
            if name in models and models[name].engine_key not in retained_keys:
                await self.scheduler.unload_model(models[name])
        async with self._removal_lock:
            remover = await create_remover()  # an unload may take hours, during which the files can change
            try:
                result = await trio.to_thread.run_sync(remover.delete_files)
            finally:
                await self._catalog.refresh(removed_names=remover.names)
        await self.pulls.forget_deleted_downloads(result.deleted)
        log.info(
            "Removed %s, which freed %s.", ", ".join(result.models) or "downloads", format_size(result.freed_bytes)
        )
        return result
