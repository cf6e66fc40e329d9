"""GPU modules: ggml backends that are installed separately, as shared libraries that the programs load at startup."""

import abc
import hashlib
import platform
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from worker.common.paths import get_cache_dir
from worker.runtime import source, toolchain
from worker.runtime.release import Release
from worker.runtime.steps import BuildRunner, run_command

_JOB_BYTES = 2 << 30
_GPU_DEVICE_PATTERN = re.compile(r"^\s+(CUDA|ROCm|Vulkan|MTL|SYCL|MUSA|CANN|GPUOpenCL|OPENVINO)\d*: ", re.MULTILINE)


@dataclass(frozen=True)
class GpuModule(abc.ABC):
    """One way to get a GPU backend."""

    name: str
    """CUDA, HIP or Vulkan."""
    install_fix: str
    start_fix: str

    @property
    @abc.abstractmethod
    def directory(self) -> Path: ...

    @property
    def library(self) -> Path:
        return self.directory / f"libggml-{self.name.lower()}.so"

    @property
    def env(self) -> dict[str, str]:
        return {"GGML_BACKEND_PATH": str(self.library)}

    def is_installed(self) -> bool:
        return self.library.exists()

    def install(self, program_dir: Path, runner: BuildRunner) -> None:
        runner.run_once(self.directory, self.is_installed, lambda: self._create_library(program_dir, runner))

    @abc.abstractmethod
    def _create_library(self, program_dir: Path, runner: BuildRunner) -> None: ...


@dataclass(frozen=True)
class ReleaseModule(GpuModule):
    """A module from one of llama.cpp's release archives."""

    release: Release

    @property
    def directory(self) -> Path:
        return get_cache_dir() / "runtime" / self.release.name

    def _create_library(self, program_dir: Path, runner: BuildRunner) -> None:
        from worker.runtime import installer  # its imports would slow every start

        installer.install_module(self.release, self.library, program_dir, runner)


@dataclass(frozen=True)
class SourceModule(GpuModule):
    """A module that is built from source."""

    flags: Sequence[str]
    toolchain_id: str = ""
    """Build inputs other than `flags`, such as the compiler version. It is part of the directory's hash."""
    prepare: Callable[[BuildRunner], Sequence[str]] = lambda _: ()
    """Performs the slow toolchain setup, and returns additional CMake flags."""

    @property
    def directory(self) -> Path:
        key = hashlib.sha256(repr((source.SHA256, list(self.flags), self.toolchain_id, platform.machine())).encode())
        return get_cache_dir() / "runtime" / f"{source.VERSION}-{self.name.lower()}-{key.hexdigest()[:12]}"

    def _create_library(self, program_dir: Path, runner: BuildRunner) -> None:
        toolchain.require_compiler()
        build_dir, title = Path(f"{self.directory}.build"), f"Building llama.cpp's {self.name} module (once)"
        flags = [*self.prepare(runner), *self.flags]
        output_dir = runner.compile_targets(
            title, source.unpack_source(build_dir, runner), build_dir, flags, [f"ggml-{self.name.lower()}"], _JOB_BYTES
        )
        shutil.rmtree(self.directory, ignore_errors=True)
        output_dir.rename(self.directory)
        shutil.rmtree(build_dir)


def find_gpu_problem(runtime_dir: Path, env: dict[str, str]) -> str | None:
    """Start ggml-rpc-server with `env`, and return None if it lists a GPU, or else its error output.

    A module can abort the program that loads it, so the node's children get only a module that passes this test.
    """
    # An unknown device name makes the server list all devices.
    _, output = run_command([runtime_dir / "ggml-rpc-server", "-d", "?"], cwd=runtime_dir, **env)
    if _GPU_DEVICE_PATTERN.search(output):
        return None
    preamble = output.partition("error: unknown device")[0].splitlines()
    messages = [line.strip() for line in preamble if line.strip() and not line.startswith("load_backend: loaded")]
    return " ".join(messages[:2])[:400].rstrip(".") or "it finds no device"
