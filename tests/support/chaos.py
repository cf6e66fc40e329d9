"""Injects random faults of every kind into a cluster that serves eight clients. `benchmarks/chaos.py` runs it.

Every request must end within its timeout, with the output of a reference llama-server or with a well-formed error. No
process, file descriptor or memory reservation may leak.
"""

import contextlib
import json
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from coordinator.serving import sse
from tests.support.harness import ClusterHarness, ServerProcess, is_running, wait_until
from tests.support.network_lab import NetworkLab
from tests.support.tiny_models import simulate_slow_machines

CLIENT_COUNT = 8
REQUEST_TIMEOUT_SECONDS = 60
WORKERS = ("w1", "w2", "w3", "w4", "w5")
HOST_COUNT = 1 + len(WORKERS)
_OUTPUT_TOKENS = 24
# Each token has a high probability here, so the rounding differences from batching cannot change the output.
_PROMPTS = [
    " ".join(map(str, range(start, start + length))) for start, length in ((1, 20), (100, 12), (300, 50), (500, 140))
]


@dataclass
class ChaosResult:
    faults: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    success_count: int = 0
    max_latency: float = 0
    violations: list[str] = field(default_factory=list)

    def format_summary(self) -> str:
        return "\n".join([
            f"{self.faults.total()} faults: {dict(sorted(self.faults.items()))}",
            f"{self.success_count} right answers; {self.errors.total()} clean errors: {dict(self.errors)}",
            f"The longest request took {self.max_latency:.1f} s. {len(self.violations)} violations.",
            *self.violations[:20],
        ])  # fmt: skip


def _request_completion(
    server: ServerProcess, prompt: str, *, stream: bool, timeout: float = REQUEST_TIMEOUT_SECONDS
) -> tuple[str | None, str]:
    """Return the error code, or None on success, and the text received."""
    body = {"prompt": prompt, "max_tokens": _OUTPUT_TOKENS, "temperature": 0, "stream": stream}
    with server.http.stream("POST", "/v1/completions", json=body, timeout=timeout) as response:
        if response.status_code != 200:
            assert response.status_code in (429, 503) and "retry-after" in response.headers, response.read()
            return json.loads(response.read())["error"]["code"], ""
        chunks = list(sse.iter_payloads(response.iter_bytes())) if stream else [json.loads(response.read())]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    text, final_choices = "".join(choice["text"] for choice in choices), [c for c in choices if c["finish_reason"]]
    if "error" in chunks[-1]:
        assert not final_choices, "a failed stream has a finish_reason"
        return chunks[-1]["error"]["code"], text
    assert len(final_choices) == 1 and chunks[-1]["usage"]["completion_tokens"] == _OUTPUT_TOKENS, chunks[-1]
    return None, text


