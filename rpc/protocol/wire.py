"""llama.cpp's RPC protocol 10.0, as defined in ggml/src/ggml-rpc/ggml-rpc.cpp.

A request is a command byte, a 64-bit length and a body. Some commands have a response: a length and a body.
"""

import enum
import struct
from collections.abc import Sequence

from rpc.protocol.ggml import ELEMENT_BYTES

MAX_FRAME_BYTES = 256 << 20
"""The largest body that is buffered. The two SET commands are processed in chunks, so they may be larger."""
CHUNK_BYTES = 4 << 20
SMALL_SET_BYTES = 16 << 10


class RpcError(Exception):
    """A fatal error on an RPC connection."""


class ConnectionClosedError(RpcError):
    """The peer closed the connection."""


class RpcCommand(enum.IntEnum):
    """The commands that an engine may send.

    No COMM_* command reaches a server, because the server would open unencrypted connections of its own.
    """

    ALLOC_BUFFER = 0
    GET_ALIGNMENT = 1
    GET_MAX_SIZE = 2
    BUFFER_GET_BASE = 3
    FREE_BUFFER = 4
    BUFFER_CLEAR = 5
    SET_TENSOR = 6
    GET_TENSOR = 8
    COPY_TENSOR = 9
    GRAPH_COMPUTE = 10
    GET_DEVICE_MEMORY = 11
    INIT_TENSOR = 12
    GET_ALLOC_SIZE = 13
    HELLO = 14
    DEVICE_COUNT = 15
    GRAPH_RECOMPUTE = 16
    MEMSET_TENSOR = 17
    SET_TENSOR_2D = 18
    GET_TENSOR_2D = 19
    COMM_INIT = 20
    COMM_ALLREDUCE = 21
    COMM_FREE = 22


REQUEST_HEADER = struct.Struct("<BQ")
U32, U64 = struct.Struct("<I"), struct.Struct("<Q")
U64_PAIR = struct.Struct("<QQ")
ROWS = struct.Struct("<QQQQ")
"""The fields after the tensor in the 2D commands: offset, row size, row count and stride."""
DEVICE_AND_U64 = struct.Struct("<IQ")
TENSOR = struct.Struct("<QIQ4I4II64si10QQQQ64si")
"""The `rpc_tensor` struct. The following slices are the byte ranges of its fields."""
TYPE_FIELD, SHAPE_FIELD, STRIDES_FIELD, OP_FIELD = slice(8, 12), slice(20, 36), slice(36, 52), slice(52, 56)
FLAGS_FIELD, SOURCES_FIELD = slice(120, 124), slice(124, 204)
VIEW_SOURCE_FIELD, NAME_FIELD = slice(204, 212), slice(228, 292)
BUFFER_FIELD, DATA_FIELD = slice(12, 20), slice(220, 228)
_DIMENSIONS = struct.Struct("<4I")
SET_HEADER_BYTES = TENSOR.size + 9
"""The size of the tensor, cache flag and offset that precede the data of a SET_TENSOR."""
_SET_TENSOR_BYTE = bytes([RpcCommand.SET_TENSOR])
_SET_DATA_OFFSET = REQUEST_HEADER.size + SET_HEADER_BYTES
NO_CAPABILITIES = bytes(24)
"""The capabilities in a HELLO. Any other value would negotiate RDMA, which bypasses the encrypted stream."""
PROTOCOL_VERSION = bytes([10, 0, 2])

_FIXED_BODY_SIZES = {
    RpcCommand.ALLOC_BUFFER: 12,
    RpcCommand.GET_ALIGNMENT: 4,
    RpcCommand.GET_MAX_SIZE: 4,
    RpcCommand.BUFFER_GET_BASE: 8,
    RpcCommand.FREE_BUFFER: 8,
    RpcCommand.BUFFER_CLEAR: 9,
    RpcCommand.GET_TENSOR: TENSOR.size + 16,
    RpcCommand.COPY_TENSOR: 2 * TENSOR.size,
    RpcCommand.GET_DEVICE_MEMORY: 4,
    RpcCommand.INIT_TENSOR: TENSOR.size,
    RpcCommand.GET_ALLOC_SIZE: 4 + 11 * TENSOR.size,
    RpcCommand.HELLO: len(NO_CAPABILITIES),
    RpcCommand.DEVICE_COUNT: 0,
    RpcCommand.GRAPH_RECOMPUTE: 12,
    RpcCommand.MEMSET_TENSOR: TENSOR.size + 17,
    RpcCommand.GET_TENSOR_2D: TENSOR.size + ROWS.size,
    RpcCommand.COMM_INIT: 80,
    RpcCommand.COMM_ALLREDUCE: 4 + TENSOR.size,
    RpcCommand.COMM_FREE: 4,
}
BODY_SIZES: dict[int, range] = {
    **{command: range(size, size + 1) for command, size in _FIXED_BODY_SIZES.items()},
    RpcCommand.SET_TENSOR: range(SET_HEADER_BYTES, 1 << 40),
    RpcCommand.SET_TENSOR_2D: range(TENSOR.size + ROWS.size, 1 << 40),
    RpcCommand.GRAPH_COMPUTE: range(20, MAX_FRAME_BYTES),
}


