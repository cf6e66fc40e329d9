"""Supervised child processes that cannot outlive their parent.

llama.cpp aborts when a peer disconnects, and blocks forever when one freezes. Killing the process is the only
cancellation that always works, and the only reliable way to release VRAM.
"""

import contextlib
import logging
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil
import trio

from p2p.errors import unwrap_exception_group
from worker.common.errors import ClusterError
from worker.processes.watchdog import PendingWork, ProcessUsage, Watchdog
from worker.protocol.failures import OutOfMemoryError
from worker.system import machine

log = logging.getLogger(__name__)

LLAMA_WORKING_DIRECTORY = "/"
"""llama.cpp's programs load any backend module in their working directory, so no other account may write to that."""
_EXIT_TIMEOUT_SECONDS = 30
_PRIVATE_VARIABLE = re.compile(r"LLAMA_|LOCALAI_|.*(TOKEN|API_KEY)$")
_ERROR_PATTERN = re.compile(r"error|failed|abort|assert|exception| E ", re.IGNORECASE)
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"out[ _]?of[ _]?(device|host|pool)?[ _]?memory|(failed|unable) to allocate|cannot allocate memory|bad_alloc"
    r"|(insufficient|not enough) memory|alloc(ation)?[ _]failed|cudaErrorMemoryAllocation",
    re.IGNORECASE,
)


def bind_to_parent(command: Sequence[str], signal: str = "KILL") -> list[str]:
    """Wrap `command` so that its process group receives `signal` when its standard input closes.

    The kernel closes that pipe however the parent dies. PR_SET_PDEATHSIG would do the same, but macOS lacks it.
    """
    script = f'exec 3<&0; (read _ <&3; kill -{signal} 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
    return ["/bin/sh", "-c", script, "tether", *command]


def build_child_env(extra: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment without its secrets, plus `extra`.

    llama.cpp's own variables and its config file are hidden too, because they would override the plan.
    """
    inherited = {name: value for name, value in os.environ.items() if not _PRIVATE_VARIABLE.match(name)}
    # To print a backtrace, ggml attaches a debugger, whose output would push the real error out of `output_lines`.
    return {**inherited, "XDG_CONFIG_HOME": os.devnull, "GGML_NO_BACKTRACE": "1", **extra}


class ChildProcess:
    def __init__(self, name: str, process: trio.Process, *, include_descendants: bool) -> None:
        self._include_descendants = include_descendants
        self.name = name
        self.pid = process.pid
        self._process = process
        self.output_lines: deque[str] = deque(maxlen=40)
        self.fatal_line: str | None = None
        """An output line on which the child is killed immediately."""
        self._kill_reason: str | None = None
        self._initial_oom_kill_count = machine.count_oom_kills()

    def get_private_bytes(self) -> int:
        """Return the child's resident bytes without mapped model files, whose page cache counts as available memory."""
        try:
            infos = [process.memory_info() for process in self._list_processes()]
        except psutil.Error:
            return 0
        return sum(info.rss - getattr(info, "shared", 0) for info in infos)

    def get_cpu_seconds(self) -> float:
        try:
            return self._get_usage().cpu_seconds
        except psutil.Error:
            return 0

    def _list_processes(self) -> list[psutil.Process]:
        process = psutil.Process(self.pid)
        return [process, *(process.children(recursive=True) if self._include_descendants else ())]

    def kill(self, reason: str) -> None:
        """End the child, so that `supervise` raises with `reason`, a phrase whose subject is the child."""
        self._kill_reason = reason
        self._process.kill()

    async def supervise(self, get_work: Callable[[], PendingWork | None]) -> NoReturn:
        """Raise ClusterError when the child exits, or makes no progress on the work that `get_work` returns."""
        with unwrap_exception_group():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._run_watchdog, get_work)
                status = await self.wait()
                nursery.cancel_scope.cancel()
        if (
            status == -signal.SIGKILL
            and not self._kill_reason
            and machine.count_oom_kills() > self._initial_oom_kill_count
        ):
            raise OutOfMemoryError(f"the system ran out of memory, and ended {self.name}", "CPU")
        outcome = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with status {status}"
        error_class = OutOfMemoryError if any(map(_OUT_OF_MEMORY_PATTERN.search, self.output_lines)) else ClusterError
        raise error_class(f"{self.name} {self._kill_reason or outcome}. Its last output: {self.get_error_summary()}")

    def get_error_summary(self) -> str:
        errors = list(filter(_ERROR_PATTERN.search, self.output_lines))
        return " | ".join(errors[:3] or list(self.output_lines)[-2:]) or "none"

    async def wait(self) -> int:
        """Collect the child's output in `output_lines` until it exits, and return its exit status."""
        assert self._process.stdout is not None
        partial_line = b""
        async for chunk in self._process.stdout:
            *lines, partial_line = (partial_line[-4096:] + chunk).split(b"\n")
            for line in filter(None, (line.decode(errors="replace").strip() for line in lines)):
                log.debug("%s: %s", self.name, line)
                self.output_lines.append(line[:300])
                if line == self.fatal_line:
                    self._process.kill()
        return await self._process.wait()

    async def _run_watchdog(self, get_work: Callable[[], PendingWork | None]) -> None:
        watchdog = Watchdog()
        while True:
            await trio.sleep(1)
            with contextlib.suppress(psutil.Error):  # the child has just exited
                if problem := watchdog.check_progress(get_work(), self._get_usage()):
                    raise ClusterError(f"{self.name} {problem}")

    def _get_usage(self) -> ProcessUsage:
        processes = self._list_processes()
        return ProcessUsage(
            cpu_seconds=sum(sum(process.cpu_times()[:2]) for process in processes),
            bytes_read=sum(
                process.io_counters().read_bytes for process in processes if hasattr(process, "io_counters")
            ),
            resident_bytes=sum(process.memory_info().rss for process in processes),
            stopped=processes[0].status() == psutil.STATUS_STOPPED,
        )


@contextlib.asynccontextmanager
async def spawn_child(
    command: Sequence[str],
    env: Mapping[str, str],
    name: str | None = None,
    launcher: Sequence[str] = (),
    pass_fds: Sequence[int] = (),
    cwd: str | None = None,
) -> AsyncIterator[ChildProcess]:
    """Run `command` until the block exits. The process is then killed, and its memory is released.

    Pass `name` if the program may be a script that starts other processes, whose memory and progress then count as its
    own. `launcher` is a command that takes `command` as its last arguments and execs it.
    """
    with trio.CancelScope(shield=True):
        process = await trio.lowlevel.open_process(
            bind_to_parent([*launcher, *command]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            pass_fds=pass_fds,
            cwd=cwd,
            # Stay in this session: Linux autogroup scheduling compares thread priorities only within a session.
            process_group=0,
        )
    assert process.stdin is not None and process.stdout is not None
    try:
        yield ChildProcess(name or Path(command[0]).name, process, include_descendants=name is not None)
    finally:
        with trio.move_on_after(_EXIT_TIMEOUT_SECONDS, shield=True):
            process.kill()
            await process.stdin.aclose()
            await process.stdout.aclose()
            await process.wait()
