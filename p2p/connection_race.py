"""Concurrent, staggered connection attempts, as in Happy Eyeballs."""

from collections.abc import Awaitable, Callable, Sequence

import trio

from p2p.closing import close_all
from p2p.errors import P2pError
from p2p.network_errors import NETWORK_ERRORS, describe_network_error


async def race_connections[T: trio.abc.AsyncResource](
    attempts: Sequence[Callable[[], Awaitable[T]]], stagger_seconds: float = 0
) -> T:
    """Return the first connection to succeed. An attempt starts after `stagger_seconds`, or when the last one fails."""
    connections: list[T] = []
    error_messages: list[str] = []

    async def run_attempt(connect: Callable[[], Awaitable[T]], failed: trio.Event) -> None:
        try:
            connections.append(await connect())
            nursery.cancel_scope.cancel()
        except NETWORK_ERRORS as error:
            error_messages.append(describe_network_error(error))
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for connect in attempts:
                failed = trio.Event()
                nursery.start_soon(run_attempt, connect, failed)
                with trio.move_on_after(stagger_seconds):
                    await failed.wait()
        if not connections:
            raise P2pError(error_messages[0] if error_messages else "it has no address")
        return connections.pop(0)
    finally:
        await close_all(connections)
