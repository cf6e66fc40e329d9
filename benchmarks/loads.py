"""`python -m benchmarks.loads cpu|restart|remote [CHECKOUT]`: measures the cost of loading a model.

Given the directory of another checkout, `cpu` and `remote` measure that checkout too.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.contenders import BenchmarkConfig, ClusterContender
from benchmarks.runner import BenchmarkRunner, open_hosts
from tests.support import tiny_models
from tests.support.harness import ClusterHarness, ManagedProcess, ServerProcess, fetch_smollm, wait_until
from tests.support.network_lab import LINK_PROFILES, NetworkLab

_REPOSITORY_ROOT = Path(__file__).parent.parent
_RUN_COUNT = 3


@contextlib.contextmanager
def _open_harness(checkout: Path, lab: NetworkLab | None = None) -> Iterator[ClusterHarness]:
    """Yield a harness whose nodes run the code in `checkout`."""
    with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory), lab) as harness:
        harness.env |= {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
        (harness.directory / "models").mkdir()
        yield harness


def _post_action(server: ServerProcess, action: str) -> None:
    server.http.post(f"/api/models/{action}", json={"model": "m"}).raise_for_status()


def _time_call(function: Callable[[], None]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def _get_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the CPU time of `processes`, including that of their children which have exited."""
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def _evict_pages(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_cpu(checkouts: list[Path]) -> None:
    """Print the head's CPU time and disk reads for a reload of 4 GB of random weights, a tenth of which it holds."""
    with tempfile.TemporaryDirectory() as directory:
        model = tiny_models.write_model(Path(directory, "m.gguf"), layers=30, width=4096, hidden=14336, q4_k=True)
        for checkout, memory in itertools.product(checkouts, ("8GiB", "1GiB")):
            with _open_harness(checkout) as harness:
                (harness.directory / "models" / "m.gguf").symlink_to(model)
                options = ("--tensor-split", "1,9", "--context-size", 512, "--parallel", 1, "--memory", memory)
                server = harness.start_coordinator(*options)
                harness.start_worker("a")
                server.wait_live("a")
                _post_action(server, "load")
                samples = [_measure_head_reload(harness, server, model) for _ in range(_RUN_COUNT)]
            daemon, engine, disk_bytes = map(median, zip(*samples, strict=True))
            cpu = f"{daemon + engine:.2f} s of CPU (the daemon {daemon:.2f} s, the engine {engine:.2f} s)"
            disk = f"{disk_bytes / 1e9:.2f} of {model.stat().st_size / 1e9:.1f} GB read"
            print(f"{checkout}, --memory {memory}: {cpu}, {disk}", flush=True)


def _measure_head_reload(harness: ClusterHarness, server: ServerProcess, model: Path) -> tuple[float, float, float]:
    """Return the CPU time of the head's daemon and of its engine, and their disk reads, with a cold page cache."""
    _post_action(server, "unload")
    wait_until(lambda: not server.list_children("llama-server"))
    _evict_pages([model, *harness.directory.glob("main/weights/*.sparse")])
    seconds_before, bytes_before = _get_cpu_seconds([server.process]), server.process.io_counters().read_bytes
    _post_action(server, "load")
    (engine,) = server.list_children("llama-server")
    disk_bytes = server.process.io_counters().read_bytes - bytes_before + engine.io_counters().read_bytes
    return _get_cpu_seconds([server.process]) - seconds_before, _get_cpu_seconds([engine]), disk_bytes


def measure_restart(_: list[Path]) -> None:
    """Print the 1.7B model's reload time over wifi after a restart of all nodes, and llama.cpp's with a warm cache."""
    config = BenchmarkConfig(fetch_smollm("1.7B"), tensor_split="0,1,1,1")
    with open_hosts(config.host_count, "lan") as (harness, lab):  # the faster link fills both contenders' caches
        runner = BenchmarkRunner(harness, lab, "lan", config, "")
        runner.measure_first_load(("layer", range(1, 4)))
        lab.set_link_profile(LINK_PROFILES["wifi"])
        cluster, baseline = runner.cluster, runner.contenders[1]
        baseline.unload_model()
        baseline_seconds = _time_call(baseline.load_model)
        baseline.unload_model()
        nodes = [harness.processes[name] for name in ("main", "w1", "w2", "w3")]
        seconds = median(_time_load_after_restart(cluster, nodes) for _ in range(_RUN_COUNT))
    print(f"llama.cpp {baseline_seconds:.1f} s, ours {seconds:.2f} s: {baseline_seconds / seconds:.1f} times as fast")


def _time_load_after_restart(cluster: ClusterContender, nodes: list[ManagedProcess]) -> float:
    """Return the load time, and print the CPU time of each kind of process."""
    for node in nodes:
        node.kill()
    for node in nodes:
        node.start()
    cluster.server.wait_live("w1", "w2", "w3")
    daemons = [node.process for node in nodes]
    seconds_before = _get_cpu_seconds(daemons)
    seconds = _time_call(cluster.load_model)
    cpu_seconds = {"the daemons": _get_cpu_seconds(daemons) - seconds_before}
    for name in ("llama-server", "ggml-rpc-server"):
        cpu_seconds[name] = _get_cpu_seconds(child for node in nodes for child in node.list_children(name))
    profile = ", ".join(f"{name} {value:.1f} s" for name, value in cpu_seconds.items())
    print(f"{seconds:.2f} s, with this CPU time: {profile}", flush=True)
    return seconds


def measure_remote(checkouts: list[Path]) -> None:
    """Print the network traffic of the 360M model's first load, with a head that is not the coordinator."""
    model, hosts = fetch_smollm("360M"), range(4)
    for checkout in checkouts:
        with NetworkLab(len(hosts), LINK_PROFILES["lan"]) as lab, _open_harness(checkout, lab) as harness:
            (harness.directory / "models" / "m.gguf").symlink_to(model)
            server = harness.start_coordinator("--no-worker", "--tensor-split", "1,1,1", "--context-size", 512)
            for host in hosts[1:]:
                harness.start_worker(f"w{host}", host=host)
            wait_until(lambda: len(server.get_cluster_status()["links"]) >= 6, 120, 0.2)  # noqa: B023
            before = sum(lab.get_traffic(host)[0] for host in hosts)
            _post_action(server, "load")
            sent = sum(lab.get_traffic(host)[0] for host in hosts) - before
        print(f"{checkout}: {sent / 1e6:.0f} MB, {sent / model.stat().st_size:.3f} times the model", flush=True)


if __name__ == "__main__":
    measurements = {"cpu": measure_cpu, "restart": measure_restart, "remote": measure_remote}
    if len(sys.argv) < 2 or sys.argv[1] not in measurements:
        sys.exit(__doc__)
    measurements[sys.argv[1]]([_REPOSITORY_ROOT, *(Path(name).resolve() for name in sys.argv[2:])])
