"""Parsing, pruning, cost estimation and caching of the compute graphs that an engine sends.

A serialized graph has a device index, an ID, its node IDs in execution order, and every tensor that the nodes depend
on. A tensor's ID is its address in the engine.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence

from rpc.protocol.ggml import NOOPS, GgmlOp
from rpc.protocol.wire import (
    DEVICE_AND_U64,
    NAME_FIELD,
    OP_FIELD,
    SOURCES_FIELD,
    TENSOR,
    U32,
    VIEW_SOURCE_FIELD,
    RpcError,
    get_tensor_shape,
)

_NODES_OFFSET = DEVICE_AND_U64.size + U32.size
_NO_SOURCES = bytes(SOURCES_FIELD.stop - SOURCES_FIELD.start)
_COST_PER_ELEMENT = 64  # an overestimate for most operations, and accurate for the scans of recurrent layers
_LAYER_OUTPUT_PATTERN = re.compile(rb"l_out-\d+\0")
MAX_SOURCE_DEPTH = 3  # the furthest that a backend looks behind a node, to fuse operations or to resolve views


def _unpack_ids(data: bytes) -> Sequence[int]:
    return memoryview(data).cast("Q")


class ComputeGraph:
    def __init__(self, body: bytes) -> None:
        self.body = body
        self.device, self.id = DEVICE_AND_U64.unpack_from(body)
        count_offset = _NODES_OFFSET + 8 * U32.unpack_from(body, DEVICE_AND_U64.size)[0]
        self._tensors_offset = count_offset + U32.size
        self._tensor_count = int.from_bytes(body[count_offset : self._tensors_offset], "little")
        if self._tensors_offset + self._tensor_count * TENSOR.size != len(body):
            raise RpcError(f"graph of {len(body)} bytes does not match its tensor count of {self._tensor_count}")
        self.nodes = _unpack_ids(body[_NODES_OFFSET:count_offset])

    def _get_tensor_offsets(self) -> dict[int, int]:
        ids = memoryview(self.body)[self._tensors_offset :].cast("Q")[:: TENSOR.size // 8]
        return dict(zip(ids, range(self._tensors_offset, len(self.body), TENSOR.size), strict=True))

    @functools.cached_property
    def _layer_outputs(self) -> dict[int, bytes]:
        """The tensors that are layers' results, by ID. A view has a longer name, and an empty tensor has no data."""
        offsets = (match.start() - NAME_FIELD.start for match in _LAYER_OUTPUT_PATTERN.finditer(self.body))
        tensors = (self.body[n : n + TENSOR.size] for n in offsets if not (n - self._tensors_offset) % TENSOR.size)
        return {_unpack_ids(tensor[:8])[0]: tensor for tensor in tensors if all(get_tensor_shape(tensor))}

    @functools.cached_property
    def token_count(self) -> int:
        """The size of the batch, or 0 if the graph completes no layer."""
        return max((math.prod(get_tensor_shape(tensor)[1:]) for tensor in self._layer_outputs.values()), default=0)

    def get_layer_output(self) -> bytes | None:
        """Return a tensor that can be read after the graph, or None if the graph completes no layer.

        Only a node qualifies. Another tensor may be the previous shard's result, in a buffer of that shard's server.
        """
        return next(filter(None, map(self._layer_outputs.get, reversed(self.nodes))), None)

    def split_layers(self) -> list[tuple[ComputeGraph, bytes | None]]:
        """Return graphs that compute the same nodes in turn, each with a tensor that can be read after it, if any."""
        ends = [index + 1 for index, id in enumerate(self.nodes) if id in self._layer_outputs]
        outputs = [self._layer_outputs.get(self.nodes[end - 1]) for end in ends] or [None]
        header, tensors = DEVICE_AND_U64.pack(self.device, 0), self.body[self._tensors_offset - U32.size :]
        bounds = itertools.pairwise([0, *ends[:-1], len(self.nodes)])
        bodies = (
            b"".join((header, U32.pack(end - start), bytes(self.nodes[start:end]), tensors)) for start, end in bounds
        )
        return list(zip(map(ComputeGraph, bodies), outputs, strict=True))

    def prune_ancestors(self) -> bytes:
        """Serialize the graph without tensors that are more than `MAX_SOURCE_DEPTH` edges behind its nodes.

        llama.cpp sends every ancestor of a graph's nodes. When computation alternates between two devices, as it does
        with experts in RAM, a step has two graphs per layer and each graph repeats all earlier layers.
        """
        if self._tensor_count < 3 * len(self.nodes) + 64:
            return self.body
        offsets, retained = self._get_tensor_offsets(), dict[int, bytes]()
        frontier, depth = set(self.nodes), 0
        while frontier := (frontier & offsets.keys()) - retained.keys():
            sources: set[int] = set()
            for id in frontier:
                tensor = bytearray(self.body[offsets[id] : offsets[id] + TENSOR.size])
                if depth >= MAX_SOURCE_DEPTH:  # the tensor is already computed, so it can become a leaf
                    tensor[OP_FIELD], tensor[SOURCES_FIELD] = U32.pack(GgmlOp.NONE), _NO_SOURCES
                retained[id] = bytes(tensor)
                sources.update(_unpack_ids(retained[id][SOURCES_FIELD.start : VIEW_SOURCE_FIELD.stop]))
            frontier, depth = sources, depth + 1
        ordered_tensors = (retained[id] for id in sorted(retained, key=offsets.__getitem__))
        return b"".join((self.body[: self._tensors_offset - U32.size], U32.pack(len(retained)), *ordered_tensors))

    def estimate_cost(self) -> int:
        """Return the approximate number of multiplications in the graph."""
        tensors = {id: self.body[offset : offset + TENSOR.size] for id, offset in self._get_tensor_offsets().items()}
        total = 0

        def get_shape(id: int) -> Sequence[int]:
            return get_tensor_shape(tensors[id]) if id in tensors else (0, 0, 0, 0)

        for id in tensors.keys() & self.nodes:
            (operation,), elements = U32.unpack(tensors[id][OP_FIELD]), math.prod(get_shape(id))
            first, second = _unpack_ids(tensors[id][SOURCES_FIELD])[:2]
            if operation in (GgmlOp.MUL_MAT, GgmlOp.MUL_MAT_ID):
                total += elements * get_shape(first)[0]
            elif operation == GgmlOp.FLASH_ATTN_EXT:
                total += (elements + math.prod(get_shape(first))) * get_shape(second)[1]
            elif operation not in NOOPS:
                total += elements * _COST_PER_ELEMENT
        return total


