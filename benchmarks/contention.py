"""`python -m benchmarks.contention`: how much each kind of split slows while other programs use the head's cores."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import yaml

from benchmarks import client
from tests.support import prompts
from tests.support.harness import ClusterHarness, ManagedProcess, ServerProcess, fetch_smollm

_BUSY_LOOP_COUNT = 2
_TOKEN_COUNT = 24
_ROUND_COUNT = 3
_BUSY_LOOP = "import time\nend = time.monotonic() + 600\nwhile time.monotonic() < end: pass"


@contextlib.contextmanager
def _restrict_affinity(cores: list[int]) -> Iterator[None]:
    """Restrict the processes that are started within the block to `cores`."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


@contextlib.contextmanager
def _run_busy_loops(harness: ClusterHarness, cores: list[int]) -> Iterator[None]:
    with _restrict_affinity(cores):
        loops = [
            harness.spawn(ManagedProcess, f"busy{n}", [sys.executable, "-c", _BUSY_LOOP])
            for n in range(_BUSY_LOOP_COUNT)
        ]
    yield
    for loop in loops:
        loop.kill()


def _measure_token_seconds(server: ServerProcess, prompt: str) -> float:
    return 1 / client.time_chat(server, prompt, _TOKEN_COUNT).tokens_per_second


def measure_slowdowns(head_cores: list[int], worker_cores: list[int]) -> Iterator[str]:
    """Split SmolLM2-360M equally over two nodes with one thread each, and yield a line for each split mode."""
    slowdowns = {}
    with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness:
        (harness.directory / "models").mkdir()
        config_path = harness.directory / "models" / "m.yaml"
        with _restrict_affinity(worker_cores):
            harness.start_worker("worker", "--threads", 1)
        for split_mode in ("layer", "tensor"):
            config = {
                "parameters": {"model": str(fetch_smollm("360M"))},
                "tensor_split": "1,1",
                "split_mode": split_mode,
            }
            config_path.write_text(yaml.safe_dump(config))
            with _restrict_affinity(head_cores):
                server = harness.start_coordinator("m.yaml", "--threads", 1, "--context-size", 1024, "--no-speculation")
            _measure_token_seconds(server.wait_ready(), prompts.PROSE[0])
            idle_times, busy_times = [], []
            for prompt in prompts.PROSE[:_ROUND_COUNT]:
                idle_times.append(_measure_token_seconds(server, prompt))
                with _run_busy_loops(harness, head_cores):
                    busy_times.append(_measure_token_seconds(server, prompt))
            server.kill()
            idle_time, busy_time = median(idle_times), median(busy_times)
            slowdowns[split_mode] = busy_time / idle_time
            yield f"  {split_mode} split: {idle_time * 1000:.0f} ms a token, and {busy_time * 1000:.0f} under load."
    yield f"  The tensor split slows {slowdowns['tensor'] / slowdowns['layer']:.2f} times as much as the layer split."


def main() -> None:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    placements = {"A core for each node": ([first], [second]), "Two shared cores": ([first, second], [first, second])}
    for title, cores in placements.items():
        print(f"{title}:")
        for line in measure_slowdowns(*cores):
            print(line, flush=True)


if __name__ == "__main__":
    main()
