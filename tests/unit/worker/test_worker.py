import contextlib
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.cluster.resources import NodeView, compute_available_resources
from p2p.auth.admission import PeerInfo
from rpc.shard.device_benchmark import DeviceSpeed
from tests.support.harness import is_running, wait_until
from worker.common import units
from worker.common.errors import ClusterError
from worker.hardware import device_speeds, devices
from worker.hardware.memory_tracker import MemoryTracker
from worker.hardware.process_overhead import ProcessOverhead
from worker.processes import children
from worker.protocol.messages import WorkerStatus
from worker.protocol.queries import BackendDevice
from worker.runtime import build
from worker.runtime.state import Runtime
from worker.system import machine, macos_memory, nvidia

GPUS = [nvidia.NvidiaGpu("GPU-aa11", "RTX 3090", "86"), nvidia.NvidiaGpu("GPU-ab22", "GTX 1080", "61")]
GIB = 1 << 30
RAM = BackendDevice("CPU", "AMD EPYC", 32 * GIB, 32 * GIB)


@pytest.mark.parametrize(
    ("text", "size"), [("8GB", 8 * 10**9), (" 512 mib ", 512 << 20), ("1.5G", 3 << 29), ("80%", 800), ("100b", 100)]
)
def test_parse_size(text, size):
    assert units.parse_size(text).to_bytes(1000) == size


@pytest.mark.parametrize("text", ["8", "", "0GB", "101%", "-1GB", "1,5GB", "lots"])
def test_ambiguous_size_is_rejected(text):
    with pytest.raises(ValueError, match="not a size"):
        units.parse_size(text)


@given(st.text("0123456789.%smhgbi- e", max_size=12))
def test_unit_parsers_raise_only_value_error(text):
    with contextlib.suppress(ValueError):
        assert units.parse_size(text).amount > 0
    with contextlib.suppress(ValueError):
        assert units.parse_duration(text) >= 0


def test_parse_duration():
    assert [units.parse_duration(text) for text in ("0", "2.5", "15m", "1H30m", "250ms")] == [0, 2.5, 900, 5400, 0.25]


@pytest.mark.parametrize(
    ("setting", "expected_indexes"),
    [(None, [0, 1]), ("", []), ("-1", []), ("1,0", [1, 0]), ("1,7,0", [1]), ("GPU-ab", [1]), ("GPU-a", [])],
)
def test_cuda_visible_devices(setting, expected_indexes):
    assert nvidia.filter_visible_gpus(GPUS, setting) == [GPUS[index] for index in expected_indexes]


def make_device_manager(*listed):
    manager = devices.DeviceManager(Runtime(Path()), 1)
    manager.by_name = {device.name: device for device in listed}
    manager.prefill_speeds = manager.decode_speeds = {device.name: 1 for device in listed}
    return manager


async def test_full_card_is_reported_and_added_later(monkeypatch):
    full, freed = (BackendDevice("CUDA0", "RTX 3090", size, size) for size in (0, 24 * GIB))
    speed = device_speeds.DeviceMeasurement(DeviceSpeed(1, 1), is_noisy=False)
    monkeypatch.setattr(devices, "run_query", mock.AsyncMock(side_effect=[[full, RAM], [freed, RAM]]))
    monkeypatch.setattr(device_speeds, "get_measurement", mock.AsyncMock(return_value=speed))
    await (manager := make_device_manager()).discover_devices()
    assert manager.has_unused_devices and manager.problems[0].startswith("RTX 3090 is unused: its memory is full.")
    await manager.discover_devices()
    assert (manager.has_unused_devices, manager.problems, manager.by_name["CUDA0"]) == (False, [], freed)


def test_macos_counts_cached_files_and_not_idle_programs():
    """The layout is that of `vm_statistics64`. psutil would report the free and inactive pages, which are 530."""
    pages = {"free": 30, "active": 400, "inactive": 500, "wired": 70}
    later = {"compressor": 0, "throttled": 0, "file-backed": 110, "anonymous": 800}
    statistics = struct.pack("<4I 72x II 32x 4I 8x", *pages.values(), 5, 10, *later.values())
    assert len(statistics) == 152 and macos_memory.count_available_pages(statistics) == 20 + 110 + 5


