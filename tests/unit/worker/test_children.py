"""Tests that no child process inherits a daemon's secrets, and that a child's failure is classified."""

import ast

import pytest

from coordinator.settings import CoordinatorSettings
from tests.support.paths import ROOT
from worker.common.errors import ClusterError
from worker.common.options import get_options
from worker.processes import children
from worker.protocol.failures import OutOfMemoryError

SPAWN_FUNCTIONS = ("subprocess.run", "subprocess.Popen", "subprocess.check_output", "run_process", "open_process")


def test_child_env_omits_secret_settings(monkeypatch):
    secret = [option for option in get_options(CoordinatorSettings) if option.name in ("token", "api_key")]
    for name in ["HF_TOKEN", *(name for option in secret for name in option.variables)]:
        monkeypatch.setenv(name, "hush-hush")
    env = children.build_child_env({})
    assert len(secret) == 2 and "PATH" in env and "hush-hush" not in env.values()


def test_every_spawn_call_passes_env():
    calls = {
        f"{path.relative_to(ROOT)}:{node.lineno}": [keyword.arg for keyword in node.keywords]
        for package in ("coordinator", "p2p", "rpc", "worker")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(SPAWN_FUNCTIONS)
    }
    assert calls and [location for location, keywords in calls.items() if "env" not in keywords] == []


@pytest.mark.parametrize(
    ("line", "is_shortage"),
    [
        ("CUDA error: the resource allocation failed", True),
        ("CUDA error: out of memory", True),
        ("cuBLAS error: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", True),
        ("vk::Device::allocateMemory: ErrorOutOfDeviceMemory", True),
        ("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", True),
        ("mmap failed: Cannot allocate memory", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
async def test_shortage_is_recognized_in_each_backends_words(line, is_shortage):
    with pytest.raises(ClusterError) as caught:
        async with children.spawn_child(["sh", "-c", 'echo "$0"; exit 1', line], {}) as child:
            await child.supervise(lambda: None)
    assert isinstance(caught.value, OutOfMemoryError) == is_shortage
