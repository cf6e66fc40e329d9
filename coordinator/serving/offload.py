"""Moves the processing of large request bodies off the event loop."""

from collections.abc import Callable

import trio

MAX_INLINE_BODY_BYTES = 512 << 10
"""The size up to which a body never waits for memory, and is cheap enough to parse on the event loop."""


async def offload_if_large[T](body_bytes: int, function: Callable[[], T]) -> T:
    """Return `function()`, whose cost is proportional to `body_bytes`. Run it in a thread if the body is large."""
    return await trio.to_thread.run_sync(function) if body_bytes > MAX_INLINE_BODY_BYTES else function()
