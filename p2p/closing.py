"""Closing several resources in cleanup code."""

from collections.abc import Iterable

import trio


async def close_all(resources: Iterable[trio.abc.AsyncResource]) -> None:
    """Close each of `resources` without blocking. In a cancelled scope, a plain loop would close only the first."""
    with trio.CancelScope(shield=True):
        for resource in resources:
            await trio.aclose_forcefully(resource)
