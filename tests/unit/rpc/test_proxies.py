"""The head and shard proxies on socket pairs. Each test simulates the engine, the servers or the other proxy."""

import contextlib
import gc
import random
import socket
import weakref

import pytest
import trio

from p2p.errors import get_primary_error
from p2p.sockets import FastSocketStream
from rpc.head import pipeline_state
from rpc.head.proxy import HeadProxy
from rpc.head.shard_connection import ShardDisconnectedError, ShardSpec
from rpc.protocol import ggml, operations, wire
from rpc.protocol.operations import ACK, CHECKPOINT_ROWS, WEIGHT_ROWS, ProxyOp
from rpc.protocol.weight_refs import ChunkRef, StridedRange
from rpc.protocol.wire import ROWS, TENSOR, RpcCommand, RpcError
from rpc.shard.buffers import BufferRegistry
from rpc.shard.peers import ShardPeerGroup
from rpc.shard.proxy import ShardContext, pack_error_frame, run_shard_proxy
from rpc.transport.frame_reader import FrameReader
from rpc.transport.poller import Poller
from rpc.transport.server_connection import RpcDeviceInfo, RpcServerConnection
from tests.support.rpc_frames import pack_frame, pack_get, pack_set, pack_tensor

pytestmark = pytest.mark.timeout(60)

GPU = RpcDeviceInfo(128, 1 << 40, 1 << 30, 1 << 31, is_cpu=False)
WEIGHT_REFS = [ChunkRef(b"a" * 32, 1, 4096, wire.CHUNK_BYTES), ChunkRef(b"b" * 32, 1, 4096 + wire.CHUNK_BYTES, 50_000)]
STATE_TENSOR = b"cache_s_l0"


@pytest.fixture
def no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def track_instances(monkeypatch, class_name):
    """Return a weak set of the live instances of a class in `operations`."""
    instances, original_class = weakref.WeakSet(), getattr(operations, class_name)

    def create_instance():
        instances.add(instance := original_class())
        return instance

    monkeypatch.setattr(operations, class_name, create_instance)
    return instances


class FakeEndpoint:
    """The test's end of a socket pair."""

    def __init__(self):
        self.proxy_socket, test_socket = socket.socketpair()
        self.stream = FastSocketStream(test_socket)
        self.reader, self.send = FrameReader(self.stream), self.stream.send_all


class HeadProxyHarness:
    """A head proxy with two fake shards."""

    def __init__(self, nursery, trusted=True, **first_shard):
        self.shards, self.engine, self.memory = [FakeEndpoint(), FakeEndpoint()], [FakeEndpoint(), FakeEndpoint()], []
        shards = [ShardSpec("b", self.shards[0].proxy_socket, [GPU], frozenset({b"l_out-3"}), **first_shard)]
        shards.append(ShardSpec("c", self.shards[1].proxy_socket, [GPU]))
        self._decoders = [operations.PacketDecoder(), operations.PacketDecoder()]

        async def get_chunks(location):
            return WEIGHT_REFS

        async def is_engine():
            return trusted

        tensor_locations = {b"weight": (1, 4096, wire.CHUNK_BYTES + 50_000)}
        self.proxy = HeadProxy(shards, tensor_locations, get_chunks, lambda step, size: iter(self.memory))
        nursery.start_soon(self.proxy.run)
        for index, endpoint in enumerate(self.engine):
            stream = trio.SocketStream(trio.socket.from_stdlib_socket(endpoint.proxy_socket))
            nursery.start_soon(self.proxy.serve_connection, index, stream, is_engine)

    def finish_loading(self):
        self.proxy.finish_loading()
        return self

    async def call_proxy(self, index, request):
        await self.engine[index].send(request)
        return await self.engine[index].reader.read_prefixed()

    async def receive_until(self, index, last):
        """Return the operations that shard `index` receives, through the packet that ends with the command `last`."""
        received = []
        while not received or received[-1][0] != last:
            received += self._decoders[index].decode_packet(await self.shards[index].reader.read_prefixed())
        return received

    async def call_shard(self, index, request, data):
        """Send `request`, and respond from the shard with `data`. Return the engine's response and the shard's
        operations.
        """
        await self.engine[index].send(request)
        received = await self.receive_until(
            index, RpcCommand.GET_ALLOC_SIZE if request[0] == 13 else RpcCommand.GET_TENSOR
        )
        await self.shards[index].send(b"\0" + wire.add_length_prefix(data))
        return await self.engine[index].reader.read_prefixed(), received


