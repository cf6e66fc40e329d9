"""Benchmarks a device as a shard uses it: through its RPC server, on a chain of matrix multiplications."""

import statistics
import time
from typing import NamedTuple

from rpc.protocol import wire
from rpc.protocol.ggml import COMPUTE_FLAG, GgmlOp, GgmlType
from rpc.protocol.wire import DEVICE_AND_U64, U32, U64, U64_PAIR, RpcCommand, RpcError
from rpc.transport.server_connection import RpcServerConnection

_PREFILL_BATCH_SIZE = 256
_PREFILL_BATCH_SECONDS = 0.05
_MIN_MULTIPLICATIONS_PER_BYTE = 4  # a lower bound on prefill multiplications in the time needed to read one byte
_BLOCKS = {GgmlType.Q8_0: (32, 34), GgmlType.F16: (1, 2)}  # the weights and the bytes of a block


class DeviceSpeed(NamedTuple):
    bytes_per_second: float
    """The rate at which the device reads weights during decode."""
    products_per_second: float
    """The number of multiplications per second during prefill."""


def measure_speed(server: RpcServerConnection, device: int, width: int, matrix_count: int) -> DeviceSpeed:
    """Measure `device` on `matrix_count` square Q8_0 matrices, whose total size must exceed its caches."""
    decode_seconds = _time_matmul_chain(server, device, width, matrix_count, batch_size=1, round_count=15)
    bytes_per_second = matrix_count * width * width * 34 // 32 / decode_seconds
    max_weight_count = bytes_per_second * _MIN_MULTIPLICATIONS_PER_BYTE * _PREFILL_BATCH_SECONDS / _PREFILL_BATCH_SIZE
    while width > 256 and width * width > max_weight_count:
        width //= 2
    matrix_count = max(1, min(matrix_count, int(max_weight_count / width**2)))
    prefill_seconds = _time_matmul_chain(server, device, width, matrix_count, _PREFILL_BATCH_SIZE, round_count=5)
    return DeviceSpeed(bytes_per_second, matrix_count * width * width * _PREFILL_BATCH_SIZE / prefill_seconds)


def load_blas(server: RpcServerConnection, device: int) -> None:
    """Multiply an F16 matrix, for which CUDA loads cuBLAS. Return when the server has freed all of its buffers."""
    _time_matmul_chain(server, device, 1024, 1, _PREFILL_BATCH_SIZE, round_count=1, weight_type=GgmlType.F16)
    server.call_command(RpcCommand.GET_ALIGNMENT, U32.pack(device))


def _time_matmul_chain(
    server: RpcServerConnection,
    device: int,
    width: int,
    matrix_count: int,
    batch_size: int,
    round_count: int,
    weight_type: GgmlType = GgmlType.Q8_0,
) -> float:
    block_size, block_bytes = _BLOCKS[weight_type]
    row_bytes = width // block_size * block_bytes
    matrix_bytes, activation_bytes = row_bytes * width, 4 * width * batch_size
    size = matrix_count * (matrix_bytes + activation_bytes) + activation_bytes
    buffer, _ = U64_PAIR.unpack(server.call_command(RpcCommand.ALLOC_BUFFER, DEVICE_AND_U64.pack(device, size)))
    if not buffer:
        raise RpcError(f"cannot allocate a benchmark buffer of {size >> 20} MiB")
    (base,) = U64.unpack(server.call_command(RpcCommand.BUFFER_GET_BASE, U64.pack(buffer)))

    def pack_tensor(address: int, tensor_type: int, shape: tuple[int, ...], sources: tuple[int, ...] = ()) -> bytes:
        operation, flags = (GgmlOp.MUL_MAT, COMPUTE_FLAG) if sources else (GgmlOp.NONE, 0)
        return wire.pack_tensor(address, tensor_type, buffer, shape, operation, flags, sources)

    matrix_shape = (width, width, 1, 1, block_bytes, row_bytes, matrix_bytes, matrix_bytes)
    activation_shape = (width, batch_size, 1, 1, 4, 4 * width, activation_bytes, activation_bytes)
    # Each tensor's address is also its ID.
    results = [base + matrix_count * matrix_bytes + index * activation_bytes for index in range(matrix_count + 1)]
    tensors = [pack_tensor(results[0], GgmlType.F32, activation_shape)]
    for index in range(matrix_count):
        matrix = base + index * matrix_bytes
        tensors.append(pack_tensor(matrix, weight_type, matrix_shape))
        tensors.append(pack_tensor(results[index + 1], GgmlType.F32, activation_shape, (matrix, results[index])))
    graph = DEVICE_AND_U64.pack(device, 1) + U32.pack(matrix_count) + b"".join(map(U64.pack, results[1:]))
    server.send_command(RpcCommand.BUFFER_CLEAR, U64.pack(buffer) + b"\0")
    server.send_command(RpcCommand.GRAPH_COMPUTE, graph + U32.pack(len(tensors)) + b"".join(tensors))
    result = tensors[-1] + U64_PAIR.pack(0, 4)
    server.call_command(RpcCommand.GET_TENSOR, result)
    durations = []
    for _ in range(round_count):
        start_time = time.perf_counter()
        server.send_command(RpcCommand.GRAPH_RECOMPUTE, DEVICE_AND_U64.pack(device, 1))
        server.call_command(RpcCommand.GET_TENSOR, result)
        durations.append(time.perf_counter() - start_time)
    server.send_command(RpcCommand.FREE_BUFFER, U64.pack(buffer))
    return statistics.median(durations)
