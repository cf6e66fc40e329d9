"""Starts real coordinators, workers and plain llama.cpp servers, for the tests and the benchmarks.

Without a lab, everything binds loopback and mDNS is off.
"""

import contextlib
import functools
import json
import os
import signal
import ssl
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from coordinator.models.hub import client
from coordinator.models.source import HubSource
from p2p.address import DEFAULT_PORT, Address
from tests.support import launch, network_lab
from tests.support.fork_server import ForkedProcess, ForkServer
from tests.support.network_lab import NetworkLab
from tests.support.ports import allocate_address
from worker.processes.children import bind_to_parent
from worker.runtime import build

TOKEN = "a token that is only for tests"
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, but httpx would load the CA bundle for each client


def fetch_smollm(size: str) -> Path:
    """Return the path of SmolLM2 as Q8_0. `size` is 135M, 360M or 1.7B."""
    return client.fetch_model(HubSource(f"HuggingFaceTB/SmolLM2-{size}-Instruct"))


def wait_until[T](condition: Callable[[], T], timeout: float = 60, interval: float = 0.02) -> T:
    """Poll `condition` until it returns a true value, and return that. A connection error counts as false."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(interval)
    raise TimeoutError(f"the condition is still false after {timeout} s")


def allocate_port() -> int:
    return allocate_address().port


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _add_launcher(argv: list[str]) -> list[str]:
    """Return `argv` with a command of the product run through `tests.support.launch`."""
    index = next((index for index, argument in enumerate(argv) if argument in launch.COMMANDS), None)
    return argv if index is None else [*argv[:index], launch.__name__, *argv[index:]]


class ManagedProcess:
    """A process that is killed when its parent exits."""

    popen: subprocess.Popen[bytes] | ForkedProcess

    def __init__(self, argv: list[str], log: Path, env: dict[str, str], fork_server: ForkServer | None = None) -> None:
        self._argv, self._log, self._env, self._fork_server = argv, log, env, fork_server
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log, open(os.devnull) as null:
            forked = self._fork_server and self._fork_server.fork(self._argv, self._env, (null, log, log))
            self.popen = forked or subprocess.Popen(
                bind_to_parent(_add_launcher(self._argv) if launch.TIMEOUTS_VARIABLE in self._env else self._argv),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._env,
                process_group=0,
            )
        self.process = psutil.Process(self.popen.pid)

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def list_children(self, name: str = "") -> list[psutil.Process]:
        """Return the running child processes whose names contain `name`, apart from shells and sleep inhibitors."""
        children = []
        with contextlib.suppress(psutil.Error):
            for child in self.process.children():
                with contextlib.suppress(psutil.Error):
                    if (
                        child.name() not in ("sh", "systemd-inhibit", "caffeinate")
                        and name in child.name()
                        and is_running(child)
                    ):
                        children.append(child)
        return children

    def send_signal(self, signal_number: signal.Signals, *, include_children: bool = False) -> None:
        for process in [self.process, *(self.list_children() if include_children else [])]:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.popen.communicate()


class ServerProcess(ManagedProcess):
    def connect(self, port: int) -> Self:
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False, limits=httpx.Limits(), verify=_TLS)
        return self

    @functools.cached_property
    def admin(self) -> httpx.Client:
        """A client that has a coordinator's stored admin key."""
        key = Path(self._argv[self._argv.index("--data-dir") + 1], "admin-key").read_text().strip()
        return httpx.Client(base_url=self.url, headers={"x-api-key": key}, timeout=600, trust_env=False, verify=_TLS)

    def wait_ready(self, path: str = "/readyz", timeout: float = 180) -> Self:
        def is_ready() -> bool:
            if self.popen.poll() is not None:
                raise RuntimeError(f"the server exited before it was ready:\n{self.log[-2000:]}")
            return self.http.get(path).status_code == 200

        wait_until(is_ready, timeout, 0.05)
        return self

    def get_cluster_status(self) -> Any:
        return self.http.get("/api/cluster").raise_for_status().json()

    def get_node_states(self) -> dict[str, str]:
        return {node["name"]: node["state"] for node in self.get_cluster_status()["nodes"]}

    def wait_live(self, *names: str, timeout: float = 120) -> None:
        wait_until(lambda: self.get_node_states().items() >= dict.fromkeys(names, "live").items(), timeout, 0.05)


