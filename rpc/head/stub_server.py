"""An RPC server with stub devices, so that llama.cpp's dry run can size a plan without the workers."""

import contextlib

import trio

from rpc.protocol import wire
from rpc.protocol.wire import DEVICE_AND_U64, U64_PAIR, RpcCommand, RpcError
from rpc.transport.frame_reader import FrameReader
from rpc.transport.server_connection import RpcDeviceInfo, get_static_response

_UNLIMITED_DEVICE = RpcDeviceInfo(alignment=256, max_size=1 << 62, free_bytes=1 << 50, total_bytes=1 << 50, is_cpu=True)


async def serve_stub(device_count: int, stream: trio.abc.Stream) -> None:
    reader = FrameReader(stream)
    with contextlib.suppress(RpcError, trio.BrokenResourceError):
        while True:
            command, size = await reader.read_request_header()
            if size > wire.CHUNK_BYTES:
                return
            body = await reader.read(size)
            if command == RpcCommand.ALLOC_BUFFER:  # reserving a graph allocates its buffer, which is never used
                await stream.send_all(wire.add_length_prefix(U64_PAIR.pack(1, DEVICE_AND_U64.unpack(body)[1])))
            elif command != RpcCommand.FREE_BUFFER:
                if (response := get_static_response(command, body, [_UNLIMITED_DEVICE] * device_count)) is None:
                    return
                await stream.send_all(wire.add_length_prefix(response))
