"""Progress display for commands that wait for a model to load."""

import contextlib
import threading
from collections.abc import Iterator
from urllib.parse import quote

from coordinator.cli.client import CoordinatorClient
from worker.common.errors import ClusterError
from worker.common.progress import show_progress

_POLL_SECONDS = 0.5


@contextlib.contextmanager
def show_load_progress(client: CoordinatorClient, model: str) -> Iterator[None]:
    """Show the load progress of `model` until the block exits. A short load shows nothing."""
    finished, display_lock, display = threading.Event(), threading.Lock(), contextlib.ExitStack()

    def poll_progress() -> None:
        report = None
        # If the coordinator fails, the caller's own request reports the error.
        with contextlib.suppress(ClusterError):
            while not finished.wait(_POLL_SECONDS):
                entries = client.get(f"/api/models?model={quote(model, safe='')}")["models"]
                with display_lock:
                    if entries and entries[0]["progress"] is not None and not finished.is_set():
                        report = report or display.enter_context(show_progress(f"Loading {model}"))
                        report(entries[0]["progress"])

    threading.Thread(target=poll_progress, daemon=True).start()
    try:
        yield
    finally:
        with display_lock:
            finished.set()
            display.close()