@contextlib.asynccontextmanager
async def expect_failure(error_type, match, **options):
    with pytest.raises(ExceptionGroup) as caught:
        async with trio.open_nursery() as nursery:
            yield HeadProxyHarness(nursery, **options)
    error = get_primary_error(caught.value)
    assert isinstance(error, error_type) and match in repr(vars(error)) + str(error)


async def test_activations_bypass_head(nursery):
    harness = HeadProxyHarness(nursery).finish_loading()
    placeholder = await harness.call_proxy(0, pack_set(b"pos", b"1234") + pack_get(b"l_out-3"))
    assert [op for op, _ in await harness.receive_until(0, ProxyOp.SEND_ACTIVATION)] == [
        ProxyOp.SMALL_SETS,
        ProxyOp.SEND_ACTIVATION,
    ]
    result, received = await harness.call_shard(
        1, pack_set(b"RPC1#l_out-3#0", placeholder) + pack_get(b"l_out-7"), b"result"
    )
    assert result == b"result" and [op for op, _ in received] == [ProxyOp.RECV_ACTIVATION, RpcCommand.GET_TENSOR]
    assert not any(placeholder[:16] in body for _, body in received) and harness.proxy.packet_count == 2


async def test_output_tensor_gets_no_placeholder(nursery):
    response, _ = await HeadProxyHarness(nursery).call_shard(0, pack_get(b"l_out-3", flags=ggml.OUTPUT_FLAG), b"real")
    assert response == b"real"


async def test_read_fails_with_outstanding_placeholder(monkeypatch):
    monkeypatch.setattr(pipeline_state, "PLACEHOLDER_TIMEOUT_SECONDS", 0.1)
    async with expect_failure(RpcError, "kept a tensor") as harness:
        await harness.call_proxy(0, pack_get(b"l_out-3"))
        await harness.call_shard(1, pack_get(b"l_out-7"), b"result")
        raise AssertionError("the proxy returned tensor data")


async def test_slow_shard_extends_placeholder_timeout(nursery, monkeypatch):
    monkeypatch.setattr(pipeline_state, "PLACEHOLDER_TIMEOUT_SECONDS", 0.5)
    harness = HeadProxyHarness(nursery).finish_loading()
    placeholder = await harness.call_proxy(0, pack_get(b"l_out-3"))
    large = pack_set(b"x", random.Random(0).randbytes(2 * wire.CHUNK_BYTES))
    nursery.start_soon(harness.engine[1].send, large + pack_set(b"RPC1#l_out-3#0", placeholder))
    await harness.engine[0].send(pack_get(b"other"))
    await trio.sleep(1.5)
    await harness.receive_until(1, ProxyOp.RECV_ACTIVATION)
    assert [op for op, _ in await harness.receive_until(0, RpcCommand.GET_TENSOR)] == [
        ProxyOp.SEND_ACTIVATION,
        RpcCommand.GET_TENSOR,
    ]


async def test_consumed_placeholder_wakes_reader(nursery, monkeypatch):
    monkeypatch.setattr(pipeline_state, "PLACEHOLDER_TIMEOUT_SECONDS", 3600)
    harness = HeadProxyHarness(nursery).finish_loading()
    for _ in range(50):
        placeholder = await harness.call_proxy(0, pack_get(b"l_out-3"))
        nursery.start_soon(harness.engine[1].send, pack_set(b"RPC1#l_out-3#0", placeholder))
        assert (await harness.call_shard(0, pack_get(b"other"), b"real"))[0] == b"real"
        await harness.receive_until(1, ProxyOp.RECV_ACTIVATION)