class ClusterHarness(contextlib.ExitStack):
    """Starts and owns a cluster's processes. With a `lab`, the calling thread and the HTTP servers are on host 0."""

    def __init__(self, directory: Path, lab: NetworkLab | None = None) -> None:
        super().__init__()
        self.directory = directory
        self.lab = lab
        self.runtime = build.ensure_runtime()
        self.processes: dict[str, ManagedProcess] = {}
        self.fork_server: ForkServer | None = None
        self.isolate_machine_ids = False
        """Whether each host of the lab has its own machine ID, so that its memory and cores count separately."""
        self.address = Address(network_lab.get_host_address(0), DEFAULT_PORT) if lab else allocate_address()
        excluded_names = {name for name in os.environ if name.startswith("LOCALAI_")} - {
            "LOCALAI_CACHE_DIR",
            "LOCALAI_RUNTIME_DIR",
            "LOCALAI_RUNTIME_SOURCE",
        }
        self.env = {name: value for name, value in os.environ.items() if name not in excluded_names}
        # Hosts that share cores need this on every side of a comparison, or idle OpenMP threads spin.
        self.env["GOMP_SPINCOUNT"] = "5000"
        directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        if self.lab:
            self.enter_context(self.lab.enter_host(0))
        return self

    def set_timeouts(self, timeouts: dict[str, object]) -> None:
        """Override module constants, given by qualified name, in the nodes that start after this call."""
        previous = json.loads(self.env.get(launch.TIMEOUTS_VARIABLE, "{}"))
        self.env[launch.TIMEOUTS_VARIABLE] = json.dumps(previous | timeouts)

    def spawn[T](self, process_class: type[T], name: str, argv: list[object], host: int = 0, **env: str) -> T:
        if self.isolate_machine_ids:  # workers identify a machine by its boot ID, and each host has its own mounts
            (machine_id_path := self.directory / f"machine{host}").write_text(f"machine {host}")
            argv = [
                "sh",
                "-c",
                'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"',
                machine_id_path,
                *argv,
            ]
        command = self.lab.build_command(host, *argv) if self.lab else list(map(str, argv))
        process: Any = process_class(command, self.directory / f"{name}.log", self.env | env, self.fork_server)  # type: ignore[call-arg]
        self.processes[name] = process
        self.callback(process.kill)
        return process  # type: ignore[no-any-return]

    def _build_node_options(self, name: str) -> list[object]:
        return ["--token", TOKEN, "--name", name, "--data-dir", self.directory / name]

    def start_coordinator(
        self, *options: object, name: str = "main", module: str = "coordinator.cli", **env: str
    ) -> ServerProcess:
        port = allocate_port()
        argv = [sys.executable, "-m", module, "serve", *self._build_node_options(name)]
        argv += ["--address", f"127.0.0.1:{port}", "--models-path", self.directory / "models"]
        argv += [] if self.lab else ["--listen", self.address]
        return self.spawn(ServerProcess, name, [*argv, *options], 0, **env).connect(port)

    def start_worker(self, name: str, *options: object, host: int = 0, peer: bool = True, **env: str) -> ManagedProcess:
        argv = [sys.executable, "-m", "worker.cli", "start", *self._build_node_options(name)]
        argv += [] if self.lab else ["--listen", "127.0.0.1"]
        argv += ["--peer", self.address, "--no-mdns"] if peer else []
        return self.spawn(ManagedProcess, name, [*argv, *options], host, **env)

    def start_llama_server(self, model: Path, *options: object, name: str = "plain", **env: str) -> ServerProcess:
        port = allocate_port()
        argv = [self.runtime / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, *options]
        return self.spawn(ServerProcess, name, argv, 0, **env).connect(port).wait_ready("/health", 600)
