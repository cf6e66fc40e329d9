"""The protocol from the head proxy to a shard proxy: packets of RPC requests and additional operations.

The packets on a connection form one zstd stream. Its window contains the recent graphs and masks, so each new one costs
only its difference from them. A large packet that does not compress, as activations do not, bypasses that stream.
"""

import enum
import struct

import zstandard

from rpc.protocol import wire
from rpc.protocol.paged import CELL_RUN, RESTORE_HEADER
from rpc.protocol.weight_refs import CHUNK_REF
from rpc.protocol.wire import REQUEST_HEADER, ROWS, SET_HEADER_BYTES, TENSOR, U64, RpcCommand, RpcError


class ProxyOp(enum.IntEnum):
    SET_WEIGHTS = 128
    """Load weights by reference. The body is a tensor, WEIGHT_ROWS and a packed ChunkRef."""
    SEND_ACTIVATION = 129
    """Send a tensor to the next shard. The body is that of a GET_TENSOR."""
    RECV_ACTIVATION = 130
    """Receive a tensor from the previous shard. The body is a SET_TENSOR header and a size."""
    COPY = 131
    """Copy a tensor. The head has already reported success for this COPY_TENSOR, so it must succeed."""
    SET_COMPRESSED = 132
    """Set a chunk that stays compressed in the queue. The body is a SET_TENSOR header and a zstd frame."""
    SAVE_CHECKPOINT = 133
    """Store a GET result on the shard. The body is a checkpoint ID, a part index, a GET command and its body."""
    RESTORE_CHECKPOINT = 134
    """Write stored rows to a tensor. The body is a SET_TENSOR_2D header and CHECKPOINT_ROWS."""
    FREE_CHECKPOINT = 135
    """Free a stored checkpoint. The body is its ID."""
    REQUEST_ACK = 136
    """Request an ACK, which the shard sends when its server has completed all earlier operations."""
    RESTORE_ROWS = 137
    """Fill a paged tensor's cells from a snapshot. The body is a tensor, RESTORE_HEADER and each CELL_RUN."""
    SMALL_SETS = 256
    """Consecutive small SET_TENSOR frames, with their headers. `split_frames` produces this; it is never sent."""


RESPONSE, ERROR, ACK = b"\0", b"\1", b"\2"
"""The first byte of a message from a shard. RESPONSE and ERROR are followed by a length-prefixed body."""
CHECKPOINT_ROWS = struct.Struct("<QQQ")
"""A checkpoint ID, a part index and the index of the first row."""
WEIGHT_ROWS = struct.Struct("<QQQQ")
"""The offset, width and stride of a tensor's rows, and the number of bytes that earlier chunks have filled."""
_FIXED_BODY_SIZES = {
    ProxyOp.SET_WEIGHTS: TENSOR.size + WEIGHT_ROWS.size + CHUNK_REF.size,
    ProxyOp.RESTORE_CHECKPOINT: TENSOR.size + ROWS.size + CHECKPOINT_ROWS.size,
    ProxyOp.FREE_CHECKPOINT: 8,
    ProxyOp.REQUEST_ACK: 0,
    ProxyOp.SEND_ACTIVATION: TENSOR.size + 16,
    ProxyOp.RECV_ACTIVATION: SET_HEADER_BYTES + 8,
    ProxyOp.COPY: 2 * TENSOR.size,
}
_HEAD_ONLY_COMMANDS = (RpcCommand.HELLO, RpcCommand.COMM_INIT, RpcCommand.COMM_FREE)
_BODY_SIZES = {command: sizes for command, sizes in wire.BODY_SIZES.items() if command not in _HEAD_ONLY_COMMANDS}
_BODY_SIZES |= {op: range(size, size + 1) for op, size in _FIXED_BODY_SIZES.items()}
_BODY_SIZES[ProxyOp.SET_COMPRESSED] = range(SET_HEADER_BYTES, SET_HEADER_BYTES + wire.CHUNK_BYTES)
_BODY_SIZES[ProxyOp.SAVE_CHECKPOINT] = range(17 + TENSOR.size + 16, 17 + TENSOR.size + ROWS.size + 1)
_BODY_SIZES[ProxyOp.RESTORE_ROWS] = range(TENSOR.size + RESTORE_HEADER.size, wire.MAX_FRAME_BYTES, CELL_RUN.size)
_COMPRESSED, _RAW = b"\0", b"\1"
"""The last byte of a packet."""
_MIN_RAW_BYTES, _SAMPLE_BYTES = 1 << 20, 256 << 10
_WINDOW_LOG = 22
_MIN_COMPRESSIBLE_BYTES = 256 << 10


