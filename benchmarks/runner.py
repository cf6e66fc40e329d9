"""The benchmark runner. The contenders run each prompt in turn, and their order rotates."""

import contextlib
import functools
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks import client
from benchmarks.contenders import BenchmarkConfig, ClusterContender, LlamaCppContender, get_sent_bytes
from tests.support.harness import ClusterHarness, ServerProcess
from tests.support.network_lab import LINK_PROFILES, NetworkLab

Sample = tuple[float, str]
"""A measured value, and the generated text."""


@dataclass
class BenchmarkResult:
    """One row of the results table. The field names are the keys of docs/performance.json."""

    work: str
    link: str
    unit: str
    values: dict[str, list[float]] = field(default_factory=dict)
    """The samples, by contender."""
    megabytes: dict[str, float] = field(default_factory=dict)
    """The mean traffic of all hosts per run, by contender."""
    texts: str = ""
    """The number of outputs that were identical for all contenders."""
    note: str = ""


@contextlib.contextmanager
def open_hosts(count: int, link: str, slowdown: int = 1) -> Iterator[tuple[ClusterHarness, NetworkLab]]:
    """Yield a harness on `count` hosts. `slowdown` multiplies the CPU time of every llama.cpp process."""
    with (
        tempfile.TemporaryDirectory() as directory,
        NetworkLab(count, LINK_PROFILES[link]) as lab,
        ClusterHarness(Path(directory), lab) as harness,
    ):
        # An empty cache forces new device benchmarks, so that predictions reflect the machine's current speed.
        harness.env |= {"LOCALAI_CACHE_DIR": f"{directory}/cache", "LOCALAI_RUNTIME_DIR": str(harness.runtime)}
        harness.isolate_machine_ids = True
        if slowdown > 1:
            source, library = Path(__file__).with_name("slower.c"), f"{directory}/slower.so"
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
            harness.env |= {"LD_PRELOAD": library, "SLOWER": str(slowdown), "SLOWER_LOCK": f"{directory}/turn"}
        yield harness, lab


class BenchmarkRunner:
    """A comparison in which each contender gets the same requests in the same order, and no slot is ever erased."""

    def __init__(
        self, harness: ClusterHarness, lab: NetworkLab, link: str, config: BenchmarkConfig, label: str
    ) -> None:
        self._harness, self.network_lab, self.link, self.config, self._label = harness, lab, link, config, label
        self.cluster = ClusterContender(harness, config)
        self.contenders: list[ClusterContender | LlamaCppContender] = [self.cluster]

    def _get_sent_bytes(self) -> int:
        return get_sent_bytes(self.network_lab, self.config.host_count)

    def record_sample(self, result: BenchmarkResult, name: str, take_sample: Callable[[], Sample]) -> str:
        before, values = self._get_sent_bytes(), result.values.setdefault(name, [])
        value, text = take_sample()
        values.append(round(value, 4))
        mean = result.megabytes.get(name, 0)
        result.megabytes[name] = mean + ((self._get_sent_bytes() - before) / 1e6 - mean) / len(values)
        return text

    def create_result(self, work: str, unit: str) -> BenchmarkResult:
        return BenchmarkResult(f"{work}, {self._label}", self.link, unit)

    def _time_load(self, result: BenchmarkResult, contender: ClusterContender | LlamaCppContender) -> None:
        def take_sample() -> Sample:
            start_time = time.perf_counter()
            contender.load_model()
            return time.perf_counter() - start_time, ""

        self.record_sample(result, contender.name, take_sample)

    def measure_first_load(self, *baselines: tuple[Literal["layer", "tensor"], range]) -> BenchmarkResult:
        """Load the model on the cluster, and then on llama.cpp in each layout of `baselines`."""
        result = self.create_result("first load", "s")
        self._time_load(result, self.cluster)
        self.cluster.wait_for_engines()
        for mode, layer_hosts in baselines:
            self.contenders.append(LlamaCppContender(self._harness, self.config, self.cluster, mode, layer_hosts))
            self._time_load(result, self.contenders[-1])
        utilization = result.megabytes["ours"] * 8 / result.values["ours"][0] / LINK_PROFILES[self.link].mbit
        result.note = f"{utilization:.0%} of the link's rate"
        for contender in self.contenders:
            client.time_chat(contender.server, "Hello.", 4)
        return result

    def measure_reload(self) -> BenchmarkResult:
        result = self.create_result("reload", "s")
        for contender in (*self.contenders, self.cluster, self.cluster):
            contender.unload_model()
            self._time_load(result, contender)
        return result

    def compare_contenders[T](
        self, work: str, unit: str, jobs: Sequence[T], measure: Callable[[ServerProcess, T], Sample]
    ) -> BenchmarkResult:
        result, texts = self.create_result(work, unit), list[Sequence[str]]()
        for round_index, job in enumerate(jobs):
            offset = round_index % len(self.contenders)
            outputs = []
            for contender in self.contenders[offset:] + self.contenders[:offset]:
                take_sample = functools.partial(measure, contender.server, job)
                outputs.append(self.record_sample(result, contender.name, take_sample))
            texts += zip(*(output.split(client.OUTPUT_SEPARATOR) for output in outputs), strict=True)
        result.texts = check_agreement(texts)
        return result

    def measure_decode(self, work: str, jobs: Sequence[str], max_tokens: int) -> BenchmarkResult:
        def take_sample(server: ServerProcess, prompt: str) -> Sample:
            completion = client.time_chat(server, prompt, max_tokens)
            return completion.tokens_per_second, completion.text

        return self.compare_contenders(work, "tokens/s", jobs, take_sample)


def check_agreement(texts: Sequence[Sequence[str]]) -> str:
    """Return how many prompts had identical outputs. Raises RuntimeError unless at least half share a prefix.

    Greedy outputs may diverge at a near tie, because the contenders sum in different orders.
    """
    matching_count = sum(len({text[:8] for text in outputs}) == 1 for outputs in texts)
    if matching_count * 2 < len(texts):
        raise RuntimeError(f"the contenders' outputs differ: {texts}")
    return f"{sum(len(set(outputs)) == 1 for outputs in texts)} of {len(texts)}"


@contextlib.contextmanager
def open_runner(link: str, config: BenchmarkConfig, label: str, slowdown: int = 1) -> Iterator[BenchmarkRunner]:
    with open_hosts(config.host_count, link, slowdown) as (harness, lab):
        yield BenchmarkRunner(harness, lab, link, config, label)
