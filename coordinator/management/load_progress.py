"""Computes the progress of model loads, and displays it in `serve`."""

import logging
import sys

import trio

from coordinator.deployments.deployment import Deployment
from coordinator.scheduling.scheduler import Scheduler
from coordinator.scheduling.state import DeploymentState
from worker.common.progress import show_progress

log = logging.getLogger(__name__)

_MAX_PROGRESS = 0.99
_BAR_INTERVAL_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10


def get_load_progress(state: DeploymentState, deployment: Deployment) -> float:
    """Return the fraction loaded, from the bytes that nodes have received.

    A head that reads its own disk counts no bytes, so the fraction then comes from the elapsed time.
    """
    if state.launched_at is None:
        return 0
    done, total = map(sum, zip(*map(deployment.get_load_progress, deployment.nodes), strict=True))
    if total:
        return float(min(_MAX_PROGRESS, done / total))
    # Reach 80% at the predicted time and then slow down, so that a late load does not appear stuck at its end.
    return min(_MAX_PROGRESS, 1 - 0.2 ** ((trio.current_time() - state.launched_at) / deployment.plan.load_seconds))


async def report_loads(scheduler: Scheduler) -> None:
    """Draw progress bars on a terminal. Otherwise log each 10% step, at most every 10 s, skipping short loads."""
    settings = scheduler.settings
    has_bars = sys.stderr.isatty() and not settings.log_json and settings.log_level.lower() in ("debug", "info")
    reported_ids: set[str] = set()

    def get_active_loads() -> dict[str, tuple[DeploymentState, Deployment]]:
        return {
            s.id: (s, d) for s, d in scheduler.list_deployments() if s.phase == "loading" and s.launched_at is not None
        }

    async def report_load(id: str, name: str) -> None:
        with show_progress(f"Loading {name}", None if has_bars else log.info) as report:
            await trio.sleep(0 if has_bars else _LOG_INTERVAL_SECONDS)
            while load := get_active_loads().get(id):
                report(get_load_progress(*load))
                await trio.sleep(_BAR_INTERVAL_SECONDS if has_bars else _LOG_INTERVAL_SECONDS)
        reported_ids.remove(id)

    async with trio.open_nursery() as nursery:
        while True:
            await trio.sleep(_BAR_INTERVAL_SECONDS)
            for id, (_, deployment) in get_active_loads().items():
                if id not in reported_ids:
                    reported_ids.add(id)
                    nursery.start_soon(report_load, id, deployment.model.name)
