import json
import os
import sys

import pytest
import trio

from worker.common.errors import ClusterError
from worker.engines.llama.engine_monitor import EngineMonitor
from worker.processes import children, watchdog
from worker.processes.watchdog import PendingWork, ProcessUsage, Watchdog, WatchdogTimeouts, compute_timeouts
from worker.protocol.failures import OutOfMemoryError
from worker.protocol.layout import ContextConfig, EngineOptions
from worker.protocol.messages import LlamaEngineSpec
from worker.system import machine


def simulate_until_timeout(timeouts, cpu=0.0, disk=0, progress=lambda second: 0):
    """Return the second at which the watchdog reports a hang, or None if it reports none in three hours."""
    monitor = Watchdog()
    for second in range(3 * 3600):
        if monitor.check_progress(
            PendingWork(progress(second), lambda: timeouts), ProcessUsage(cpu * second, disk * second, 1, stopped=False)
        ):
            return second
    return None


def test_gpu_idle_timeout_scales_with_batch():
    batch = compute_timeouts(90, on_gpu=True)  # 512 tokens of a 70B model, at the decode rate
    assert simulate_until_timeout(batch, progress=lambda second: second // 120) is None
    assert simulate_until_timeout(batch) == 480
    assert simulate_until_timeout(compute_timeouts(0.2, on_gpu=True)) == 31


def test_cpu_idle_timeout_is_fixed():
    assert simulate_until_timeout(compute_timeouts(900, on_gpu=False)) == 10


@pytest.mark.parametrize(("on_gpu", "cpu", "seconds"), [(False, 8, 31), (False, 0.5, 62), (True, 1, 181)])
def test_busy_timeout_counts_cpu_time(on_gpu, cpu, seconds):
    assert simulate_until_timeout(compute_timeouts(0.2, on_gpu=on_gpu), cpu) == seconds


def test_disk_reads_count_as_progress():
    assert simulate_until_timeout(compute_timeouts(0, on_gpu=False), disk=4096) is None


@pytest.mark.parametrize(
    ("slots", "seconds"),
    [
        ([{"is_processing": True, "n_prompt_tokens": 9000, "next_token": [{"n_decoded": 5}]}], 30 + 5 * 0.1),
        ([{"is_processing": True, "n_prompt_tokens": 9100, "n_prompt_tokens_cache": 9000}], 30 + 5 * 10.1),
        ([{"is_processing": True, "n_prompt_tokens": 9000}], 30 + 5 * 204.9),
        ("no answer", 30 + 5 * 204.8),
    ],
)
async def test_engine_timeout_follows_current_batch(nursery, autojump_clock, slots, seconds):
    monitor = EngineMonitor(
        LlamaEngineSpec((), {}, False, ContextConfig(1), EngineOptions(), token_bytes=40 * 10**9), 400e9, on_gpu=True
    )
    monitor.is_loading = False
    assert monitor.get_activity(0) is None

    async def get_slots():
        return json.dumps(slots).encode()

    monitor.request_count = 1
    nursery.start_soon(monitor.poll_slots, get_slots)
    await trio.sleep(10)
    assert monitor.get_activity(0).get_timeouts().idle_seconds == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("script", "has_work", "message"),
    [
        ("time.sleep(60)", True, "made no progress"),
        ("while True: pass", True, "made no progress"),
        ("time.sleep(3.5); exit('error: tired')", False, "exited with status 1. Its last output: error: tired"),
    ],
)
async def test_supervise_detects_hung_child(monkeypatch, script, has_work, message):
    monkeypatch.setattr(watchdog, "IDLE_TIMEOUT_SECONDS", 2)
    async with children.spawn_child([sys.executable, "-c", f"import time\n{script}"], os.environ) as child:
        with pytest.raises(ClusterError, match=message):
            await child.supervise(lambda: PendingWork(0, lambda: WatchdogTimeouts(2, 1)) if has_work else None)


@pytest.mark.parametrize("script", ["echo 'CUDA error: out of memory'", "echo ErrorOutOfDeviceMemory", "kill -9 $$"])
async def test_child_out_of_memory_is_reported(monkeypatch, script):
    kills = iter(range(9))
    monkeypatch.setattr(machine, "count_oom_kills", lambda: next(kills))
    async with children.spawn_child(["sh", "-c", script], os.environ) as child:
        with pytest.raises(OutOfMemoryError):
            await child.supervise(lambda: None)
