"""The coordinator's streams to one engine of a deployment."""

import contextlib
from collections.abc import Awaitable, Callable

import trio

from p2p.network_errors import NETWORK_ERRORS
from worker.protocol.messages import Service


class EngineStreams:
    def __init__(self, open_stream: Callable[[Service], Awaitable[trio.abc.Stream]]) -> None:
        self._open_stream = open_stream
        self._idle_sender, self._idle_receiver = trio.open_memory_channel[trio.abc.Stream](0)
        self.cancel_scope = trio.CancelScope()
        """Cancel this when the engine has failed."""

    async def preopen_streams(self) -> None:
        """Keep one idle stream open to the engine, which saves a request three round trips."""
        with self.cancel_scope, contextlib.suppress(*NETWORK_ERRORS):
            while True:
                stream = await self._open_stream(Service.ENGINE)
                try:
                    await self._idle_sender.send(stream)
                except BaseException:
                    await trio.aclose_forcefully(stream)
                    raise

    async def take_stream(self, service: Service) -> trio.abc.Stream:
        if service == Service.ENGINE:
            with contextlib.suppress(trio.WouldBlock):
                return self._idle_receiver.receive_nowait()
        return await self._open_stream(service)