async def test_failed_head_proxy_frees_buffers(monkeypatch, no_garbage_collector):
    encoders = track_instances(monkeypatch, "PacketEncoder")
    with pytest.raises(ExceptionGroup) as caught:
        async with trio.open_nursery() as nursery:
            harness = HeadProxyHarness(nursery).finish_loading()
            placeholder = await harness.call_proxy(0, pack_get(b"l_out-3"))
            await harness.call_shard(1, pack_set(b"RPC1#l_out-3#0", placeholder) + pack_get(b"l_out-7"), b"result")
            assert len(encoders) == 2
            await harness.shards[0].send(pack_error_frame(b"why"))
    assert isinstance(get_primary_error(caught.value), ShardDisconnectedError) and not encoders


async def test_idle_proxy_receives_shard_error():
    async with expect_failure(ShardDisconnectedError, "'index': 1, 'report': b'why'") as harness:
        await harness.shards[1].send(pack_error_frame(b"why"))


async def test_shard_error_leaves_engine_connected():
    """A disconnected engine would abort, and the abort could be reported instead of the shard's error."""
    async with expect_failure(ShardDisconnectedError, "why") as harness:
        await harness.call_proxy(0, pack_get(b"l_out-3"))
        await harness.shards[0].send(pack_error_frame(b"why"))
    with pytest.raises(BlockingIOError):
        harness.engine[0].stream.socket.recv(1)
    harness.proxy.close()
    assert harness.engine[0].stream.socket.recv(1) == b""


