"""Queries llama.cpp's tensor-parallel partitioning, whose rules differ by architecture, tensor and quantization."""

import ctypes
from collections.abc import Iterator

from rpc.protocol.weight_refs import StridedRange
from worker.engines.llama.native import bindings
from worker.engines.llama.native.bindings import GgmlTensor, NativeLibrary, SplitRequest, SplitState
from worker.engines.llama.native.graph_profile import GraphVisitor
from worker.protocol.queries import PartitionQuery, TensorPartition

_MAX_ARCHITECTURES = 1024


def supports_tensor_split(llama: NativeLibrary, model: int) -> bool:
    name = ctypes.create_string_buffer(64)
    llama.llama_model_meta_val_str(model, b"general.architecture", name, len(name))
    codes = (code for code in range(_MAX_ARCHITECTURES) if llama.llama_arch_name(code) == name.value)
    return any(map(llama.llama_arch_supports_sm_tensor, codes))


def partition_tensors(
    llama: NativeLibrary, model: int, visitor: GraphVisitor, query: PartitionQuery
) -> dict[str, TensorPartition]:
    """Return the partition of each tensor and cache, by name. `model` must have been loaded with `query.shares`."""
    rank_count, partitions = len(query.shares), {}
    weights = filter(None, (llama.llama_model_get_tensor(model, name.encode()) for name in query.tensors))
    for address in (*weights, *visitor.cache_addresses):
        tensor = GgmlTensor.from_address(address)
        state = llama.llama_meta_device_get_split_state(tensor, SplitRequest(rank_count, model))
        size, read_bytes = llama.ggml_nbytes(tensor), visitor.read_bytes.get(address, 0)
        slices: list[list[StridedRange]] | None = None
        if state.axis not in (bindings.SPLIT_AXIS_MIRRORED, bindings.SPLIT_AXIS_PARTIAL):
            slices = [[] for _ in range(rank_count)]
            for rank, byte_range in _iterate_ranges(tensor, state, rank_count, size):
                slices[rank].append(byte_range)
        needs_allreduce = state.axis == 0 and tensor.ne[1] > 1 and read_bytes > 0
        partitions[tensor.name.decode()] = TensorPartition(
            size, read_bytes, slices, needs_allreduce, is_partial=state.axis == bindings.SPLIT_AXIS_PARTIAL
        )
    return partitions


def _iterate_ranges(
    tensor: GgmlTensor, state: SplitState, rank_count: int, size: int
) -> Iterator[tuple[int, StridedRange]]:
    """Yield (rank, byte range) pairs in the order in which ggml_backend_meta_buffer_set_tensor sends them."""
    stride, start = tensor.nb[state.axis + 1], 0
    for segment in range(state.n_segments):
        for _ in range(state.nr[segment]):
            for rank in range(rank_count):
                if width := stride * state.ne[segment * rank_count + rank] // tensor.ne[state.axis]:
                    yield rank, StridedRange(start, width, stride, size // stride)
                    start += width