def validate_request(command: int, size: int, sizes: dict[int, range] = BODY_SIZES) -> None:
    if command not in sizes:
        raise RpcError(f"RPC command {command} is not allowed")
    if size not in sizes[command]:
        raise RpcError(f"RPC command {command} cannot have a body of {size} bytes")


def add_length_prefix(body: bytes) -> bytes:
    return U64.pack(len(body)) + body


def parse_length_prefix(data: bytes | bytearray, offset: int) -> int:
    """Return the length prefix of the response or packet at `offset`. Raise RpcError if it exceeds the limit."""
    size: int = U64.unpack_from(data, offset)[0]
    if size > MAX_FRAME_BYTES:
        raise RpcError(f"an RPC frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
    return size


def get_tensor_name(tensor: bytes) -> bytes:
    return tensor[NAME_FIELD].partition(b"\0")[0]


def get_tensor_flags(tensor: bytes) -> int:
    return tensor[FLAGS_FIELD.start]


def get_tensor_shape(tensor: bytes) -> tuple[int, ...]:
    return _DIMENSIONS.unpack_from(tensor, SHAPE_FIELD.start)


def get_row_bytes(tensor: bytes) -> int:
    return int(_DIMENSIONS.unpack_from(tensor, STRIDES_FIELD.start)[1])


def get_unquantized_bytes(tensor: bytes) -> int | None:
    """Return the number of bytes that `tensor` spans, or None if it is quantized or empty."""
    _, tensor_type, _, *shape = TENSOR.unpack_from(tensor)[:11]
    if tensor_type not in ELEMENT_BYTES or not all(shape[:4]):
        return None
    last_offset: int = sum((count - 1) * stride for count, stride in zip(shape[:4], shape[4:], strict=True))
    return last_offset + ELEMENT_BYTES[tensor_type]


def get_tensor_signature(tensor: bytes) -> bytes:
    """Return the type, shape, strides, operation and parameters of `tensor`, without its addresses and name."""
    return tensor[TYPE_FIELD] + tensor[SHAPE_FIELD.start : FLAGS_FIELD.start]


def pack_tensor(
    address: int, tensor_type: int, buffer: int, layout: Sequence[int], op: int, flags: int, sources: Sequence[int]
) -> bytes:
    """Serialize an unnamed tensor whose ID is its `address`. `layout` is its four dimensions and its four strides."""
    all_sources = (*sources, *[0] * (10 - len(sources)))
    return TENSOR.pack(address, tensor_type, buffer, *layout, op, b"", flags, *all_sources, 0, 0, address, b"", 1)


def pack_set_header(tensor: bytes, offset: int) -> bytes:
    return tensor[: TENSOR.size] + b"\0" + U64.pack(offset)


def skip_small_sets(data: bytes | bytearray, offset: int, stop_pattern: bytes | None = None) -> int:
    """Return the end offset of the complete, small SET_TENSOR frames that start at `offset`.

    The scan stops before a frame whose data contains `stop_pattern`. Most frames of a decode step are of this kind, and
    are forwarded without parsing.
    """
    while data[offset : offset + 1] == _SET_TENSOR_BYTE and offset + _SET_DATA_OFFSET <= len(data):
        end = offset + REQUEST_HEADER.size + U64.unpack_from(data, offset + 1)[0]
        if not offset + _SET_DATA_OFFSET <= end <= min(len(data), offset + _SET_DATA_OFFSET + SMALL_SET_BYTES):
            break
        if stop_pattern and data.find(stop_pattern, offset + _SET_DATA_OFFSET, end) >= 0:
            break
        offset = end
    return offset
