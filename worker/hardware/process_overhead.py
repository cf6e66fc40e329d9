"""Measures the memory that a process takes to use a GPU, apart from the buffers that llama.cpp allocates."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from worker.processes.children import ChildProcess
from worker.system import nvidia

WORKSPACE_BYTES = 512 << 20
"""A process's allowance for what depends on the model: the backend's pool of temporaries, and further kernels.

With the headroom that the coordinator leaves on a card, this is the 1,024 MiB that llama.cpp's own `--fit` leaves.
"""
_TYPICAL_DEVICE_BYTES = 512 << 20
_MAX_DEVICE_BYTES = 2 << 30  # a larger figure must include another program's allocation
_MAX_DRIFT_BYTES = 64 << 20


class ProcessOverhead(NamedTuple):
    device_bytes: int
    """The driver's context, kernels and libraries on the device."""
    host_bytes: int
    """The process's private RAM."""


class OverheadMeter:
    """Compares a GPU's free memory while a process uses it with that before the process and after it."""

    def __init__(
        self, read_free_bytes: Callable[[], Awaitable[int]], nvidia_uuid: str | None, *, uses_ram: bool
    ) -> None:
        self._read_free_bytes, self._nvidia_uuid, self._uses_ram = read_free_bytes, nvidia_uuid, uses_ram
        self._baselines: list[int] = []
        self._free_bytes = self._host_bytes = 0
        self._reported_bytes: int | None = None

    async def record_baseline(self) -> None:
        """Call this before the process starts, and again when it has exited."""
        self._baselines.append(await self._read_free_bytes())

    async def record_process(self, child: ChildProcess) -> None:
        """Call this when `child` has computed, and has freed its buffers."""
        self._free_bytes, self._host_bytes = await self._read_free_bytes(), child.get_private_bytes()
        if self._nvidia_uuid:
            self._reported_bytes = nvidia.get_process_bytes(self._nvidia_uuid, child.pid)

    def compute_overhead(self) -> tuple[ProcessOverhead, bool]:
        """Return the overhead, and whether another program's allocations have made it uncertain."""
        if self._reported_bytes:
            return ProcessOverhead(self._reported_bytes, self._host_bytes), False
        other_bytes = self._free_bytes + self._host_bytes * self._uses_ram
        low, high = sorted(baseline - other_bytes for baseline in self._baselines)
        # One lasting change by another program alters only one of the two differences, but either one.
        is_noisy = high - low > _MAX_DRIFT_BYTES
        size = min(max(low, _TYPICAL_DEVICE_BYTES), high) if is_noisy else high
        if not -_MAX_DRIFT_BYTES <= size <= _MAX_DEVICE_BYTES:
            size, is_noisy = _TYPICAL_DEVICE_BYTES, True
        return ProcessOverhead(max(0, size), self._host_bytes), is_noisy
