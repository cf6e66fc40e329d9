"""Whether llama.cpp is downloaded or built, and the CMake flags of the programs and of the GPU module."""

import os
import platform
import re
import shlex
import sys

from worker.common.errors import ClusterError

BASE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DGGML_RPC=ON",
    "-DGGML_RPC_RDMA=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_SUBPROCESS=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    # macOS ignores CMAKE_BUILD_RPATH_USE_ORIGIN, and the programs move after the build.
    *(["-DCMAKE_BUILD_RPATH=@loader_path"] if sys.platform == "darwin" else []),
)
# As in llama.cpp's Linux archives, each backend is a module, and libraries are sought only beside the programs.
_LINUX_LAYOUT_FLAGS = ("-DGGML_BACKEND_DL=ON", "-DCMAKE_INSTALL_RPATH=$ORIGIN", "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON")
# llama.cpp rejects GGML_NATIVE for an x86 module, so quick-build.cmake passes the compiler's own flag instead.
_X86_NATIVE_FLAGS = (
    *(f"-DGGML_{name}=OFF" for name in ("NATIVE", "SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")),
    "-DLOCALAI_NATIVE=ON",
)
_SOURCES = ("auto", "download", "build")
GPU_BACKENDS = ("CUDA", "HIP", "VULKAN")
_DEFINITION = re.compile(r"-D([^:=]+)(?::\w+)?=(.*)")
_BACKEND_FLAG = re.compile(rf"-DGGML_({'|'.join(GPU_BACKENDS)})[:=]")
_MODULE_FLAG = re.compile(r"-D(GGML_(CUDA|HIP|VULKAN)|CMAKE_(CUDA|HIP)_|CUDAToolkit_|Vulkan_|SPIRV-|(AMD)?GPU_TARGETS)")


def _parse_cmake_args() -> list[str]:
    try:
        words = iter(shlex.split(os.environ.get("CMAKE_ARGS", "")))
    except ValueError as error:
        raise ClusterError(f"CMAKE_ARGS cannot be read: {error}.") from None
    return [word + next(words, "") if word == "-D" else word for word in words]


def _get_source() -> str:
    if (source := os.environ.get("LOCALAI_RUNTIME_SOURCE", "").strip().lower() or "auto") not in _SOURCES:
        raise ClusterError(f"LOCALAI_RUNTIME_SOURCE is {source!r}. It must be auto, download or build.")
    return source


def allows_download() -> bool:
    """Return whether release archives are tried. By default they are, unless CMAKE_ARGS does more than pick a GPU."""
    source = _get_source()
    return source == "download" or (source == "auto" and all(map(_BACKEND_FLAG.match, _parse_cmake_args())))


def allows_build() -> bool:
    return _get_source() != "download"


def get_variable(name: str) -> str | None:
    """Return the value that CMAKE_ARGS assigns to the CMake variable `name`, if any."""
    return {match[1]: match[2] for match in map(_DEFINITION.fullmatch, _parse_cmake_args()) if match}.get(name)


def get_backend_override(backend: str) -> bool | None:
    """Return whether CMAKE_ARGS enables or disables `backend`, or None if it does neither."""
    setting = get_variable(f"GGML_{backend}")
    return None if setting is None else setting.upper() in ("1", "ON", "YES", "TRUE", "Y")


def get_program_flags() -> list[str]:
    """Return the programs' flags. They exclude GPU flags, so that all modules share one build of the programs."""
    user_flags = [flag for flag in _parse_cmake_args() if not _MODULE_FLAG.match(flag)]
    if sys.platform != "linux":
        return [*BASE_FLAGS, *user_flags]
    is_x86_native = platform.machine() == "x86_64" and get_backend_override("NATIVE") is not False
    return [*BASE_FLAGS, *_LINUX_LAYOUT_FLAGS, *user_flags, *(_X86_NATIVE_FLAGS if is_x86_native else ())]


def get_module_flags(backend: str, *module_flags: str) -> list[str]:
    """Return a module's flags. User flags override `module_flags`. llama.cpp rejects GGML_NATIVE for modules."""
    user_flags = [flag for flag in _parse_cmake_args() if not _BACKEND_FLAG.match(flag)]
    return [
        *BASE_FLAGS,
        *module_flags,
        *user_flags,
        f"-DGGML_{backend}=ON",
        "-DGGML_BACKEND_DL=ON",
        "-DGGML_NATIVE=OFF",
    ]
