"""The state that all engines and shards on this worker share."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import trio

from p2p.auth.admission import PeerInfo
from p2p.channel import Channel
from p2p.node import Node
from p2p.streams import link_probe
from p2p.streams.direct import StreamHandler
from worker.hardware.devices import DeviceManager
from worker.hardware.memory_tracker import MemoryTracker, Reservation
from worker.protocol.messages import AttachRequest, FetchRequest, ModelFile, Service
from worker.snapshots.store import SnapshotStore
from worker.storage.cache import WeightCache
from worker.storage.chunk_server import ChunkServer
from worker.storage.inventory import LayerInventory
from worker.storage.weights import StreamFactory


@dataclass
class HostingContext:
    node: Node
    devices: DeviceManager
    memory_tracker: MemoryTracker
    cache: WeightCache
    inventory: LayerInventory
    chunk_server: ChunkServer
    models_path: Path | None
    external_backends: dict[str, str]
    snapshot_store: SnapshotStore
    _attach_handlers: dict[tuple[Service, str, int], StreamHandler] = field(default_factory=dict)

    @contextlib.contextmanager
    def register_handler(
        self, service: Service, deployment: str, handler: StreamHandler, engine_index: int = 0
    ) -> Iterator[None]:
        """Pass streams that attach to `deployment` to `handler`. Exiting the context cancels the running handlers."""
        scopes: set[trio.CancelScope] = set()

        async def run_handler(stream: trio.abc.Stream) -> None:
            with trio.CancelScope() as scope:
                scopes.add(scope)
                try:
                    await handler(stream)
                finally:
                    scopes.discard(scope)

        self._attach_handlers[service, deployment, engine_index] = run_handler
        try:
            yield
        finally:
            del self._attach_handlers[service, deployment, engine_index]
            for scope in scopes:
                scope.cancel()

    def create_dispatcher(self, service: Service) -> StreamHandler:
        async def dispatch_stream(stream: trio.abc.Stream) -> None:
            request = await Channel(stream).receive(AttachRequest)
            if handler := self._attach_handlers.get((service, request.deployment, request.engine_index)):
                await handler(stream)

        return dispatch_stream

    def create_attach_connector(
        self, peer: PeerInfo, service: Service, deployment: str, engine_index: int = 0
    ) -> StreamFactory:
        return lambda: self.node.stream_manager.open_stream(peer, service, AttachRequest(deployment, engine_index))

    def create_fetch_connector(
        self, coordinator: PeerInfo, files: Sequence[ModelFile], content: Literal["bytes", "digests"]
    ) -> StreamFactory:
        return lambda: self.node.stream_manager.open_stream(
            coordinator, Service.FILE, FetchRequest(tuple(file.key for file in files), content)
        )

    async def monitor_peer(self, peer: PeerInfo, reservation: Reservation) -> None:
        """Record in `reservation` when streams to `peer` become unresponsive, and raise if they stay unresponsive.

        An unresponsive coordinator is not recorded. The coordinator monitors those streams itself, and after it resumes
        from sleep, the report would be stale on arrival.
        """
        unresponsive_peers = (
            set()
            if self.node.config.role == "worker" and peer.id in self.node.members
            else reservation.unresponsive_peers
        )
        await link_probe.monitor_peer(
            self.node.stream_manager,
            peer,
            lambda is_unresponsive: (unresponsive_peers.add if is_unresponsive else unresponsive_peers.discard)(
                peer.id
            ),
        )
