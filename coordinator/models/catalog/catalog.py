"""The catalog of servable models: those given on the command line and those in the models directory."""

import functools
import logging
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import trio

from coordinator.models.catalog.digest_cache import DigestCache
from coordinator.models.catalog.downloads import BackgroundDownloader
from coordinator.models.catalog.file_readers import load_entries
from coordinator.models.catalog.model_factory import ModelFactory, download_model
from coordinator.models.catalog.retention import OfflineModelRetainer
from coordinator.models.catalog.scan import CatalogScan
from coordinator.models.hub import download_cache
from coordinator.models.model import AnyModel, Model
from coordinator.models.source import HubSource, parse_source
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)

_SCAN_INTERVAL_SECONDS = 2
_LOAD_OUTAGE_TIMEOUT_SECONDS = 300


class Catalog:
    def __init__(
        self,
        startup_sources: Sequence[str],
        models_directory: Path,
        digests_directory: Path | None = None,
        *,
        speculation: bool = True,
    ) -> None:
        """Download and validate `startup_sources`. Blocking; raises ClusterError if one is not usable.

        Chunk digests are persisted in `digests_directory`, if given. If `speculation` is False, a repo's draft is not
        downloaded, and adding or removing a draft file changes no model.
        """
        self._digest_cache = DigestCache(digests_directory)
        self._models_directory = models_directory
        self._speculation = speculation
        self._downloads = BackgroundDownloader(lambda: self.get_cluster_memory(), with_drafts=speculation)
        self._missing_sources: set[HubSource] = set()
        self._startup_sources = [self._parse_source(text) for text in startup_sources]
        sources = dict.fromkeys(self._startup_sources)
        self.startup_names = [
            entry.name for source in sources for entry in load_entries(source) if entry.config or entry.problem
        ]
        if len(set(self.startup_names)) < len(self.startup_names):
            raise ClusterError(
                f"Two models have the same name: {', '.join(self.startup_names)}. Rename one in a YAML file."
            )
        factory = ModelFactory(functools.partial(download_model, with_draft=speculation), self._digest_cache)
        for source in sources:
            factory.create_models(source)
        self.models: dict[str, AnyModel] = {}
        self.problems: dict[str, str] = {}
        """The error message of each model that cannot be served, keyed by model name."""
        self.disabled: set[str] = set()
        """The names that a YAML file disables. They appear in neither `models` nor `problems`."""
        self.origins: dict[str, Path | HubSource] = {}
        """The source that defines each model, problem and disabled name. One YAML file may define several."""
        self.offline: dict[str, str] = {}
        """The outage reason of each model whose files are unreachable. Its existing deployments keep serving."""
        self._retention = OfflineModelRetainer(models_directory)
        self._retention_lock = threading.Lock()  # a cancelled refresh leaves its thread running
        self.on_change: Callable[[], None] = lambda: None
        self.get_cluster_memory: Callable[[], int | None] = lambda: None
        """Returns the total usable memory of the live nodes, in bytes. A larger download logs a warning."""
        self._scan_lock = trio.Lock()

    def _parse_source(self, text: str) -> Path | HubSource:
        path = self._models_directory / text
        return path if path.is_file() and not Path(text).exists() else parse_source(text, Path())

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._digest_cache.run, self.refresh)
            while True:
                self._downloads.reconcile_tasks(self._missing_sources, nursery)
                await trio.sleep(_SCAN_INTERVAL_SECONDS)
                await self.refresh()

    async def is_intact(self, model: AnyModel) -> bool:
        """Return False if a file that the model's engine memory-maps has been overwritten in place."""

        def check_files() -> bool:
            if isinstance(model, Model):  # a request needs this next; read it off the event loop
                _ = model.metadata.vocabulary
            return not model.is_overwritten()

        return await trio.to_thread.run_sync(check_files, abandon_on_cancel=True)

    async def refresh(self, removed_names: Collection[str] = ()) -> None:
        """Scan the files again. `removed_names` have just been deleted, so no outage can explain their absence."""
        async with self._scan_lock:
            result = await trio.to_thread.run_sync(self._scan_models, removed_names, abandon_on_cancel=True)
            scan, offline, self._missing_sources = result
            overwritten = await trio.to_thread.run_sync(self._digest_cache.evict_overwritten, abandon_on_cancel=True)
        models, problems, self.disabled, self.origins = scan.models, scan.problems, scan.disabled, scan.origins
        for name in problems.keys() - self.problems.keys():
            log.warning("%s is not available: %s", name, problems[name])
        for reason in set(offline.values()) - set(self.offline.values()):
            log.warning("%s. Its loaded models keep serving, and the others cannot load until it is back.", reason)
        if restored_names := sorted((self.offline.keys() - offline.keys()) & models.keys()):
            log.info("The files of %s are back.", ", ".join(restored_names))
        changed = overwritten or models != self.models or offline != self.offline
        self.models, self.problems, self.offline = models, problems, offline
        if changed:
            self.on_change()

    async def wait_for_storage(self, file_keys: Collection[str]) -> bool:
        """Wait while any file in `file_keys` is offline. Return True if one was, and it returned before the timeout."""

        def is_offline() -> bool:
            return any(
                key in file_keys for name in self.offline for keys in self.models[name].file_keys for key in keys
            )

        await self.refresh()
        if not is_offline():
            return False
        with trio.move_on_after(_LOAD_OUTAGE_TIMEOUT_SECONDS):
            while is_offline():
                await trio.sleep(_SCAN_INTERVAL_SECONDS / 4)
        return not is_offline()

    def _scan_models(self, removed_names: Collection[str]) -> tuple[CatalogScan, dict[str, str], set[HubSource]]:
        """Return a new scan, the outage reason of each offline model, and the sources that are not yet downloaded."""
        missing: set[HubSource] = set()

        def locate_source(source: HubSource) -> Path:
            if path := download_cache.find_download(source):
                return path
            missing.add(source)
            raise ClusterError(self._downloads.get_status(source))

        def create_scan() -> CatalogScan:
            missing.clear()
            return CatalogScan(
                self._startup_sources,
                self._models_directory,
                ModelFactory(locate_source, self._digest_cache),
                speculation=self._speculation,
            )

        with self._retention_lock:
            scan, offline = self._retention.scan_models(create_scan, removed_names)
        # A cache on offline storage looks empty, and must not be downloaded again into the bare mount point.
        paths = (path for name in offline for files in scan.models[name].file_groups for path in files[0].paths)
        is_cache_offline = any(path.is_relative_to(download_cache.get_root()) for path in paths)
        return scan, offline, missing & self._missing_sources if is_cache_offline else missing