def compress_chunk(data: bytes) -> bytes | None:
    """Return `data` compressed, or None unless it is large and highly compressible, like an attention mask.

    At a long context, the mask of one batch exceeds 100 MiB. With compression many batches fit in a shard's queue, so
    the engine can keep every shard busy.
    """
    if len(data) < _MIN_COMPRESSIBLE_BYTES or len(zstandard.compress(data[:16384], -1)) > 4096:
        return None
    return compressed if len(compressed := zstandard.compress(data, -1)) < len(data) // 4 else None


def decompress_chunk(compressed: bytes) -> bytes:
    try:
        if 0 <= zstandard.frame_content_size(compressed) <= wire.CHUNK_BYTES:
            return zstandard.decompress(compressed)
    except zstandard.ZstdError as error:
        raise RpcError(f"compressed chunk of {len(compressed)} bytes is corrupt: {error}") from None
    raise RpcError(f"decompressed chunk is over the limit of {wire.CHUNK_BYTES} bytes")


class PacketEncoder:
    def __init__(self) -> None:
        # The negative level skips entropy coding, which gains little on activations and costs most of the time.
        settings = zstandard.ZstdCompressionParameters.from_level(-1, window_log=_WINDOW_LOG, hash_log=16)
        self._zstd = zstandard.ZstdCompressor(compression_params=settings).compressobj()

    def encode_packet(self, frames: bytes) -> bytes:
        if len(frames) > _MIN_RAW_BYTES and _is_incompressible(frames):
            return b"".join((U64.pack(len(frames) + 1), frames, _RAW))
        parts = self._zstd.compress(frames), self._zstd.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK), _COMPRESSED
        return b"".join((U64.pack(sum(map(len, parts))), *parts))


def _is_incompressible(frames: bytes) -> bool:
    """Judge by a sample that is long enough to show repeated rows, as in a batch of embeddings."""
    sample = memoryview(frames)[len(frames) // 2 :][:_SAMPLE_BYTES]
    return len(zstandard.compress(sample, -1)) > 0.95 * len(sample)


class PacketDecoder:
    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG).decompressobj()

    def decode_packet(self, packet: bytes) -> list[tuple[int, bytes]]:
        """Decompress `packet`, and return its operations as validated (command, body) pairs."""
        frames, payload = bytearray(), memoryview(packet)[:-1]
        if packet.endswith(_RAW):
            return split_frames(packet[:-1])
        try:
            for offset in range(0, len(payload), 8192):  # at zstd's best ratio, 8 KiB expand to MAX_FRAME_BYTES
                frames += self._zstd.decompress(payload[offset : offset + 8192])
                if len(frames) > wire.MAX_FRAME_BYTES:
                    raise RpcError(f"decompressed packet is over the limit of {wire.MAX_FRAME_BYTES} bytes")
        except zstandard.ZstdError as error:
            raise RpcError(f"packet of {len(packet)} bytes is corrupt: {error}") from None
        return split_frames(bytes(frames))


def split_frames(frames: bytes) -> list[tuple[int, bytes]]:
    operations: list[tuple[int, bytes]] = []
    offset = 0
    while offset + REQUEST_HEADER.size <= len(frames):
        if (end := wire.skip_small_sets(frames, offset)) > offset:
            operations.append((ProxyOp.SMALL_SETS, frames[offset:end]))
            offset = end
            continue
        command, size = REQUEST_HEADER.unpack_from(frames, offset)
        wire.validate_request(command, size, _BODY_SIZES)
        offset += REQUEST_HEADER.size + size
        operations.append((command, frames[offset - size : offset]))
    if offset != len(frames):
        raise RpcError(f"packet of {len(frames)} bytes ends with a truncated frame")
    return operations
