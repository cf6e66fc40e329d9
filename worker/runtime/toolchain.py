"""Detection of this machine's build tools, and the commands that install missing ones."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from worker.common.errors import ClusterError
from worker.runtime.steps import run_command

_COMPILER_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install -y build-essential",
    "dnf": "sudo dnf install -y gcc-c++",
    "pacman": "sudo pacman -S --needed base-devel",
    "zypper": "sudo zypper install -y gcc-c++",
    "apk": "sudo apk add build-base linux-headers",
    "xcode-select": "xcode-select --install",
}


def get_install_command(commands: dict[str, str]) -> str:
    return next((command for manager, command in commands.items() if shutil.which(manager)), commands["apt-get"])


def get_cxx_command() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def require_compiler() -> str:
    compiler = shutil.which(get_cxx_command()[0])
    if compiler is None:
        command = get_install_command(_COMPILER_INSTALL_COMMANDS)
        raise ClusterError(f"No C++ compiler was found to build llama.cpp. Install one: {command}")
    return compiler


def find_gcc_versions() -> list[str]:
    """Return the paths of the versioned g++ compilers on the PATH, newest first."""
    paths = [path for directory in os.get_exec_path() for path in Path(directory).glob("g++-[0-9][0-9]")]
    return [str(path) for path in sorted(paths, key=lambda path: path.name, reverse=True)]


def get_cpu_signature() -> str:
    """Return a string that differs between any two CPUs that cannot run each other's native build."""
    if sys.platform != "linux":
        return run_command(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"])[1]
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line.split() for line in lines if line.startswith(("flags", "Features", "isa"))), [])
    # Only instruction set flags count, because the others change with kernel and microcode updates.
    simd_prefixes = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "asimd", "sve", "sme", "i8mm", "bf16", "rv")
    return " ".join([platform.machine(), *sorted(flag for flag in flags if flag.startswith(simd_prefixes))])
