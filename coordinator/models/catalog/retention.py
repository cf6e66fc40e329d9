"""Retention of catalog models while their storage is offline. All functions block."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from coordinator.models.catalog.scan import CatalogScan, ModelSource
from coordinator.models.catalog.storage_status import FileLocation, StorageOutage
from coordinator.models.model import AnyModel, MediaModel


def _list_paths(model: AnyModel, origin: ModelSource) -> list[Path]:
    paths: list[object] = [origin]
    if isinstance(model, MediaModel):
        paths += [path for _, path in model.files]
    else:
        paths += [*model.metadata.parts, *(model.draft.parts if model.draft else ()), model.mmproj]
        paths += [adapter.path for adapter in model.adapters]
    return [path for path in paths if isinstance(path, Path)]


@dataclass
class OfflineModelRetainer:
    """Restores offline models from the previous scan into each new scan. Not thread-safe."""

    models_directory: Path
    _models: dict[str, tuple[AnyModel, ModelSource]] = field(default_factory=dict)
    _locations: dict[Path, FileLocation | None] = field(default_factory=dict)
    _outage_start_times: dict[str, float] = field(default_factory=dict)

    def scan_models(
        self, create_scan: Callable[[], CatalogScan], removed_names: Collection[str]
    ) -> tuple[CatalogScan, dict[str, str]]:
        """Return a scan that includes the offline models, and the outage reason of each offline model.

        `removed_names` are known to have been deleted.
        """
        for name in removed_names:
            self._models.pop(name, None)
        scan = create_scan()
        outages = self._find_outages(scan)
        if None in outages.values():  # the storage may have come back between the scan and that check
            scan = create_scan()
            outages = self._find_outages(scan)
        now, reasons = time.monotonic(), {}
        self._outage_start_times = {
            name: self._outage_start_times.get(name, now) for name, candidate in outages.items() if candidate
        }
        for name, outage in outages.items():
            if outage and now - self._outage_start_times[name] < outage.timeout_seconds:
                scan.models[name], scan.origins[name] = self._models[name]
                scan.problems.pop(name, None)
                reasons[name] = outage.reason
        self._models = {name: (model, scan.origins[name]) for name, model in scan.models.items()}
        paths = {path for entry in self._models.values() for path in _list_paths(*entry)}
        self._locations = {path: FileLocation.from_path(path, self._locations.get(path)) for path in paths}
        return scan, reasons

    def _find_outages(self, scan: CatalogScan) -> dict[str, StorageOutage | None]:
        """For each model that `scan` lacks or has changed, return the outage that explains it, if one does."""
        outages: dict[str, StorageOutage | None] = {}
        for name, (model, origin) in self._models.items():
            if scan.models.get(name) != model:
                locations = filter(None, map(self._locations.get, _list_paths(model, origin)))
                states = [location.check_availability(self.models_directory) for location in locations]
                causes = [state for state in states if isinstance(state, StorageOutage)]
                is_edited = False in states or name in scan.disabled
                outages[name] = (
                    None if is_edited else min(causes, key=lambda outage: outage.timeout_seconds, default=None)
                )
        return outages
