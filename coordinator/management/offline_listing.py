"""Lists a models directory without a cluster, and stores the listing in the data directory."""

from pathlib import Path

import trio

from coordinator.management import disk_usage, stored_state
from coordinator.management.estimates import EstimateInputs, estimate_fit
from coordinator.management.model_entries import CatalogSnapshot
from coordinator.management.responses import ModelListing
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.hub import download_cache
from coordinator.models.model import Model
from coordinator.settings import CoordinatorSettings


async def scan_models(catalog: Catalog, directory: Path, settings: CoordinatorSettings) -> ModelListing:
    """List the models defined in `directory`, omitting those passed to `serve` from elsewhere."""
    signatures = await trio.to_thread.run_sync(
        stored_state.collect_signatures, (directory, download_cache.get_root()), abandon_on_cancel=True
    )
    await catalog.refresh()
    snapshot = CatalogSnapshot.from_catalog(catalog)

    def build_listing() -> ModelListing:
        entries = snapshot.build_entries()
        local_entries = [entry for entry in entries if Path(entry.defined_by or directory).is_relative_to(directory)]
        for entry in local_entries:
            if isinstance(model := snapshot.models.get(entry.name), Model):
                entry.fit = estimate_fit(EstimateInputs.from_model(model, settings), None)
        listing = ModelListing(
            local_entries, str(directory), unused_bytes=disk_usage.count_unused_bytes(local_entries, directory)
        )
        names = {entry.name for entry in local_entries}
        # An external model hides any file in `directory` that it references, so that listing is not stored.
        if not any(
            file in signatures and Path(file).is_relative_to(directory)
            for other in entries
            if other.name not in names
            for file in other.files
        ):
            stored_state.save_listing(settings.data_dir, listing, signatures)
        return listing

    return await trio.to_thread.run_sync(build_listing, abandon_on_cancel=True)
