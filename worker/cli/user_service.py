"""Installs a node as a systemd user unit or a launchd agent. Its settings, secrets included, go in a private file."""

import os
import plistlib
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import yaml

from p2p.auth.secrets import write_private_file
from worker.common.errors import ClusterError
from worker.runtime.steps import build_tool_env

_COMMAND_TIMEOUT_SECONDS = 120  # stopping a node waits for its requests and its saves
_STOP_TIMEOUT_SECONDS = 75
_INHERITED_VARIABLES = (
    *("PATH", "LOCALAI_CACHE_DIR", "LOCALAI_RUNTIME_DIR", "XDG_CACHE_HOME", "HF_HOME", "CMAKE_ARGS"),
    *("LOCALAI_RUNTIME_SOURCE", "LOCALAI_RUNTIME_URL"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"),
)
"""The variables that affect a node, and are no settings of its own."""


@dataclass(frozen=True)
class ServiceDefinition:
    name: str
    command: Sequence[str]
    working_directory: Path
    env: Mapping[str, str]
    log_path: Path


def _quote_systemd(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return f'"{escaped}"'


def render_systemd_unit(service: ServiceDefinition) -> bytes:
    if "\n" in (directory := str(service.working_directory)):
        raise ClusterError(f"systemd cannot run a service in {directory!r}. Install it from another directory.")
    program, *arguments = service.command
    lines = [
        "[Unit]",
        f"Description={service.name}",
        "",
        "[Service]",
        f"ExecStart={' '.join(map(_quote_systemd, [program, *(word.replace('$', '$$') for word in arguments)]))}",
        f"WorkingDirectory={directory.replace('%', '%%')}",
        *(f"Environment={_quote_systemd(f'{name}={value}')}" for name, value in service.env.items()),
        "Restart=on-failure",
        "RestartSec=5",
        "KillMode=mixed",
        f"TimeoutStopSec={_STOP_TIMEOUT_SECONDS}",
        "",
        "[Install]",
        "WantedBy=default.target\n",
    ]
    return os.fsencode("\n".join(lines))


def render_launchd_agent(service: ServiceDefinition) -> bytes:
    return plistlib.dumps(
        {
            "Label": service.name,
            "ProgramArguments": list(service.command),
            "WorkingDirectory": str(service.working_directory),
            "EnvironmentVariables": dict(service.env),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": _STOP_TIMEOUT_SECONDS,
            "ProcessType": "Interactive",  # launchd throttles the CPU and the disk of any other type
            "StandardOutPath": str(service.log_path),
            "StandardErrorPath": str(service.log_path),
        }
    )


def _run_manager(*command: str, is_optional: bool = False) -> bool:
    """Run a command of the service manager, and return whether it succeeded. Unless `is_optional`, a failure raises."""
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_SECONDS, env=build_tool_env({})
        )
        problem = result.returncode and (result.stderr.strip() or f"status {result.returncode}")
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    if problem and not is_optional:
        raise ClusterError(f"`{' '.join(command)}` failed: {problem}")
    return not problem


class UserService:
    """The service of one `role`, "worker" or "coordinator", in this account."""

    def __init__(self, role: str) -> None:
        self._role, self._name, self._is_launchd = role, f"localai-{role}", sys.platform == "darwin"
        self._settings_path = platformdirs.user_config_path("localai-cluster") / f"{role}-service.yaml"
        self._log_path = platformdirs.user_log_path() / f"{self._name}.log"
        self._launchd_domain = f"gui/{os.getuid()}"
        self._path = platformdirs.user_config_path() / "systemd" / "user" / f"{self._name}.service"
        if self._is_launchd:
            self._path = Path.home() / "Library" / "LaunchAgents" / f"{self._name}.plist"

    def install(self, subcommand: str, settings: Mapping[str, object]) -> str:
        """Install and start the service, replacing any earlier one. Return a message for the user."""
        if not shutil.which(manager := "launchctl" if self._is_launchd else "systemctl"):
            raise ClusterError(f"This system has no {manager}. Start `{self._name} {subcommand}` with its own tools.")
        if not self._is_launchd:
            _run_manager("systemctl", "--user", "daemon-reload")  # fails before any file is written
        # With -P, a directory named `worker` in the working directory is not imported.
        command = [sys.executable, "-P", "-m", f"{self._role}.cli", subcommand, "--config", str(self._settings_path)]
        env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        service = ServiceDefinition(self._name, command, Path.cwd(), env, self._log_path)
        definition = (render_launchd_agent if self._is_launchd else render_systemd_unit)(service)
        write_private_file(self._settings_path, yaml.safe_dump(dict(settings)))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(0o600)  # a mirror's URL may have a password
        self._path.write_bytes(definition)
        advice = self._start_launchd_agent() if self._is_launchd else self._start_systemd_unit()
        return f"Started {self._path}, with the settings in {self._settings_path}.\n{advice}"

    def _start_launchd_agent(self) -> str:
        _run_manager("launchctl", "bootout", f"{self._launchd_domain}/{self._name}", is_optional=True)
        _run_manager("launchctl", "bootstrap", self._launchd_domain, str(self._path))
        return f"It starts when you log in. Its log is {self._log_path}."

    def _start_systemd_unit(self) -> str:
        for arguments in (["daemon-reload"], ["enable", self._path.name], ["restart", self._path.name]):
            _run_manager("systemctl", "--user", *arguments)
        log_advice = f"`journalctl --user -u {self._name}` shows its log."
        if _run_manager("loginctl", "--no-ask-password", "enable-linger", is_optional=True):
            return f"It starts with the machine. {log_advice}"
        return f"It runs only while you are logged in, until you run `sudo loginctl enable-linger $USER`. {log_advice}"

    def uninstall(self) -> str:
        """Stop the service and delete its files. Return a message for the user."""
        if not self._path.exists():
            return f"{self._name} is not installed as a service."
        if self._is_launchd:
            _run_manager("launchctl", "bootout", f"{self._launchd_domain}/{self._name}", is_optional=True)
        else:
            _run_manager("systemctl", "--user", "disable", "--now", self._path.name)
        self._path.unlink()
        self._settings_path.unlink(missing_ok=True)
        return f"Stopped and removed {self._path}. The data directory is unchanged."
