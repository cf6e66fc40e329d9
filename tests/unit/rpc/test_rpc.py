import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from rpc.protocol import operations, wire
from rpc.protocol.operations import ProxyOp
from rpc.protocol.weight_refs import ChunkRef, StridedRange, unpack_refs
from rpc.protocol.wire import RpcCommand, RpcError
from rpc.shard.operation_queue import OperationQueue
from rpc.transport.frame_reader import FrameReader
from tests.support.rpc_frames import pack_frame, pack_get, pack_set, pack_tensor


def test_tensor_header_layout():
    header = pack_tensor(b"l_out-3", flags=2)
    assert (
        len(header),
        wire.get_tensor_name(header),
        wire.get_tensor_flags(header),
        wire.get_unquantized_bytes(header),
    ) == (
        296,
        b"l_out-3",
        2,
        256,
    )


frames = st.one_of(
    st.binary(max_size=40).map(lambda data: pack_set(b"x", data)),
    st.just(pack_get(b"x")),
    st.binary(min_size=20, max_size=80).map(lambda body: pack_frame(RpcCommand.GRAPH_COMPUTE, body)),
)


@given(st.lists(st.lists(frames, min_size=1, max_size=6), max_size=5))
def test_packet_round_trip(packets):
    encoder, decoder = operations.PacketEncoder(), operations.PacketDecoder()
    for packet in map(b"".join, packets):
        decoded = decoder.decode_packet(encoder.encode_packet(packet)[8:])
        assert b"".join(body if op == ProxyOp.SMALL_SETS else pack_frame(op, body) for op, body in decoded) == packet


@given(st.lists(st.one_of(frames, st.binary(max_size=20)), max_size=5).map(b"".join), st.integers(0, 700))
def test_arbitrary_packet_raises_only_rpc_error(data, truncated_bytes):
    for parse in (operations.split_frames, operations.PacketDecoder().decode_packet):
        with contextlib.suppress(RpcError):
            assert sum(len(body) for _, body in parse(data[: len(data) - truncated_bytes])) <= len(data)


@given(st.lists(st.binary(max_size=50), max_size=8), st.integers(1, 30))
def test_frame_reader_reassembles_fragments(bodies, step):
    data = b"".join(map(wire.add_length_prefix, bodies))
    fragments = (data[position : position + step] for position in range(0, len(data), step))

    class FragmentedStream:
        async def receive_some(self, _):
            return next(fragments, b"")

    async def main():
        reader = FrameReader(FragmentedStream())
        assert [await reader.read_prefixed() for _ in bodies] == bodies
        with pytest.raises(wire.ConnectionClosedError):
            await reader.read(1)

    trio.run(main)


@pytest.mark.parametrize("command", [7, 14, 20, 22, 23, 255])
def test_shard_rejects_disallowed_commands(command):
    with pytest.raises(RpcError, match="not allowed"):
        operations.split_frames(pack_frame(command, bytes(24)))


def test_oversized_packet_is_rejected():
    with pytest.raises(RpcError, match="over the limit"):
        operations.PacketDecoder().decode_packet(
            operations.PacketEncoder().encode_packet(bytes(wire.MAX_FRAME_BYTES + 1))[8:]
        )


def test_similar_graph_compresses_to_delta():
    encoder, graph = operations.PacketEncoder(), bytearray(random.Random(0).randbytes(130_000))
    encoder.encode_packet(bytes(graph))
    graph[::2000] = bytes(65)
    assert len(encoder.encode_packet(bytes(graph))) < 2000


def test_activations_bypass_compression():
    encoder, decoder, generator = operations.PacketEncoder(), operations.PacketDecoder(), random.Random(0)
    graph = pack_frame(RpcCommand.GRAPH_COMPUTE, generator.randbytes(100_000))
    activations, embeddings = (pack_set(b"x", generator.randbytes(size) * (2**21 // size)) for size in (2**21, 2**13))
    sizes = []
    for frames in (graph, activations, activations, activations, graph, embeddings):
        sizes.append(len(packet := encoder.encode_packet(frames)))
        assert pack_frame(*decoder.decode_packet(packet[8:])[0]) == frames
    assert sizes[1] == len(activations) + 9 and sizes[4] < 1000 and sizes[5] < 20_000


def test_only_new_buffers_bypass_queued_weights():
    queue, old, new = OperationQueue(), b"old-ptr-", b"new-ptr-"
    queue.unwritten_buffers.add(old)
    queue.push(ProxyOp.SET_WEIGHTS, b"")
    queue.push(RpcCommand.ALLOC_BUFFER, b"")
    assert queue.pop()[0] == RpcCommand.ALLOC_BUFFER
    queue.unwritten_buffers.add(new)
    later = [(RpcCommand.BUFFER_CLEAR, old), (RpcCommand.FREE_BUFFER, old), (RpcCommand.ALLOC_BUFFER, b"")]
    for operation in [(RpcCommand.BUFFER_CLEAR, new), *later]:
        queue.push(*operation)
    assert [queue.pop() for _ in range(5)] == [(RpcCommand.BUFFER_CLEAR, new), (ProxyOp.SET_WEIGHTS, b""), *later]


@given(st.integers(1, 9), st.integers(0, 9), st.integers(1, 12), st.integers(0, 9), st.integers(1, 40))
def test_chunk_slices_concatenate_to_columns(width, gap, rows, skipped, chunk_size):
    byte_range = StridedRange(100 + skipped % (gap + 1), width, width + gap, rows)
    file, extracted = random.Random(0).randbytes(100 + rows * byte_range.stride), b""
    for offset in range(100, len(file), chunk_size):
        data = file[offset : offset + chunk_size]
        if ref := ChunkRef(bytes(32), 0, offset, len(data)).intersect_range(byte_range):
            assert unpack_refs(ref.pack()) == [ref] and byte_range.count_bytes_before(offset) == len(extracted)
            assert len(ref.extract_slice(data)) == ref.length and ref.is_whole == (ref.length == len(data))
            extracted += ref.extract_slice(data)
    assert extracted == b"".join(file[byte_range.start + row * byte_range.stride :][:width] for row in range(rows))


@given(st.builds(StridedRange, st.integers(-50, 50), *[st.integers(0, 20) | st.just(1 << 31)] * 3))
def test_accepted_slice_fits_its_chunk(byte_range):
    with contextlib.suppress(RpcError):
        (ref,) = unpack_refs(ChunkRef(bytes(32), 0, 0, 30, byte_range).pack())
        assert 0 < len(ref.extract_slice(bytes(30))) == ref.length <= 30


def test_compression_is_thread_safe():
    masks = [(bytes(3000 + n) + b"\0\xfc" * 2500) * 400 for n in range(4)] * 25
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda mask: operations.decompress_chunk(operations.compress_chunk(mask)) == mask, masks))
