"""The shared libraries that llama.cpp's Linux archives expect from the system."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from worker.common.errors import ClusterError
from worker.runtime import toolchain
from worker.runtime.steps import run_command

_OPENMP_LIBRARY = "libgomp.so.1"
_APT_TIMEOUT_SECONDS = 10
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install -y libgomp1 libssl3 libstdc++6",
    "dnf": "sudo dnf install -y libgomp openssl-libs libstdc++",
    "pacman": "sudo pacman -S --needed gcc-libs openssl",
    "zypper": "sudo zypper install -y libgomp1 libopenssl3 libstdc++6",
}


def ensure_libraries(directory: Path, program_dir: Path) -> None:
    """Raise ClusterError if a library in `directory` needs one that neither the system nor `program_dir` has.

    A minimal Debian or Ubuntu lacks OpenMP's, so that one is taken from the system's own package, without root.
    """
    if sys.platform != "linux":
        return
    if _OPENMP_LIBRARY in (missing := _find_missing(directory, program_dir)):
        _extract_openmp_library(directory)
        missing = _find_missing(directory, program_dir)
    if missing:
        is_general = directory == program_dir and all(".so" in name for name in missing)
        advice = f". Install it: {toolchain.get_install_command(_INSTALL_COMMANDS)}" if is_general else ""
        raise ClusterError(f"this system lacks {' and '.join(missing)}{advice}")


def _find_missing(directory: Path, program_dir: Path) -> list[str]:
    """Return the missing libraries and symbol versions. llama.cpp would skip a module that lacks one in silence."""
    libraries = [path for path in directory.glob("lib*") if not path.is_symlink()]
    _, output = run_command(["ldd", *libraries], LD_LIBRARY_PATH=f"{directory}:{program_dir}", LC_ALL="C")
    matches = re.findall(r"(\S+) => not found|version `(\S+)' not found", output)
    return sorted({library or version for library, version in matches})


def _extract_openmp_library(directory: Path) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as name:
        options = ["-oAcquire::Retries=0", f"-oAcquire::http::Timeout={_APT_TIMEOUT_SECONDS}"]
        run_command(["apt-get", *options, "download", "libgomp1"], cwd=Path(name))
        for package in Path(name).glob("*.deb"):
            run_command(["dpkg-deb", "--extract", package, name])
        for library in Path(name).rglob(_OPENMP_LIBRARY):
            shutil.copy(library, directory)
