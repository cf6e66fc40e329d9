"""The sides of the comparison. They run one at a time, because their KV caches do not fit in memory together."""

import contextlib
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks import contenders
from benchmarks.contenders import BenchmarkConfig, ClusterContender
from benchmarks.emulated import hardware
from benchmarks.emulated.hardware import EmulationConfig
from tests.support.harness import ClusterHarness, ManagedProcess, ServerProcess
from tests.support.network_lab import LINK_PROFILES, LinkProfile, NetworkLab, get_host_address
from worker.protocol.layout import NGRAM_DRAFT_TOKENS, PHYSICAL_BATCH_SIZE

CONTEXT_SIZE = 32_768
_PERSISTENT_ENTRIES = {"weights", "digests", "cached.json"}
_RPC_PORT = 50052
_LOAD_LINK = LinkProfile(0.3, 10_000)
_BASELINE_CONTEXT_COUNT = 4
_REPLACED_FLAGS = ("-c", "-np", "-b", "--slot-save-path")


@dataclass(frozen=True)
class EngineSettings:
    """What a baseline copies from the cluster's deployment."""

    flags: list[str]
    env: dict[str, str] = field(repr=False)
    layer_counts: list[int]
    """The number of layers on each host."""


@contextlib.contextmanager
def _open_harness(side_name: str, lab: NetworkLab) -> Iterator[ClusterHarness]:
    """Yield a harness in the side's directory, from which all but the weight caches of earlier runs is deleted."""
    directory = hardware.get_benchmark_directory() / side_name
    for path in [*directory.glob("*.log"), *directory.glob("*/*")]:
        if path.name not in _PERSISTENT_ENTRIES:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with ClusterHarness(directory, lab) as harness:
        harness.env["LOCALAI_RUNTIME_DIR"] = str(harness.runtime)
        harness.isolate_machine_ids = True
        yield harness


class ClusterSide:
    """localai-cluster with no setting but the shares. `ours-single` is the coordinator alone."""

    def __init__(self, name: str, harness: ClusterHarness, lab: NetworkLab, config: EmulationConfig) -> None:
        self._lab, self._harness = lab, harness
        self._host_count = config.host_count if name == "ours" else 1
        cluster_config = BenchmarkConfig(
            hardware.ensure_model(config.model),
            self._host_count,
            thread_count=None,
            tensor_split=",".join(map(str, config.shares)) if name == "ours" else "",
            context_size=None,
            slot_count=None,
            concurrent_start=True,
        )
        self._cluster = ClusterContender(harness, cluster_config, hardware.build_host_environments(config))
        self.server = self._cluster.server
        self._load_model()

    @property
    def nodes(self) -> dict[str, ManagedProcess]:
        """The nodes by name, in the order of their hosts. The coordinator is first."""
        return self._harness.processes

    def _load_model(self) -> None:
        self._cluster.load_model()
        self._cluster.wait_for_engines()
        if (context_size := self._cluster.get_deployment()["context_size"]) != CONTEXT_SIZE:
            raise RuntimeError(f"expected a context_size of {CONTEXT_SIZE}, but the planner chose {context_size}")

    def start_stopped_nodes(self) -> None:
        """Start every node again, and load the model."""
        for node in self.nodes.values():
            node.start()
        self._cluster.wait_for_link_probes()
        self._load_model()

    def get_sent_bytes(self) -> int:
        return contenders.get_sent_bytes(self._lab, self._host_count)

    def get_engine_settings(self) -> EngineSettings:
        layer_counts: Counter[str] = Counter()
        for shard in self._cluster.get_deployment()["shards"]:
            layer_counts[shard["node"]] += shard["last_layer"] - shard["first_layer"] + 1
        flags, env = self._cluster.get_engine_settings(*_REPLACED_FLAGS)
        return EngineSettings(flags, env, [layer_counts[name] for name in self.nodes])

    def describe(self) -> str:
        deployment = self._cluster.get_deployment()
        layers = ", ".join(f"{s['node']} {s['first_layer']}-{s['last_layer']}" for s in deployment["shards"])
        return (
            f"{deployment['slots']} slots, {deployment['engines']} engines, head {deployment['head']}, layers {layers}"
        )


class BaselineSide:
    """llama.cpp with the cluster's engine settings: `whole` on host 0, or `tuned` with an RPC server on every host."""

    def __init__(
        self, name: str, harness: ClusterHarness, lab: NetworkLab, config: EmulationConfig, settings: EngineSettings
    ) -> None:
        self._harness, self._lab, self._config, self._settings = harness, lab, config, settings
        self._environments = [settings.env | env for env in hardware.build_host_environments(config)]
        self._placement_flags = self._start_rpc_servers() if name == "tuned" else ["--device", "none", "-ngl", "0"]

    def _start_rpc_servers(self) -> list[str]:
        """Return the placement flags. The head's server is last, so that it gets the output layer with no override."""
        hosts = [*range(1, self._config.host_count), 0]
        thread_count = int(self._settings.flags[self._settings.flags.index("-t") + 1])
        for host in hosts:
            contenders.start_rpc_server(self._harness, host, _RPC_PORT, thread_count, self._environments[host])
        endpoints = ",".join(f"{get_host_address(host)}:{_RPC_PORT}" for host in hosts)
        shares = ",".join(str(self._settings.layer_counts[host] + (host == 0)) for host in hosts)
        return ["--rpc", endpoints, "-ngl", "all", "-ts", shares]

    @contextlib.contextmanager
    def open_engine(self, slot_count: int) -> Iterator[ServerProcess]:
        # As in the cluster, the logical batch is the smallest that fits the draft tokens of all slots.
        batch_size = math.ceil(slot_count * (1 + NGRAM_DRAFT_TOKENS) / PHYSICAL_BATCH_SIZE) * PHYSICAL_BATCH_SIZE
        flags = [*self._settings.flags, *self._placement_flags]
        flags += map(str, ["-np", slot_count, "-c", _BASELINE_CONTEXT_COUNT * CONTEXT_SIZE, "-b", batch_size])
        self._lab.set_link_profile(_LOAD_LINK)  # the load is not measured
        model = hardware.ensure_model(self._config.model)
        server = self._harness.start_llama_server(model, *flags, name="engine", **self._environments[0])
        self._lab.set_link_profile(LINK_PROFILES[self._config.link])
        yield server
        server.kill()


@contextlib.contextmanager
def open_cluster_side(name: str, lab: NetworkLab, config: EmulationConfig) -> Iterator[ClusterSide]:
    with _open_harness(name, lab) as harness:
        yield ClusterSide(name, harness, lab, config)


@contextlib.contextmanager
def open_baseline_side(
    name: str, lab: NetworkLab, config: EmulationConfig, settings: EngineSettings
) -> Iterator[BaselineSide]:
    with _open_harness(name, lab) as harness:
        yield BaselineSide(name, harness, lab, config, settings)
