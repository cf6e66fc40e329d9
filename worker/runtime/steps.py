"""Execution of build steps (pip, CMake and ninja), each with a log file and an environment without secrets."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import cmake
import filelock
import ninja

from worker.common.errors import ClusterError
from worker.common.progress import ProgressCallback, show_progress
from worker.processes import children
from worker.system import machine

log = logging.getLogger(__name__)

_COMMAND_TIMEOUT_SECONDS = 120
_LOWEST_PRIORITY = "19"


def build_tool_env(extra: Mapping[str, str]) -> dict[str, str]:
    """Return a child environment that keeps XDG_CONFIG_HOME, so that pip and ccache find the user's configuration."""
    env = children.build_child_env({})
    env.pop("XDG_CONFIG_HOME", None)
    return env | {name: value for name, value in os.environ.items() if name == "XDG_CONFIG_HOME"} | dict(extra)


def run_command(
    command: Sequence[str | Path], stdin_text: str = "", *, cwd: Path | None = None, **env: str
) -> tuple[bool, str]:
    """Run a short command, and return whether it succeeded, and its combined output."""
    try:
        result = subprocess.run(
            command,
            input=stdin_text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            cwd=cwd,
            env=build_tool_env(env),
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return result.returncode == 0, result.stdout


def extract_first_error(output: str) -> str:
    """Return the first error in a build's `output`, on one line. Later errors usually follow from it."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    start = next((i for i, line in enumerate(lines) if re.search(r"(?i)\berror[: ]|nvcc fatal", line)), -3)
    return " ".join(lines[start:][:3])[:400].rstrip(".")


class BuildRunner:
    """A runner of build steps. With `background`, they log and run at low priority, so that serving comes first."""

    def __init__(self, *, background: bool = False) -> None:
        self._background = background

    def report_message(self, text: str) -> None:
        if self._background:
            log.info("%s", text)
        else:
            print(text, file=sys.stderr, flush=True)

    def show_progress(self, title: str) -> contextlib.AbstractContextManager[ProgressCallback]:
        return show_progress(title, self.report_message if self._background else None)

    def run_once(self, directory: Path, is_done: Callable[[], bool], build: Callable[[], None]) -> None:
        """Call `build` unless `is_done` returns True. A file lock admits one process per `directory`.

        The wait for the lock ends when the other process finishes, or as soon as `is_done` returns True.
        """
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock, has_reported = filelock.FileLock(f"{directory}.lock"), False
        while not is_done():
            try:
                lock.acquire(timeout=0.5)
            except filelock.Timeout:
                if not has_reported:
                    self.report_message("Waiting for another process that is installing llama.cpp.")
                has_reported = True
                continue
            try:
                return None if is_done() else build()
            finally:
                lock.release()

    def run_pip(self, title: str, build_dir: Path, *arguments: str) -> None:
        """Run pip, which has its own network timeouts. It unpacks in `build_dir`, because /tmp may be small."""
        self.report_message(f"{title}.")
        try:
            self._run_logged(
                title, [sys.executable, "-m", "pip", *arguments], build_dir / "pip.log", TMPDIR=str(build_dir)
            )
        except ClusterError as error:
            raise ClusterError(f"{error} Check the network, pip's index and the free disk space.") from None

    def compile_targets(
        self,
        title: str,
        source_dir: Path,
        build_dir: Path,
        flags: Sequence[str],
        targets: Sequence[str],
        job_bytes: int,
    ) -> Path:
        """Build `targets`, resuming any earlier attempt, and return the directory that contains the binaries."""
        output_dir, ninja_path = build_dir / "out", Path(ninja.BIN_DIR, "ninja")
        available_bytes, limit = machine.get_available_ram_bytes(), machine.get_cgroup_available_bytes()
        job_count = max(
            1,
            min(
                len(machine.get_usable_cpus()),
                min(available_bytes, available_bytes if limit is None else limit) // job_bytes,
            ),
        )
        configure = [
            f"{cmake.CMAKE_BIN_DIR}/cmake",
            f"-S{source_dir}",
            f"-B{output_dir}",
            "-GNinja",
            f"-DCMAKE_MAKE_PROGRAM={ninja_path}",
        ]
        with self.show_progress(title) as report:
            report(0)
            self._run_logged(title, [*configure, *flags], build_dir / "build.log")
            build = [str(ninja_path), f"-C{output_dir}", f"-j{job_count}", *targets]
            self._run_logged(title, build, build_dir / "build.log", report, NINJA_STATUS="[%f/%t] ")
        return output_dir / "bin"

    def _run_logged(
        self, title: str, command: list[str], log_path: Path, report: ProgressCallback | None = None, **env: str
    ) -> None:
        command = ["nice", "-n", _LOWEST_PRIORITY, *command] if self._background else command
        with (
            log_path.open("w", buffering=1) as file,
            subprocess.Popen(
                children.bind_to_parent(command, signal="TERM"),  # ninja forwards TERM, and deletes partial outputs
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
                env=build_tool_env(env),
            ) as process,
        ):
            if self._background:
                with contextlib.suppress(
                    OSError
                ):  # desktop Linux divides CPU time between sessions before applying nice
                    Path(f"/proc/{process.pid}/autogroup").write_text(_LOWEST_PRIORITY)
            assert process.stdout is not None
            for line in process.stdout:
                file.write(line)
                # The Vulkan backend first runs a small nested ninja build, whose steps must not count.
                if report and (step := re.match(r"\[(\d+)/(\d+)\]", line)) and int(step[2]) > 2:
                    report(int(step[1]) / int(step[2]))
            process.wait()
        if process.returncode:
            raise ClusterError(f"{title} failed: {extract_first_error(log_path.read_text())}. The log is {log_path}.")
