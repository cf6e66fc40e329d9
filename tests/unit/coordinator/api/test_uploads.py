"""Tests the size, time and memory limits on request bodies, on a mock clock."""

import itertools
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import trio
import trio.testing
from starlette.requests import Request

from coordinator.api.chat import remote_media
from coordinator.api.http import request_body
from coordinator.api.http.request_memory import RequestMemory
from coordinator.api.http.upload import open_upload
from coordinator.api.inference import InferenceHandler
from coordinator.errors import ApiError
from coordinator.serving.engine_request import CHAT, EngineRequest

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(autouse=True)
def parse_inline(monkeypatch):
    """Parse on the event loop, because the mock clock would jump while a worker thread runs."""

    async def run_inline(size, function):
        return function()

    monkeypatch.setattr(request_body, "offload_if_large", run_inline)
    monkeypatch.setattr(request_body.json_limits, "truncate_to_limits", lambda data: None)


class FakeUploadClient:
    """Sends a JSON object as `steps`, which are pairs of a delay in seconds and a chunk size."""

    def __init__(self, steps, declared_size=None):
        self._steps, self._declared_size = steps, declared_size
        self.sent_size = 0
        self.status = self.message = self.finished_at = None

    async def _send(self, channel):
        await channel.send({"type": "http.request", "body": b"{", "more_body": True})
        for delay, size in self._steps:
            await trio.sleep(delay)
            await channel.send({"type": "http.request", "body": b" " * size, "more_body": True})
            self.sent_size += size
        await channel.send({"type": "http.request", "body": b"}"})

    async def run(self, start_delay=0):
        await trio.sleep(start_delay)
        sender, receiver = trio.open_memory_channel(0)
        headers = [(b"content-length", b"%d" % self._declared_size)] if self._declared_size else []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send, sender)
            try:
                async with request_body.read_prompt_body(
                    Request({"type": "http", "headers": headers}, receiver.receive)
                ):
                    self.status = 200
            except ApiError as error:
                self.status, self.message = error.status, str(error)
            self.finished_at = trio.current_time()
            nursery.cancel_scope.cancel()
        return self


def make_slow_steps(initial_size):
    return itertools.chain([(0, MIB)] * (initial_size // MIB), itertools.repeat((20, 1), 500))


@pytest.mark.parametrize("declared_size", [48 * MIB, None])
async def test_slow_uploads_reserve_only_received_bytes(autojump_clock, declared_size, nursery):
    for _ in range(2):
        nursery.start_soon(FakeUploadClient(make_slow_steps(MIB), declared_size).run)
    client = await FakeUploadClient([(0, MIB)] * 40).run(start_delay=1)
    assert (client.status, client.finished_at) == (200, 1)


@pytest.mark.parametrize(("client_count", "initial_size"), [(2, 48 * MIB), (33, MIB)])
async def test_slow_uploads_are_evicted_under_contention(autojump_clock, client_count, initial_size):
    slow_clients = [FakeUploadClient(make_slow_steps(initial_size)) for _ in range(client_count)]
    async with trio.open_nursery() as nursery:
        for slow_client in slow_clients:
            nursery.start_soon(slow_client.run)
        client = await FakeUploadClient([(0, MIB)] * 2).run(start_delay=1)
    assert client.status == 200 and client.finished_at <= 10
    assert any("while other large requests waited" in slow_client.message for slow_client in slow_clients)


async def test_concurrent_uploads_stay_within_budget(autojump_clock):
    clients = [FakeUploadClient([(0.01, MIB)] * 40) for _ in range(5)]
    peak_size = 0
    async with trio.open_nursery() as nursery:
        for client in clients:
            nursery.start_soon(client.run)
        while unfinished := [client for client in clients if client.status is None]:
            peak_size = max(peak_size, sum(client.sent_size for client in unfinished))
            await trio.sleep(0.01)
    assert [client.status for client in clients] == [200] * 5
    assert 40 * MIB < peak_size <= 96 * MIB


@pytest.mark.parametrize(
    ("steps", "status", "message"),
    [
        ([(0, MIB), (31, 1)], 408, "no data was received for 30 s"),
        ([(20, 1)] * 100, 408, "slower than 16 KiB/s"),
        ([(1, 20 * KIB)] * 200, 200, ""),
        ([(0, MIB)] * 64, 413, "64 MiB"),
    ],
    ids=["pause", "trickle", "slow link", "undeclared size"],
)
async def test_upload_limits(autojump_clock, steps, status, message):
    client = await FakeUploadClient(steps).run()
    assert client.status == status and message in (client.message or "")


async def test_declared_size_is_checked_before_reading(autojump_clock):
    client = await FakeUploadClient([(0, MIB)], declared_size=64 * MIB + 1).run()
    assert (client.status, client.sent_size) == (413, 0)


async def test_wait_for_memory_times_out(autojump_clock):
    async def receive():
        return {"type": "http.request", "body": bytes(32 * MIB)}

    request = Request({"type": "http", "headers": []}, receive)
    with open_upload(request, 64 * MIB) as first, open_upload(request, 64 * MIB) as second:
        for upload in (first, second):
            assert sum([len(chunk) async for chunk in upload.iter_chunks()]) == 32 * MIB
        client = await FakeUploadClient([(0, MIB)]).run()
    assert (client.status, client.finished_at) == (429, 60)


async def test_remote_fetch_counts_against_model_limit(autojump_clock, nursery, monkeypatch):
    async def fetch_forever(request):
        await trio.sleep_forever()

    def make_request(name):
        return EngineRequest(SimpleNamespace(name=name, engine_key="shared"), CHAT, {}, body_bytes=60 * MIB)

    monkeypatch.setattr(remote_media, "inline_remote_media", fetch_forever)
    inference = InferenceHandler(None, Mock(), None)
    for index in range(4):
        nursery.start_soon(inference.generate_response, make_request(f"alias{index}"), None)
    await trio.testing.wait_all_tasks_blocked()
    with trio.fail_after(1), pytest.raises(ApiError, match="Too many large requests are waiting for model"):
        await inference.generate_response(make_request("model"), None)


def test_request_memory_admits_small_requests():
    memory, model = RequestMemory(), SimpleNamespace(name="model", engine_key="key")
    for _ in range(2):
        with (
            memory.reserve(model, b"", 256 * MIB),
            memory.reserve(model, b"", KIB) as add_bytes,
            pytest.raises(ApiError),
        ):
            add_bytes(MIB)
