"""Progress reporting: a bar on a terminal, and otherwise one line per 10%."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from p2p.sanitization import escape_unprintable
from worker.common.units import format_duration

ProgressCallback = Callable[[float], None]

_MIN_ESTIMATE_SECONDS = 20  # the remaining time is shown only after the rate has been observed for this long


def _print_line(line: str) -> None:
    with suppress(OSError):  # a log on a full disk must not abort a build or a download
        print(line, file=sys.stderr, flush=True)


class _ProgressDisplay:
    """The live display that all progress bars share, since a terminal can have only one. Log lines appear above it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: Progress | None = None
        self._exit_stack = ExitStack()

    def _start_display(self) -> Progress:
        terminal = sys.stderr
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
        display = Progress(
            *columns,
            TimeRemainingColumn(),
            console=Console(file=terminal, soft_wrap=True),
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=300,
            transient=True,
        )
        self._exit_stack.enter_context(display)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is terminal:
                handler.setStream(sys.stderr)  # rich has replaced sys.stderr with its own proxy
                self._exit_stack.callback(handler.setStream, terminal)
        return display

    @contextmanager
    def open_bar(self, title: str) -> Iterator[ProgressCallback]:
        with self._lock:
            self._display = display = self._display or self._start_display()
            task = display.add_task(title, total=1)
        try:
            yield lambda fraction: display.update(task, completed=fraction)
        finally:
            with self._lock:
                display.remove_task(task)
                if not display.tasks:
                    self._display = None
                    self._exit_stack.close()


_shared_display = _ProgressDisplay()


@contextmanager
def show_progress(title: str, write_line: Callable[[str], None] | None = None) -> Iterator[ProgressCallback]:
    """Yield a callback that takes the completed fraction. `write_line` receives the lines, even on a terminal."""
    title = escape_unprintable(title)
    if write_line is None and sys.stderr.isatty():
        with _shared_display.open_bar(title) as report_to_bar:
            yield report_to_bar
        return
    shown_tenths, start_time, start_fraction = -1, 0.0, 0.0

    def report_progress(fraction: float) -> None:
        nonlocal shown_tenths, start_time, start_fraction
        if shown_tenths < 0:
            start_time, start_fraction = time.monotonic(), fraction
        if (tenths := int(fraction * 10)) > shown_tenths:
            shown_tenths, elapsed, remaining = tenths, time.monotonic() - start_time, ""
            if elapsed > _MIN_ESTIMATE_SECONDS and start_fraction < fraction < 1:
                remaining = f", about {format_duration(elapsed * (1 - fraction) / (fraction - start_fraction))} left"
            (write_line or _print_line)(f"{title}: {tenths * 10}%{remaining}")

    yield report_progress
