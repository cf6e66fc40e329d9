"""`python -m benchmarks.node_commands` times the commands and routes for nodes, on a small cluster and a large one.

The coordinator runs in its own process. The workers are real too, but share this process, so that 30 fit in memory.
"""

import contextlib
import functools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import trio

from p2p.address import Address
from p2p.auth.token import Token
from p2p.node import open_node
from tests.support.harness import ClusterHarness, ServerProcess, wait_until
from worker import local_requests
from worker.common import logs
from worker.common.local_nodes import register_local_node
from worker.common.settings import WorkerSettings
from worker.daemon import build_node_config, discover_devices
from worker.runtime import build
from worker.service import Worker
from worker.storage.cache import get_weights_dir
from worker.storage.chunk_server import ChunkServer


class Workload(NamedTuple):
    worker_count: int
    log_line_count: int
    chunk_count: int


WORKLOADS = {"small": Workload(1, 20, 100), "large": Workload(30, logs.MAX_BUFFERED_LINES, 100_000)}


def _measure_median_seconds(action: Callable[[], object], run_count: int = 3) -> float:
    def time_once() -> float:
        start_time = time.perf_counter()
        action()
        return time.perf_counter() - start_time

    return statistics.median(time_once() for _ in range(run_count))


def _time_all(harness: ClusterHarness, server: ServerProcess, workload: Workload) -> dict[str, float]:
    def make_command(program: str, *arguments: str) -> Callable[[], object]:
        directory = harness.directory / ("main" if program == "coordinator" else "0")
        argv = [sys.executable, "-m", f"{program}.cli", *arguments]
        argv += [] if arguments == ("--version",) else ["--data-dir", str(directory)]
        return functools.partial(subprocess.run, argv, check=True, capture_output=True, env=harness.env)

    def make_request(path: str) -> Callable[[], object]:
        return lambda: server.admin.get(path).raise_for_status()

    wait_until(lambda: list(server.get_node_states().values()).count("live") == workload.worker_count, 120, 0.5)
    links = -1
    while links != (links := len(server.get_cluster_status()["links"])):  # link probes would disturb the timings
        time.sleep(2)
    node = server.get_cluster_status()["nodes"][0]["name"]
    repeatable = {
        "--help, for comparison": make_command("worker", "status", "--help"),
        "--version": make_command("coordinator", "--version"),
        "status": make_command("coordinator", "status"),
        "token": make_command("coordinator", "token"),
        "logs NODE -n 2000": make_command("coordinator", "logs", node, "-n", str(logs.MAX_BUFFERED_LINES)),
        "localai-worker status": make_command("worker", "status"),
        "localai-worker cache": make_command("worker", "cache"),
        "GET /api/cluster": make_request("/api/cluster"),
        "GET /api/admin/token": make_request("/api/admin/token"),
        "GET /api/admin/nodes/logs": make_request(f"/api/admin/nodes/logs?node={node}&lines={logs.MAX_BUFFERED_LINES}"),
    }
    single_use = {
        "localai-worker cache --clear": make_command("worker", "cache", "--clear"),
        "POST /api/admin/token": lambda: server.admin.post("/api/admin/token").raise_for_status(),
        "token --new": make_command("coordinator", "token", "--new"),
        "forget NODE": make_command("coordinator", "forget", node),
    }
    timings = {}
    for name, action in (repeatable | single_use).items():
        timings[name] = _measure_median_seconds(action, 1 if name in single_use else 3)
        print(f"{workload}: {name}: {timings[name]:.3f} s", file=sys.stderr, flush=True)
    return timings


async def _measure_workload(harness: ClusterHarness, workload: Workload) -> dict[str, float]:
    server = harness.start_coordinator("--no-worker", "--token", "").wait_ready()
    token = Token.parse(server.admin.get("/api/admin/token").json()["token"])
    (weights := get_weights_dir(harness.directory / "0")).mkdir(parents=True)
    for _ in range(workload.chunk_count):
        (weights / os.urandom(32).hex()).write_bytes(b"x")
    for index in range(workload.log_line_count):
        logging.getLogger("worker").info("%d %s", index, "A long line. " * 200)
    devices = await discover_devices(WorkerSettings(), build.get_current_runtime())
    async with contextlib.AsyncExitStack() as stack:
        started = []
        for index in range(workload.worker_count):
            directory, listen = harness.directory / str(index), Address("127.0.0.1", 0)
            settings = WorkerSettings(name="node", data_dir=directory, listen=listen, no_mdns=True)
            node = await stack.enter_async_context(open_node(build_node_config(settings, "worker", token)))
            worker = Worker(node, devices, settings, ChunkServer())
            started.append((stack.enter_context(register_local_node(directory, "worker")), node, worker))
        async with trio.open_nursery() as nursery:
            await nursery.start(local_requests.serve_queries, *started[0])
            timings = await trio.to_thread.run_sync(_time_all, harness, server, workload)
            nursery.cancel_scope.cancel()
    return timings


def main() -> None:
    logs.configure_logging("error", as_json=False)
    columns = []
    for workload in WORKLOADS.values():
        with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness:
            columns.append(trio.run(_measure_workload, harness, workload))
    print(f"| seconds | {' | '.join(WORKLOADS)} |\n| --- | --- | --- |")
    for name in columns[0]:
        print(f"| `{name}` | {' | '.join(f'{column[name]:.3f}' for column in columns)} |")


if __name__ == "__main__":
    main()
