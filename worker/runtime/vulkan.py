"""The Vulkan module, for AMD and Intel GPUs, and for NVIDIA GPUs when CUDA is unavailable."""

import ctypes
import os
import shutil
from pathlib import Path

from worker.common.errors import ClusterError
from worker.runtime import options, release, toolchain
from worker.runtime.module import GpuModule, ReleaseModule, SourceModule
from worker.runtime.steps import BuildRunner, run_command

_CMAKE_INCLUDE = Path(__file__).with_name("vulkan.cmake")
_DECLARATIONS = Path(__file__).with_name("vulkan-layer-settings.h")
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install -y glslc libvulkan-dev spirv-headers mesa-vulkan-drivers",
    "dnf": "sudo dnf install -y glslc vulkan-headers vulkan-loader-devel spirv-headers-devel mesa-vulkan-drivers",
    "pacman": "sudo pacman -S shaderc vulkan-headers vulkan-icd-loader spirv-headers vulkan-radeon vulkan-intel",
    "zypper": "sudo zypper install -y shaderc vulkan-devel spirv-headers libvulkan_radeon libvulkan_intel",
}
_DRIVER_COMMANDS = {
    "apt-get": "sudo apt-get install -y libvulkan1 mesa-vulkan-drivers",
    "dnf": "sudo dnf install -y vulkan-loader mesa-vulkan-drivers",
    "pacman": "sudo pacman -S vulkan-icd-loader vulkan-radeon vulkan-intel",
    "zypper": "sudo zypper install -y libvulkan1 libvulkan_radeon libvulkan_intel",
}
_HEADER_TEST_SOURCE = """
#if !__has_include(<vulkan/vulkan.hpp>) || !(__has_include(<spirv/unified1/spirv.hpp>) || __has_include(<spirv.hpp>))
#error
#endif
"""


def get_install_advice() -> str:
    """Return what to install for the preferred kind of module."""
    if not (options.allows_download() and release.find_vulkan_release()):
        return _get_tools_advice()
    return f"Install Vulkan's drivers, then start again: {toolchain.get_install_command(_DRIVER_COMMANDS)}"


def _get_tools_advice() -> str:
    return f"Install Vulkan's tools and drivers, then start again: {toolchain.get_install_command(_INSTALL_COMMANDS)}"


def _find_shader_compiler() -> str | None:
    return shutil.which(Path(os.environ.get("VULKAN_SDK", "/usr"), "bin", "glslc")) or shutil.which("glslc")


def has_tools() -> bool:
    """Return whether glslc and the headers are installed. The Vulkan SDK includes headers, which CMake finds."""
    if _find_shader_compiler() is None:
        return False
    return (
        bool(os.environ.get("VULKAN_SDK"))
        or run_command([*toolchain.get_cxx_command(), "-E", "-xc++", "-"], _HEADER_TEST_SOURCE)[0]
    )


def has_loader() -> bool:
    try:
        ctypes.CDLL("libvulkan.so.1")  # this loads no driver
    except OSError:
        return False
    return True


def list_modules(*, is_requested: bool = False) -> list[GpuModule]:
    """Return the modules whose prerequisites are installed, or with `is_requested` all, in order of preference."""
    modules: list[GpuModule] = []
    start_fix = f"This account must be in the groups render and video. {get_install_advice()}"
    if options.allows_download() and (prebuilt := release.find_vulkan_release()) and (is_requested or has_loader()):
        modules.append(ReleaseModule("Vulkan", install_fix="", start_fix=start_fix, release=prebuilt))
    if options.allows_build() and (is_requested or modules or has_tools()):
        modules.append(_create_source_module(start_fix))
    return modules


def _require_tools(_runner: BuildRunner) -> list[str]:
    if not has_tools():
        raise ClusterError("It cannot be built without glslc and Vulkan's headers.")
    return [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_CMAKE_INCLUDE}"]


def _create_source_module(start_fix: str) -> SourceModule:
    """Describe the Vulkan build. A newer glslc supports more matrix instructions, so it triggers a rebuild."""
    version = run_command([_find_shader_compiler() or "glslc", "--version"])[1]
    return SourceModule(
        "Vulkan",
        flags=options.get_module_flags("VULKAN"),
        toolchain_id=version + _CMAKE_INCLUDE.read_text() + _DECLARATIONS.read_text(),
        install_fix=_get_tools_advice(),
        start_fix=start_fix,
        prepare=_require_tools,
    )
