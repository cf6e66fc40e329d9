"""NVML queries about this machine's NVIDIA GPUs."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pynvml


@dataclass(frozen=True)
class NvidiaGpu:
    uuid: str
    name: str
    architecture: str


@dataclass(frozen=True)
class GpuInventory:
    gpus: list[NvidiaGpu]
    problem: str | None = None


def filter_visible_gpus(gpus: list[NvidiaGpu], setting: str | None) -> list[NvidiaGpu]:
    """Filter `gpus` by a CUDA_VISIBLE_DEVICES value: indexes or UUID prefixes. An invalid entry ends the list."""
    if setting is None:
        return gpus
    selected: list[NvidiaGpu] = []
    for word in (word.strip() for word in setting.split(",")):
        matches = [gpu for i, gpu in enumerate(gpus) if word == str(i) or (word and gpu.uuid.startswith(word))]
        if len(matches) != 1 or matches[0] in selected:
            break
        selected += matches
    return selected


@functools.cache
def get_inventory(*, include_hidden: bool = False) -> GpuInventory:
    """Return the GPUs that this process may use, or with `include_hidden` all GPUs, in nvidia-smi's order."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = [
            NvidiaGpu(
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetName(handle),
                "{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            )
            for handle in handles
        ]
    except pynvml.NVMLError as error:
        if "0x10de" not in get_display_vendors():
            return GpuInventory([])
        fix = "Install or update the NVIDIA driver and reboot. In Docker, add --gpus all."
        return GpuInventory([], f"An NVIDIA card is unused, because its driver says: {error}. {fix}")
    return GpuInventory(gpus if include_hidden else filter_visible_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES")))


def get_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None without a driver."""
    try:
        pynvml.nvmlInit()
        return divmod(int(pynvml.nvmlSystemGetCudaDriverVersion()) // 10, 100)
    except pynvml.NVMLError:
        return None


def get_memory(uuid: str) -> tuple[int, int] | None:
    """Return a GPU's free and total bytes, or None if it shares system RAM or has fallen off the bus."""
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return None
    return info.free, info.total


def get_process_bytes(uuid: str, pid: int) -> int | None:
    """Return the memory that process `pid` has on a GPU. NVML does not know it in a PID namespace, or under WSL."""
    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return None
    return next((process.usedGpuMemory for process in processes if process.pid == pid), None)


def get_display_vendors() -> set[str]:
    """Return the PCI vendor IDs of this machine's display controllers, whether or not they have a driver."""
    devices = Path("/sys/bus/pci/devices").glob("*")
    return {(d / "vendor").read_text().strip() for d in devices if (d / "class").read_text().startswith("0x03")}
