"""Runs one engine's graphs on a shard's server, and lets other engines decode between the layers of a prefill batch."""

import math
import time
from dataclasses import dataclass, field

from rpc.protocol.graph import ComputeGraph, GraphCache
from rpc.protocol.wire import DEVICE_AND_U64, U64_PAIR, RpcCommand
from rpc.shard.buffers import BufferRegistry
from rpc.shard.step_times import MIN_PREFILL_TOKENS
from rpc.transport.server_connection import RpcServerConnection
from rpc.transport.server_lock import ServerLock

_MISSED_STEP_COUNT = 4
"""An engine counts as decoding until it has missed this many steps. A divided batch takes about 5% longer."""
_FIRST_STEP_SECONDS, _MAX_STEP_INTERVAL_SECONDS = 1, 10


@dataclass
class GraphSchedule:
    """What the engines on one shard know of each other."""

    engine_count: int = 1
    decode_deadlines: dict[int, float] = field(default_factory=dict)
    """The monotonic time until which each engine counts as decoding."""
    prefill_lock: ServerLock = field(default_factory=ServerLock)
    """Held for a divided batch. Batches that took turns would all reach the next stage late, and at once."""


class GraphRunner:
    def __init__(
        self, server: RpcServerConnection, buffers: BufferRegistry, schedule: GraphSchedule, engine_index: int
    ) -> None:
        """The caller must have acquired `server` before each graph."""
        self._buffers, self._free_count = buffers, buffers.free_count
        self._server, self._schedule, self._engine_index = server, schedule, engine_index
        self._graphs = GraphCache(GraphCache.MAX_GRAPHS // schedule.engine_count)
        self._sent_ids: set[int] = set()
        """The server IDs of the graphs that the server has."""
        self._decoded_at = -math.inf
        self.token_count = 0
        """The batch size of the latest graph that completed a layer."""
        self.waited_seconds = 0.0
        """The time for which divided batches have waited for other engines, since the proxy last reset it."""

    def compute_graph(self, body: bytes) -> None:
        graph = ComputeGraph(body)
        self._sent_ids.discard(server_id := self._graphs.add_graph(graph))
        self._run_graph(graph, server_id)

    def recompute_graph(self, body: bytes) -> None:
        server_id, graph = self._graphs.get_graph(DEVICE_AND_U64.unpack(body)[1])
        self._run_graph(graph, server_id)

    def _run_graph(self, graph: ComputeGraph, server_id: int) -> None:
        self.token_count, engine_count = graph.token_count or self.token_count, self._schedule.engine_count
        if engine_count > 1 and graph.token_count:
            if graph.token_count < MIN_PREFILL_TOKENS:
                self._record_decode()
            elif self._is_other_decoding():
                return self._run_layer_by_layer(graph)
        if self._free_count != self._buffers.free_count:
            self._free_count, self._sent_ids = self._buffers.free_count, set()
        is_cached = server_id in self._sent_ids
        self._sent_ids.add(server_id)
        unique_id = server_id and server_id * engine_count + self._engine_index
        return self._server.compute_graph(graph, unique_id, is_cached=is_cached)

    def wait_for_device(self) -> None:
        """Wait until the latest graph is complete. A GPU computes asynchronously until a tensor is read."""
        if self._free_count == self._buffers.free_count:  # otherwise the graph's buffer may have been freed
            for graph in self._server.get_pending_graphs()[-1:]:
                self._wait_for_tensor(graph.get_layer_output())

    def _wait_for_tensor(self, tensor: bytes | None) -> None:
        if tensor:
            self._server.fetch_tensor(RpcCommand.GET_TENSOR, tensor + U64_PAIR.pack(0, 1))

    def _record_decode(self) -> None:
        now = time.monotonic()
        interval, self._decoded_at = now - self._decoded_at, now
        seconds = _FIRST_STEP_SECONDS if interval > _MAX_STEP_INTERVAL_SECONDS else _MISSED_STEP_COUNT * interval
        self._schedule.decode_deadlines[self._engine_index] = now + min(seconds, _MAX_STEP_INTERVAL_SECONDS)

    def _is_other_decoding(self) -> bool:
        now, deadlines = time.monotonic(), list(self._schedule.decode_deadlines.items())
        return any(now < deadline for index, deadline in deadlines if index != self._engine_index)

    def _run_layer_by_layer(self, graph: ComputeGraph) -> None:
        """A server cannot be interrupted, and a whole batch takes as long as dozens of decode steps."""
        server, lock = self._server, self._schedule.prefill_lock
        server.release()
        released_at = time.perf_counter()
        try:
            lock.acquire(server.poller, is_prefill=True)
            for layer, output in graph.split_layers():
                server.acquire(is_prefill=True)
                self.waited_seconds += time.perf_counter() - released_at
                server.compute_graph(layer, 0, is_cached=False)
                self._wait_for_tensor(output)
                server.release()
                released_at = time.perf_counter()
        finally:
            lock.release(server.poller)
