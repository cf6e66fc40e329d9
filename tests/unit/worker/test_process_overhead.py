"""The measurement of a process's overhead on a GPU, with scripted readings of the GPU's free memory."""

import json
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.simulated_clusters import GIB, MIB
from worker.hardware import device_speeds
from worker.hardware.memory_tracker import Reservation
from worker.hardware.process_overhead import OverheadMeter, ProcessOverhead
from worker.protocol.queries import BackendDevice
from worker.runtime import build
from worker.system import nvidia


def create_meter(used_mib, *, uses_ram=False):
    """`used_mib` is the use of a card of 24 GiB before the process, beside it and after it."""
    read_free_bytes = mock.AsyncMock(side_effect=[24 * GIB - size * MIB for size in used_mib])
    return OverheadMeter(read_free_bytes, "GPU-aa11", uses_ram=uses_ram)


@pytest.mark.parametrize(
    ("used_mib", "uses_ram", "reported_mib", "expected_mib", "is_noisy"),
    [
        pytest.param((1000, 1700, 1000), False, 0, 700, False, id="quiet"),
        pytest.param((1000, 1700, 1000), True, 0, 500, False, id="RAM counts once"),
        pytest.param((1000, 9700, 9000), False, 0, 700, True, id="another program allocates"),
        pytest.param((9000, 9300, 1000), False, 0, 512, True, id="another program frees"),
        pytest.param((1000, 9700, 1000), False, 0, 512, True, id="another program comes and goes"),
        pytest.param((1000, 9700, 1000), False, 690, 690, False, id="NVML knows the process"),
    ],
)
async def test_overhead_excludes_other_programs(monkeypatch, used_mib, uses_ram, reported_mib, expected_mib, is_noisy):
    processes = [SimpleNamespace(pid=1, usedGpuMemory=8 * GIB)]
    processes += [SimpleNamespace(pid=7, usedGpuMemory=reported_mib * MIB)] * bool(reported_mib)
    monkeypatch.setattr(nvidia.pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-aa11": processes}.get)
    monkeypatch.setattr(nvidia.pynvml, "nvmlDeviceGetComputeRunningProcesses", list)
    meter = create_meter(used_mib, uses_ram=uses_ram)
    await meter.record_baseline()
    await meter.record_process(SimpleNamespace(pid=7, get_private_bytes=lambda: 200 * MIB))
    await meter.record_baseline()
    assert meter.compute_overhead() == (ProcessOverhead(expected_mib * MIB, 200 * MIB), is_noisy)


async def test_overhead_is_added_to_stored_speeds(tmp_path, monkeypatch):
    """A real server on the CPU stands for the GPU. Its stored entries are those of a release with no overheads."""
    runtime, device = build.get_current_runtime(), BackendDevice("CPU", "card", GIB, GIB)
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device_speeds.device_benchmark, "measure_speed", lambda *_: (1e9, 1e9))
    key = f"{runtime.key} CPU card 1"
    (tmp_path / "speeds.json").write_text(json.dumps(dict.fromkeys((key, f"{key} prompts"), (time.time(), 3e9))))
    meter = create_meter((1000, 1700, 1000))
    measured, cached = [
        await device_speeds.get_measurement(runtime, device, 1, runtime.env, meter, remeasure_noisy=False) for _ in "12"
    ]
    assert measured == cached and measured.speed == (2e9, 2e9)
    assert measured.overhead.device_bytes == 700 * MIB and 0 < measured.overhead.host_bytes < 100 * MIB


def test_workspace_of_loaded_model_stays_reserved():
    reservation = Reservation("d", {"CUDA0": 10 * GIB, "CPU": GIB}, children=[mock.Mock()] * 2)
    reservation.mark_loaded()
    assert reservation.gpu_allocated_bytes == {"CUDA0": 9 * GIB}