async def test_backpressure_limits_unacked_batches(nursery):
    harness, values = HeadProxyHarness(nursery).finish_loading(), random.Random(0).randbytes(1 << 19)
    elements = {"size": len(values), "elements": len(values) // 4}

    async def send_batch(number):
        placeholder = await harness.call_proxy(
            0, pack_set(b"RPC0#embd#%d" % number, values) + pack_get(b"l_out-3", **elements)
        )
        await harness.engine[1].send(pack_set(b"RPC1#l_out-3#%d" % number, placeholder))
        await harness.receive_until(1, ProxyOp.RECV_ACTIVATION)

    async def run_first_shard():
        while True:
            for op, _ in await harness.receive_until(0, ProxyOp.SEND_ACTIVATION):
                await harness.shards[0].send(ACK * (op == ProxyOp.REQUEST_ACK))

    async def run_engine():
        for number in range(9):
            await send_batch(number)
            sent.append(number)

    async def wait_for_batches(batch_count):
        while len(sent) < batch_count or not harness.proxy.is_waiting:
            await trio.sleep(0.01)
        await trio.sleep(0.3)  # time for an excess batch to pass

    sent = []
    nursery.start_soon(run_first_shard)
    nursery.start_soon(run_engine)
    await wait_for_batches(2)
    assert sent == [0, 1] and harness.proxy.is_waiting
    await harness.shards[1].send(ACK)
    await wait_for_batches(3)
    assert sent == [0, 1, 2]


async def test_weights_are_sent_as_references(nursery):
    harness, size = HeadProxyHarness(nursery), wire.CHUNK_BYTES + 50_000
    await harness.engine[0].send(pack_set(b"weight", bytes(size)) + pack_get(b"l_out-3"))
    assert (await harness.receive_until(0, ProxyOp.SEND_ACTIVATION))[:-1] == [
        (ProxyOp.SET_WEIGHTS, pack_tensor(b"weight") + WEIGHT_ROWS.pack(0, size, size, filled) + ref.pack())
        for filled, ref in zip((0, wire.CHUNK_BYTES), WEIGHT_REFS, strict=True)
    ]
    assert harness.proxy.finish_loading() == {b"weight"}


async def test_small_weight_slice_is_sent_as_reference(nursery):
    harness = HeadProxyHarness(nursery, slices={b"weight": [StridedRange(1000, 64, wire.CHUNK_BYTES + 50_000, 1)]})
    await harness.engine[0].send(pack_set(b"weight", bytes(64)))
    ((_, body),) = await harness.receive_until(0, ProxyOp.SET_WEIGHTS)
    assert body.endswith(WEIGHT_REFS[0]._replace(byte_range=StridedRange(1000, 64, 64, 1)).pack())


async def test_unplanned_weight_slice_is_rejected():
    async with expect_failure(RpcError, "did not load weight as") as harness:
        await harness.engine[0].send(pack_set(b"weight", bytes(50_000)))


async def test_mask_is_compressed_losslessly(nursery):
    harness, mask = HeadProxyHarness(nursery), (bytes(3000) + b"\0\xfc" * 2500) * 1000
    nursery.start_soon(harness.engine[0].send, pack_set(b"kq_mask", mask) + pack_get(b"l_out-3"))
    received = await harness.receive_until(0, ProxyOp.SEND_ACTIVATION)
    assert sum(len(body) for _, body in received) < len(mask) / 100
    assert b"".join(operations.decompress_chunk(body[wire.SET_HEADER_BYTES :]) for _, body in received[:-1]) == mask
    with pytest.raises(RpcError, match="over the limit"):
        operations.decompress_chunk(operations.compress_chunk(bytes(wire.CHUNK_BYTES + 1)))


async def test_head_serves_repeated_queries(nursery):
    harness = HeadProxyHarness(nursery)
    assert await harness.call_proxy(0, pack_frame(RpcCommand.HELLO, b"\1" * 24)) == bytes([10, 0, 2]) + bytes(25)
    assert await harness.call_proxy(0, pack_frame(RpcCommand.GET_ALIGNMENT, bytes(4))) == wire.U64.pack(128)
    assert await harness.call_proxy(0, pack_frame(RpcCommand.COMM_INIT, bytes(80))) == b"\1"

    def pack_size_query(address, source_elements):
        operands = pack_tensor(b"x", address=address) + pack_tensor(b"", source_elements) * 10
        return pack_frame(RpcCommand.GET_ALLOC_SIZE, bytes(4) + operands)

    response, received = await harness.call_shard(0, pack_size_query(1, 8), b"first")
    assert response == await harness.call_proxy(0, pack_size_query(2, 8)) == b"first" and len(received) == 1
    assert (await harness.call_shard(0, pack_size_query(1, 9), b"second"))[0] == b"second"


async def test_untrusted_client_is_not_forwarded(nursery):
    harness = HeadProxyHarness(nursery, trusted=False)
    await harness.engine[0].send(pack_set(b"x", b"data") + pack_get(b"x"))
    with trio.move_on_after(0.3) as timeout_scope:
        await harness.receive_until(0, RpcCommand.GET_TENSOR)
    assert timeout_scope.cancelled_caught


async def test_checkpoint_restores_regrouped_rows(nursery):
    harness = HeadProxyHarness(nursery, state_tensors={STATE_TENSOR}, checkpoint_capacity=1 << 20).finish_loading()
    saved = (
        await harness.call_proxy(0, pack_get(STATE_TENSOR, 0, 768))
        + b"r" * 256
        + await harness.call_proxy(0, pack_get(STATE_TENSOR, 2560, 256))
    )
    await harness.engine[0].send(
        pack_set(STATE_TENSOR, saved[:256], 5120) + pack_set(STATE_TENSOR, saved[256:], 0) + pack_get(b"l_out-3")
    )
    received = await harness.receive_until(0, ProxyOp.SEND_ACTIVATION)
    assert [op for op, _ in received[:2]] == [ProxyOp.SAVE_CHECKPOINT, ProxyOp.SAVE_CHECKPOINT]
    assert [body[TENSOR.size :] if op == ProxyOp.RESTORE_CHECKPOINT else body for op, body in received[2:-1]] == [
        ROWS.pack(5120, 256, 1, 256) + CHECKPOINT_ROWS.pack(16, 0, 0),
        ROWS.pack(0, 256, 2, 256) + CHECKPOINT_ROWS.pack(16, 0, 1),
        pack_set(STATE_TENSOR, b"r" * 256, 512),
        ROWS.pack(768, 256, 1, 256) + CHECKPOINT_ROWS.pack(16, 1, 0),
    ]


async def test_only_unreferenced_checkpoints_are_freed():
    step = pack_frame(RpcCommand.GRAPH_RECOMPUTE, bytes(12))
    async with expect_failure(
        RpcError, "does not have", state_tensors={STATE_TENSOR}, checkpoint_capacity=512
    ) as harness:
        harness.finish_loading().memory += [
            await harness.call_proxy(0, step + pack_get(STATE_TENSOR)) for _ in range(2)
        ]
        assert (await harness.call_shard(0, step + pack_get(STATE_TENSOR), b"real"))[0] == b"real", (
            "capacity is exhausted"
        )
        dropped = harness.memory.pop(0)
        assert (await harness.call_proxy(0, step + pack_get(STATE_TENSOR)))[:16] == dropped[:16]
        assert [
            body
            for op, body in await harness.receive_until(0, ProxyOp.SAVE_CHECKPOINT)
            if op == ProxyOp.FREE_CHECKPOINT
        ] == [wire.U64.pack(16)]
        await harness.engine[0].send(pack_set(STATE_TENSOR, dropped))


async def test_unsupported_copy_falls_back_to_proxy(nursery):
    head, server = FakeEndpoint(), FakeEndpoint()
    connection = RpcServerConnection(server.proxy_socket, Poller())
    nursery.start_soon(run_shard_proxy, head.proxy_socket, connection, ShardContext())
    await head.send(
        operations.PacketEncoder().encode_packet(pack_frame(ProxyOp.COPY, pack_tensor(b"from") + pack_tensor(b"to")))
    )
    await server.send(wire.add_length_prefix(b"\0") + wire.add_length_prefix(b"d" * 256))
    expected = (
        pack_frame(RpcCommand.COPY_TENSOR, pack_tensor(b"from") + pack_tensor(b"to"))
        + pack_get(b"from")
        + pack_set(b"to", b"d" * 256)
    )
    assert await server.reader.read(len(expected)) == expected


@pytest.mark.parametrize(
    "last_frame",
    [
        pytest.param(b"", id="disconnected"),
        pytest.param(pack_frame(RpcCommand.ALLOC_BUFFER, bytes(12)), id="event-loop-error"),
        pytest.param(pack_frame(ProxyOp.SET_COMPRESSED, bytes(wire.SET_HEADER_BYTES + 1)), id="thread-error"),
    ],
)
async def test_stopped_shard_proxy_frees_buffers(monkeypatch, no_garbage_collector, last_frame):
    decoders, errors = track_instances(monkeypatch, "PacketDecoder"), []
    head, server, encoder = FakeEndpoint(), FakeEndpoint(), operations.PacketEncoder()
    connection = RpcServerConnection(server.proxy_socket, Poller())

    def reject_allocation(device, total_bytes):
        raise RpcError("out of memory")

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                run_shard_proxy, head.proxy_socket, connection, ShardContext(buffers=BufferRegistry(reject_allocation))
            )
            await head.send(encoder.encode_packet(pack_get(b"x")))
            await server.send(wire.add_length_prefix(b"data"))
            assert await head.reader.read(1) == operations.RESPONSE and len(decoders) == 1
            await (head.send(encoder.encode_packet(last_frame)) if last_frame else head.stream.aclose())
    except* RpcError as group:
        errors.append(group)
    assert bool(errors) == bool(last_frame) and not decoders


async def test_head_disconnect_interrupts_allreduce():
    head, server, frozen, poller = FakeEndpoint(), FakeEndpoint(), FakeEndpoint(), Poller()

    async def connect(rank):
        return frozen.proxy_socket

    connection, peers = RpcServerConnection(server.proxy_socket, poller), ShardPeerGroup(0, 2, connect, poller)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_shard_proxy, head.proxy_socket, connection, ShardContext(), peers)
        await head.send(
            operations.PacketEncoder().encode_packet(
                pack_frame(RpcCommand.COMM_ALLREDUCE, bytes(4) + pack_tensor(b"sum"))
            )
        )
        assert await server.reader.read(len(pack_get(b"sum"))) == pack_get(b"sum"), (
            "the server never sees a COMM command"
        )
        await server.send(wire.add_length_prefix(b"p" * 256))
        assert await frozen.reader.read(256) == b"p" * 256
        await head.stream.aclose()
