"""The contenders in a comparison: localai-cluster, and llama.cpp's own RPC in each potentially optimal layout."""

import itertools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from tests.support.harness import ClusterHarness, ManagedProcess, ServerProcess, wait_until
from tests.support.network_lab import NetworkLab, get_host_address
from worker.engines.llama.engine_process import shorten_time_slices

# The engine flags that control placement. The baseline gets all other flags unchanged.
_PLACEMENT_FLAGS = {"-m", "--host", "--rpc", "--device", "-ngl", "-ts", "-ot", "-sm"}
_PER_ENGINE_FLAGS = {"-c", "-np"}  # the baseline's one engine gets the total of ours
_OUTPUT_ON_HEAD = ("-ot", "^(output|token_embd)=CPU")
_PORTS = itertools.count(50052)


@dataclass(frozen=True)
class BenchmarkConfig:
    """A setting that is None keeps the product's default."""

    model: Path
    host_count: int = 4
    thread_count: int | None = 2
    tensor_split: str = ""
    """The value of `tensor_split` for the cluster. If it is empty, the planner chooses the layout."""
    draft: Path | None = None
    context_size: int | None = 1024
    """Small, because all contenders are loaded together and their KV caches must fit in the machine's memory."""
    slot_count: int | None = 4
    concurrent_start: bool = False
    """Whether the workers start with the coordinator. They would disturb its benchmark of a real CPU for all hosts."""


def get_sent_bytes(lab: NetworkLab, host_count: int) -> int:
    return sum(lab.get_traffic(host)[0] for host in range(host_count))


def _build_options(values: Mapping[str, int | None]) -> list[object]:
    return [argument for flag, value in values.items() if value is not None for argument in (flag, value)]


def start_rpc_server(
    harness: ClusterHarness, host: int, port: int, thread_count: int | None, env: Mapping[str, str]
) -> None:
    """Start ggml-rpc-server on `host` with its weight cache enabled, and wait until it accepts connections."""
    address = get_host_address(host)
    argv = [harness.runtime / "ggml-rpc-server", "-H", address, "-p", port, "-c", *_build_options({"-t": thread_count})]
    host_env = {**env, "LLAMA_CACHE": f"{harness.directory}/rpc-cache{host}"}
    harness.spawn(ManagedProcess, f"{port}-{host}", argv, host, **host_env)

    def is_listening() -> bool:
        with socket.socket() as connection:
            return connection.connect_ex((address, port)) == 0

    wait_until(is_listening)


class ClusterContender:
    name = "ours"

    def __init__(
        self, harness: ClusterHarness, config: BenchmarkConfig, host_environments: Sequence[Mapping[str, str]] = ()
    ) -> None:
        self._harness, self._config = harness, config
        (harness.directory / "models").mkdir(exist_ok=True)
        self.configure_model(config)
        environments = host_environments or [{}] * config.host_count
        node_options = _build_options({"--threads": config.thread_count})
        options = _build_options({"--context-size": config.context_size, "--parallel": config.slot_count})
        self.server = harness.start_coordinator(*options, *node_options, **environments[0])
        self._nodes: list[ManagedProcess] = [self.server]
        if not config.concurrent_start:
            self.server.wait_ready("/healthz")
        for host in range(1, config.host_count):
            worker = harness.start_worker(f"w{host}", *node_options, host=host, peer=True, **environments[host])
            self._nodes.append(worker)
        self.wait_for_link_probes()

    def wait_for_link_probes(self) -> None:
        self.server.wait_ready("/healthz")
        link_count = self._config.host_count * (self._config.host_count - 1) // 2
        wait_until(lambda: len(self.server.get_cluster_status()["links"]) >= link_count, 120, 0.2)

    def configure_model(self, config: BenchmarkConfig, split_mode: str = "auto") -> None:
        settings = {"parameters": {"model": str(config.model)}, "draft_model": str(config.draft or "")}
        settings |= {"tensor_split": config.tensor_split, "split_mode": split_mode}
        (self._harness.directory / "models" / "m.yaml").write_text(yaml.safe_dump(settings))

    def load_model(self) -> None:
        self.server.http.get("/v1/models/-")  # an unknown name triggers a rescan of the models directory
        self.server.http.post("/api/models/load", json={"model": "m"}).raise_for_status()

    def wait_for_engines(self) -> None:
        """Wait for the engines that start in the background, after the model is ready."""
        wait_until(lambda: (summary := self.get_deployment())["ready_engines"] == summary["engines"], 300, 0.2)

    def unload_model(self) -> None:
        self.server.http.post("/api/models/unload", json={"model": "m"}).raise_for_status()

    def get_deployment(self) -> Any:
        return self.server.get_cluster_status()["deployments"][0]

    def get_engine_settings(self, *omitted_flags: str) -> tuple[list[str], dict[str, str]]:
        """Return the first engine's flags, without `_PLACEMENT_FLAGS` and `omitted_flags`, and its environment."""
        engine, *_ = (child for node in self._nodes for child in node.list_children("llama-server"))
        arguments, omitted = engine.cmdline()[1:], {*_PLACEMENT_FLAGS, *omitted_flags}
        flag_indexes = {index for index, argument in enumerate(arguments) if argument in omitted}
        kept = [argument for index, argument in enumerate(arguments) if flag_indexes.isdisjoint((index, index - 1))]
        flags = [os.path.realpath(argument) if "/" in argument else argument for argument in kept]
        for index, flag in enumerate(flags):
            if flag in _PER_ENGINE_FLAGS:
                flags[index + 1] = str(int(flags[index + 1]) * self.get_deployment()["engines"])
        return flags, engine.environ()


class LlamaCppContender:
    """llama.cpp with the cluster's engine settings, its RPC weight cache enabled, and its output layer on the head."""

    server: ServerProcess

    def __init__(
        self,
        harness: ClusterHarness,
        config: BenchmarkConfig,
        cluster: ClusterContender,
        mode: Literal["layer", "tensor"],
        hosts: range,
    ) -> None:
        """Start the RPC servers on `hosts`, the hosts that hold layers. The model of `cluster` must be loaded."""
        self.name = f"{mode} split on {len(hosts)}" if hosts != range(1) else "one machine"
        self._harness, self._config, self._cluster, self._mode, self._hosts = (harness, config, cluster, mode, hosts)
        remote = [host for host in hosts if host or mode == "tensor"]  # each rank of a tensor split needs a server
        port, env = next(_PORTS), cluster.get_engine_settings()[1]
        self._endpoints = [f"{get_host_address(host)}:{port}" for host in remote]
        for host in remote:
            start_rpc_server(harness, host, port, config.thread_count, env)

    def load_model(self) -> None:
        flags, env = self._cluster.get_engine_settings()
        options: list[object] = ["--rpc", ",".join(self._endpoints), *_OUTPUT_ON_HEAD] if self._endpoints else []
        layer_count = 1 + max(shard["last_layer"] for shard in self._cluster.get_deployment()["shards"])
        options += ["-ngl", 1 + layer_count * len(self._endpoints) // len(self._hosts), "-sm", self._mode]
        options += ["-ts", ",".join("1" * len(self._endpoints))] if self._endpoints else []
        self.server = self._harness.start_llama_server(self._config.model, *flags, *options, name=self.name, **env)
        if self._mode == "tensor":
            shorten_time_slices(self.server.process.pid)  # as the cluster's head does for its engine

    def unload_model(self) -> None:
        self.server.kill()
        time.sleep(0.5)
