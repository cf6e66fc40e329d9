"""Model operations for the commands, either through a running coordinator or directly on the models directory."""

import contextlib
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from coordinator.cli.client import CoordinatorClient, NoCoordinatorError
from coordinator.management import stored_state
from coordinator.management.environment import hash_download_variables
from coordinator.management.responses import DownloadStatus, ModelEntry, ModelListing, RemovalResult, RepoSummary
from coordinator.settings import CoordinatorSettings
from p2p.sanitization import strip_control_characters
from worker.common.errors import ClusterError

_POLL_SECONDS = 0.2


class RemoteModelAccess:
    """Model operations run by the coordinator, whose own models directory, cache and proxy apply."""

    def __init__(self, client: CoordinatorClient) -> None:
        self.client = client

    def _decode_response[T](self, response: Any, response_type: type[T]) -> T:
        try:
            return msgspec.convert(response, response_type)
        except msgspec.ValidationError:
            raise self.client.build_wrong_server_error() from None

    def _build_source_body(self, text: str) -> dict[str, str | None]:
        """Build the request body for source `text`. This command's HF_TOKEN is sent only to a local coordinator."""
        return {"source": text, "hf_token": (self.client.is_local and os.environ.get("HF_TOKEN", "").strip()) or None}

    def list_models(self, model_name: str | None = None) -> ModelListing:
        query = "" if model_name is None else f"?model={quote(model_name, safe='')}"
        return self._decode_response(self.client.get(f"/api/models{query}"), ModelListing)

    def get_model(self, name: str) -> ModelEntry:
        return self._decode_response(self.client.wait_for_result(f"/api/models/{quote(name, safe='')}"), ModelEntry)

    def get_repo(self, text: str) -> RepoSummary:
        return self._decode_response(
            self.client.wait_for_result("/api/admin/repo", self._build_source_body(text)), RepoSummary
        )

    def remove_models(self, targets: list[str], *, unused: bool, dry_run: bool) -> RemovalResult:
        body = {"models": targets, "unused": unused, "dry_run": dry_run}
        return self._decode_response(self.client.wait_for_result("/api/admin/models/remove", body), RemovalResult)

    def start_pull(self, text: str) -> DownloadStatus:
        from coordinator.models.source import parse_source

        source = str(parse_source(text, Path()))  # parsing makes a relative path absolute
        return self._decode_response(
            self.client.post("/api/admin/downloads", self._build_source_body(source)), DownloadStatus
        )

    def pull_model(self, text: str) -> list[str]:
        """Download source `text`, and return the names of its models.

        Ctrl-C cancels the download unless another client started it. Closing the terminal leaves it running.
        """
        download = self.start_pull(text)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            result = self._wait_for_download(download)
        except KeyboardInterrupt:
            if not download.joined:
                self.client.post(f"/api/admin/downloads/{download.id}/cancel", {})
                print("Cancelled. What has arrived is kept, and the next `pull` resumes.", file=sys.stderr)
            raise
        if result.state != "done":
            raise ClusterError(result.error or f"The download of {result.source} was cancelled.")
        return result.models

    def _wait_for_download(self, download: DownloadStatus) -> DownloadStatus:
        """Show the progress of `download`, and return its final state. The coordinator aborts a stalled download."""
        from worker.common.progress import show_progress

        stage, printed_count = "", 0
        with contextlib.ExitStack() as display:
            while True:
                download = self._decode_response(self.client.get(f"/api/admin/downloads/{download.id}"), DownloadStatus)
                for note in download.notes[printed_count:]:
                    print(strip_control_characters(note), file=sys.stderr)
                printed_count = len(download.notes)
                if download.state != "running":
                    return download
                if download.stage != stage:
                    display.close()
                    report = display.enter_context(show_progress(stage := download.stage))
                if stage:
                    report(download.progress)
                time.sleep(_POLL_SECONDS)


class LocalModelAccess:
    """Model operations run in this process. Each method imports its own dependencies, to keep the others fast."""

    def __init__(self, settings: CoordinatorSettings, directory: Path) -> None:
        self._settings = settings
        self.directory = directory

    def _scan_directory(self) -> ModelListing:
        import trio

        from coordinator.management.offline_listing import scan_models
        from coordinator.models.catalog.catalog import Catalog

        logging.disable(logging.WARNING)  # the listing already contains each problem
        try:
            return trio.run(scan_models, Catalog([], self.directory), self.directory, self._settings)
        finally:
            logging.disable(logging.NOTSET)

    def list_models(self, model_name: str | None = None) -> ModelListing:
        listing = stored_state.load_listing(self._settings.data_dir, self.directory) or self._scan_directory()
        return msgspec.structs.replace(
            listing, models=[entry for entry in listing.models if model_name in (None, entry.name)]
        )

    def get_model(self, name: str) -> ModelEntry:
        entries = {entry.name: entry for entry in self.list_models().models}
        if name not in entries:
            from coordinator.management.errors import build_not_found_error

            raise build_not_found_error(name, entries)
        return entries[name]

    def get_repo(self, text: str) -> RepoSummary:
        from coordinator.management.repos import describe_repo

        return describe_repo(text, self._settings, None, None)

    def remove_models(self, targets: list[str], *, unused: bool, dry_run: bool) -> RemovalResult:
        from coordinator.management.removal import ModelRemover

        remover = ModelRemover(
            targets, self._scan_directory().models, self.directory, self._settings.data_dir, unused=unused
        )
        if dry_run:
            return remover.preview_removal()
        removal = remover.delete_files()
        self._scan_directory()  # fast now that the headers are cached, and saves the next `list` a scan
        return removal

    def pull_model(self, text: str) -> list[str]:
        from coordinator.models.catalog.pull import pull_model

        return pull_model(text, self.directory)


def get_model_access(settings: CoordinatorSettings, *, downloads: bool = False) -> RemoteModelAccess | LocalModelAccess:
    """Return remote access if a coordinator is running, and local access otherwise.

    Access is also local if --models-path is not the coordinator's directory, or if the command `downloads` and has a
    proxy, mirror or cache setting that the coordinator lacks.
    """
    remote, models_path = RemoteModelAccess(CoordinatorClient.from_settings(settings)), settings.models_path
    try:
        listing = remote.list_models(model_name="")
    except NoCoordinatorError:
        if remote.client.is_foreign and models_path is None:  # the user did not mean the stored models directory
            raise
        return LocalModelAccess(settings, stored_state.get_models_directory(settings))
    except ClusterError:
        if models_path is None:
            raise
        return LocalModelAccess(settings, models_path)
    if models_path and (listing.folder is None or os.path.realpath(listing.folder) != os.path.realpath(models_path)):
        return LocalModelAccess(settings, models_path)
    differing_variables = sorted(
        name for name, _ in hash_download_variables().items() - listing.download_variables.items()
    )
    if downloads and differing_variables and listing.folder and remote.client.is_local:
        print(
            f"The coordinator has another {' and '.join(differing_variables)}, so this command works by itself.",
            file=sys.stderr,
        )
        return LocalModelAccess(settings, Path(listing.folder))
    return remote
