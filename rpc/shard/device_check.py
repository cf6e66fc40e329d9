"""Checks a device's arithmetic through its RPC server, with matrix products whose results are known."""

import numpy as np

from rpc.protocol import wire
from rpc.protocol.ggml import COMPUTE_FLAG, GgmlOp, GgmlType
from rpc.protocol.wire import DEVICE_AND_U64, U32, U64, U64_PAIR, RpcCommand, RpcError
from rpc.transport.server_connection import RpcServerConnection

_WIDTH, _ROW_COUNT, _BLOCK_SIZE = 512, 64, 32
_BATCH_SIZES = (1, 64)  # backends have separate kernels for decode and prefill
_SCALE = 1 / 128
_MAX_RELATIVE_ERROR = 0.02  # backends quantize the activations, and some accumulate in half precision
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", _BLOCK_SIZE)])


def check_arithmetic(server: RpcServerConnection, device: int) -> None:
    """Raise RpcError unless `device` multiplies a random Q8_0 matrix correctly."""
    generator = np.random.default_rng(0)
    matrix = np.zeros((_ROW_COUNT, _WIDTH // _BLOCK_SIZE), _Q8_0_BLOCK)
    matrix["scale"], matrix["values"] = _SCALE, generator.integers(-127, 128, matrix["values"].shape)
    weights = matrix["values"].reshape(_ROW_COUNT, _WIDTH) * _SCALE
    for batch_size in _BATCH_SIZES:
        activations = generator.uniform(-1, 1, (batch_size, _WIDTH)).astype("<f4")
        expected = activations @ weights.T
        actual = np.frombuffer(_multiply(server, device, matrix.tobytes(), activations.tobytes()), "<f4")
        error = np.linalg.norm(actual - expected.ravel()) / np.linalg.norm(expected)
        if not error < _MAX_RELATIVE_ERROR:
            raise RpcError(f"a matrix product of {batch_size} columns has a relative error of {error:.2g}")


def _multiply(server: RpcServerConnection, device: int, matrix: bytes, activations: bytes) -> bytes:
    batch_size = len(activations) // (4 * _WIDTH)
    result_bytes = 4 * _ROW_COUNT * batch_size
    request = DEVICE_AND_U64.pack(device, len(matrix) + len(activations) + result_bytes)
    buffer, _ = U64_PAIR.unpack(server.call_command(RpcCommand.ALLOC_BUFFER, request))
    if not buffer:
        raise RpcError("its memory is full")
    (base,) = U64.unpack(server.call_command(RpcCommand.BUFFER_GET_BASE, U64.pack(buffer)))
    addresses = (base, base + len(matrix), base + len(matrix) + len(activations))  # each is also the tensor's ID
    matrix_layout = (_WIDTH, _ROW_COUNT, 1, 1, _Q8_0_BLOCK.itemsize, len(matrix) // _ROW_COUNT, *[len(matrix)] * 2)
    input_layout = (_WIDTH, batch_size, 1, 1, 4, 4 * _WIDTH, *[len(activations)] * 2)
    result_layout = (_ROW_COUNT, batch_size, 1, 1, 4, 4 * _ROW_COUNT, *[result_bytes] * 2)
    tensors = (
        wire.pack_tensor(addresses[0], GgmlType.Q8_0, buffer, matrix_layout, GgmlOp.NONE, 0, ()),
        wire.pack_tensor(addresses[1], GgmlType.F32, buffer, input_layout, GgmlOp.NONE, 0, ()),
        wire.pack_tensor(
            addresses[2], GgmlType.F32, buffer, result_layout, GgmlOp.MUL_MAT, COMPUTE_FLAG, addresses[:2]
        ),
    )
    for tensor, data in zip(tensors, (matrix, activations), strict=False):
        server.send_command(RpcCommand.SET_TENSOR, wire.pack_set_header(tensor, 0), data)
    nodes = DEVICE_AND_U64.pack(device, batch_size) + U32.pack(1) + U64.pack(addresses[2])
    server.send_command(RpcCommand.GRAPH_COMPUTE, nodes + U32.pack(len(tensors)) + b"".join(tensors))
    return server.call_command(RpcCommand.GET_TENSOR, tensors[2] + U64_PAIR.pack(0, result_bytes))
