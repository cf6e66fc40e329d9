"""Installs and runs the real Codex and Claude Code, configured as in docs/agents.md, on host 0 of a network lab."""

import fcntl
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import scripted_model
from tests.support.network_lab import NetworkLab
from tests.support.paths import ROOT
from worker.common.paths import get_cache_dir

VERSIONS = {"@openai/codex": "0.182.0", "@anthropic-ai/claude-code": "2.1.361"}
MCP_SERVER = [sys.executable, str(ROOT / "tests/support/mcp_server.py"), scripted_model.TRIGGER]
MCP_TOOL, API_KEY, CONTEXT_SIZE = "mcp__house__lamp_on", "a-key-for-the-agents", 65536


def install_clients():
    """Return the directory of the two programs. Call this before a test enters a network namespace."""
    directory = get_cache_dir() / "tests" / "-".join(("agents", *VERSIONS.values()))
    directory.mkdir(exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "complete").exists():
            packages = [f"{name}@{version}" for name, version in VERSIONS.items()]
            options = ["--prefix", directory, "--no-package-lock", "--no-audit", "--no-fund"]
            subprocess.run(["npm", "install", *options, *packages], check=True, timeout=900)
            (directory / "complete").touch()
    return directory / "node_modules" / ".bin"


@dataclass
class AgentClients:
    """Runs the clients against the server at `url`. Each method returns the JSON events that the client printed."""

    program_directory: Path
    lab: NetworkLab
    url: str
    home: Path

    def run_codex(self, model, *arguments, cwd=None):
        server = f"[mcp_servers.house]\ncommand = {json.dumps(MCP_SERVER[0])}\nargs = {json.dumps(MCP_SERVER[1:])}\n"
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex" / "config.toml").write_text(
            f"{self._read_setup_snippet('Codex', model)}\n{server}required = true\nstartup_timeout_sec = 60\n"
        )
        argv = [self.program_directory / "codex", "exec", "--json", "--skip-git-repo-check", *arguments]
        return self._run_client(argv, cwd)

    def run_claude(self, model, *arguments, cwd=None):
        servers = json.dumps({"mcpServers": {"house": {"command": MCP_SERVER[0], "args": MCP_SERVER[1:]}}})
        options = ["--mcp-config", servers, "--allowedTools", MCP_TOOL, "--output-format", "stream-json", "--verbose"]
        script = f'{self._read_setup_snippet("Claude Code", model)}\nexec "$@"'
        argv = ["sh", "-c", script, "sh", self.program_directory / "claude", *options, "--max-turns", 5]
        return self._run_client([*argv, "-p", *arguments], cwd)

    def _read_setup_snippet(self, heading, model):
        """Return the first code block under `heading` in docs/agents.md, with the model, URL and API key filled in."""
        block = re.search(rf"(?s)\n## {heading}\n.*?```\w+\n(.*?)```", (ROOT / "docs" / "agents.md").read_text())[1]
        block = re.sub(r"\bMODEL\b", model, block).replace("http://127.0.0.1:8080", self.url)
        assert str(CONTEXT_SIZE) in block
        return block.replace("# env_key", "env_key").replace("=none", f"='{API_KEY}'")

    def _run_client(self, argv, cwd):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "LOCALAI_API_KEY": API_KEY}
        environment |= {"CLAUDE_CODE_MAX_RETRIES": "0", "CLAUDE_CODE_MCP_STARTUP_WAIT_MS": "60000"}
        options = {"env": environment, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        result = subprocess.run(
            self.lab.build_command(0, *argv), cwd=cwd or self.home, timeout=200, check=False, **options
        )
        print(result.stdout[-4000:], result.stderr[-2000:])
        return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
