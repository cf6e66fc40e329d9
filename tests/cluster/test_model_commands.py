"""`list`, `show`, `load`, `unload`, `rm` and `pull`, with a coordinator and without."""

import contextlib
import json
import os
import pty
import re
import signal
import socketserver
import subprocess
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from coordinator.cli import client as client_module
from coordinator.cli.client import CoordinatorClient
from tests.support import tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    complete_chat,
    complete_reference_chat,
    get_reservations,
    run_cli,
)
from tests.support.fake_hub import open_hub
from tests.support.harness import allocate_port, wait_until
from worker.common.errors import ClusterError


class CountingProxyHandler(socketserver.BaseRequestHandler):
    """A fake proxy that only counts connections."""

    def handle(self):
        self.server.connection_count += 1


@pytest.fixture(scope="module")
def hub():
    with open_hub() as server:
        yield server


SLOW_ENGINE = """#!{python}
import os, sys, time
pages = []
while os.path.exists({hold!r}):
    pages.append(b"x" * 50_000)
    time.sleep(0.05)
os.execv({engine!r}, [{engine!r}, *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def runtime(shared_harness):
    """Create a runtime whose llama-server simulates a very slow weight load while the file `hold` exists."""
    (directory := shared_harness.directory / "runtime").mkdir()
    for file in shared_harness.runtime.iterdir():
        (directory / file.name).symlink_to(file)
    (engine := directory / "llama-server").unlink()
    real, hold = str(shared_harness.runtime / engine.name), str(shared_harness.directory / "hold")
    engine.write_text(SLOW_ENGINE.format(python=sys.executable, hold=hold, engine=real))
    engine.chmod(0o755)
    return directory


@pytest.fixture(scope="module")
def env(shared_harness, runtime, hub):
    """Return the environment variables that the coordinator and the commands share."""
    variables = {"HF_HOME": shared_harness.directory / "hf", "LOCALAI_CACHE_DIR": shared_harness.directory / "cache"}
    variables |= {"HF_HUB_CACHE": shared_harness.directory / "hf" / "hub", "LOCALAI_RUNTIME_DIR": runtime}
    variables["HF_ENDPOINT"] = hub.url.replace("127.0.0.1", "localhost")
    return {name: str(value) for name, value in variables.items()}


@pytest.fixture(scope="module")
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), CountingProxyHandler) as proxy:
        proxy.connection_count, url = 0, f"127.0.0.1:{proxy.server_address[1]}"
        proxy.env = {"all_proxy": f"socks5://{url}", "http_proxy": f"http://{url}", "https_proxy": f"http://{url}"}
        proxy.env |= {name.upper(): value for name, value in proxy.env.items()} | {"no_proxy": "", "NO_PROXY": ""}
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def server(shared_harness, env, proxy):
    """Start a cluster with proxy variables set. Only the hub is in `no_proxy`, under a hostname that no node uses."""
    shared_harness.set_timeouts(
        {
            "coordinator.api.http.streaming_response.KEEP_ALIVE_SECONDS": 1,
            "coordinator.management.load_progress._LOG_INTERVAL_SECONDS": 1,
        }
    )
    server = shared_harness.start_coordinator(
        *SMALL_CONTEXT_FLAGS, "--memory", "1GiB", **env | proxy.env | {"no_proxy": "localhost"}
    )
    shared_harness.start_worker("a", "--memory", "1GiB", **env | proxy.env)
    server.wait_ready().wait_live("main", "a")
    return server


@pytest.fixture
def run_command(shared_harness, server, env, proxy, tmp_path):
    """Yield a function that runs a command in a separate working directory, given only the data directory."""

    def run_command(*arguments, ok=True, **extra_env):
        result = run_cli("coordinator", *arguments, cwd=tmp_path, env=run_command.env | extra_env)
        assert (result.returncode == 0) == ok, result.stderr
        return result

    run_command.env = (
        shared_harness.env | env | proxy.env | {"LOCALAI_DATA_DIR": str(shared_harness.directory / "main")}
    )
    run_command.env["PYTHONPATH"] = os.getcwd()
    yield run_command
    assert not (tmp_path / "models").exists()


def find_row(name, listing):
    return next(line for line in listing.splitlines() if line.startswith(f"{name} ")).split()


def get_downloads(server):
    return server.admin.get("/api/admin/downloads").json()["downloads"]


@pytest.mark.full
def test_model_lifecycle(shared_harness, server, hub, run_command, tiny_model, proxy):
    hub.repos["o/life"] = {"life-Q8_0.gguf": tiny_model.read_bytes(), "life-F16.gguf": b""}
    hub.sizes["life-F16.gguf"] = 8 << 30
    listing = run_command("show", "o/life").stdout
    assert "yes" in find_row("o/life:Q8_0", listing) and "no" in find_row("o/life:F16", listing)

    assert run_command("pull", "o/life").stdout == "life-Q8_0\n"
    row = find_row("life-Q8_0", run_command("list").stdout)
    assert row[3:5] == ["Q8_0", "2048"] and "yes" in row and row[-1] == "unloaded"
    (shared_harness.directory / "models" / "split.yaml").write_text("tensor_split: 1,1\nparameters: {model: o/life}")
    assert "layers 3-5 on a (CPU)" in run_command("show", "split").stdout and not get_reservations(server)

    assert run_command("load", "split").stdout == "split is ready on main, a.\n"
    assert complete_chat(server, model="split", tokens=4) == complete_reference_chat(
        shared_harness, tiny_model, tokens=4
    )
    assert find_row("split", run_command("list").stdout)[-3:] == ["on", "main,", "a"]
    assert "because split uses it" in run_command("rm", "life-Q8_0").stdout and get_reservations(server)
    assert "That freed 4 MiB" in run_command("rm", "split").stdout
    assert not get_reservations(server) and not list(
        (shared_harness.directory / "cache" / "models").rglob("life*.gguf")
    )
    assert proxy.connection_count == 0


@pytest.mark.full
def test_rm_preserves_external_file(shared_harness, server, run_command, tmp_path):
    expected = complete_reference_chat(shared_harness, tiny_models.write_model(tmp_path / "mine [b]?.gguf"), tokens=4)
    assert run_command("pull", "mine [b]?.gguf").stdout == "mine [b]?\n"
    assert complete_chat(server, model="mine [b]?", tokens=4) == expected
    assert json.loads(run_command("show", "mine [b]?", "--json").stdout)["fit"]["basis"] == "dry_run"
    assert run_command("unload", "mine [b]?").stdout == "mine [b]? is unloaded.\n" and not get_reservations(server)
    public_text = server.http.get("/api/models").text + server.http.get("/api/models/mine [b]%3F").text
    assert "mine [b]?" in public_text and ".gguf" not in public_text
    assert (
        "outside the models directory" in run_command("rm", "mine [b]?").stdout
        and (tmp_path / "mine [b]?.gguf").exists()
    )
    assert "There is no model" in run_command("load", "mine [b]?", ok=False).stderr


@pytest.mark.full
def test_download_lifecycle(server, hub, run_command, tiny_model):
    def throttle_body(body):
        time.sleep(0.05)
        return body[:1000]

    hub.repos["o/slow"], hub.transform_body = {"slow.gguf": tiny_model.read_bytes()}, throttle_body
    argv = [sys.executable, "-m", "coordinator.cli", "pull", "o/slow"]
    with subprocess.Popen(argv, env=run_command.env, stderr=subprocess.PIPE, text=True) as pull:
        next(line for line in pull.stderr if line.startswith("Downloading slow"))
        pull.send_signal(signal.SIGINT)
        assert "the next `pull` resumes" in pull.stderr.read()
    assert pull.returncode == 130 and get_downloads(server)[-1]["state"] == "cancelled"

    run_command("pull", "o/slow", "--detach")
    wait_until(lambda: get_downloads(server)[-1]["progress"] > 0)
    assert "Downloading slow (o/slow)" in run_command("list").stdout
    assert server.admin.post("/api/admin/downloads", json={"source": "hf.co/o/slow"}).json()["joined"]
    response = server.admin.post("/api/admin/models/remove", json={"models": ["o/slow", "mistyped"]})
    assert response.json()["error"]["code"] == "model_not_found" and get_downloads(server)[-1]["state"] == "running"
    assert "slow.gguf.part" in run_command("rm", "o/slow").stdout and get_downloads(server)[-1]["state"] == "cancelled"

    hub.transform_body, hub.gated = lambda body: body, True
    try:
        assert "is gated" in run_command("pull", "o/slow", ok=False).stderr
        assert run_command("pull", "o/slow", HF_TOKEN="hf_key").stdout == "slow\n"
    finally:
        hub.gated = False
    assert "hf_key" not in server.log + str(get_downloads(server))


@pytest.mark.full
def test_pull_uses_command_hf_endpoint(shared_harness, server, hub, run_command, tiny_model):
    request_count = len(hub.requests)
    with open_hub() as mirror:
        mirror.files = {"mirrored.gguf": tiny_model.read_bytes()}
        assert run_command("pull", "o/r", HF_ENDPOINT=mirror.url, no_proxy="127.0.0.1").stdout == "mirrored\n"
    assert complete_chat(server, model="mirrored", tokens=4) == complete_reference_chat(
        shared_harness, tiny_model, tokens=4
    )
    assert len(hub.requests) == request_count


@contextlib.contextmanager
def run_in_terminal(run_command, *arguments):
    """Run the command in a pseudo-terminal, and yield a buffer that accumulates its output."""
    master_fd, slave_fd = pty.openpty()
    output = bytearray()

    def read_output():
        with contextlib.suppress(OSError):
            while data := os.read(master_fd, 4096):
                output.extend(data)

    argv, env = [sys.executable, "-m", "coordinator.cli", *arguments], run_command.env | {"TERM": "xterm"}
    with subprocess.Popen(argv, env=env, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        os.close(slave_fd)
        (reader := threading.Thread(target=read_output)).start()
        try:
            yield output
        except BaseException:
            process.kill()
            raise
    reader.join()
    os.close(master_fd)
    assert process.returncode == 0, output


@pytest.mark.full
def test_slow_load_reports_progress(shared_harness, server, run_command, monkeypatch):
    name, hold, results = "[b]held", shared_harness.directory / "hold", []
    tiny_models.write_model(shared_harness.directory / "models" / f"{name}.gguf", seed=1)
    (shared_harness.directory / "models" / "held.yaml").write_text(
        f"name: '{name}'\nnodes: [main]\nparameters: {{model: '{name}.gguf', max_tokens: 4}}"
    )
    monkeypatch.setattr(client_module, "_READ_TIMEOUT_SECONDS", 8)
    load_thread = threading.Thread(
        target=lambda: results.append(
            CoordinatorClient(server.url).wait_for_result("/api/models/load", {"model": name})
        )
    )
    hold.touch()
    load_thread.start()
    start_time = time.monotonic()
    with (
        run_in_terminal(run_command, "load", name) as bar,
        run_in_terminal(run_command, "chat", "--model", name, "Hi") as chat,
    ):
        try:
            wait_until(lambda: b"Loading [b]held" in bar and b"Loading [b]held" in chat)
            wait_until(lambda: re.search(r"Loading \[b\]held: \d+%", server.log))
            assert re.search(r"loading \d+% on main", run_command("list").stdout)
            wait_until(lambda: time.monotonic() - start_time > 9)
        finally:
            hold.unlink()
    load_thread.join()
    assert results == [{"model": name, "state": "ready"}] and b"is ready on main" in bar


@pytest.fixture
def run_offline(tmp_path):
    """Return a function that runs a command while no coordinator is running."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LOCALAI_")}
    env |= {"LOCALAI_DATA_DIR": str(tmp_path / "data"), "LOCALAI_CACHE_DIR": str(tmp_path / "cache")}
    env |= {"LOCALAI_ADDRESS": f"127.0.0.1:{allocate_port()}", "PYTHONPATH": os.getcwd()}
    env |= {"LOCALAI_RUNTIME_SOURCE": "build"}
    return lambda *arguments, **extra_env: run_cli("coordinator", *arguments, cwd=tmp_path, env=env | extra_env)


