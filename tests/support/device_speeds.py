"""Stores fixed device speeds in a cache directory, so that no plan depends on the load of the test machine."""

import json
import os
import subprocess
import sys

import trio

from rpc.shard.device_benchmark import DeviceSpeed
from worker.common.paths import get_cache_dir
from worker.hardware import device_speeds
from worker.hardware.devices import DeviceManager
from worker.hardware.process_overhead import ProcessOverhead
from worker.protocol.layout import CPU
from worker.runtime import build
from worker.system import machine

CPU_SPEED = DeviceSpeed(bytes_per_second=8e9, products_per_second=2e10)
GPU_OVERHEAD = ProcessOverhead(device_bytes=88 << 20, host_bytes=100 << 20)


def create_cache(directory, speed_by_device, env=None):
    """Create a cache directory with the shared runtime, and a speed for each device at each thread count in use.

    A subprocess lists the devices, because trio's cached threads would stay in the calling test's network namespace.
    """
    directory.mkdir()
    (directory / "runtime").symlink_to(get_cache_dir() / "runtime")
    command = [sys.executable, "-m", __name__, json.dumps(speed_by_device)]
    subprocess.run(command, env=os.environ | (env or {}) | {"LOCALAI_CACHE_DIR": str(directory)}, check=True)
    return directory


def main(speed_by_device):
    async def get_fixed_timing(_runtime, device, *_):
        speed = DeviceSpeed(*speed_by_device.get(device, CPU_SPEED))
        return device_speeds.DeviceMeasurement(speed, False, None if device == CPU else GPU_OVERHEAD)

    assert callable(device_speeds._run_benchmark)
    device_speeds._run_benchmark = get_fixed_timing
    for thread_count in {1, machine.count_usable_cores()}:
        trio.run(DeviceManager(build.get_current_runtime(), thread_count).discover_devices)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
