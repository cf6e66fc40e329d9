"""`service install`, with fake service managers that record their arguments."""

import os
import plistlib
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.settings import CoordinatorSettings
from tests.support.client_helpers import run_cli
from worker.cli import user_service
from worker.common import options
from worker.common.settings import WorkerSettings
from worker.common.settings_sources import read_settings

SECRET = "a secret of twenty characters or more"


@pytest.fixture
def home(tmp_path):
    """Return a home directory whose name needs every kind of quoting, with the fakes in its `bin`."""
    (home := tmp_path / 'my "100%" $HOME é').mkdir()
    (home / "bin").mkdir()
    for name in ("systemctl", "loginctl", "launchctl"):
        (path := home / "bin" / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "$HOME/calls"\n$FAKE_FAILURE\n')
        path.chmod(0o755)
    return home


def run_service(home, role, *arguments, **env):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    env = inherited | {"HOME": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"} | env
    return run_cli(role, "service", *arguments, env=env, cwd=home)


def load_service_settings(home, role, settings_class):
    path = home / ".config" / "localai-cluster" / f"{role}-service.yaml"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    return read_settings(settings_class, dict.fromkeys(options.get_options(settings_class)), path)[0]


def test_worker_unit_is_valid_and_has_no_secret(home):
    flags = ("--memory", "8GB", "--peer", "a:1", "--peer", "b:2", "--no-mdns", "--name", "no")
    result = run_service(home, "worker", "install", *flags, LOCALAI_TOKEN=SECRET, HF_TOKEN="hf_secret")
    assert result.returncode == 0, result.stderr
    unit_path = home / ".config" / "systemd" / "user" / "localai-worker.service"
    verification = subprocess.run(["systemd-analyze", "verify", unit_path], capture_output=True, text=True, check=False)
    assert verification.returncode == 0 and unit_path.name not in verification.stderr, verification.stderr
    calls = (home / "calls").read_text()
    assert "systemctl --user enable localai-worker.service\nsystemctl --user restart localai-worker.service" in calls
    assert "secret" not in (unit_path.read_text() + calls + result.stdout).replace(str(home.parent), "")
    settings = load_service_settings(home, "worker", WorkerSettings)
    assert (settings.token, settings.peer, settings.no_mdns, settings.name) == (
        SECRET,
        (("a", 1), ("b", 2)),
        True,
        "no",
    )

    assert run_service(home, "worker", "uninstall").returncode == 0
    assert (home / "calls").read_text().endswith("systemctl --user disable --now localai-worker.service\n")
    assert [path for path in (home / ".config").rglob("*") if path.is_file()] == []


def test_coordinator_service_keeps_models_and_keys(home):
    result = run_service(home, "coordinator", "install", "a b.gguf", "--api-key", SECRET[2:].replace(" ", "-"))
    assert result.returncode == 0, result.stderr
    settings = load_service_settings(home, "coordinator", CoordinatorSettings)
    assert (settings.models, settings.api_key) == (("a b.gguf",), (SECRET[2:].replace(" ", "-"),))


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ((), {}, "needs --token"),
        (("--token", SECRET, "--memory", "8"), {}, "is not a size"),
        (("--token", SECRET), {"FAKE_FAILURE": "exit 1"}, "`systemctl --user daemon-reload` failed"),
    ],
)
def test_failed_install_leaves_nothing(home, arguments, env, message):
    assert message in run_service(home, "worker", "install", *arguments, **env).stderr
    assert not (home / ".config").exists()


def test_launchd_agent(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        service = user_service.UserService("worker")
    service.install("start", {"token": SECRET})
    agent = plistlib.loads((path := home / "Library" / "LaunchAgents" / "localai-worker.plist").read_bytes())
    assert agent["ProgramArguments"][:-1] == [sys.executable, "-P", "-m", "worker.cli", "start", "--config"]
    assert SECRET in Path(agent["ProgramArguments"][-1]).read_text() and SECRET not in shlex.join(
        agent["ProgramArguments"]
    )
    assert (home / "calls").read_text().endswith(f"launchctl bootstrap gui/{os.getuid()} {path}\n")
