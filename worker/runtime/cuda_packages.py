"""NVIDIA's Python packages of the CUDA toolkit, installed into the cache through the user's package index.

They exist from CUDA 13 on. NVIDIA's nvcc package for CUDA 12 contains only the assembler.
"""

import shutil
from pathlib import Path

from worker.common.errors import ClusterError
from worker.common.paths import get_cache_dir
from worker.runtime import toolchain
from worker.runtime.steps import BuildRunner, extract_first_error, run_command

VERSION = (13, 5)  # the pinned llama.cpp builds its own releases with this version
ARCHITECTURES = frozenset({75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121})  # nvcc --list-gpu-code
MIN_DRIVER_VERSION = 580
REQUIREMENTS_PATH = Path(__file__).with_name("cuda-packages.txt")


def _get_toolkit_dir() -> Path:
    return get_cache_dir() / "runtime" / "cuda-toolkit-{}.{}".format(*VERSION)


def get_nvcc_path() -> Path:
    return _get_toolkit_dir() / "bin" / "nvcc"


def get_library_dir() -> Path:
    return _get_toolkit_dir() / "lib"


def install_toolkit(runner: BuildRunner) -> None:
    runner.run_once(_get_toolkit_dir(), get_nvcc_path().exists, lambda: _download_toolkit(runner))


def _download_toolkit(runner: BuildRunner) -> None:
    download_dir = Path(f"{_get_toolkit_dir()}.download")
    shutil.rmtree(download_dir, ignore_errors=True)
    download_dir.mkdir()
    pip_flags = ["--no-deps", "--only-binary=:all:", "--require-hashes", f"--requirement={REQUIREMENTS_PATH}"]
    title = "Downloading NVIDIA's CUDA compiler and cuBLAS (600 MiB)"
    runner.run_pip(title, download_dir, "install", "--no-user", *pip_flags, f"--target={download_dir / 'packages'}")
    toolkit = download_dir / "packages" / "nvidia" / f"cu{VERSION[0]}"
    _add_linker_files(toolkit / "lib")
    shutil.rmtree(_get_toolkit_dir(), ignore_errors=True)
    toolkit.rename(_get_toolkit_dir())
    shutil.rmtree(download_dir)


def _add_linker_files(library_dir: Path) -> None:
    """Add the unversioned library symlinks and the libcuda stub, which the packages lack.

    An empty stub is enough, because a module's symbols are resolved only when it is loaded.
    """
    for library in list(library_dir.glob(f"*.so.{VERSION[0]}")):
        library.with_suffix("").symlink_to(library.name)
    (library_dir / "stubs").mkdir()
    succeeded, output = run_command(
        [
            *toolchain.get_cxx_command(),
            "-shared",
            "-Wl,-soname,libcuda.so.1",
            "-xc",
            "-",
            f"-o{library_dir}/stubs/libcuda.so",
        ]
    )
    if not succeeded:
        raise ClusterError(f"The C++ compiler cannot link a library: {extract_first_error(output)}.")
