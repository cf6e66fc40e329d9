"""Runs the commands of a checkout, which is this one in the tests and a released one in `record.py`."""

import contextlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from worker.processes.children import bind_to_parent
from worker.runtime import build

DATA_DIRECTORY = Path(__file__).with_name("data")


def read_golden(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


class Checkout:
    """A source tree whose commands run with `directory` as their home, and with none of the user's settings."""

    def __init__(self, source, directory):
        self.directory = directory
        self.entry_points = tomllib.loads((source / "pyproject.toml").read_text())["project"]["scripts"]
        self.runtime_directory = build.ensure_runtime()
        self.env = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
        self.env |= {"PYTHONPATH": str(source), "HOME": str(directory), "LANG": "C.UTF-8"}
        self.env |= {
            "LOCALAI_RUNTIME_DIR": str(self.runtime_directory),
            "LOCALAI_CACHE_DIR": str(directory / "cache"),
        }

    def _build_command(self, program, arguments):
        module, function = self.entry_points[f"localai-{program}"].split(":")
        return [sys.executable, "-c", f"from {module} import {function}; {function}()", *map(str, arguments)]

    def run_python(self, *arguments):
        """Run Python with the checkout on its path, and return its standard output."""
        command = [sys.executable, "-P", *map(str, arguments)]
        result = subprocess.run(command, env=self.env, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run(self, program, *arguments):
        """Run `localai-{program}`, and return its standard output."""
        return self.run_python(*self._build_command(program, arguments)[1:])

    @contextlib.contextmanager
    def start_daemon(self, program, *arguments):
        """Run `localai-{program}` until the block ends, and print its log for pytest to show on a failure."""
        log_path, command = self.directory / f"{program}.log", bind_to_parent(self._build_command(program, arguments))
        options = {"env": self.env, "cwd": self.directory, "stdin": subprocess.PIPE, "process_group": 0}
        with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
            try:
                yield process
            finally:
                process.kill()
                print(log_path.read_text())
