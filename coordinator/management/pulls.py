"""Runs the downloads requested of a coordinator. A download continues after its client disconnects."""

import contextlib
import contextvars
import logging
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import trio

from coordinator.errors import ApiError
from coordinator.management import download_store
from coordinator.management.disk_usage import resolve_path
from coordinator.management.responses import DownloadStatus
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.pull import pull_model
from coordinator.models.hub.download_cache import get_partial_path
from coordinator.models.hub.download_progress import DownloadContext
from coordinator.models.source import parse_source
from p2p.network_errors import describe_network_error
from worker.common.errors import ClusterError
from worker.common.progress import ProgressCallback

log = logging.getLogger(__name__)

_MAX_RUNNING = 8
_MAX_FINISHED = 50
_MAX_NOTES = 200
_STALL_TIMEOUT_SECONDS = 20
_INTERRUPTED_ERROR = "The coordinator stopped during the download. What has arrived is kept, and the next try resumes."
_current_download = contextvars.ContextVar[DownloadStatus | None]("download", default=None)


class _DownloadLogHandler(logging.Handler):
    """Copies the records logged in a download's thread to its `notes`, so that clients can display them."""

    def emit(self, record: logging.LogRecord) -> None:
        if (download := _current_download.get()) and len(download.notes) < _MAX_NOTES:
            download.notes.append("warning: " * (record.levelno > logging.INFO) + record.getMessage())


@dataclass
class _Download:
    status: DownloadStatus
    file_sizes: dict[str, int] = field(default_factory=dict)
    """The complete size of each file that the download creates in the cache, by path."""
    cancel_scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    last_progress_at: float = field(default_factory=time.monotonic)

    @classmethod
    def from_stored(cls, stored: download_store.StoredDownload) -> _Download:
        status = DownloadStatus(stored.id, stored.source, "cancelled")
        if stored.state != "cancelled":
            status.state, status.error = "failed", stored.error or _INTERRUPTED_ERROR
        return cls(status, stored.file_sizes)

    def to_stored(self) -> download_store.StoredDownload:
        status = self.status
        return download_store.StoredDownload(status.id, status.source, status.state, status.error, self.file_sizes)

    def get_status(self) -> DownloadStatus:
        """Return a copy of the status. Only a stage that counts bytes can stall: waiting for a lock does not."""
        status, idle_seconds = self.status, time.monotonic() - self.last_progress_at
        is_transferring = status.state == "running" and status.total_bytes is not None and status.progress < 1
        return msgspec.structs.replace(status, stalled=is_transferring and idle_seconds > _STALL_TIMEOUT_SECONDS)

    def read_status(self) -> DownloadStatus:
        """Return the status with the files that are on disk. Blocks."""
        return msgspec.structs.replace(self.get_status(), files=download_store.find_downloaded_files(self.file_sizes))

    @contextlib.contextmanager
    def track_stage(self, title: str) -> Iterator[ProgressCallback]:
        def report_progress(fraction: float) -> None:
            trio.from_thread.check_cancelled()
            if fraction != self.status.progress:
                self.status.progress, self.last_progress_at = fraction, time.monotonic()

        self.status.progress, self.status.total_bytes, self.status.stage = 0, None, title
        self.last_progress_at = time.monotonic()
        yield report_progress

    def set_total_bytes(self, size: int) -> None:
        self.status.total_bytes = size


