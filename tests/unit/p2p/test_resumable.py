"""A stream delivers every byte in order when its transport is replaced."""

import hashlib
import random
import socket

import pytest
import trio
import trio.testing

from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.channel import Channel, receive_exactly
from p2p.sockets import FastSocketStream
from p2p.streams.paths import FAILOVER_RESPONSE_COUNT, NetworkPath, PathTarget, select_path
from p2p.streams.resumable import ResumableStream, UnknownStream
from rpc.transport.buffered_socket import BufferedSocket
from rpc.transport.poller import Poller

DATA = random.Random(0).randbytes(24 << 20)
TOKEN = Token("a secret of more than twenty characters")


async def connect_tls():
    """Return the two ends of a TLS connection on loopback."""
    ends = {}

    async def accept_stream():
        ends["server"] = await TlsCredentials(TOKEN, "server").accept(await listener.accept())

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(accept_stream)
        ends["client"] = await TlsCredentials(TOKEN, "client").connect(listener.socket.getsockname(), "server")
    return ends["client"], ends["server"]


def connect_socket_pair():
    return tuple(map(FastSocketStream, socket.socketpair()))


def start_streams(nursery, transports):
    streams = [ResumableStream(transport) for transport in transports]
    for stream in streams:
        nursery.start_soon(stream.run)
    return streams


def start_disconnected_streams(nursery):
    """Return two streams whose transports are not connected to each other, and the sockets that must stay open."""
    pairs = [connect_socket_pair(), connect_socket_pair()]
    return start_streams(nursery, [local_end for local_end, _ in pairs]), pairs


async def resume_both(streams, transports):
    async with trio.open_nursery() as nursery:
        for stream, transport in zip(streams, transports, strict=True):
            nursery.start_soon(stream.resume, transport)


@pytest.mark.parametrize("user", ["task", "thread"])
async def test_migration_under_load_preserves_data(nursery, user):
    local_end, remote_end = streams = start_streams(nursery, await connect_tls())
    migration_count, step_size = 0, 1 << 20

    async def echo_in_task():
        async for data in remote_end:
            await remote_end.send_all(data)

    async def echo_in_thread():
        def echo_data():
            buffered_socket = BufferedSocket(remote_end.socket, poller)
            for _ in range(len(DATA) // 4096):
                buffered_socket.send(buffered_socket.read(4096))

        with Poller() as poller:
            await poller.run(echo_data)

    nursery.start_soon(echo_in_task if user == "task" else echo_in_thread)
    nursery.start_soon(local_end.send_all, DATA)
    digest = hashlib.sha256()
    for migration_count in range(len(DATA) // step_size):
        digest.update(await receive_exactly(local_end, step_size))
        await resume_both(streams, await connect_tls() if migration_count % 4 else connect_socket_pair())
    assert digest.digest() == hashlib.sha256(DATA).digest()
    assert local_end.socket.history_offset == len(DATA)


async def test_resume_replays_through_eof(nursery):
    streams, _pairs = start_disconnected_streams(nursery)
    await streams[0].send_all(DATA[:50_000])
    await streams[0].aclose()
    await resume_both(streams, await connect_tls())
    assert b"".join([data async for data in streams[1]]) == DATA[:50_000]
    await streams[1].aclose()
    for stream in streams:
        await stream.finished.wait()
    await trio.testing.wait_all_tasks_blocked()
    assert [stream.socket.fileno() for stream in streams] == [-1, -1]


async def test_interrupted_handshake_is_superseded(nursery):
    streams = start_streams(nursery, await connect_tls())
    await streams[1].send_all(b"before")
    unanswered, _other_end = connect_socket_pair()
    nursery.start_soon(streams[0].resume, unanswered)
    await trio.testing.wait_all_tasks_blocked()
    nursery.start_soon(streams[0].send_all, b"during")
    await resume_both(streams, await connect_tls())
    assert [await receive_exactly(stream, 6) for stream in streams] == [b"before", b"during"]


async def test_unknown_stream_ends_after_delivered_bytes(nursery):
    transport, peer = connect_socket_pair()
    (stream,) = start_streams(nursery, [transport])
    await peer.send_all(b"last")
    local_end, remote_end = connect_socket_pair()
    await Channel(remote_end).send(UnknownStream())
    await stream.resume(local_end)
    assert [data async for data in stream] == [b"last"]
    with pytest.raises(trio.BrokenResourceError):
        await stream.send_all(b"more")


async def test_suspended_stream_times_out(nursery, autojump_clock):
    (stream, _), _pairs = start_disconnected_streams(nursery)
    local_end, _remote_end = connect_socket_pair()
    await stream.resume(local_end)
    assert await stream.receive_some() == b""


async def test_history_is_bounded(nursery):
    local_end, remote_end = start_streams(nursery, await connect_tls())
    for offset in range(0, 4 << 20, 4096):
        await local_end.send_all(DATA[offset : offset + 4096])
        await receive_exactly(remote_end, 4096)
    assert (4 << 20) - local_end.socket.history_offset < 512 << 10


def make_path(name, round_trip, megabits, method="dial", **fields):
    return NetworkPath(
        PathTarget(method), name, True, round_trip=round_trip, bytes_per_second=megabits * 125_000, **fields
    )


@pytest.mark.parametrize(
    ("selected", "responder", "is_switch_expected"),
    [
        (make_path("wifi", 0.008, 200), make_path("cable", 0.0003, 1000), True),
        (make_path("1G", 0.0002, 1000), make_path("10G", 0.0002, 10_000), True),
        (make_path("cable", 0.0003, 1000), make_path("wifi", 0.008, 200), False),
        (make_path("IPv4", 0.0003, 1000), make_path("IPv6", 0.0002, 1000), False),
        (make_path("unmeasured", 0.0003, 0), make_path("wifi", 0.008, 200), False),
        (make_path("session", 0.001, 0, "libp2p"), make_path("wifi", 0.008, 0), True),
        (make_path("wifi", 0.008, 200), make_path("session", 0.001, 0, "libp2p"), False),
        (make_path("cable", 0.0003, 1000), make_path("wifi", 0.008, 200, lead_count=FAILOVER_RESPONSE_COUNT), True),
    ],
)
def test_select_path(selected, responder, is_switch_expected):
    assert select_path(selected, responder, [selected, responder]) is (responder if is_switch_expected else selected)
