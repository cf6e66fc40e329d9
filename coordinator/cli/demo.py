"""The `demo` command, which runs a coordinator and two workers on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from coordinator.cli.chat import stream_completion
from coordinator.cli.client import CoordinatorClient
from coordinator.cli.status import build_layers_table
from coordinator.models.catalog.model_factory import download_model, load_model
from coordinator.models.source import parse_source
from coordinator.settings import DEFAULT_ADDRESS, CoordinatorSettings, build_dashboard_link, build_url
from p2p.address import Address, bind_socket, find_free_ports
from p2p.auth.token import Token
from worker.common.errors import ClusterError
from worker.common.options import get_options
from worker.processes.children import bind_to_parent
from worker.runtime import build, options

_PROMPT = "Why would anyone split one big job across several small computers? Answer in three sentences."
_READY_TIMEOUT_SECONDS = 600
_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def _run_node(command: list[str], env: dict[str, str], log_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    argv = bind_to_parent([sys.executable, "-m", *command])
    with log_path.open("ab") as file, subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=file, stderr=file, env=env, start_new_session=True
    ) as process:  # fmt: skip
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)


def _choose_api_address(address: Address) -> Address:
    """Return `address`, or a free port if `address` is the default and is in use, as it often is."""
    if address == DEFAULT_ADDRESS:
        try:
            bind_socket(address).close()
        except OSError:
            with socket.create_server((_LOOPBACK, 0)) as probe_socket:
                return Address(_LOOPBACK, probe_socket.getsockname()[1])
    return address


def run_demo(address: Address, model: str, *, once: bool) -> None:
    if not address.is_loopback:
        raise ClusterError("The demo serves on loopback alone. For any other address, use `localai-coordinator serve`.")
    name = load_model(parse_source(model, Path()), download_model).name
    runtime = build.build_initial_runtime(head=True)
    address, listen = _choose_api_address(address), find_free_ports(Address(_LOOPBACK, 0))
    inherited_variables = ("LOCALAI_CACHE_DIR", "LOCALAI_RUNTIME_DIR", "LOCALAI_RUNTIME_SOURCE", "LOCALAI_RUNTIME_URL")
    env = {
        key: value for key, value in os.environ.items() if key in inherited_variables or not key.startswith("LOCALAI_")
    }
    # The three nodes share this machine's cores, so their idle OpenMP threads must not spin.
    env |= {"LOCALAI_TOKEN": Token.generate().secret, "GOMP_SPINCOUNT": "5000"}
    for variable in ("MODELS", *(name for option in get_options(CoordinatorSettings) for name in option.aliases)):
        env.pop(variable, None)  # these belong to the user's real cluster, or to another program
    if runtime.gpu_pending:
        print("The demo uses the CPU, because the GPU module is not installed. `localai-worker runtime` does that.")
        env["CMAKE_ARGS"] = " ".join(
            [env.get("CMAKE_ARGS", ""), *(f"-DGGML_{name}=OFF" for name in options.GPU_BACKENDS)]
        )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="localai-demo-")))
        serve_command = [
            "coordinator.cli",
            "serve",
            model,
            f"--address={address}",
            f"--listen={listen}",
            "--context-size=4096",
        ]
        start_command = ["worker.cli", "start", f"--listen={_LOOPBACK}", f"--peer={listen}"]
        commands = {
            "coordinator": [*serve_command, "--tensor-split=1,1,1"],
            "worker-1": start_command,
            "worker-2": start_command,
        }
        print("Starting a coordinator and two workers.", flush=True)
        nodes = [
            stack.enter_context(
                _run_node([*command, f"--name={node}", f"--data-dir={directory / node}"], env, directory / "log")
            )
            for node, command in commands.items()
        ]
        client = CoordinatorClient(build_url(address))
        _wait_until_ready(client, nodes, directory / "log")
        Console().print("", build_layers_table(client.get("/api/cluster")))
        print(f"\n> {_PROMPT}\n", flush=True)
        stream_completion(client, name, [{"role": "user", "content": _PROMPT}], temperature=0, max_tokens=160)
        if not once:
            key = (directory / "coordinator" / "admin-key").read_text().strip()
            # The admin key must not reach a log, so only a terminal gets the link that contains it.
            dashboard_url = build_dashboard_link(client.url, key) if sys.stdout.isatty() else client.url
            print(
                f"\nThe dashboard is at {dashboard_url}\nThe OpenAI API is at {client.url}/v1. Ctrl-C stops.",
                flush=True,
            )
            nodes[0].wait()
            raise ClusterError(f"The coordinator stopped:\n{(directory / 'log').read_text()[-2000:]}")


def _wait_until_ready(client: CoordinatorClient, nodes: list[subprocess.Popen[bytes]], log_path: Path) -> None:
    deadline, problem = time.monotonic() + _READY_TIMEOUT_SECONDS, ""
    while time.monotonic() < deadline and all(node.poll() is None for node in nodes):
        try:
            client.get("/readyz")
        except ClusterError as error:
            problem = str(error)
            if "Add a worker" in problem or "cannot load" in problem:
                break
            time.sleep(0.1)
        else:
            return
    raise ClusterError(f"The demo did not start: {problem}\n{log_path.read_text()[-2000:]}")