class PullManager:
    def __init__(self, catalog: Catalog, directory: Path, data_dir: Path) -> None:
        self._catalog = catalog
        self._models_directory = directory
        self._data_dir = data_dir
        self._downloads = {
            stored.id: _Download.from_stored(stored) for stored in download_store.load_downloads(data_dir)
        }
        """The running and the most recently ended downloads, by ID, oldest first."""
        self._save_lock = trio.Lock()
        self._request_sender, self._request_receiver = trio.open_memory_channel[tuple[_Download, str | None]](
            _MAX_RUNNING
        )

    @property
    def running(self) -> list[DownloadStatus]:
        return [download.get_status() for download in self._filter_downloads("running")]

    def _filter_downloads(self, *states: str) -> list[_Download]:
        return [download for download in self._downloads.values() if download.status.state in states]

    async def run(self) -> None:
        handler, models_log = _DownloadLogHandler(), logging.getLogger("coordinator.models")
        models_log.addHandler(handler)
        try:
            async with trio.open_nursery() as nursery:
                async for download, token in self._request_receiver:
                    nursery.start_soon(self._run_download, download, token)
        finally:
            models_log.removeHandler(handler)

    async def start_download(self, text: str, hub_token: str | None) -> DownloadStatus:
        """Start or join the download of the source `text`. A relative path is resolved in the models directory.

        The new download replaces a failed or cancelled one of the same source, and takes over its files.
        """
        source = str(await trio.to_thread.run_sync(parse_source, text, self._models_directory, abandon_on_cancel=True))
        if existing := next((other for other in self.running if other.source == source), None):
            return msgspec.structs.replace(existing, joined=True)
        if len(self.running) >= _MAX_RUNNING:
            raise ApiError(429, "queue_full", f"{_MAX_RUNNING} downloads are running. Wait for one, or cancel one.")
        download = _Download(DownloadStatus(secrets.token_hex(8), source))
        for previous in self._filter_downloads("failed", "cancelled"):
            if previous.status.source == source:
                download.file_sizes |= self._downloads.pop(previous.status.id).file_sizes
        for ended in self._filter_downloads("done", "failed", "cancelled")[:-_MAX_FINISHED]:
            del self._downloads[ended.status.id]
        self._downloads[download.status.id] = download
        with trio.CancelScope(shield=True):  # `run` receives it immediately
            await self._request_sender.send((download, hub_token))
        return download.status

    def _get_download(self, id: str) -> _Download:
        if id not in self._downloads:
            advice = "It may have been deleted, or started again under another ID."
            raise ApiError(404, "download_not_found", f"There is no download {id[:40]!r}. {advice}")
        return self._downloads[id]

    async def describe_download(self, id: str) -> DownloadStatus:
        return await trio.to_thread.run_sync(self._get_download(id).read_status, abandon_on_cancel=True)

    async def list_downloads(self) -> list[DownloadStatus]:
        downloads = list(self._downloads.values())
        return await trio.to_thread.run_sync(
            lambda: [download.read_status() for download in downloads], abandon_on_cancel=True
        )

    async def cancel_download(self, id: str) -> DownloadStatus:
        """Cancel download `id`, keeping the received data so that a later download can resume."""
        download = self._get_download(id)
        if download.status.state == "running":
            download.status.state = "cancelled"
            download.cancel_scope.cancel()
            log.info("The download of %s is cancelled.", download.status.source)
            await self._save_downloads()
        return download.status

    async def forget_downloads(self, ids: Collection[str]) -> None:
        for id in ids:
            self._downloads.pop(id, None)
        await self._save_downloads()

    async def forget_deleted_downloads(self, deleted_paths: Collection[str]) -> None:
        """Forget each failed download that has a partial file in `deleted_paths`, and no other file left."""

        def is_deleted(download: _Download) -> bool:
            partials = (str(resolve_path(get_partial_path(Path(path)))) for path in download.file_sizes)
            return any(path in deleted_paths for path in partials) and not download.read_status().files

        failed = self._filter_downloads("failed")
        deleted = await trio.to_thread.run_sync(lambda: list(filter(is_deleted, failed)), abandon_on_cancel=True)
        await self.forget_downloads([download.status.id for download in deleted])

    async def _save_downloads(self) -> None:
        with trio.CancelScope(shield=True):  # a client that disconnects must not leave the file out of date
            async with self._save_lock:
                stored = [download.to_stored() for download in self._filter_downloads("running", "failed", "cancelled")]
                await trio.to_thread.run_sync(download_store.save_downloads, self._data_dir, stored)

    async def _run_download(self, download: _Download, hub_token: str | None) -> None:
        def record_files(file_sizes: Mapping[Path, int]) -> None:
            trio.from_thread.check_cancelled()
            # The dictionary is replaced, because other threads iterate over it.
            download.file_sizes = download.file_sizes | {str(path): size for path, size in file_sizes.items()}
            trio.from_thread.run(self._save_downloads)

        def pull_in_thread() -> list[str]:
            _current_download.set(status)
            return pull_model(status.source, self._models_directory, callbacks)

        status = download.status
        callbacks = DownloadContext(
            download.track_stage,
            lambda: trio.from_thread.run_sync(self._catalog.get_cluster_memory),
            hub_token,
            download.set_total_bytes,
            record_files,
        )
        await self._save_downloads()
        with download.cancel_scope:
            try:
                names = await trio.to_thread.run_sync(pull_in_thread, abandon_on_cancel=True)
                await self._catalog.refresh()
            except Exception as error:  # a failed download must not stop the coordinator
                status.error, status.state = str(error) or describe_network_error(error), "failed"
                is_expected = isinstance(error, ClusterError | OSError)
                log.warning("%s", " ".join(status.error.split()), exc_info=not is_expected)
            else:
                for other in self._filter_downloads("failed", "cancelled"):  # two sources can select the same files
                    if other.file_sizes and other.file_sizes.keys() <= download.file_sizes.keys():
                        del self._downloads[other.status.id]
                status.models, status.progress, status.state, download.file_sizes = names, 1, "done", {}
        await self._save_downloads()
