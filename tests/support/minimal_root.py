"""A minimal Debian root file system with no compiler, make or GMP headers, in which commands run as an ordinary user.

It needs root and debootstrap. The root is cached and mounted read-only, with a Python installation bound into it. Each
command has its own mount and PID namespaces, and shares this machine's network.

    root = MinimalRoot(tmp_path)
    root.run(root.python, "-m", "venv", "venv")    # creates HOME/venv, which is root.home_directory / "venv" outside
"""

import ast
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock

from worker.common.paths import get_cache_dir

HOME = Path("/home/user")
USER_ID = 1000
_BASE_PACKAGES = ("ca-certificates",)
_PYTHON_LIBRARY_PACKAGES = ("libffi8", "libsqlite3-0")  # a Python that is built from source links the system's
_NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_PIP_SETTINGS = ("index-url", "trusted-host", "proxy", "default-timeout")


def ensure_root(extra_packages: Sequence[str] = ()) -> Path:
    """Return the directory of a root with this machine's Debian release, and create it unless it is cached."""
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        raise RuntimeError("A minimal root needs root, and: sudo apt-get install -y debootstrap")
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    packages = sorted({*_BASE_PACKAGES, *_PYTHON_LIBRARY_PACKAGES, *extra_packages})
    cache_directory = get_cache_dir().absolute() / "tests" / "_".join(("minimal-root", suite, *packages))
    cache_directory.mkdir(parents=True, exist_ok=True)
    directory = cache_directory / "root"
    with filelock.FileLock(cache_directory / "lock"):
        if not (cache_directory / "complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            # debootstrap mounts /proc and /sys. In a private namespace, they cannot outlive an interrupted run.
            unshare = ["unshare", "--mount", "--pid", "--kill-child"]
            options = ["--variant=minbase", f"--include={','.join(packages)}"]
            subprocess.run([*unshare, "debootstrap", *options, suite, directory], check=True)
            useradd = ["useradd", "--create-home", "--uid", str(USER_ID), HOME.name]
            subprocess.run(["chroot", directory, *useradd], check=True)
            (directory / "root").chmod(0o755)  # pyenv installs Python under /root
            (cache_directory / "complete").touch()
    return directory.resolve()


def _read_network_env() -> dict[str, str]:
    """Return the variables with which pip reaches this machine's package index. Local wheel directories are omitted."""
    env = {name: value for name, value in os.environ.items() if name.lower() in _PROXY_VARIABLES}
    env |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), _NETWORK_FILES[-1])
    lines = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True).splitlines()
    for line in sorted(lines, key=lambda line: line.startswith(":env:")):  # the environment overrides the files
        key, _, value = line.partition("=")
        if (setting := key.rpartition(".")[2]) in _PIP_SETTINGS:
            env[f"PIP_{setting.upper().replace('-', '_')}"] = ast.literal_eval(value)
    return env


class MinimalRoot:
    """Runs commands in the root. Only `HOME` and /tmp are writable, and both are stored in `state_directory`."""

    def __init__(
        self, state_directory: Path, python_prefix: Path = Path(sys.base_prefix), extra_packages: Sequence[str] = ()
    ) -> None:
        python_prefix = python_prefix.resolve()
        if python_prefix == Path("/usr"):
            raise RuntimeError("python_prefix is /usr, which holds the compiler too. Use a Python from pyenv or uv.")
        self.directory = ensure_root(extra_packages)
        self.python = python_prefix / "bin" / "python3"
        self.home_directory = state_directory / "home"
        """The path of `HOME` outside the root."""
        self.read_only_paths = [python_prefix, *map(Path, _NETWORK_FILES), Path("/sys")]
        """The paths of this machine that a command can read, each at the same path."""
        self.env = _read_network_env() | {"HOME": str(HOME), "LANG": "C.UTF-8", "PATH": "/usr/bin:/bin"}
        self._writable_directories = {HOME: self.home_directory, Path("/tmp"): state_directory / "tmp"}
        for directory in self._writable_directories.values():
            directory.mkdir(parents=True)
            os.chown(directory, USER_ID, USER_ID)

    def copy_to_home(self, path: Path) -> Path:
        """Copy the file `path` into `HOME`, and return its path inside the root."""
        os.chown(shutil.copy(path, self.home_directory), USER_ID, USER_ID)
        return HOME / path.name

    def build_command(self, *argv: object, env: Mapping[str, str] | None = None) -> list[str]:
        """Return the command line that runs `argv` in `HOME`. Killing that process kills all its descendants."""
        root = self.directory
        for path in self.read_only_paths:  # the mount points must exist before the root becomes read-only
            (mount_point := Path(f"{root}{path}")).parent.mkdir(parents=True, exist_ok=True)
            mount_point.mkdir(exist_ok=True) if path.is_dir() else mount_point.touch()
        mounts = [
            ("--bind", "--read-only", root, root),
            ("--types", "proc", "proc", root / "proc"),
            ("--types", "tmpfs", "tmpfs", root / "dev/shm"),
            *(("--bind", "--read-only", path, f"{root}{path}") for path in self.read_only_paths),
            *(("--bind", source, f"{root}{target}") for target, source in self._writable_directories.items()),
        ]
        # The shell stays as PID 1, since changing the user ID would clear the signal that `--kill-child` relies on.
        script = " && ".join([*(shlex.join(["mount", *map(str, mount)]) for mount in mounts), '"$@"']) + "; exit $?"
        variables = [f"{name}={value}" for name, value in (self.env | dict(env or {})).items()]
        return [
            *("unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script, "sh"),
            *("chroot", f"--userspec={USER_ID}:{USER_ID}", str(root)),
            *("env", "--ignore-environment", f"--chdir={HOME}", *variables, *map(str, argv)),
        ]

    def run(self, *argv: object, env: Mapping[str, str] | None = None) -> str:
        """Run `argv` and return its standard output. Raise RuntimeError, with its output, if it fails."""
        command = self.build_command(*argv, env=env)
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{argv} exited with status {result.returncode}:\n{result.stdout}{result.stderr}")
        return result.stdout
