"""Keeps the machine awake while this node loads or computes."""

import logging
import os
import sys
from collections.abc import Callable

import trio

from worker.processes import children

log = logging.getLogger(__name__)

POLL_SECONDS = 1
LINGER_SECONDS = 60  # an agent pauses between requests, and a shard between the batches of a slow pipeline
_SYSTEMD_DIRECTORY = "/run/systemd/system"  # exists only if systemd has booted this machine


def get_inhibitor_command() -> list[str] | None:
    """Return a command that prevents sleep for as long as it runs, or None if this system has none."""
    if sys.platform == "darwin":
        return ["caffeinate", "-i"]
    options = ["--what=idle:sleep", "--who=localai-cluster", "--why=It is running a model"]
    return ["systemd-inhibit", *options, "sleep", "infinity"] if os.path.isdir(_SYSTEMD_DIRECTORY) else None


async def inhibit_sleep(is_busy: Callable[[], bool]) -> None:
    """Prevent sleep from when `is_busy` is true until it has been false for LINGER_SECONDS. Return if that fails."""

    async def wait_until_idle() -> None:
        idle_seconds = 0.0
        while idle_seconds < LINGER_SECONDS:
            await trio.sleep(POLL_SECONDS)
            idle_seconds = 0 if is_busy() else idle_seconds + POLL_SECONDS
        nursery.cancel_scope.cancel()

    while command := get_inhibitor_command():
        while not is_busy():
            await trio.sleep(POLL_SECONDS)
        async with children.spawn_child(command, children.build_child_env({})) as child, trio.open_nursery() as nursery:
            nursery.start_soon(wait_until_idle)
            await child.wait()
            log.info("This machine may sleep while it runs a model. %s: %s", command[0], child.get_error_summary())
            nursery.cancel_scope.cancel()
            return