def test_gpu_with_two_backends_counts_once(nvml):
    cuda = BackendDevice("CUDA0", "RTX 3090", 24 * GIB, 24 * GIB, pci_address="0000:01:00.0")
    duplicate = BackendDevice("Vulkan0", "RTX 3090", 24 * GIB, 24 * GIB, pci_address="0000:01:00.0")
    other = BackendDevice("Vulkan1", "Radeon", 16 * GIB, 16 * GIB, pci_address="0000:02:00.0")
    assert devices.deduplicate_devices([cuda, duplicate, other, RAM]) == [cuda, other, RAM]
    assert (
        make_device_manager(cuda).get_pool_id("CUDA0")
        == make_device_manager(duplicate).get_pool_id("Vulkan0")
        != make_device_manager(other).get_pool_id("Vulkan1")
    )


@pytest.mark.parametrize(
    "gpu", [BackendDevice("MTL0", "M3", 24 * GIB, 0), BackendDevice("Vulkan0", "Iris", 24 * GIB, 0, True)]
)
def test_unified_memory_counts_once(gpu, monkeypatch):
    memory = SimpleNamespace(available=30 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "get_cgroup_available_bytes", lambda: None)
    manager = make_device_manager(gpu, RAM)
    tracker = MemoryTracker(manager, None, lambda: None)
    assert manager.get_pool_id(gpu.name) == manager.get_pool_id("CPU")
    with tracker.reserve_memory("one", {gpu.name: 20 * GIB, "CPU": GIB}) as reservation:
        for _ in ("planned", "loaded"):
            with pytest.raises(ClusterError, match=r"it can spare 9\.0 GiB"):
                tracker.reserve_memory("two", {"CPU": 10 * GIB}).__enter__()
            reservation.mark_loaded()
            reservation.children, memory.available = [SimpleNamespace(get_private_bytes=lambda: 21 * GIB)], 9 * GIB


