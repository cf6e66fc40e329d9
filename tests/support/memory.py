"""Measures the growth of processes' resident memory, on Linux."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class MemoryGrowth:
    bytes: int = 0


def _read_peak_rss(process: psutil.Process) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) << 10


@contextlib.contextmanager
def measure_memory_growth(processes: Sequence[psutil.Process]) -> Iterator[MemoryGrowth]:
    """Yield a result that, after the block, holds the sum of the increases in each process's peak RSS."""
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak RSS
    result, before = MemoryGrowth(), sum(map(_read_peak_rss, processes))
    yield result
    result.bytes = sum(map(_read_peak_rss, processes)) - before


def parse_memory_bytes(text, field):
    return sum(int(size) << 10 for size in re.findall(rf"^{field}: +(\d+) kB", text.replace("\t", " "), re.MULTILINE))


def measure_used_bytes(process):
    """Return anonymous memory plus the file pages touched since `clear_referenced_pages`. The rest is page cache."""
    areas = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path(f"/proc/{process.pid}/smaps").read_text())
    return sum(max(parse_memory_bytes(area, "Anonymous"), parse_memory_bytes(area, "Referenced")) for area in areas)


def clear_referenced_pages(process):
    Path(f"/proc/{process.pid}/clear_refs").write_text("1")
