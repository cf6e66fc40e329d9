"""Bidirectional copying between two streams."""

import contextlib
import socket

import trio

from p2p.network_errors import STREAM_ERRORS
from p2p.sockets import FastSocketStream


async def splice_streams(first_stream: trio.abc.Stream, second_stream: trio.abc.Stream) -> None:
    """Copy data in both directions until either stream ends."""

    async def copy_data(source: trio.abc.Stream, target: trio.abc.Stream) -> None:
        with contextlib.suppress(*STREAM_ERRORS):
            while data := await source.receive_some(1 << 18):
                await target.send_all(data)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(copy_data, first_stream, second_stream)
        nursery.start_soon(copy_data, second_stream, first_stream)


def bridge_to_socket_pair(
    nursery: trio.Nursery, stream: trio.abc.Stream, closed: trio.Event | None = None
) -> FastSocketStream:
    """Return a socket stream that takes ownership of `stream`. `closed` is set once `stream` has ended."""

    async def run_bridge() -> None:
        try:
            async with remote_end, stream:
                await splice_streams(remote_end, stream)
        finally:
            if closed is not None:
                closed.set()

    local_end, remote_end = map(FastSocketStream, socket.socketpair())
    nursery.start_soon(run_bridge)
    return local_end
