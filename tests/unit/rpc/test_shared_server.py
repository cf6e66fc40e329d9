"""What lets several engines share one RPC server: shared weight buffers, the lock, and graphs divided by layer."""

import itertools
import threading
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from rpc.protocol import wire
from rpc.protocol.graph import ComputeGraph
from rpc.protocol.wire import DEVICE_AND_U64, U32, U64, U64_PAIR, RpcCommand, RpcError
from rpc.shard.buffers import BufferRegistry, EngineBuffers
from rpc.transport.server_lock import ServerLock


def pack_tensor(name, address, buffer=7, token_count=1):
    shape = (8, token_count, 1, 1, 4, 32, 32 * token_count, 32 * token_count)
    return wire.TENSOR.pack(address, 0, buffer, *shape, 0, b"", 0, *[0] * 10, 0, 0, address, name, 0)


class FakeServer:
    def __init__(self):
        self.poller, self.live_buffers, self._pointers = SimpleNamespace(call_async=trio.run), set(), itertools.count(1)

    def acquire(self):
        pass

    def call_command(self, command, body):
        if command == RpcCommand.BUFFER_GET_BASE:
            return body
        self.live_buffers.add(pointer := next(self._pointers))
        return U64_PAIR.pack(pointer, DEVICE_AND_U64.unpack(body)[1])

    def send_command(self, command, body):
        assert command == RpcCommand.FREE_BUFFER
        self.live_buffers.remove(*U64.unpack(body))


def load_engine(registry, server, weight_address=100):
    """Allocate weights and a cache of the same size, and return the engine's buffers and those two pointers."""
    buffers = EngineBuffers(registry, server)
    weights, cache = (U64.unpack_from(buffers.allocate_buffer(DEVICE_AND_U64.pack(0, 1000)))[0] for _ in range(2))
    buffers.record_weights(pack_tensor(b"weight", weight_address, weights))
    buffers.finish_loading()
    return buffers, weights, cache


def test_engines_share_only_weights():
    totals, server = [], FakeServer()
    registry = BufferRegistry(lambda _device, total_bytes: totals.append(total_bytes))
    (first, *first_pointers), (_, *second_pointers) = load_engine(registry, server), load_engine(registry, server)
    assert (first_pointers, second_pointers) == ([1, 2], [1, 3])
    first.free_all()
    assert server.live_buffers == {1, 3}
    assert load_engine(registry, server)[1:] == (1, 4) and totals == [1000, 2000, 3000, 3000]


def test_engine_with_another_weight_layout_is_rejected():
    registry, server = BufferRegistry(), FakeServer()
    load_engine(registry, server)
    with pytest.raises(RpcError, match="weight elsewhere"):
        load_engine(registry, server, weight_address=200)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(0, 3), st.integers(1, 512))
def test_divided_graph_computes_each_node_once(layer_sizes, trailing_count, token_count):
    names = [name for index, size in enumerate(layer_sizes) for name in (*[b"op"] * size, b"l_out-%d" % index)]
    tensors = [
        pack_tensor(name, n + 1, token_count=token_count) for n, name in enumerate(names + [b"op"] * trailing_count)
    ]
    node_ids, count = b"".join(tensor[:8] for tensor in tensors), U32.pack(len(tensors))
    graph = ComputeGraph(DEVICE_AND_U64.pack(0, 9) + count + node_ids + count + b"".join(tensors))
    layers = graph.split_layers()
    assert graph.token_count == token_count
    assert [node for layer, _ in layers for node in layer.nodes] == list(graph.nodes)
    assert [wire.get_tensor_name(output) for _, output in layers] == [name for name in names if name != b"op"]


@pytest.mark.parametrize("node_name", [b"l_out-4", b"op"])
def test_previous_shards_output_is_never_read(node_name):
    """A graph may name the previous shard's result, whose buffer this server does not have."""
    tensors = [pack_tensor(b"l_out-3", 1, token_count=64), pack_tensor(node_name, 2, token_count=64)]
    graph = ComputeGraph(DEVICE_AND_U64.pack(0, 9) + U32.pack(1) + tensors[1][:8] + U32.pack(2) + b"".join(tensors))
    expected = tensors[1] if node_name != b"op" else None
    assert graph.get_layer_output() == expected and [output for _, output in graph.split_layers()] == [expected]


class FakePoller:
    def __init__(self):
        self.is_polling, self._wakeup = threading.Event(), threading.Event()
        self.wake = self._wakeup.set

    def poll(self):
        self.is_polling.set()
        assert self._wakeup.wait(30)


def test_decode_takes_the_server_before_prefill(monkeypatch):
    monkeypatch.setattr("rpc.transport.server_lock._PREFILL_PENALTY_SECONDS", 60)
    lock, holder, order, threads = ServerLock(), FakePoller(), [], []
    lock.acquire(holder, is_prefill=False)

    def use_server(name, poller):
        lock.acquire(poller, is_prefill=name.startswith("prefill"))
        order.append(name)
        lock.release(poller)

    for name in ("prefill 1", "decode 1", "prefill 2", "decode 2"):
        threads.append(threading.Thread(target=use_server, args=(name, poller := FakePoller())))
        threads[-1].start()
        assert poller.is_polling.wait(30)
    lock.release(holder)
    for thread in threads:
        thread.join()
    assert order == ["decode 1", "decode 2", "prefill 1", "prefill 2"]
