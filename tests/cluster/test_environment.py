"""Tests of the commands with other programs' variables, a full disk and an ASCII locale."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from p2p.auth.token import Token
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, complete_chat, run_cli
from tests.support.harness import TOKEN, ServerProcess, allocate_port, wait_until

FOREIGN_TOKEN = "ghp_" + "x" * 36
LOCALES = {
    "ascii": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    "ascii output": {"PYTHONIOENCODING": "ascii"},
}


def test_unprefixed_variables_are_reported(harness):
    port, data_dir = allocate_port(), harness.directory / "main"
    argv = [sys.executable, "-m", "coordinator.cli", "serve", "--no-worker", "--log-json", "--data-dir", data_dir]
    argv += ["--listen", harness.address, "--models-path", harness.directory / "models"]
    server = harness.spawn(ServerProcess, "main", argv, TOKEN=FOREIGN_TOKEN, ADDRESS=f"127.0.0.1:{port}").connect(port)
    token = server.wait_ready().admin.get("/api/admin/token").json()["token"]
    assert Token.parse(token).secret == (data_dir / "token").read_text().strip() != FOREIGN_TOKEN
    messages = [json.loads(line)["message"] for line in server.log.splitlines()]
    assert [message.partition(".")[0] for message in messages[:2]] == [
        "TOKEN in the environment is ignored, as it may be another program's",
        "ADDRESS in the environment sets --address",
    ]


@pytest.mark.parametrize("token", [Token(TOKEN).serialize(), "b3RwOgogIGRodDoKICAgIGludGVydmFsOiAzNjAK"])
def test_cluster_token_is_read_without_prefix(tmp_path, token):
    options = ("--data-dir", tmp_path, "--address", f"127.0.0.1:{allocate_port()}")
    result = run_cli("coordinator", "token", *options, env=os.environ | {"TOKEN": token})
    assert Token.parse(result.stdout).secret == Token.parse(token).secret
    assert "warning: TOKEN in the environment sets --token." in result.stderr


@pytest.mark.parametrize("locale", LOCALES)
def test_list_prints_any_name_in_any_locale(tmp_path, tiny_model, locale):
    models = tmp_path / "mod\u00e8les"
    models.mkdir()
    shutil.copy(tiny_model, models / "caf\u00e9-\U0001f999.gguf")
    (models / "chat.yaml").write_text(f"name: \u901a\u4e49\nparameters: {{model: {tiny_model}}}")
    options = ("--models-path", models, "--data-dir", tmp_path / "data", "--address", f"127.0.0.1:{allocate_port()}")

    def run_list(*flags):
        command = [sys.executable, "-m", "coordinator.cli", "list", *map(str, options), *flags]
        return subprocess.run(command, env=os.environ | LOCALES[locale], stdout=subprocess.PIPE, check=True).stdout

    assert run_list().count(b"unloaded") == 2
    names = {model["name"] for model in json.loads(run_list("--json"))["models"]}
    assert names == {"caf\u00e9-\U0001f999", "\u901a\u4e49"}


@pytest.fixture
def small_disk(tmp_path):
    (directory := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "disk", directory], check=True)
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(directory):
    with contextlib.suppress(OSError), (directory / "filler").open("ab", buffering=0) as file:
        for _ in range(1000):
            file.write(bytes(4096))


@pytest.mark.full
@pytest.mark.parametrize(
    "command",
    [("coordinator", "serve", "--address", "127.0.0.1:0"), ("worker", "start", "--token", TOKEN)],
    ids=lambda command: command[0],
)
def test_first_start_on_full_disk_names_directory(small_disk, command):
    fill_disk(small_disk)
    result = run_cli(*command, "--listen", "127.0.0.1:0", "--data-dir", small_disk)
    message = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert message.startswith(f"error: Cannot write to {small_disk}")
    assert message.endswith("Free some space there, or set --data-dir to a directory on another disk.")


@pytest.mark.full
def test_output_to_full_disk_fails(small_disk):
    fill_disk(small_disk)
    with (small_disk / "output").open("w") as output:
        command = [sys.executable, "-m", "worker.cli", "cache", "--data-dir", small_disk]
        env = os.environ | {"PYTHONUNBUFFERED": ""}
        result = subprocess.run(command, env=env, stdout=output, stderr=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr == "error: Cannot write to standard output: No space left on device.\n"


@pytest.mark.full
def test_known_nodes_serve_from_full_disk(harness, small_disk, tiny_model):
    for name in ("main", "a"):
        (small_disk / name).mkdir()
        (harness.directory / name).symlink_to(small_disk / name)
    (small_disk / "main" / "admin-key").write_text("admin-key-for-tests")
    (small_disk / "main" / "coordinator.key").write_text("1" * 64)
    (small_disk / "a" / "worker.key").write_text("2" * 64)
    fill_disk(small_disk)
    server = harness.start_coordinator(tiny_model, "--tensor-split", "1,1", *SMALL_CONTEXT_FLAGS)
    worker = harness.start_worker("a")
    assert complete_chat(server.wait_ready()) == complete_chat(harness.start_llama_server(tiny_model, "-c", 2048))
    assert f"Cannot write to {harness.directory / 'a'}: No space left on device." in worker.log

    (small_disk / "filler").unlink()
    wait_until(
        lambda: "Joined over TCP to main" in run_cli("worker", "status", "--data-dir", harness.directory / "a").stdout
    )
