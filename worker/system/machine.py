"""The CPU cores and RAM that this process may use."""

import math
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from worker.system import macos_memory

_CGROUP_ROOT = Path("/sys/fs/cgroup")
PCI_DEVICES = Path("/sys/bus/pci/devices")


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _list_cgroups(controller: str, root: Path, membership: str | None) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) for `controller` and its ancestors, each of which may set a limit."""
    for line in (_read_text(Path("/proc/self/cgroup")) if membership is None else membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (root / controllers / part for part in (inner, *inner.parents))


def get_usable_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _parse_cpu_list(text: str) -> set[int]:
    """Parse a CPU list in the kernel's format, such as 0-3,8."""
    spans = [(int(low), int(high or low)) for low, high in re.findall(r"(\d+)(?:-(\d+))?", text)]
    return {cpu for low, high in spans for cpu in range(low, high + 1)}


def count_performance_cores(usable: set[int], devices: Path = Path("/sys/devices")) -> int:
    """Return the number of physical cores among the `usable` CPUs that are not efficiency cores.

    llama.cpp's threads synchronize after every operation, so one slow core would slow them all.
    """
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        count = subprocess.run(command, env={}, capture_output=True, text=True, check=False).stdout.strip()
        if count.isdigit():
            return int(count)
    directories = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in usable}
    capacity = {
        cpu: int(_read_text(directory / "cpu_capacity") or 0) for cpu, directory in directories.items()
    }  # on Arm
    efficiency_cpus = _parse_cpu_list(_read_text(devices / "cpu_atom/cpus"))  # on Intel
    efficiency_cpus |= {cpu for cpu in usable if capacity[cpu] < max(capacity.values()) / 2}
    siblings = {
        _read_text(directories[cpu] / "topology/thread_siblings_list") for cpu in usable - efficiency_cpus or usable
    }
    return len(siblings) if all(siblings) else min(len(usable), psutil.cpu_count(logical=False) or 1)


def count_usable_cores(root: Path = _CGROUP_ROOT, membership: str | None = None) -> int:
    """Return the number of performance cores within this process's affinity mask and CPU quota."""
    count = count_performance_cores(get_usable_cpus())
    for group in _list_cgroups("cpu", root, membership):
        words = _read_text(group / "cpu.max").split() or [
            _read_text(group / f"cpu.cfs_{w}_us") for w in ("quota", "period")
        ]
        if words[0].isdigit():
            count = min(count, max(1, math.floor(int(words[0]) / int(words[1]))))
    return count


def get_cgroup_available_bytes(root: Path = _CGROUP_ROOT, membership: str | None = None) -> int | None:
    """Return the bytes left under the tightest cgroup limit, counting page cache as free, or None without a limit."""
    available_sizes = []
    for group in _list_cgroups("memory", root, membership):
        limit = _read_text(group / "memory.max") or _read_text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _read_text(group / "memory.current") or _read_text(group / "memory.usage_in_bytes")
            stat = dict(line.split() for line in _read_text(group / "memory.stat").splitlines())
            cached = sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in ("active_file", "inactive_file"))
            available_sizes.append(max(0, int(limit) - int(used or 0) + cached))
    return min(available_sizes, default=None)


def get_available_ram_bytes() -> int:
    """Return the RAM that is free or holds only cached files."""
    return macos_memory.get_available_bytes() if sys.platform == "darwin" else psutil.virtual_memory().available


def count_oom_kills() -> int:
    """Return the number of processes that the Linux OOM killer has killed since boot."""
    match = re.search(r"^oom_kill (\d+)", _read_text(Path("/proc/vmstat")), re.MULTILINE)
    return int(match[1]) if match else 0


def get_carve_out(bus: str | None) -> tuple[int, int]:
    """Return the free and total bytes that the firmware reserves for the AMD GPU at `bus`. They do not count as RAM."""
    total_bytes, used_bytes = (
        int(_read_text(PCI_DEVICES / bus / f"mem_info_vram_{name}") or 0) if bus else 0 for name in ("total", "used")
    )
    return total_bytes - used_bytes, total_bytes


def get_machine_id() -> str:
    """Return an ID that is the same for all workers that share this machine's RAM, even those in containers."""
    return _read_text(Path("/proc/sys/kernel/random/boot_id")) or f"{socket.gethostname()}-{psutil.boot_time():.0f}"
