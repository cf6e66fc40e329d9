"""Measures a device's speed and overhead. The cache directory, which workers share, keeps the results for a day."""

import contextlib
import json
import time
from collections.abc import Mapping
from typing import NamedTuple

import filelock
import psutil
import trio

from p2p.auth.secrets import write_private_file
from rpc.shard import device_benchmark
from worker.common.paths import get_cache_dir
from worker.engines.llama.rpc_server import open_rpc_server
from worker.hardware.process_overhead import OverheadMeter, ProcessOverhead
from worker.protocol.layout import CPU
from worker.protocol.queries import BackendDevice
from worker.runtime.state import Runtime

_CACHE_TTL_SECONDS = 24 * 3600
_NOISY_TTL_SECONDS = 60
_DEFAULT_BANDWIDTH = 1e8  # bytes per second that the watchdog assumes until a device has been measured
_BUSY_CPU_FRACTION = 0.25
"""The machine counts as busy when other processes use more than this fraction of its CPU time."""
_SPEED_SUFFIXES, _OVERHEAD_SUFFIXES = ("", " prompts"), (" device overhead", " host overhead")
"""The suffixes of a device's keys in speeds.json, for the fields of DeviceSpeed and ProcessOverhead."""


class DeviceMeasurement(NamedTuple):
    speed: device_benchmark.DeviceSpeed
    is_noisy: bool
    """Whether the machine was busy, in which case the device may be much faster, or its overhead is uncertain."""
    overhead: ProcessOverhead | None = None
    """None for the CPU."""


def _get_system_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def _is_busy(cpu_seconds: float, seconds: float) -> bool:
    return cpu_seconds > _BUSY_CPU_FRACTION * seconds * (psutil.cpu_count() or 1)


async def is_machine_idle() -> bool:
    before = _get_system_cpu_seconds()
    await trio.sleep(1)
    return not _is_busy(_get_system_cpu_seconds() - before, 1)


async def _run_benchmark(
    runtime: Runtime, device: str, threads: int, env: Mapping[str, str], meter: OverheadMeter | None
) -> DeviceMeasurement:
    if meter:
        await meter.record_baseline()
    async with open_rpc_server(runtime.directory, [device], {device: _DEFAULT_BANDWIDTH}, threads, env) as (
        server,
        _,
        child,
    ):
        width, matrix_count = (1280, 128) if device == CPU else (4096, 16)
        start_time, before = time.monotonic(), _get_system_cpu_seconds() - child.get_cpu_seconds()
        speed = await server.poller.run(lambda: device_benchmark.measure_speed(server, 0, width, matrix_count))
        is_busy = _is_busy(_get_system_cpu_seconds() - child.get_cpu_seconds() - before, time.monotonic() - start_time)
        if not meter:
            return DeviceMeasurement(speed, is_busy)
        await server.poller.run(lambda: device_benchmark.load_blas(server, 0))
        await meter.record_process(child)
    await meter.record_baseline()
    overhead, is_uncertain = meter.compute_overhead()
    return DeviceMeasurement(speed, is_busy or is_uncertain, overhead)


async def get_measurement(
    runtime: Runtime,
    device: BackendDevice,
    threads: int,
    env: Mapping[str, str],
    meter: OverheadMeter | None,
    *,
    remeasure_noisy: bool,
) -> DeviceMeasurement:
    """Return the cached figures of `device`, or else measure it. With `remeasure_noisy`, ignore noisy cached ones.

    A GPU has a `meter`. A file lock serializes a machine's measurements, which would disturb each other.
    """
    path = get_cache_dir() / "speeds.json"
    key = f"{runtime.key} {device.name} {device.description} {threads}"
    lock = filelock.FileLock(f"{path}.lock", thread_local=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # No timeout is needed: the lock holder always finishes, because each of its own waits has a timeout.
    await trio.to_thread.run_sync(lock.acquire, abandon_on_cancel=True)
    try:
        try:
            entries: dict[str, list[float]] = json.loads(path.read_bytes())
        except OSError, ValueError:
            entries = {}
        keys = [key + suffix for suffix in _SPEED_SUFFIXES + (_OVERHEAD_SUFFIXES if meter else ())]
        timestamps, cached = zip(*(entries.get(entry_key, (0.0, 0.0)) for entry_key in keys), strict=True)
        remaining_seconds = _CACHE_TTL_SECONDS - max(abs(time.time() - timestamp) for timestamp in timestamps)
        if remaining_seconds > (_NOISY_TTL_SECONDS if remeasure_noisy else 0):
            overhead = ProcessOverhead(*map(int, cached[2:])) if meter else None
            is_noisy = remaining_seconds <= _NOISY_TTL_SECONDS
            return DeviceMeasurement(device_benchmark.DeviceSpeed(*cached[:2]), is_noisy, overhead)
        measured, is_noisy, overhead = await _run_benchmark(runtime, device.name, threads, env, meter)
        # Other load can only lower a measurement, so a lower result is averaged with the cached one.
        speed = device_benchmark.DeviceSpeed(
            *(max(new, (new + old) / 2) for new, old in zip(measured, cached[:2], strict=True))
        )
        # A noisy measurement is backdated, so that it expires soon.
        timestamp = time.time() - is_noisy * (_CACHE_TTL_SECONDS - _NOISY_TTL_SECONDS)
        values = (*speed, *(overhead or ()))
        entries |= {entry_key: [timestamp, value] for entry_key, value in zip(keys, values, strict=True)}
        with contextlib.suppress(OSError):  # on a full disk, the next start measures again
            write_private_file(path, json.dumps(entries))
        return DeviceMeasurement(speed, is_noisy, overhead)
    finally:
        lock.release()
