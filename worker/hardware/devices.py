"""Discovery of this machine's devices, with their speeds and free memory."""

import contextlib
import functools
import logging
from collections.abc import Callable

import psutil
import trio

from p2p.errors import unwrap_exception_group
from p2p.network_errors import describe_network_error
from rpc.protocol.wire import RpcError
from worker.common.errors import ClusterError
from worker.engines.llama.native.client import run_query
from worker.hardware import device_speeds
from worker.hardware.process_overhead import OverheadMeter, ProcessOverhead
from worker.processes import children
from worker.protocol.layout import CPU
from worker.protocol.queries import BackendDevice, ListDevicesQuery, SupportQuery, SupportResult
from worker.runtime.state import Runtime
from worker.system import machine, nvidia

log = logging.getLogger(__name__)


def deduplicate_devices(devices: list[BackendDevice]) -> list[BackendDevice]:
    """Drop the Vulkan entry of each GPU that another backend also lists, because Vulkan is the slower of the two."""
    native_buses = {
        device.pci_address for device in devices if device.pci_address and not device.name.startswith("Vulkan")
    }
    return [
        device for device in devices if not (device.name.startswith("Vulkan") and device.pci_address in native_buses)
    ]


class DeviceManager:
    def __init__(self, runtime: Runtime, threads: int) -> None:
        self.runtime = runtime
        self.threads = threads
        self.by_name: dict[str, BackendDevice] = {}
        self.decode_speeds: dict[str, float] = {}
        """Weight bytes that each device reads per second during decode."""
        self.prefill_speeds: dict[str, float] = {}
        """Multiply-accumulate operations that each device performs per second during prefill."""
        self.overheads: dict[str, ProcessOverhead] = {}
        """The memory that a process takes to use each GPU."""
        self.noisy_devices: set[str] = set()
        """Names of the devices that were measured while the machine was busy."""
        self.problems: list[str] = []
        self.allocated_at_listing: dict[str, int] = {}
        """Bytes that this worker's deployments had allocated on each GPU when its free memory was last read."""
        self.has_unused_devices = False
        """Whether a device was listed but could not be measured, as when other programs had filled it."""
        self._discovery_lock = trio.Lock()
        self._dedicated_bytes: dict[str, int] = {}
        self._nvidia_gpus = {f"CUDA{index}": gpu for index, gpu in enumerate(nvidia.get_inventory().gpus)}
        self._machine_id = machine.get_machine_id()
        self.env = children.build_child_env(
            # GPUs are identified by UUID, so that CUDA numbers them in the same order as NVML.
            {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self._nvidia_gpus.values())}
            if self._nvidia_gpus
            else {}
        )
        self.env |= runtime.env
        # By default idle OpenMP threads spin for five times as long, which starves any other model on these cores.
        self.env.setdefault("GOMP_SPINCOUNT", "60000")
        # This puts llama.cpp's buffers in huge pages, which fill faster and cause fewer TLB misses.
        self.env.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

    async def update_runtime(self, runtime: Runtime) -> None:
        """Rediscover the devices with `runtime`, of which another stage has been built."""
        async with self._discovery_lock:
            self.env |= runtime.env
            await self._discover_devices(runtime)

    async def discover_devices(self) -> None:
        """Add the devices that are not yet in use. It may be repeated while `has_unused_devices`."""
        async with self._discovery_lock:
            await self._discover_devices(self.runtime)

    async def _discover_devices(self, runtime: Runtime) -> None:
        problems = list(runtime.problems)
        try:
            listed = await self._list_devices()
        except ClusterError as error:
            listed = []
            problems.append(f"Its devices cannot be listed: {error}.")
        for device in listed:
            if device.name in self.by_name:
                continue
            try:
                if not device.total_bytes:  # CUDA reports this if it has no memory for a context
                    raise ClusterError("its memory is full")
                await self._measure_device(runtime, device)
            except* (ClusterError, RpcError) as errors:
                fix = "It is tried again periodically. Free its memory, or update its driver."
                problems.append(f"{device.description} is unused: {describe_network_error(errors)}. {fix}")
            else:
                # Firmware may reserve most of the RAM for an integrated GPU, which then has dedicated memory.
                dedicated_bytes = machine.get_carve_out(device.pci_address)[1] if device.is_integrated else 0
                if dedicated_bytes > psutil.virtual_memory().total / 2:
                    self._dedicated_bytes[device.name] = dedicated_bytes
                self.by_name[device.name] = device
        self.runtime, self.problems = runtime, problems
        self.has_unused_devices = any(device.name not in self.by_name for device in listed)
        if CPU not in self.by_name:
            raise ClusterError(f"llama.cpp in {runtime.directory} does not run here. {' '.join(problems)}")

    async def remeasure_noisy_devices(self) -> None:
        """Measure the noisy devices again. If that fails, for example on a full GPU, keep the old speed."""
        for name in self.noisy_devices:
            with contextlib.suppress(ClusterError, RpcError), unwrap_exception_group():
                await self._measure_device(self.runtime, self.by_name[name], remeasure_noisy=True)

    def is_memory_polled(self, name: str) -> bool:
        """Return whether the free memory of device `name` is known only from the last device listing.

        This applies to non-NVIDIA GPUs. Only llama.cpp can read their memory, which requires a child process.
        """
        return name not in self._nvidia_gpus and not self.uses_ram(name)

    async def refresh_memory(self, get_allocated_bytes: Callable[[str], int]) -> None:
        """Reread each device's free memory. `get_allocated_bytes` returns this worker's current use of a device."""
        before = {name: get_allocated_bytes(name) for name in self.by_name}
        with contextlib.suppress(ClusterError):  # if listing fails, the previous values are kept
            self.by_name |= {
                device.name: device
                for device in await self._list_devices()
                if device.name in self.by_name and device.total_bytes
            }
            self.allocated_at_listing = {name: min(size, get_allocated_bytes(name)) for name, size in before.items()}

    async def query_support(self, query: SupportQuery) -> list[SupportResult]:
        return await run_query(self.runtime.directory, self.env, query, list[SupportResult])

    def build_device_env(self, name: str) -> dict[str, str]:
        """Return the environment for a child process that must use only device `name`."""
        env = self.env | {"CUDA_VISIBLE_DEVICES": self._nvidia_gpus[name].uuid if name in self._nvidia_gpus else ""}
        return env | {"OMP_NUM_THREADS": str(self.threads), "LOCALAI_METAL": "1" if name.startswith("MTL") else ""}

    def get_pool_id(self, name: str) -> str:
        """Return the ID of the physical memory of device `name`. Devices that share memory share it on any worker."""
        if self.uses_ram(name):
            return f"{self._machine_id}/{CPU}"
        fallback_id = self._nvidia_gpus[name].uuid if name in self._nvidia_gpus else name
        return f"{self._machine_id}/{self.by_name[name].pci_address or fallback_id}"

    def get_memory(self, name: str) -> tuple[int, int]:
        """Return the free bytes of its pool that device `name` can reach, and the total bytes that it can use."""
        return self._read_memory(self.by_name[name])

    def _read_memory(self, device: BackendDevice) -> tuple[int, int]:
        name = device.name
        if name in self._nvidia_gpus and (nvml_memory := nvidia.get_memory(self._nvidia_gpus[name].uuid)):
            return nvml_memory
        if self._shares_ram(device):  # llama.cpp reports all RAM as free, so query the operating system instead
            return machine.get_available_ram_bytes() + self._get_free_carve_out_bytes(device), device.total_bytes
        total = self._dedicated_bytes.get(name, device.total_bytes)
        return max(0, total - (device.total_bytes - device.free_bytes)), total

    def has_free_carve_out(self) -> bool:
        """Return whether the RAM's pool has free memory that only a GPU can use."""
        return any(map(self._get_free_carve_out_bytes, filter(self._shares_ram, self.by_name.values())))

    @staticmethod
    def _get_free_carve_out_bytes(device: BackendDevice) -> int:
        """Vulkan fills the firmware's carve-out before it maps RAM. ROCm leaves a small carve-out unused."""
        uses_carve_out = device.is_integrated and device.name.startswith("Vulkan")
        return machine.get_carve_out(device.pci_address)[0] if uses_carve_out else 0

    def uses_ram(self, name: str) -> bool:
        return self._shares_ram(self.by_name[name])

    def _shares_ram(self, device: BackendDevice) -> bool:
        if (name := device.name) in self._nvidia_gpus:
            return nvidia.get_memory(self._nvidia_gpus[name].uuid) is None
        shares_ram = device.is_integrated and name not in self._dedicated_bytes
        return shares_ram or name == CPU or name.startswith("MTL") or device.description.startswith("llvmpipe")

    async def _list_devices(self) -> list[BackendDevice]:
        return deduplicate_devices(
            await run_query(self.runtime.directory, self.env, ListDevicesQuery(), list[BackendDevice])
        )

    async def _read_free_bytes(self, device: BackendDevice) -> int:
        """Return the current free memory of `device`, listing the devices again if only llama.cpp can read it."""
        if device.name not in self._nvidia_gpus and not self._shares_ram(device):
            device = next((listed for listed in await self._list_devices() if listed.name == device.name), device)
        return self._read_memory(device)[0]

    async def _measure_device(self, runtime: Runtime, device: BackendDevice, *, remeasure_noisy: bool = False) -> None:
        meter, nvidia_gpu = None, self._nvidia_gpus.get(device.name)
        if device.name != CPU:
            read_free_bytes = functools.partial(self._read_free_bytes, device)
            uuid = nvidia_gpu.uuid if nvidia_gpu else None
            meter = OverheadMeter(read_free_bytes, uuid, uses_ram=self._shares_ram(device))
        speed, is_noisy, overhead = await device_speeds.get_measurement(
            runtime, device, self.threads, self.env, meter, remeasure_noisy=remeasure_noisy
        )
        if overhead:
            self.overheads[device.name] = overhead
        self.decode_speeds[device.name], self.prefill_speeds[device.name] = speed
        self.noisy_devices = self.noisy_devices | {device.name} if is_noisy else self.noisy_devices - {device.name}
