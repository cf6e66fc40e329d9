"""The CUDA module, and selection of an nvcc that is compatible with the GPUs, the driver and the C++ compiler."""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from worker.common.errors import ClusterError
from worker.runtime import cuda_packages, options, toolchain
from worker.runtime.module import SourceModule
from worker.runtime.steps import BuildRunner, extract_first_error, run_command

_NVCC_GLOBS = ("usr/local/cuda*/bin/nvcc", "opt/cuda*/bin/nvcc")
_MISCOMPILING_VERSION = (13, 2)  # miscompiles llama.cpp, so that models with IQ3_S tensors generate garbage
_TEST_SOURCE = "#include <cmath>\n#include <functional>\n#include <cublas_v2.h>\n__global__ void kernel() {}\n"
START_FIX = "Check that nvidia-smi works for this account and that /dev/nvidia-uvm exists, then start again."


@dataclass(frozen=True)
class CudaCompiler:
    path: Path
    version: tuple[int, int]
    architectures: frozenset[int]


def get_packaged_compiler() -> CudaCompiler:
    """Return the compiler from NVIDIA's Python packages, which may not be downloaded yet."""
    return CudaCompiler(cuda_packages.get_nvcc_path(), cuda_packages.VERSION, cuda_packages.ARCHITECTURES)


def find_installed_compilers(root: Path = Path("/")) -> list[CudaCompiler]:
    """Return the installed compilers: first the one that CUDACXX names, then the others, newest first."""
    configured = _inspect_compilers(filter(None, [shutil.which(os.environ.get("CUDACXX", ""))]))
    on_path = (shutil.which("nvcc", path=directory) for directory in os.get_exec_path())
    others = _inspect_compilers(
        [*filter(None, on_path), *(path for pattern in _NVCC_GLOBS for path in root.glob(pattern))]
    )
    return [*configured, *sorted(others, key=lambda compiler: compiler.version, reverse=True)]


def _inspect_compilers(paths: Iterable[str | Path]) -> list[CudaCompiler]:
    compilers = []
    for path in dict.fromkeys(Path(path).resolve() for path in paths):
        if release := re.search(r"release (\d+)\.(\d+)", run_command([path, "--version"])[1]):
            architectures = frozenset(map(int, re.findall(r"sm_(\d+)", run_command([path, "--list-gpu-code"])[1])))
            compilers.append(CudaCompiler(path, (int(release[1]), int(release[2])), architectures))
    return compilers


def list_compilers() -> list[CudaCompiler]:
    """Return the compilers in order of preference. A compiler named in CMAKE_ARGS is the only candidate."""
    if configured := options.get_variable("CMAKE_CUDA_COMPILER"):
        return _inspect_compilers([shutil.which(configured) or configured])
    return [
        *(compiler for compiler in find_installed_compilers() if compiler.version != _MISCOMPILING_VERSION),
        get_packaged_compiler(),
    ]


def select_compilers(
    compilers: Sequence[CudaCompiler], architectures: set[int], driver: tuple[int, int] | None
) -> list[CudaCompiler]:
    """Return the first of `compilers` that supports `architectures`, then the packaged compiler if it does too.

    `driver` is the newest CUDA version that the driver supports. It runs machine code from any later minor version.
    """
    compatible = [
        c for c in compilers if architectures <= c.architectures and (driver is None or c.version[0] <= driver[0])
    ]
    return list(
        dict.fromkeys([*compatible[:1], *(compiler for compiler in compatible if compiler == get_packaged_compiler())])
    )


def explain_no_compiler(architectures: set[int], driver: tuple[int, int] | None) -> str:
    """Return a message that explains why no compiler is compatible, and how to fix that."""
    packaged = get_packaged_compiler()
    if options.get_variable("CMAKE_CUDA_COMPILER"):
        return "The compiler that CMAKE_ARGS names does not suit the cards or the driver. Leave that flag out."
    if min(architectures, default=min(packaged.architectures)) < min(packaged.architectures):
        fix = "Install CUDA Toolkit 12.9 from NVIDIA, with a driver from 525 to 580, then start again."
        return f"Cards older than the GTX 16 and RTX 20 series need CUDA 12, which pip cannot install. {fix}"
    if not architectures <= packaged.architectures:
        return "CUDA {}.{} does not know the card. Install a newer CUDA Toolkit, then start again.".format(
            *packaged.version
        )
    fix = f"Update the NVIDIA driver to version {cuda_packages.MIN_DRIVER_VERSION} or later, then start again."
    return f"The driver stops at CUDA {driver and driver[0]}, and no CUDA compiler here suits it and the card. {fix}"


def create_module(compiler: CudaCompiler, architectures: set[int]) -> SourceModule:
    """Describe a CUDA build with machine code only. PTX takes longer, and a driver older than nvcc rejects it."""
    flags = [f"-DCMAKE_CUDA_COMPILER={compiler.path}"]
    if supported := sorted(architectures & compiler.architectures):
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(f'{number}-real' for number in supported)}")
    if compiler == get_packaged_compiler():
        flags += [
            f"-DCMAKE_BUILD_RPATH={cuda_packages.get_library_dir()}",
            "-DCMAKE_MODULE_LINKER_FLAGS=-Wl,--no-as-needed",  # or the linker drops the empty libcuda stub
            "-DGGML_CUDA_NCCL=OFF",  # an NCCL on this machine belongs to another toolkit
        ]
    return SourceModule(
        "CUDA",
        flags=options.get_module_flags("CUDA", *flags),
        toolchain_id=repr(compiler.version),
        install_fix="Fix that, then start again.",
        start_fix=START_FIX,
        prepare=functools.partial(_prepare_toolchain, compiler),
    )


def _prepare_toolchain(compiler: CudaCompiler, runner: BuildRunner) -> list[str]:
    if compiler == get_packaged_compiler():
        cuda_packages.install_toolkit(runner)
    if (
        options.get_variable("CMAKE_CUDA_HOST_COMPILER")
        or options.get_variable("CMAKE_CUDA_FLAGS")
        or os.environ.get("CUDAHOSTCXX")
    ):
        return []
    return [f"-DCMAKE_CUDA_HOST_COMPILER={host}" for host in _find_host_compiler(compiler)]


def _find_host_compiler(compiler: CudaCompiler) -> list[str]:
    """Return a list with an older GCC if nvcc rejects the default C++ compiler as too new, or else an empty list."""
    with tempfile.TemporaryDirectory() as directory:
        source_path = Path(directory, "trial.cu")
        source_path.write_text(_TEST_SOURCE)
        command = [str(compiler.path), "-std=c++17", "-c", str(source_path), "-o", f"{source_path}.o"]
        succeeded, output = run_command(command)
        if succeeded:
            return []
        for host in toolchain.find_gcc_versions():
            if run_command([*command, "-ccbin", host])[0]:
                return [host]
    if newest := re.search(r"gcc versions later than (\d+)", output):
        raise ClusterError(f"{compiler.path} needs GCC {newest[1]} or older, such as the package g++-{newest[1]}.")
    raise ClusterError(f"{compiler.path} cannot compile here: {extract_first_error(output)}.")
