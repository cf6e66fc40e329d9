import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpc.protocol import wire
from rpc.protocol.ggml import NOOPS, GgmlOp
from rpc.protocol.graph import ComputeGraph, GraphCache
from rpc.protocol.wire import DEVICE_AND_U64, TENSOR, U32, U64, RpcError
from worker.engines.llama.native.bindings import GgmlTensor, NativeLibrary
from worker.runtime import build

ADD = 2


def pack_tensor(id, sources=(), view_source=0, operation=ADD, sizes=(8, 1, 1, 1)):
    padded = [*sources, *[0] * (10 - len(sources))]
    return TENSOR.pack(id, 0, 7, *sizes, 4, 32, 32, 32, operation, b"", 16, *padded, view_source, 0, id, b"t%d" % id, 1)


def pack_graph(id, nodes, tensors):
    header = DEVICE_AND_U64.pack(0, id) + U32.pack(len(nodes)) + b"".join(map(U64.pack, nodes))
    return header + U32.pack(len(tensors)) + b"".join(tensors)


def unpack_tensors(data):
    start = 20 + 8 * len(ComputeGraph(data).nodes)
    return {fields[0]: fields for fields in TENSOR.iter_unpack(data[start:])}


@st.composite
def generate_deep_graphs(draw):
    """Generate a graph with a few nodes at the end of a long chain of ancestors."""
    random, count = draw(st.randoms(use_true_random=False)), draw(st.integers(100, 200))
    tensors = [pack_tensor(1, operation=0)]
    for id in range(2, count + 1):
        sources = [id - 1, random.randint(max(1, id - 4), id - 1)]
        tensors.append(pack_tensor(id, sources, view_source=random.randint(1, id - 1) if random.random() < 0.1 else 0))
    return pack_graph(5, list(range(count - draw(st.integers(0, 8)), count + 1)), tensors)


@given(generate_deep_graphs())
def test_pruning_keeps_node_inputs(serialized):
    pruned = ComputeGraph(serialized).prune_ancestors()
    before, after = unpack_tensors(serialized), unpack_tensors(pruned)
    assert list(ComputeGraph(pruned).nodes) == list(ComputeGraph(serialized).nodes) and ComputeGraph(pruned).id == 5
    assert len(after) < len(before) / 2
    for node in ComputeGraph(serialized).nodes:
        assert all(after[id] == before[id] for id in (node, *before[node][14:16]))
    for id, fields in after.items():
        assert set(fields[14:25]) <= {0, *after}, "every referenced tensor is retained"
        assert (fields[:11], fields[24:]) == (before[id][:11], before[id][24:])


@given(st.binary(min_size=20, max_size=700))
def test_arbitrary_bytes_raise_only_rpc_error(data):
    with contextlib.suppress(RpcError):
        assert ComputeGraph(data).estimate_cost() >= 0 and len(ComputeGraph(data).prune_ancestors()) <= len(data)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 130), st.integers(1, 5)), min_size=1, max_size=8))
def test_cache_holds_last_step(steps):
    """The engine builds its steps in two memory arenas, and splits each step into graphs."""
    cache, on_server, ids = GraphCache(), {}, iter(range(1, 10**6))
    for area, count, size in steps:
        starts = [area * 1000 + index * size + 1 for index in range(count)]
        step = [ComputeGraph(pack_graph(next(ids), range(start, start + size), [])) for start in starts]
        on_server |= {cache.add_graph(compute_graph): compute_graph for compute_graph in step}
        assert all(on_server[cache.get_graph(compute_graph.id)[0]] is compute_graph for compute_graph in step)
    assert len(on_server) <= 2 * max(count * size for _, count, size in steps) + 130


def test_overwritten_graph_is_evicted():
    cache = GraphCache()
    assert cache.add_graph(ComputeGraph(pack_graph(1, [8, 16], []))) == cache.add_graph(
        ComputeGraph(pack_graph(2, [16], []))
    )
    with pytest.raises(RpcError, match="graph 1 is no longer cached"):
        cache.get_graph(1)


def test_matmul_cost_grows_with_batch_size():
    def estimate_cost(batch):
        operands = [
            pack_tensor(1, operation=0, sizes=(4096, 1024, 1, 1)),
            pack_tensor(2, operation=0, sizes=(4096, batch, 1, 1)),
        ]
        return ComputeGraph(
            pack_graph(1, [3], [*operands, pack_tensor(3, (1, 2), operation=28, sizes=(1024, batch, 1, 1))])
        ).estimate_cost()

    assert (estimate_cost(1), estimate_cost(512)) == (4096 * 1024, 4096 * 1024 * 512)


def test_operation_codes_match_ggml():
    ggml = NativeLibrary(build.ensure_runtime(), "ggml")
    codes = (GgmlOp.MUL_MAT, GgmlOp.MUL_MAT_ID, GgmlOp.FLASH_ATTN_EXT, *sorted(NOOPS))
    assert b" ".join(ggml.ggml_op_desc(GgmlTensor(op=code)) for code in codes) == (
        b"MUL_MAT MUL_MAT_ID FLASH_ATTN_EXT NONE RESHAPE VIEW PERMUTE TRANSPOSE"
    )
    assert wire.TENSOR.size % 8 == 0