class GraphCache:
    """Maps the engine's graph IDs to a small set of reusable IDs, which bounds the server's graph cache.

    The engine may recompute any graph of its current step. By default a server caches the last 1,024 graphs, in memory
    that no plan accounts for. The engine builds each step in the memory of an earlier step, so a graph is stale once
    another graph has a node at the same address. The stale graph's server ID is then reused.
    """

    MAX_GRAPHS = 1000

    def __init__(self, capacity: int = MAX_GRAPHS) -> None:
        self._capacity = capacity
        self._graphs: dict[int, tuple[int, ComputeGraph]] = {}
        self._graph_ids_by_node: dict[int, int] = {}
        self._free_ids: list[int] = []

    def add_graph(self, graph: ComputeGraph) -> int:
        """Cache `graph`, evict the graphs that it makes stale, and return its server ID."""
        if graph.id == 0:  # the engine uses ID 0 for a graph that it never recomputes
            return 0
        for stale_id in {graph.id, *map(self._graph_ids_by_node.get, graph.nodes)} & self._graphs.keys():
            self._remove_graph(stale_id)
        if len(self._graphs) >= self._capacity:
            self._remove_graph(next(iter(self._graphs)))
        server_id = self._free_ids.pop() if self._free_ids else len(self._graphs) + 1
        self._graphs[graph.id] = server_id, graph
        self._graph_ids_by_node.update(dict.fromkeys(graph.nodes, graph.id))
        return server_id

    def get_graph(self, id: int) -> tuple[int, ComputeGraph]:
        if id not in self._graphs:
            raise RpcError(f"graph {id} is no longer cached")
        return self._graphs[id]

    def _remove_graph(self, id: int | None) -> None:
        assert id is not None
        server_id, graph = self._graphs.pop(id)
        self._free_ids.append(server_id)
        for node in graph.nodes:
            self._graph_ids_by_node.pop(node, None)
