"""Tests streamed responses, without an engine."""

import socket

import httpx
import pytest
import trio
import trio.testing

from coordinator.api.http.server import serve_http
from coordinator.api.http.streaming_response import StreamingResponse
from coordinator.serving import sse


@pytest.mark.parametrize("size", [10, 300_001])
def test_slow_client_receives_all_events_in_order(size):
    """With the large `size`, the socket's send buffer fills in the middle of an event."""
    events = [{"n": number, "text": "x" * size} for number in range(60)]
    connected, produced = trio.Event(), trio.Event()

    async def produce_events(emit):
        emit(b": hello\n\n")
        await connected.wait()
        await trio.testing.wait_all_tasks_blocked()
        for data in events:
            emit(sse.ServerSentEvent(b"", data).encode())
            await trio.lowlevel.checkpoint()
        produced.set()

    async def app(scope, receive, send):
        await StreamingResponse(produce_events, lambda error: b"")(scope, receive, send)

    async def main():
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with trio.open_nursery() as nursery, httpx.AsyncClient(trust_env=False, timeout=30) as client:
            await nursery.start(serve_http, app, [listener])
            async with client.stream("GET", url) as response:
                connected.set()
                await produced.wait()
                body = await response.aread()
            nursery.cancel_scope.cancel()
        return body

    body = trio.run(main)
    assert list(sse.iter_payloads([body])) == events
    assert sse.KEEP_ALIVE not in body


async def run_stream(produce, receive, send):
    await StreamingResponse(produce, lambda error: b"")({"type": "http", "http_version": "1.1"}, receive, send)


async def test_idle_stream_sends_keep_alives(autojump_clock):
    chunks = []

    async def produce_late(emit):
        await trio.sleep(12)
        return b"last"

    async def send(message):
        chunks.append(message.get("body"))

    await run_stream(produce_late, trio.sleep_forever, send)
    assert list(filter(None, chunks)) == [sse.KEEP_ALIVE, b"last"]


@pytest.mark.parametrize(("disconnect_seconds", "expected_seconds"), [(3, 3), (1000, 120)])
async def test_blocked_client_does_not_block_producer(autojump_clock, disconnect_seconds, expected_seconds):
    """The producer runs until the client disconnects, or until the send timeout expires."""
    emit_times = []

    async def produce_forever(emit):
        while True:
            emit(b"token")
            emit_times.append(trio.current_time())
            await trio.sleep(1)

    async def receive():
        await trio.sleep(disconnect_seconds)
        return {"type": "http.disconnect"}

    await run_stream(produce_forever, receive, lambda message: trio.sleep_forever())
    assert trio.current_time() == expected_seconds
    assert emit_times[:expected_seconds] == list(range(expected_seconds))
