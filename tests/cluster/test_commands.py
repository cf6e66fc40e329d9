"""End-to-end tests of the two commands, run as subprocesses."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from p2p.auth.token import Token
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, STORY_PROMPT, run_cli, start_split_cluster, stream_chat
from tests.support.harness import TOKEN, allocate_port, is_running, wait_until
from worker.runtime import build


@pytest.mark.full
def test_demo_runs_until_interrupted():
    argv = [sys.executable, "-m", "coordinator.cli", "demo", "--address", f"127.0.0.1:{allocate_port()}"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, start_new_session=True) as demo:
        output = ""
        for line in demo.stdout:
            output += line
            if "Ctrl-C" in line:
                break
        descendants = psutil.Process(demo.pid).children(recursive=True)
        names = [process.name() for process in descendants]
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 0
    rows = [line.split()[:3] for line in output.splitlines() if line.startswith("SmolLM2") and "ready" in line]
    assert [row[1:] for row in rows] == [["0-10", "coordinator"], ["11-20", "worker-1"], ["21-31", "worker-2"]]
    assert len(output.split("sentences.")[1]) > 200
    assert names.count("ggml-rpc-server") == 2
    wait_until(lambda: not any(map(is_running, descendants)))


def test_demo_exits_with_once(tiny_model):
    result = run_cli(
        "coordinator", "demo", "--once", "--model", tiny_model, "--address", f"127.0.0.1:{allocate_port()}"
    )
    assert result.returncode == 0 and "worker-2" in result.stdout


def test_runtime_prints_only_directory():
    assert run_cli("worker", "runtime").stdout == f"{build.get_runtime_dir()}\n"


@pytest.mark.parametrize("command", ["coordinator.cli", "coordinator.cli serve", "worker.cli start"])
def test_help_avoids_slow_imports(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *command.split(), "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    slow = {"libp2p", "fastapi", "numpy", "trio", "httpx", "rich", "pydantic"}
    assert "click" in imported and not imported & slow


def test_setting_source_precedence(tmp_path):
    secrets = {source: f"{source:_<20}" for source in ("file", "env", "flag")}
    (tmp_path / "s.yaml").write_bytes(
        f"\ufeffToken: {secrets['file']}\r\nlisten: 127.0.0.1\r\nno-worker: yes\r\n".encode()
    )

    def read_secret(*flags, **env):
        result = run_cli("coordinator", "token", "--config", tmp_path / "s.yaml", *flags, env=os.environ | env)
        return Token.parse(result.stdout or result.stderr).secret

    assert read_secret() == secrets["file"]
    assert read_secret(LOCALAI_P2P_TOKEN=secrets["env"]) == secrets["env"]
    assert read_secret("--token", secrets["flag"], LOCALAI_TOKEN=secrets["env"]) == secrets["flag"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("worker start", "needs --token"),
        ("worker start --token short", "has 5 characters"),
        ("worker start --memory 8", "--memory: '8' is not a size"),
        ("worker start --peer a:b", "--peer: 'a:b' is not an address"),
        ("worker start --config typo.yaml", "line 1: memry is not a setting. Did you mean memory?"),
        ("coordinator serve missing.gguf", "missing.gguf: No such file"),
        ("coordinator serve typo.gguf", "typo.gguf is not a GGUF file"),
        ("coordinator serve --tensor-split 1,x", "--tensor-split: takes one share per node"),
        ("coordinator serve --address 127.0.0.1:{taken}", "Choose another with --address"),
        ("coordinator serve --listen 127.0.0.1:{taken}", "Choose another with --listen"),
        ("coordinator status", "No coordinator answers"),
    ],
)
def test_usage_error_message(tmp_path, command, message):
    (tmp_path / "typo.yaml").write_text("memry: 1GB")
    (tmp_path / "typo.gguf").write_text("oops")
    env = {
        "LOCALAI_DATA_DIR": str(tmp_path),
        "LOCALAI_LISTEN": "127.0.0.1:0",
        "LOCALAI_ADDRESS": f"127.0.0.1:{allocate_port()}",
    }
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_cli(*command.format(taken=taken.getsockname()[1]).split(), cwd=tmp_path, env=os.environ | env)
    assert result.returncode == 1 and message in result.stderr


def test_missing_compiler_install_hint(tmp_path):
    env = os.environ | {"CXX": "no-such-compiler", "LOCALAI_CACHE_DIR": str(tmp_path), "LOCALAI_RUNTIME_DIR": ""}
    doctor = run_cli("worker", "doctor", "--listen", "127.0.0.1", env=env)
    for result in (run_cli("worker", "runtime", env=env), doctor):
        assert result.returncode == 1
        assert "C++ compiler" in result.stdout + result.stderr and " install" in result.stdout + result.stderr


def test_commands_reach_running_cluster(harness, model):
    start_split_cluster(harness, model, "1,1", "--log-json", workers=["[red]a"])
    data_dir_flags = ("--data-dir", harness.directory / "main")
    chat = run_cli("coordinator", "chat", *data_dir_flags, input="What is the capital of France? Say Paris.")
    assert "Paris" in chat.stdout
    checks = [run_cli("worker", "healthcheck", "--data-dir", harness.directory / name) for name in ("main", "x")]
    assert [check.returncode for check in checks] == [0, 1]
    tables = run_cli("coordinator", "status", *data_dir_flags).stdout
    assert "15-29" in tables and "[red]a" in tables
    status = json.loads(run_cli("coordinator", "status", "--json", *data_dir_flags).stdout)
    assert status["deployments"][0]["state"] == "ready"
    assert all(json.loads(line)["message"] for line in harness.processes["main"].log.splitlines())

    assert (
        run_cli("coordinator", "doctor", *data_dir_flags, "--token", TOKEN, "--listen", harness.address).returncode == 0
    )
    network_flags = ("--listen", "127.0.0.1", "--peer", harness.address)
    good, bad = (run_cli("worker", "doctor", "--token", token, *network_flags) for token in (TOKEN, TOKEN + "!"))
    assert good.returncode == 0 and "main accepts the token" in good.stdout
    assert bad.returncode == 1 and "wrong token" in bad.stdout


@pytest.mark.full
def test_sigterm_drains_request(harness, streaming_model):
    server = harness.start_coordinator(
        streaming_model, "--no-speculation", *SMALL_CONTEXT_FLAGS, "--drain-timeout", 120
    ).wait_ready()
    chunks = stream_chat(server, STORY_PROMPT, 500, extra_body={"ignore_eos": True})
    server.send_signal(signal.SIGTERM)
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert server.popen.wait(60) == 0
