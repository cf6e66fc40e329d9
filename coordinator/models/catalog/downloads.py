"""Background downloads of the hub sources that a running coordinator's models reference."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import trio

from coordinator.models.catalog.model_factory import download_model
from coordinator.models.hub.download_progress import ChecksumError, DownloadContext
from coordinator.models.source import HubSource
from worker.common.errors import ClusterError
from worker.common.progress import ProgressCallback

log = logging.getLogger(__name__)

_INITIAL_BACKOFF_SECONDS = 5
_MAX_BACKOFF_SECONDS = 600
_MAX_CHECKSUM_FAILURES = 2


@dataclass
class _DownloadTask:
    status: str
    """The progress or error message that the `status` command shows."""
    cancel_scope: trio.CancelScope = field(default_factory=trio.CancelScope)

    @contextlib.contextmanager
    def track_progress(self, title: str) -> Iterator[ProgressCallback]:
        def report_progress(fraction: float) -> None:
            trio.from_thread.check_cancelled()
            self.status = f"{title}: {int(fraction * 100)}%."

        yield report_progress


class BackgroundDownloader:
    """Runs one download task per source, so that a small model does not wait hours behind a large one."""

    def __init__(self, get_cluster_memory: Callable[[], int | None], *, with_drafts: bool = True) -> None:
        self._download_model = functools.partial(download_model, with_draft=with_drafts)
        self._get_cluster_memory = get_cluster_memory
        self._tasks: dict[HubSource, _DownloadTask] = {}

    def get_status(self, source: HubSource) -> str:
        task = self._tasks.get(source)
        return task.status if task else f"{source} has yet to be downloaded."

    def reconcile_tasks(self, sources: Collection[HubSource], nursery: trio.Nursery) -> None:
        """Start a task for each new source in `sources`, and cancel the tasks of all other sources."""
        for source in [source for source in self._tasks if source not in sources]:
            self._tasks.pop(source).cancel_scope.cancel()
        for source in sources:
            if source not in self._tasks:
                self._tasks[source] = task = _DownloadTask(self.get_status(source))
                nursery.start_soon(self._download_with_retries, source, task)

    async def _download_with_retries(self, source: HubSource, task: _DownloadTask) -> None:
        context = DownloadContext(task.track_progress, lambda: trio.from_thread.run_sync(self._get_cluster_memory))
        backoff_seconds, checksum_failures = _INITIAL_BACKOFF_SECONDS, 0
        with task.cancel_scope:
            while True:
                try:
                    await trio.to_thread.run_sync(self._download_model, source, context, abandon_on_cancel=True)
                    if self._tasks.get(source) is task:
                        del self._tasks[source]
                    return
                except ClusterError as error:
                    checksum_failures += isinstance(error, ChecksumError)
                    is_final = checksum_failures >= _MAX_CHECKSUM_FAILURES
                    next_step = f"Run `localai-coordinator pull {source}`." if is_final else "It will be tried again."
                    task.status = f"{error}\n{next_step}" if "\n" in str(error) else f"{error} {next_step}"
                log.warning("%s", " ".join(task.status.split()))
                if is_final:
                    return
                await trio.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
