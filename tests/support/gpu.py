"""Gives a node a Vulkan device that the planner prefers to the CPU."""

from rpc.shard.device_benchmark import DeviceSpeed
from tests.support.device_speeds import create_cache
from tests.support.harness import wait_until
from tests.support.vulkan import prepare_vulkan_env

_SPEEDS = {"Vulkan0": DeviceSpeed(2e8, 2e8), "CPU": DeviceSpeed(2e7, 2e7)}
_SOFTWARE_DEVICE_ENV = {
    "GALLIVM_PERF": "nopt",  # compiling shaders takes far longer than running them on these models
    "GGML_VK_DISABLE_F16": "1",
    "GGML_VK_SERIALIZE_SUBMISSIONS": "1",  # otherwise llama.cpp spins on a core while the device works on the other
}


def build_gpu_env(harness):
    """Return the environment of a node that prefers its Vulkan device.

    The software device is far slower than the CPU, so the node's cached speeds say that its CPU is slower still.
    Arithmetic in 16 bits is turned off. It moves logprobs by tenths, in plain llama.cpp too, which would hide faults.
    """
    cache = create_cache(harness.directory / "gpu-cache", _SPEEDS, prepare_vulkan_env())
    return prepare_vulkan_env() | _SOFTWARE_DEVICE_ENV | {"LOCALAI_CACHE_DIR": str(cache)}


def wait_for_gpu(server):
    wait_until(
        lambda: any(
            device["name"] == "Vulkan0" for node in server.get_cluster_status()["nodes"] for device in node["devices"]
        ),
        240,
    )
