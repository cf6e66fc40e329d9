"""llama.cpp's release archives of the pinned build, and the choice among them.

Their names, contents and build hosts are those of `.github/workflows/release.yml` in the pinned source.
"""

import platform
import sys
from collections.abc import Set
from dataclasses import dataclass

from worker.common.errors import ClusterError
from worker.protocol.messages import LLAMA_BUILD

type Version = tuple[int, ...]

_ARCHITECTURES = {"x86_64": "x64", "aarch64": "arm64", "arm64": "arm64"}
# The newest symbol versions that a program gets when it is built on each of these systems.
_UBUNTU_22_GLIBC, _UBUNTU_24_GLIBC = (2, 34), (2, 38)


@dataclass(frozen=True)
class Release:
    """One build of llama.cpp. A GPU's build has all the programs too, but only its module is used."""

    variant: str
    """The end of the archive's name, such as ubuntu-vulkan-x64."""
    min_glibc: Version = ()

    @property
    def name(self) -> str:
        return f"llama-{LLAMA_BUILD}-bin-{self.variant}"

    @property
    def archives(self) -> list[str]:
        return [f"{self.name}.tar.gz", *[f"cudart-{self.name}.tar.gz"] * ("-cuda-" in self.variant)]

    def check_libc(self) -> None:
        """Raise ClusterError if this system cannot run the build, so that it is not downloaded in vain."""
        if not self.min_glibc:
            return
        name, version = platform.libc_ver()
        if name != "glibc" or tuple(map(int, version.split(".")[:2])) < self.min_glibc:
            found = f"{name} {version}" if name else "another C library"
            raise ClusterError("it needs glibc {}.{}, and this system has {}".format(*self.min_glibc, found))


@dataclass(frozen=True)
class _CudaBuild:
    version: Version
    hosts: Set[str]
    min_architecture: int
    compiled_architectures: Set[int]
    """The GPU architectures that have machine code. For the others, the driver compiles PTX at first use."""

    def supports(self, architectures: Set[int], driver: Version) -> bool:
        """Machine code runs on any driver of the same major version, but no driver reads a later version's PTX."""
        min_driver = self.version[:1] if architectures <= self.compiled_architectures else self.version
        return min(architectures) >= self.min_architecture and driver >= min_driver


_CUDA_BUILDS = (
    _CudaBuild((13, 5), {"x64", "arm64"}, 75, {86, 89, 103, 120, 121}),
    _CudaBuild((12, 8), {"x64"}, 50, {86, 89, 120}),
)


def _get_architecture(system: str = "linux") -> str | None:
    return _ARCHITECTURES.get(platform.machine()) if sys.platform == system else None


def _create_ubuntu_release(prefix: str) -> Release | None:
    architecture = _get_architecture()
    min_glibc = _UBUNTU_22_GLIBC if architecture == "x64" else _UBUNTU_24_GLIBC
    return Release(f"{prefix}-{architecture}", min_glibc) if architecture else None


def find_program_release() -> Release | None:
    """Return the build that has this system's programs and CPU modules. Apple Silicon's includes Metal."""
    architecture = _get_architecture("darwin")
    return Release(f"macos-{architecture}") if architecture else _create_ubuntu_release("ubuntu")


def find_vulkan_release() -> Release | None:
    return _create_ubuntu_release("ubuntu-vulkan")


def find_rocm_release() -> Release | None:
    return Release("ubuntu-rocm-10.0-x64", _UBUNTU_24_GLIBC) if _get_architecture() == "x64" else None


def find_cuda_release(architectures: Set[int], driver: Version | None) -> Release | None:
    """Return the newest build that runs on GPUs of all `architectures`. `driver` is the driver's CUDA version."""
    host = _get_architecture()
    for build in _CUDA_BUILDS:
        if architectures and driver and host in build.hosts and build.supports(architectures, driver):
            return Release("ubuntu-cuda-{}.{}-{}".format(*build.version, host), _UBUNTU_24_GLIBC)
    return None
