"""Builders for RPC requests in the engine's wire format."""

from rpc.protocol import wire
from rpc.protocol.wire import U64_PAIR, RpcCommand


def pack_frame(command, body=b""):
    return wire.REQUEST_HEADER.pack(command, len(body)) + body


def pack_tensor(name, elements=64, flags=0, address=1):
    shape = (elements, 1, 1, 1, 4, *[4 * elements] * 3)
    return wire.TENSOR.pack(address, 0, 7, *shape, 0, b"", flags, *[0] * 10, 0, 0, address, name, 0)


def pack_get(name, offset=0, size=256, **options):
    return pack_frame(RpcCommand.GET_TENSOR, pack_tensor(name, **options) + U64_PAIR.pack(offset, size))


def pack_set(name, data, offset=0):
    return pack_frame(RpcCommand.SET_TENSOR, wire.pack_set_header(pack_tensor(name), offset) + data)
