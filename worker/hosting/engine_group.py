"""Runs a deployment's engines, forwards requests to them, and restarts one that fails while others are ready."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import trio

from p2p.channel import Channel
from p2p.errors import get_primary_error
from p2p.streams.splice import splice_streams
from worker.common.errors import ClusterError
from worker.hardware.memory_tracker import Reservation
from worker.hosting.resources import HostingContext
from worker.protocol.failures import FailureError, OutOfMemoryError, convert_to_failure
from worker.protocol.messages import (
    EngineStatusUpdate,
    LlamaEngineSpec,
    Service,
    StartEngineRequest,
    StartEngineResponse,
)

_MIN_RESTART_SECONDS, _MAX_RESTART_SECONDS = 1, 300


class HostedEngine(Protocol):
    async def run(self, task_status: trio.TaskStatus[dict[str, bool]]) -> None:
        """Run the engine until it fails or is cancelled. Pass its capabilities to `task_status` once it is ready."""

    def connect(self) -> AbstractAsyncContextManager[trio.abc.Stream]:
        """Open a stream for one request."""


class EngineGroup:
    def __init__(
        self,
        resources: HostingContext,
        request: StartEngineRequest,
        create_engine: Callable[[int, bool], HostedEngine],
        verify_files: Callable[[], Awaitable[None]],
        channel: Channel,
    ) -> None:
        """`create_engine` takes the engine's index, and whether it is the one that loads the weights."""
        self._resources, self._request, self._channel = resources, request, channel
        self._create_engine, self._verify_files = create_engine, verify_files
        self._ready_indices: set[int] = set()
        self._request_count = 0
        self._is_loaded = trio.Event()
        self._start_lock = trio.Lock()  # one start at a time leaves cores for the engines that are serving

    @property
    def is_busy(self) -> bool:
        return self._request_count > 0 or not self._is_loaded.is_set()

    async def run(self, reservation: Reservation) -> None:
        """Load the model with the first engine, and then start the others while it serves. Raise if all have failed."""
        request, spec = self._request, self._request.engine
        async with trio.open_nursery() as nursery:
            for node in request.layout.shards:
                nursery.start_soon(self._resources.monitor_peer, request.peers[node], reservation)
            nursery.start_soon(self._keep_running, 0)
            await self._is_loaded.wait()
            reservation.mark_loaded()
            for index in range(1, spec.engine_count if isinstance(spec, LlamaEngineSpec) else 1):
                nursery.start_soon(self._keep_running, index)

    async def _keep_running(self, index: int) -> None:
        delay_seconds = _MIN_RESTART_SECONDS
        while True:
            try:
                await self._run_engine(index)
            except* ClusterError as errors:
                self._ready_indices.discard(index)
                # A shard's failure affects every engine, and a shortage of memory needs another plan.
                if not self._ready_indices or isinstance(get_primary_error(errors), FailureError | OutOfMemoryError):
                    raise
                await self._channel.send(EngineStatusUpdate(index, convert_to_failure(errors, self._resources.node.id)))
            await trio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RESTART_SECONDS)

    async def _run_engine(self, index: int) -> None:
        engine = self._create_engine(index, not self._is_loaded.is_set())
        handler = functools.partial(self._forward_request, engine)
        with self._resources.register_handler(Service.ENGINE, self._request.deployment, handler, index):
            async with trio.open_nursery() as nursery:
                async with self._start_lock:
                    if self._is_loaded.is_set():  # the engine writes the small tensors of the shared weights again
                        await self._verify_files()
                    capabilities = await nursery.start(engine.run)
                await self._verify_files()
                self._ready_indices.add(index)
                message = EngineStatusUpdate(index) if self._is_loaded.is_set() else StartEngineResponse(capabilities)
                self._is_loaded.set()
                await self._channel.send(message)

    async def _forward_request(self, engine: HostedEngine, coordinator_stream: trio.abc.Stream) -> None:
        # The coordinator opens a stream in advance, before it has a request to send.
        if first_bytes := await coordinator_stream.receive_some():
            self._request_count += 1
            try:
                async with engine.connect() as engine_stream:
                    await engine_stream.send_all(first_bytes)
                    await splice_streams(coordinator_stream, engine_stream)
            finally:
                self._request_count -= 1
