"""`python -m benchmarks.measure [NAME...]`: the measurements that have no llama.cpp RPC baseline."""

import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import client
from benchmarks.dashboard import measure_dashboard
from benchmarks.endpoints import measure_endpoints
from benchmarks.reliability import measure_admission, measure_faults, measure_joining, measure_long_prompt
from benchmarks.runner import open_hosts
from benchmarks.sharing import measure_sharing
from coordinator.planner import search
from coordinator.serving import sse
from tests.support import prompts, simulated_clusters
from tests.support.harness import ClusterHarness, ServerProcess, fetch_smollm, wait_until
from tests.support.memory import measure_memory_growth


def _stream_with_fault(
    server: ServerProcess, prompt: str, inject_fault: Callable[[], object]
) -> tuple[list[str], float]:
    """Return a completion's deltas and the longest gap between two. `inject_fault` is called after the 20th."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 60, "temperature": 0, "stream": True}
    deltas: list[str] = []
    times = []
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for chunk in sse.iter_payloads(response.iter_bytes()):
            if delta := chunk["choices"][0]["delta"].get("content"):
                deltas.append(delta)
                times.append(time.perf_counter())
                if len(deltas) == 20:
                    inject_fault()
    return deltas, max(later - earlier for earlier, later in itertools.pairwise(times))


def measure_recovery() -> Iterator[str]:
    """Measure the pause when a shard is killed. Two workers alternate in one stage, so both caches become warm."""
    model = fetch_smollm("360M")
    with open_hosts(4, "lan") as (harness, _):
        server = harness.start_coordinator(model, "--tensor-split", "1,1,1", "--context-size", 4096)
        for host, name in enumerate("abc", 1):
            harness.start_worker(name, host=host)
        pauses, agreements = [], []
        for prompt in prompts.PROSE[:6]:
            server.wait_ready().wait_live(*"abc")
            expected, _ = _stream_with_fault(server, prompt, lambda: None)
            shard_node = harness.processes[server.get_cluster_status()["deployments"][0]["shards"][-1]["node"]]
            deltas, pause = _stream_with_fault(server, prompt, shard_node.kill)
            pauses.append(round(pause, 2))
            match_count = next(
                (n for n, pair in enumerate(zip(expected, deltas, strict=False)) if len(set(pair)) > 1), len(deltas)
            )
            agreements.append(f"{match_count} of {len(expected)}")
            shard_node.start()
            time.sleep(2)
        yield f"Pause when a shard is killed: {pauses[0]} s with a cold cache, then {pauses[1:]} s."
        yield f"Tokens equal to the undisturbed text, with the seam at 20: {', '.join(agreements)}."


def measure_replicas() -> Iterator[str]:
    model, rates = fetch_smollm("135M"), {}
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness:
            (harness.directory / "models").mkdir()
            (harness.directory / "models" / "m.gguf").symlink_to(model)
            server = harness.start_coordinator("m.gguf", "--no-worker", "--context-size", 1024, "--max-replicas", count)
            for name in "ab":
                harness.start_worker(name, "--threads", 1)
            server.wait_ready().wait_live("a", "b")
            with ThreadPoolExecutor(12) as pool:
                for jobs in (prompts.PROSE * 2, prompts.PROSE * 3):  # the first round loads the replica
                    start_time = time.perf_counter()
                    list(pool.map(client.time_chat, [server] * len(jobs), jobs, [32] * len(jobs)))
            rates[count] = len(jobs) / (time.perf_counter() - start_time)
    yield f"One-thread replicas serve {rates[1]:.2f} and {rates[2]:.2f} requests/s: {rates[2] / rates[1]:.2f}x."


def measure_thirty_workers() -> Iterator[str]:
    with open_hosts(31, "lan") as (harness, _):
        workers = [harness.start_worker(f"w{host}", host=host, peer=False) for host in range(1, 31)]
        wait_until(lambda: all("is looking for" in worker.log for worker in workers), 300, 0.5)
        server = harness.start_coordinator().wait_ready()
        start_time = time.monotonic()
        server.wait_live(*(f"w{host}" for host in range(1, 31)))
        yield f"Thirty workers that were up joined by mDNS {time.monotonic() - start_time:.1f} s after the coordinator."
        time.sleep(60)
        processes = [server.process, *(worker.process for worker in workers)]
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(240)
        load = [(sum(p.cpu_times()[:2]) - cpu) / 240 for p, cpu in zip(processes, before, strict=True)]
        memory = [process.memory_info().rss / 1e6 for process in processes]
        losses = sum(process.log.count(word) for process in harness.processes.values() for word in ("silent", "lost"))
        yield f"In five minutes: {losses} false losses."
        yield f"An idle worker: {max(load[1:]):.2%} of a core, {max(memory[1:]):.0f} MB."
        yield f"The coordinator: {load[0]:.1%} of a core, {memory[0]:.0f} MB."


def measure_planner() -> Iterator[str]:
    rng = random.Random(0)
    for name, requirements in (("70B", simulated_clusters.LLAMA_70B), ("120B", simulated_clusters.GPT_OSS_120B)):
        times = []
        for _ in range(10):
            gpus = [[(rng.choice((6, 8, 12, 24)), rng.uniform(200, 900))] * rng.randrange(3) for _ in range(200)]
            nodes = [
                simulated_clusters.make_node(f"n{n}", rng.uniform(4, 64), *g, ram_speed=rng.uniform(20, 90))
                for n, g in enumerate(gpus)
            ]
            resources, start_time = simulated_clusters.make_cluster(*nodes), time.perf_counter()
            assert search.find_layer_split(requirements, resources)
            times.append((time.perf_counter() - start_time) * 1000)
        yield f"A search for the {name} model among 200 nodes: median {median(times):.0f} ms, most {max(times):.0f} ms."


def measure_oversized_prompts() -> Iterator[str]:
    """Measure the refusal of prompts that exceed the context, and its effect on another client's stream."""
    turn = {"role": "user", "content": "the quick brown fox jumps over it. "}
    bodies = {
        "A 40 MB prompt": json.dumps({"messages": [turn | {"content": turn["content"] * 1_150_000}]}).encode(),
        "59 MiB of short messages": json.dumps({"messages": [turn | {"content": "a"}] * 1_820_000}).encode(),
    }
    stream_body = {"messages": [{"role": "user", "content": prompts.PROSE[0]}], "max_tokens": 4000, "ignore_eos": True}
    with (
        tempfile.TemporaryDirectory() as directory,
        ClusterHarness(Path(directory)) as harness,
        ThreadPoolExecutor(1) as pool,
    ):
        (harness.directory / "models").mkdir()
        server = harness.start_coordinator(
            fetch_smollm("135M"), "--context-size", 8192, "--threads", 1, "--no-speculation"
        ).wait_ready()
        for name, body in bodies.items():
            with server.http.stream("POST", "/v1/chat/completions", json=stream_body | {"stream": True}) as response:
                times = (time.perf_counter() for _ in sse.iter_payloads(response.iter_bytes()))
                idle_times = list(itertools.islice(times, 10, 110))
                with measure_memory_growth([server.process, *server.list_children()]) as memory_growth:
                    refusal = pool.submit(server.http.post, "/v1/chat/completions", content=body)
                    busy_times = [idle_times[-1], next(times)]
                    while not refusal.done():
                        busy_times.append(next(times))
            assert refusal.result().json()["error"]["code"] == "context_length_exceeded"
            seconds = refusal.result().elapsed.total_seconds()
            yield f"{name} is refused in {seconds:.2f} s, with {memory_growth.bytes / 2**20:.0f} MiB of growth."
            for phase, timestamps in (("before", idle_times), ("meanwhile", busy_times)):
                gaps = [later - earlier for earlier, later in itertools.pairwise(timestamps)]
                yield f"  A stream {phase}: {len(gaps) / sum(gaps):.0f} tokens/s, longest pause {max(gaps):.3f} s."


def measure_help_time() -> Iterator[str]:
    for name in ("localai-coordinator", "localai-worker"):
        times = []
        for _ in range(5):
            start_time = time.perf_counter()
            subprocess.run([Path(sys.executable).with_name(name), "--help"], capture_output=True, check=True)
            times.append(time.perf_counter() - start_time)
        yield f"{name} --help: {median(times):.2f} s."


MEASUREMENTS = {
    "help_time": measure_help_time,
    "planner": measure_planner,
    "recovery": measure_recovery,
    "faults": measure_faults,
    "admission": measure_admission,
    "long_prompt": measure_long_prompt,
    "joining": measure_joining,
    "replicas": measure_replicas,
    "dashboard": measure_dashboard,
    "endpoints": measure_endpoints,
    "sharing": measure_sharing,
    "overlong": measure_oversized_prompts,
    "thirty": measure_thirty_workers,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASUREMENTS:
        for line in MEASUREMENTS[name]():
            print(line, flush=True)
