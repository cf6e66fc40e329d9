"""The commands and routes for keys and requests, with few and with many of each, and the request list's cost."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

from benchmarks.interference import measure_interference
from coordinator.serving import sse
from coordinator.serving.request_log import MAX_RECENT_REQUESTS
from tests.support import tiny_models
from tests.support.harness import ClusterHarness, ServerProcess, fetch_smollm, wait_until

_ROUND_COUNT = 9
_KEY_COUNT = 1000
_FLOOD_REQUEST_COUNT = 80
_INTERVAL_COUNT = 90
_POLL_SECONDS = 1
_KEYS_PATH, _COMPLETIONS_PATH = "/api/admin/keys", "/v1/completions"
_SHORT_REQUEST = {"prompt": "a", "max_tokens": 1}


@contextlib.contextmanager
def _open_server(*options: object, model: Path | None = None) -> Iterator[tuple[ClusterHarness, ServerProcess]]:
    with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness:
        (harness.directory / "models").mkdir()
        model = model or tiny_models.write_model(harness.directory / "tiny.gguf")
        server = harness.start_coordinator(model, "--context-size", 4096, "--no-speculation", *options)
        yield harness, server.wait_ready()


def _add_key(server: ServerProcess, name: str) -> dict[str, str]:
    """Return the headers of a request with a new key."""
    return {"x-api-key": server.admin.post(_KEYS_PATH, json={"name": name}).raise_for_status().json()["key"]}


def _time_operations(operations: dict[str, Callable[[int], object]]) -> dict[str, float]:
    """Return each operation's median milliseconds. An operation takes the index of the round."""
    times = {name: list[float]() for name in operations}
    for index in range(_ROUND_COUNT):
        for name, run_operation in operations.items():
            start_time = time.perf_counter()
            run_operation(index)
            times[name].append((time.perf_counter() - start_time) * 1000)
    return {name: median(samples) for name, samples in times.items()}


def _measure_operations() -> Iterator[str]:
    with _open_server() as (harness, server):
        headers = _add_key(server, "first")

        def send_request(method: str, path: str, body: object = None) -> httpx.Response:
            return server.admin.request(method, path, json=body).raise_for_status()

        def run_command(*arguments: str) -> None:
            command = [sys.executable, "-m", "coordinator.cli", *arguments, "--data-dir", harness.directory / "main"]
            subprocess.run(list(map(str, command)), capture_output=True, check=True)

        operations: dict[str, Callable[[int], object]] = {
            "A completion of one token": lambda _: server.http.post(
                _COMPLETIONS_PATH, json=_SHORT_REQUEST, headers=headers
            ).raise_for_status(),
            f"`POST {_KEYS_PATH}`": lambda index: send_request("POST", _KEYS_PATH, {"name": f"k{index}"}),
            f"`POST {_KEYS_PATH}/revoke`": lambda i: send_request("POST", f"{_KEYS_PATH}/revoke", {"name": f"k{i}"}),
            f"`GET {_KEYS_PATH}`": lambda _: send_request("GET", _KEYS_PATH),
            "`GET /api/requests`": lambda _: send_request("GET", "/api/requests"),
            "`GET /api/requests?limit=1000`": lambda _: send_request("GET", "/api/requests?limit=1000"),
            "`keys add`": lambda index: run_command("keys", "add", f"k{index}"),
            "`keys revoke`": lambda index: run_command("keys", "revoke", f"k{index}"),
            "`keys list`": lambda _: run_command("keys", "list"),
            "`requests`": lambda _: run_command("requests"),
            "`requests --limit 1000`": lambda _: run_command("requests", "--limit", "1000"),
        }
        small_times = _time_operations(operations)
        for index in range(_KEY_COUNT - 1):
            server.http.post(_COMPLETIONS_PATH, json=_SHORT_REQUEST, headers=_add_key(server, f"user{index}"))
        assert len(send_request("GET", "/api/requests?limit=1000").json()["recent"]) == MAX_RECENT_REQUESTS
        large_times = _time_operations(operations)
    yield "| operation | 1 key, ms | 1,000 keys and a full history, ms |\n| --- | --- | --- |"
    yield from (f"| {name} | {small_times[name]:.0f} | {large_times[name]:.0f} |" for name in operations)


def _measure_flood() -> Iterator[str]:
    """Measure a key's wait behind another key's long streams, of which the running one ends when its client leaves."""
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    options = ("--parallel", 1, "--max-queue", _FLOOD_REQUEST_COUNT)
    with _open_server(*options, model=fetch_smollm("135M")) as (_, server), ThreadPoolExecutor(100) as pool:
        flooder, other = _add_key(server, "flooder"), _add_key(server, "other")

        def time_end(body: object, headers: dict[str, str]) -> float:
            server.http.post(_COMPLETIONS_PATH, json=body, headers=headers)
            return time.monotonic()

        def wait_for_requests(count: int) -> None:
            wait_until(lambda: len(server.admin.get("/api/requests").json()["running"]) == count)

        with server.http.stream("POST", _COMPLETIONS_PATH, json=body, headers=flooder) as response:
            next(chunks := sse.iter_payloads(response.iter_bytes()))
            flood = [pool.submit(time_end, body, flooder) for _ in range(_FLOOD_REQUEST_COUNT)]
            wait_for_requests(1 + _FLOOD_REQUEST_COUNT)
            waiting = pool.submit(time_end, _SHORT_REQUEST, other)
            wait_for_requests(2 + _FLOOD_REQUEST_COUNT)
            next(chunks)
            start_time = time.monotonic()
        seconds = waiting.result() - start_time
        yield f"Behind another key's {len(flood)} requests, a token comes {seconds:.2f} s after a slot is freed."
        start_time = time.monotonic()
        server.admin.post(f"{_KEYS_PATH}/revoke", json={"name": "flooder"}).raise_for_status()
        seconds = max(future.result() for future in flood) - start_time
        yield f"That key's {len(flood)} streams have all ended {seconds:.2f} s after its revocation."


def _measure_request_list_cost() -> Iterator[str]:
    with _open_server(model=fetch_smollm("135M")) as (_, server):
        for _ in range(MAX_RECENT_REQUESTS):
            server.http.post(_COMPLETIONS_PATH, json=_SHORT_REQUEST).raise_for_status()

        def run_interval(is_polling: bool) -> None:
            if is_polling:
                server.http.get("/api/requests").raise_for_status()
            time.sleep(_POLL_SECONDS)

        effect = measure_interference(server, [], run_interval, _INTERVAL_COUNT)
        yield f"Token rate while the requests are listed every {_POLL_SECONDS} s: {effect}."


def measure_sharing() -> Iterator[str]:
    yield from _measure_operations()
    yield from _measure_flood()
    yield from _measure_request_list_cost()
