"""A GPU for machines that have none: llama.cpp's Vulkan backend on Mesa's software device."""

import functools
import os
import subprocess
import sys


@functools.cache
def _build_runtime(cmake_args: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "worker.cli", "runtime"]
    return subprocess.run(command, env=os.environ | _build_env(cmake_args), capture_output=True, text=True, check=False)


def _build_env(cmake_args: str) -> dict[str, str]:
    # llama.cpp skips a software device unless it is named. An empty LOCALAI_RUNTIME_DIR counts as none.
    return {"CMAKE_ARGS": cmake_args, "GGML_VK_VISIBLE_DEVICES": "0", "LOCALAI_RUNTIME_DIR": ""}


def prepare_vulkan_env() -> dict[str, str]:
    """Return the variables that give a node the device Vulkan0. The first call on a machine builds for minutes."""
    cmake_args = f"{os.environ.get('CMAKE_ARGS', '')} -DGGML_VULKAN=ON".strip()
    result = _build_runtime(cmake_args)
    assert result.returncode == 0 and "warning: " not in result.stderr, result.stderr
    return _build_env(cmake_args)
