"""The effect of a background activity on the token rate.

A virtual machine's speed drifts by more than such an effect. So completions stream continuously while the activity is
switched on and off in short intervals, and each interval in which it is on is compared with the two adjacent ones.
"""

import bisect
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, stdev

import psutil

from coordinator.serving import sse
from tests.support import prompts
from tests.support.harness import ServerProcess, is_running, wait_until


def measure_interference(
    server: ServerProcess, processes: list[psutil.Process], run_interval: Callable[[bool], object], interval_count: int
) -> str:
    """Describe the activity's effect on the token rate, and on the CPU time of the coordinator and `processes`.

    `run_interval` blocks for one interval. Its argument says whether the activity is on.
    """
    rates, cpu_loads = [], []
    with _record_token_times(server) as token_times:
        for index in range(2 * interval_count + 1):
            running = list(filter(is_running, [server.process, *processes]))
            start_time, start_cpu_seconds = time.monotonic(), _get_cpu_seconds(running)
            run_interval(index % 2 == 1)
            times = token_times[bisect.bisect(token_times, start_time) - 1 :]
            rates.append((len(times) - 1) / (times[-1] - times[0]))
            cpu_loads.append((_get_cpu_seconds(running) - start_cpu_seconds) / (time.monotonic() - start_time))
    ratios = [2 * rates[index] / (rates[index - 1] + rates[index + 1]) for index in range(1, len(rates), 2)]
    error, extra_load = stdev(ratios) / math.sqrt(interval_count), fmean(cpu_loads[1::2]) - fmean(cpu_loads[::2])
    return (
        f"{fmean(ratios):.3f}x of {fmean(rates[::2]):.0f} tokens/s, standard error {error:.3f}; "
        f"{extra_load:.1%} more of one core"
    )


@contextlib.contextmanager
def _record_token_times(server: ServerProcess) -> Iterator[list[float]]:
    """Stream completions during the block, and yield a list to which each token's arrival time is appended."""
    times, done = list[float](), threading.Event()

    def stream_completions() -> None:
        for prompt in itertools.cycle(prompts.PROSE):
            body = {"prompt": prompt, "max_tokens": 1000, "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=body) as response:
                for _ in sse.iter_payloads(response.raise_for_status().iter_bytes()):
                    times.append(time.monotonic())
                    if done.is_set():
                        return

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(stream_completions)
        try:
            wait_until(lambda: len(times) > 100, 60)
            yield times
        finally:
            done.set()
        future.result()


def _get_cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes if is_running(process))
