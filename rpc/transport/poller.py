"""Runs a proxy in a dedicated thread, in which every wait is one `poll`.

Between two tokens, a device's weights evict everything else from the CPU caches. A proxy's latency therefore depends on
the amount of code that it executes, and an event loop executes several times as much as this poller.
"""

import contextlib
import select
import socket
import traceback
from collections.abc import Awaitable, Callable
from typing import Self

import trio


class _PollerStoppedError(Exception):
    """Unwinds the thread when its owner is cancelled."""


class Poller:
    """Dispatches I/O events in one thread. Call `run` on the event loop, and the other methods in that thread."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._is_stopped = False
        self.register_handler(self._wakeup_reader.fileno(), select.POLLIN, self._on_wakeup)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.clear()  # the handlers reference socket buffers, which must not wait for the garbage collector
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    async def run[T](self, function: Callable[[], T]) -> T:
        """Run `function` in a new thread, and return or raise only after that thread has exited.

        Cancellation stops the thread at its next `poll`.
        """
        self._token, finished = trio.lowlevel.current_trio_token(), trio.Event()

        async def stop_if_cancelled() -> None:
            try:
                await finished.wait()
            finally:
                self._is_stopped = not finished.is_set()
                self.wake()

        def run_in_thread() -> T:
            try:
                return function()
            except Exception as error:
                # The error may outlive the thread in a reference cycle, and must not keep the thread's buffers alive.
                traceback.clear_frames(error.__traceback__)
                raise

        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(stop_if_cancelled)
            try:
                # A proxy's thread runs for weeks, so it must not occupy a slot of trio's default thread limiter.
                result = await trio.to_thread.run_sync(run_in_thread, limiter=trio.CapacityLimiter(1))
            except _PollerStoppedError:
                await trio.sleep_forever()
            finished.set()
        return result

    def register_handler(self, descriptor: int, events: int, handler: Callable[[int], None]) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, events)

    def unregister_handler(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._poll.unregister(descriptor)

    def poll(self, timeout_milliseconds: int | None = None) -> bool:
        """Wait for events and call their handlers. Return False if the timeout expired with no event."""
        ready_descriptors = self._poll.poll(timeout_milliseconds)
        for descriptor, events in ready_descriptors:
            self._handlers[descriptor](events)
        return bool(ready_descriptors)

    def wake(self) -> None:
        """Make the current or next `poll` return. Any thread may call this."""
        self._wakeup_writer.send(b"\0")

    def call_soon(self, function: Callable[[], object]) -> None:
        """Schedule `function`, which must not raise, on the event loop."""
        self._token.run_sync_soon(function)

    def call_async[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` on the event loop, and poll until it returns. If it fails, `run` raises its error."""
        results: list[T] = []

        async def run_function() -> None:
            results.append(await function())
            self.wake()

        self.call_soon(lambda: self._nursery.start_soon(run_function))
        while not results:
            self.poll()
        return results[0]

    def _on_wakeup(self, _events: int) -> None:
        self._wakeup_reader.recv(4096)
        if self._is_stopped:
            raise _PollerStoppedError