class _ChaosRun:
    def __init__(self, harness: ClusterHarness, network_lab: NetworkLab, model: Path, request_timeout: float) -> None:
        self._harness, self._network_lab, self._request_timeout = harness, network_lab, request_timeout
        self._node_locks = {name: threading.Lock() for name in ("main", *WORKERS)}
        self.result = ChaosResult()
        self.stop_event = threading.Event()
        self._coordinator_kill_count = 0
        self._coordinator_down = False
        self._seen_children: set[psutil.Process] = set()
        reference = harness.start_llama_server(model, "-c", 2048)
        self._expected = {prompt: _request_completion(reference, prompt, stream=False)[1] for prompt in _PROMPTS}
        reference.kill()
        simulate_slow_machines(harness, 2e9)
        self.server = harness.start_coordinator(model, "--no-worker", "--tensor-split", "1,1,1", "--context-size", 1024)
        for host, name in enumerate(WORKERS, 1):
            harness.start_worker(name, host=host)
        self._wait_until_idle()
        assert " engines." in self.server.log, "the planner chose one engine"
        self._descriptor_counts = self._count_descriptors()

    def run_client(self, seed: int) -> None:
        generator = random.Random(seed)
        while not self.stop_event.is_set():
            prompt, start_time = generator.choice(_PROMPTS), time.monotonic()
            kill_count, was_down = self._coordinator_kill_count, self._coordinator_down
            try:
                code, text = _request_completion(
                    self.server, prompt, stream=generator.random() < 0.7, timeout=self._request_timeout
                )
                expected = self._expected[prompt]
                assert text == expected if code is None else expected.startswith(text), f"wrong text: {text!r}"
                assert time.monotonic() - start_time < self._request_timeout, "the request timed out"
            except httpx.TransportError as error:
                code = "coordinator down"
                if isinstance(error, httpx.TimeoutException) or not (
                    was_down or kill_count != self._coordinator_kill_count
                ):
                    self.result.violations.append(f"{time.strftime('%X')} {error!r}")
            except (AssertionError, KeyError, IndexError, ValueError) as error:
                code = "violation"
                self.result.violations.append(f"{time.strftime('%X')} {error!r}")
            self.result.max_latency = max(self.result.max_latency, time.monotonic() - start_time)
            if code is None:
                self.result.success_count += 1
            else:
                self.result.errors[code] += 1
                time.sleep(0.3)

    def _inject_fault(self, name: str, generator: random.Random) -> Callable[[], object]:
        """Inject a random fault on the node `name`, and return a function that clears it."""
        host, process = (("main", *WORKERS).index(name), self._harness.processes[name])
        children = process.list_children()
        self._seen_children.update(children)
        kinds = [
            "kill",
            "restart",
            "freeze",
            "unplug",
            "lose packets",
            *["kill child", "freeze child"] * bool(children),
        ]
        kind = generator.choice(kinds)
        self.result.faults[f"{kind} ({'coordinator' if name == 'main' else 'worker'})"] += 1
        match kind:
            case "kill" | "restart":
                self._coordinator_kill_count += name == "main"
                self._coordinator_down |= name == "main"
                if kind == "restart":
                    process.send_signal(signal.SIGINT if name == "main" else signal.SIGTERM)
                    process.popen.wait(self._request_timeout)
                process.kill()
                return lambda: self._restart_node(name)
            case "freeze":
                process.send_signal(signal.SIGSTOP, include_children=True)
                return lambda: process.send_signal(signal.SIGCONT, include_children=True)
            case "unplug":
                self._network_lab.set_cable(host, plugged=False)
                return lambda: self._network_lab.set_cable(host, plugged=True)
            case "lose packets":
                self._network_lab.set_firewall(host, "numgen random mod 100 < 15 drop")
                return lambda: self._network_lab.set_firewall(host)
            case _:  # the worker's watchdog must detect a frozen child
                with contextlib.suppress(psutil.Error):
                    generator.choice(children).send_signal(signal.SIGKILL if kind == "kill child" else signal.SIGSTOP)
                return lambda: None

    def _restart_node(self, name: str) -> None:
        self._harness.processes[name].start()
        if name == "main":
            self.server.wait_ready("/healthz")
            self._coordinator_down = False

    def inject_faults(self, count: int, seed: int) -> None:
        """Inject `count` faults in sequence. Concurrent callers never target the same node at once."""
        generator = random.Random(seed)
        for _ in range(count):
            name = "main" if generator.random() < 0.1 else generator.choice(WORKERS)
            with self._node_locks[name]:
                clear_fault = self._inject_fault(name, generator)
                time.sleep(generator.choice((0.1, 0.3, 1, 3.5)))
                clear_fault()
            time.sleep(generator.choice((0, 0.5, 2, 5)))  # after a short pause the next fault hits a load

    def _wait_until_idle(self) -> None:
        """Wait until all workers are live and the model serves a request, and then unload it."""
        self.server.wait_live(*WORKERS)
        wait_until(
            lambda: _request_completion(self.server, _PROMPTS[0], stream=False) == (None, self._expected[_PROMPTS[0]]),
            90,
            1,
        )
        self.server.http.post("/api/models/unload", json={}).raise_for_status()
        time.sleep(12)  # connections that never joined are closed after 10 s

    def _count_descriptors(self) -> dict[str, int]:
        """Return each node's count. The coordinator's excludes its TCP sessions, since those over QUIC take none."""
        counts = {name: self._harness.processes[name].process.num_fds() for name in ("main", *WORKERS)}
        nodes = self.server.get_cluster_status()["nodes"]
        counts["main"] -= sum(node["state"] == "live" and node["transport"] == "tcp" for node in nodes)
        return counts

    def check_leaks(self) -> None:
        self._wait_until_idle()
        processes = [
            *filter(is_running, self._seen_children),
            *(child for process in self._harness.processes.values() for child in process.list_children()),
        ]
        reservations = [
            reservation
            for node in self.server.get_cluster_status()["nodes"]
            for device in node["devices"]
            for reservation in device["claims"]
        ]
        grown = {
            name: (self._descriptor_counts[name], count)
            for name, count in self._count_descriptors().items()
            if count > self._descriptor_counts[name]
        }
        for name in grown:  # psutil does not list the sockets of another network namespace
            sockets = Path(f"/proc/{self._harness.processes[name].process.pid}/net/tcp").read_text()
            print(f"{name} has these sockets:\n{sockets}")
        crashed = [name for name, process in self._harness.processes.items() if "Traceback" in process.log]
        for resource, leaked in (
            ("processes", processes),
            ("reservations", reservations),
            ("descriptors", grown),
            ("tracebacks", crashed),
        ):
            if leaked:
                self.result.violations.append(f"leaked {resource} {leaked}")


def run_chaos(
    harness: ClusterHarness, model: Path, fault_count: int, seed: int, request_timeout: float = REQUEST_TIMEOUT_SECONDS
) -> ChaosResult:
    """Inject `fault_count` faults, and run the clients until as many requests have succeeded.

    `harness` must have a network lab with `HOST_COUNT` hosts.
    """
    assert harness.lab is not None
    chaos = _ChaosRun(harness, harness.lab, model, request_timeout)
    clients = [threading.Thread(target=chaos.run_client, args=(seed * 100 + n,)) for n in range(CLIENT_COUNT)]
    for thread in clients:
        thread.start()
    try:
        with ThreadPoolExecutor(2) as pool:
            list(
                pool.map(chaos.inject_faults, (fault_count // 2, fault_count - fault_count // 2), (seed, -seed - 1000))
            )
        result = chaos.result
        while (count := result.success_count) < fault_count and not result.violations:
            wait_until(lambda: result.success_count > count or result.violations, request_timeout)
    finally:
        chaos.stop_event.set()
        for thread in clients:
            thread.join()
    chaos.server.http.close()
    chaos.server.connect(int(chaos.server.url.rpartition(":")[2]))
    chaos.check_leaks()
    return chaos.result