@pytest.mark.parametrize(
    ("name", "carve_out_gib", "expected_gpu_gib", "expected_total_gib"),
    [("Vulkan0", 32, 80, 90 + 31), ("Vulkan0", 1, 49, 90), ("ROCm0", 32, 48, 90), ("Vulkan0", 64, 63, 90 + 63)],
)
async def test_carve_out_adds_to_ram(monkeypatch, tmp_path, name, carve_out_gib, expected_gpu_gib, expected_total_gib):
    """A Strix Halo has 90 GiB of free RAM, of which its GPU may map 48. A desktop uses 1 GiB of the carve-out."""
    total_bytes = (48 + carve_out_gib * (name == "Vulkan0")) * GIB
    gpu = BackendDevice(name, "Radeon 8060S", total_bytes, total_bytes - GIB, True, "0000:c5:00.0")
    (tmp_path / gpu.pci_address).mkdir()
    for file_name, size_gib in (("mem_info_vram_total", carve_out_gib), ("mem_info_vram_used", 1)):
        (tmp_path / gpu.pci_address / file_name).write_text(f"{size_gib * GIB}\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=96 * GIB, available=90 * GIB))
    monkeypatch.setattr(machine, "get_cgroup_available_bytes", lambda: None)
    listed = [gpu, BackendDevice("CPU", "Ryzen AI Max", 96 * GIB, 96 * GIB)]
    measurement = device_speeds.DeviceMeasurement(DeviceSpeed(1, 1), False, None)
    monkeypatch.setattr(devices, "run_query", mock.AsyncMock(return_value=listed))
    monkeypatch.setattr(device_speeds, "get_measurement", mock.AsyncMock(return_value=measurement))
    await (manager := make_device_manager()).discover_devices()
    tracker = MemoryTracker(manager, None, lambda: None)

    resources = describe_resources(tracker, manager)
    assert sum(resources.pools.values()) / GIB == pytest.approx(expected_total_gib, abs=2.5)  # less the headroom
    assert resources.get_device("a", name).available_bytes / GIB == pytest.approx(expected_gpu_gib, abs=0.5)
    assert 88 * GIB <= resources.get_device("a", "CPU").available_bytes <= 90 * GIB
    cpu_bytes = (expected_total_gib - expected_gpu_gib) * GIB
    full_reservation = tracker.reserve_memory("one", {name: expected_gpu_gib * GIB, "CPU": cpu_bytes})
    with full_reservation, pytest.raises(ClusterError, match="it can spare"):
        tracker.reserve_memory("two", {"CPU": GIB}).__enter__()
    with pytest.raises(ClusterError, match=r"it can spare 90\.0 GiB"):
        tracker.reserve_memory("three", {"CPU": 91 * GIB}).__enter__()


async def test_polled_gpu_memory_is_freed_on_release(monkeypatch):
    gpu = BackendDevice("Vulkan0", "Radeon", 16 * GIB, 15 * GIB)
    manager = make_device_manager(gpu)
    tracker = MemoryTracker(manager, None, lambda: None)

    async def list_devices():
        return [BackendDevice("Vulkan0", "Radeon", 16 * GIB, GIB)]

    monkeypatch.setattr(manager, "_list_devices", list_devices)
    with tracker.reserve_memory("one", {"Vulkan0": 14 * GIB}) as reservation:
        reservation.mark_loaded()
        for _ in ("before the next reading", "after it"):
            with pytest.raises(ClusterError, match=r"it can spare 1\.0 GiB"):
                tracker.reserve_memory("two", {"Vulkan0": 2 * GIB}).__enter__()
            await manager.refresh_memory(tracker.get_allocated_bytes)
    with tracker.reserve_memory("two", {"Vulkan0": 15 * GIB}) as reservation:
        assert reservation.reserved_bytes == {"Vulkan0": 15 * GIB}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        ({"cpu_atom/cpus": "4-7"}, 2),
        ({f"system/cpu/cpu{n}/cpu_capacity": "1024" if n < 4 else "414" for n in range(8)}, 2),
    ],
)
def test_efficiency_cores_are_excluded(tmp_path, files, cores):
    siblings = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]
    topology = {f"system/cpu/cpu{n}/topology/thread_siblings_list": text for n, text in enumerate(siblings)}
    for name, text in (topology | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.count_performance_cores(set(range(8)), tmp_path) == cores
    assert machine.count_performance_cores({4, 5, 6}, tmp_path) == 3


@pytest.fixture
def nvml(monkeypatch):
    """Fake NVML with two GPUs, and yield their free bytes by UUID."""
    free = {gpu.uuid: 20 << 30 for gpu in GPUS}
    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": GPUS.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: next(gpu for gpu in GPUS if gpu.uuid == uuid),
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetCudaComputeCapability": lambda gpu: tuple(map(int, gpu.architecture)),
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(free=free[gpu.uuid], total=24 << 30),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvidia.get_inventory.cache_clear()
    yield free
    nvidia.get_inventory.cache_clear()


def test_reservation_uses_current_gpu_memory(nvml, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    manager = make_device_manager(BackendDevice("CUDA0", "GTX 1080", 24 * GIB, 24 * GIB))
    assert manager.env["CUDA_VISIBLE_DEVICES"] == "GPU-ab22"
    tracker = MemoryTracker(manager, units.parse_size("50%"), lambda: None)
    with tracker.reserve_memory("one", {"CUDA0": 8 << 30}), pytest.raises(ClusterError, match=r"it can spare 4\.0 GiB"):
        tracker.reserve_memory("two", {"CUDA0": 5 << 30}).__enter__()
    nvml["GPU-ab22"] = 2 << 30
    assert tracker.describe_device("CUDA0").free_bytes == 2 << 30
    with pytest.raises(ClusterError, match="cannot allocate"):
        tracker.reserve_memory("two", {"CUDA0": 5 << 30}).__enter__()
    assert not tracker.reservations


def test_tightest_cgroup_limit_applies(tmp_path):
    inner = tmp_path / "outer" / "inner"
    inner.mkdir(parents=True)
    files = {
        "memory.max": "1000",
        "memory.current": "900",
        "memory.stat": "anon 600\ninactive_file 300",
        "cpu.max": "150000 100000",
    }
    for name, text in files.items():
        (inner.parent / name).write_text(text)
    (inner / "memory.max").write_text("max")
    assert machine.get_cgroup_available_bytes(tmp_path, "0::/outer/inner") == 400
    assert machine.count_usable_cores(tmp_path, "0::/outer/inner") == 1
    assert machine.get_cgroup_available_bytes(tmp_path, "0::/") is None


def test_child_env_omits_private_variables(monkeypatch):
    names = ("LOCALAI_TOKEN", "TOKEN", "HF_TOKEN", "API_KEY", "LLAMA_ARG_CTX_SIZE")
    for name in names:
        monkeypatch.setenv(name, "x")
    assert not children.build_child_env({}).keys() & names


def test_suspended_child_dies_with_parent():
    script = (
        "import trio\nfrom worker.processes.children import spawn_child\nasync def main():\n"
        "    async with spawn_child(['sleep', '60'], {'PATH': '/bin:/usr/bin'}) as child:\n"
        "        await trio.sleep(0.2); print(child.pid, flush=True); await trio.sleep(60)\ntrio.run(main)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        child.suspend()
        parent.kill()
    wait_until(lambda: not is_running(child))


@pytest.mark.full
async def test_noisy_speed_is_remeasured(tmp_path, monkeypatch):
    runtime = build.get_current_runtime()
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path))
    manager = devices.DeviceManager(runtime, 1)
    busy_loop = children.bind_to_parent([sys.executable, "-c", "while True: pass"])
    with contextlib.ExitStack() as others:
        for _ in range(2 * psutil.cpu_count()):
            others.enter_context(subprocess.Popen(busy_loop, stdin=subprocess.PIPE, process_group=0))
        await manager.discover_devices()
        assert "CPU" in manager.noisy_devices and not await device_speeds.is_machine_idle()
    faster = device_speeds.DeviceMeasurement(
        DeviceSpeed(2 * manager.decode_speeds["CPU"], 2 * manager.prefill_speeds["CPU"]), is_noisy=False
    )
    # The measurement is mocked, because parallel tests keep the machine busy.
    monkeypatch.setattr(device_speeds, "_run_benchmark", mock.AsyncMock(return_value=faster))
    await manager.remeasure_noisy_devices()
    assert (manager.decode_speeds["CPU"], manager.prefill_speeds["CPU"]) == faster.speed and not manager.noisy_devices


async def test_full_card_keeps_llama_cpp_margin(nvml, monkeypatch):
    """llama.cpp's own fit leaves 1,024 MiB of a card after the context, which takes 400 MiB here."""
    card = BackendDevice("CUDA0", "RTX 3090", 24 * GIB, 24 * GIB)
    measurement = device_speeds.DeviceMeasurement(DeviceSpeed(1, 1), False, ProcessOverhead(400 << 20, 300 << 20))
    monkeypatch.setattr(devices, "run_query", mock.AsyncMock(return_value=[card, RAM]))
    monkeypatch.setattr(device_speeds, "get_measurement", mock.AsyncMock(return_value=measurement))
    await (manager := make_device_manager()).discover_devices()
    device = describe_resources(MemoryTracker(manager, None, lambda: None), manager).get_device("a", "CUDA0")
    assert nvml["GPU-aa11"] - (device.available_bytes - device.overhead_bytes) == (400 + 1024) << 20
    assert device.host_overhead_bytes == 300 << 20


def describe_resources(tracker, manager, excluded_ids=()):
    """Return the coordinator's view of a worker named "a"."""
    reservations = tuple(reservation.build_status() for reservation in tracker.reservations)
    status = WorkerStatus(tuple(map(tracker.describe_device, manager.by_name)), 1, reservations=reservations)
    return compute_available_resources([NodeView(PeerInfo("a", "a", ()), "live", status)], {}, excluded_ids)
