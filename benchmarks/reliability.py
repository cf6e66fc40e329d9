"""Measures the time limits that docs/reliability.md promises, with the default timeouts.

The tests check the cause and order of the same events, but not their duration, which depends on the machine's load.
"""

import contextlib
import itertools
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.runner import open_hosts
from coordinator.serving import sse
from tests.support import prompts
from tests.support.harness import ClusterHarness, ServerProcess, fetch_smollm, is_running, wait_until

_CHAT_PATH = "/v1/chat/completions"
_QUEUE_SIZE = 8


def _build_request(max_tokens: int, prompt: str = prompts.PROSE[0], **options: object) -> dict[str, object]:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | options


def _format_result(event: str, seconds: float, limit: float | None) -> str:
    limit_note = (
        "" if limit is None else f" The limit is {limit:g} s{'' if seconds <= limit else ', which it EXCEEDS'}."
    )
    return f"{event} after {seconds:.2f} s.{limit_note}"


def _time_call(function: Callable[[], object]) -> float:
    start = time.monotonic()
    function()
    return time.monotonic() - start


@contextlib.contextmanager
def _open_stream(server: ServerProcess) -> Iterator[Iterator[Any]]:
    """Yield the remaining chunks of a long stream that has begun."""
    with server.http.stream("POST", _CHAT_PATH, json=_build_request(4000, stream=True)) as response:
        chunks = sse.iter_payloads(response.iter_bytes())
        list(itertools.islice(chunks, 8))
        yield chunks


def _time_failure(server: ServerProcess, inject_fault: Callable[[], object]) -> float:
    """Return the seconds from a fault to the error that ends a running stream."""
    with _open_stream(server.wait_ready()) as chunks:
        start = time.monotonic()
        inject_fault()
        next(chunk for chunk in chunks if "error" in chunk)
        return time.monotonic() - start


@contextlib.contextmanager
def _open_split(split_mode: str, *options: object) -> Iterator[tuple[ClusterHarness, ServerProcess]]:
    model = fetch_smollm("135M")
    with open_hosts(3, "lan") as (harness, _):
        harness.env["LOCALAI_THREADS"] = "1"
        split = ("--split-mode", split_mode, "--tensor-split", "1,1,1")
        server = harness.start_coordinator(model, *split, "--context-size", 4096, *options)
        for host, name in enumerate("ab", 1):
            harness.start_worker(name, host=host)
        yield harness, server.wait_ready()


def _inject_faults(split_mode: str, recovery_timeout: int) -> Iterator[tuple[str, float, float | None]]:
    with _open_split(split_mode, "--recovery-timeout", recovery_timeout) as (harness, server):
        worker, lab = harness.processes["a"], harness.lab
        assert lab is not None
        limit = 3 + recovery_timeout
        seconds = _time_failure(server, lambda: worker.send_signal(signal.SIGSTOP, include_children=True))
        yield "a frozen worker ends a request", seconds, limit
        worker.send_signal(signal.SIGCONT, include_children=True)
        yield (
            "an unplugged worker ends a request",
            _time_failure(server, lambda: lab.set_cable(1, plugged=False)),
            limit,
        )
        lab.set_cable(1, plugged=True)
        if recovery_timeout == 0:
            for node, program in (("a", "ggml-rpc-server"), ("main", "llama-server")):
                server.wait_ready()
                (child,) = harness.processes[node].list_children(program)
                yield f"a stopped {program} is found", _time_failure(server, child.suspend), 15
        server.wait_ready()
        children = [child for process in harness.processes.values() for child in process.list_children()]
        yield "a killed worker ends a request", _time_failure(server, worker.kill), 1
        seconds = _time_call(lambda: wait_until(lambda: not any(map(is_running, children))))
        yield "its deployment's processes have exited", seconds, 10


def measure_faults() -> Iterator[str]:
    for split_mode, recovery_timeout in itertools.product(("layer", "tensor"), (0, 10)):
        yield f"A {split_mode} split with --recovery-timeout {recovery_timeout}:"
        for event, seconds, limit in _inject_faults(split_mode, recovery_timeout):
            yield _format_result(f"  {event}", seconds, limit)


def measure_admission() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness:
        options = ("--context-size", 4096, "--parallel", 1, "--max-queue", _QUEUE_SIZE)
        server = harness.start_coordinator(fetch_smollm("135M"), *options).wait_ready()

        def post_request(_: int = 0) -> tuple[int, float]:
            response = server.http.post(_CHAT_PATH, json=_build_request(1))
            return response.status_code, response.elapsed.total_seconds()

        with _open_stream(server):
            pass
        yield _format_result("When a client disconnects, the next request is answered", post_request()[1], 1)
        with ThreadPoolExecutor(10 * _QUEUE_SIZE) as pool, _open_stream(server):
            futures = [pool.submit(post_request) for _ in range(10 * _QUEUE_SIZE)]
            wait_until(lambda: sum(future.done() for future in futures) >= 9 * _QUEUE_SIZE)
        refusals = [seconds for status, seconds in (future.result() for future in futures) if status == 429]
        yield _format_result(f"{len(refusals)} of {len(futures)} requests are refused, the last", max(refusals), None)


def measure_long_prompt() -> Iterator[str]:
    with _open_split("layer", "--parallel", 2, "--no-speculation") as (_, server), ThreadPoolExecutor(1) as pool:
        with _open_stream(server) as chunks:
            times = [time.monotonic()]
            prefill = pool.submit(
                server.http.post, _CHAT_PATH, json=_build_request(1, prompts.build_document(0, 10_000))
            )
            times += [time.monotonic() for _ in itertools.takewhile(lambda _: not prefill.done(), chunks)]
        pause = max(later - earlier for earlier, later in itertools.pairwise(times))
        yield f"Beside a prefill of {times[-1] - times[0]:.1f} s, a stream's longest pause is {pause:.2f} s."
        prefill = pool.submit(server.http.post, _CHAT_PATH, json=_build_request(1, prompts.build_document(1, 10_000)))
        time.sleep(0.3)
        seconds = _time_call(lambda: server.http.post(_CHAT_PATH, json=_build_request(4, "Hi.")).raise_for_status())
        prefill_seconds = prefill.result().elapsed.total_seconds()
        yield _format_result(f"During a prefill of {prefill_seconds:.1f} s, a short request is answered", seconds, None)


def measure_joining() -> Iterator[str]:
    with open_hosts(3, "lan") as (harness, _):
        server = harness.start_coordinator().wait_ready()
        for host, (route, by_address) in enumerate((("mDNS", False), ("address", True)), 1):
            start = time.monotonic()
            harness.start_worker(route, host=host, peer=by_address)
            server.wait_live(route)
            yield _format_result(f"A new worker process joins by {route}", time.monotonic() - start, 5)