@pytest.mark.full
def test_offline_commands_use_last_directory(harness, run_offline, tmp_path, tiny_model):
    (harness.directory / "models" / "bad\x1b[31m.gguf").write_text("oops")
    (server := harness.start_coordinator("--no-worker").wait_ready()).kill()
    assert "No coordinator answers" in run_offline("rm", "x", "--data-dir", harness.directory / "main").stderr
    data = ("--data-dir", harness.directory / "main", "--address", server.url)
    assert (
        run_offline("pull", tiny_model, *data).stdout == "tiny\n"
        and (harness.directory / "models" / "tiny.gguf").exists()
    )
    listing = run_offline("list", *data).stdout
    assert find_row("tiny", listing)[-1] == "unloaded" and "is not a GGUF" in listing and "\x1b" not in listing
    assert "llama" in run_offline("show", "tiny", *data).stdout and run_offline("unload", "tiny", *data).returncode == 0
    assert "No coordinator answers" in run_offline("load", "tiny", *data).stderr
    assert run_offline("rm", "tiny", "bad\x1b[31m", *data).returncode == 0 and not os.listdir(
        harness.directory / "models"
    )
    assert not (tmp_path / "models").exists()


def test_foreign_server_is_not_coordinator(run_offline, tmp_path, tiny_model):
    class ForeignServerHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.end_headers()
            self.wfile.write(b'{"error": {"message": "File Not Found", "code": 404}}')

    with ThreadingHTTPServer(("127.0.0.1", 0), ForeignServerHandler) as other:
        threading.Thread(target=other.serve_forever, args=(0.02,)).start()
        try:
            assert run_offline("pull", tiny_model, LOCALAI_ADDRESS=f"127.0.0.1:{other.server_port}").stdout == "tiny\n"
        finally:
            other.shutdown()
    assert (tmp_path / "models" / "tiny.gguf").exists()


def test_unresponsive_coordinator_times_out(monkeypatch):
    monkeypatch.setattr(client_module, "_READ_TIMEOUT_SECONDS", 0.1)
    with (
        socketserver.TCPServer(("127.0.0.1", 0), CountingProxyHandler) as frozen,
        pytest.raises(ClusterError, match="stopped answering"),
    ):
        CoordinatorClient(f"http://127.0.0.1:{frozen.server_address[1]}").wait_for_result(
            "/api/models/load", {"model": "m"}
        )
