"""A Hatch build hook that copies the distributions of `vendored.txt` into the wheel, as the package `localai_vendor`.

py-libp2p requires coincurve, fastecdsa and miniupnpc, which need a compiler and which no node uses. The copy imports
none of them. Its own package name keeps it apart from a py-libp2p that is installed in the same environment.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "localai_vendor"
_MODULES = ("baseconv", "cid", "libp2p", "multiaddr", "multibase", "multicodec", "multihash", "varint")
_HOOK_DIRECTORY = Path(__file__).parent

# SECIO and its key exchange import fastecdsa, and UPnP imports miniupnpc.
_REMOVED_PATHS = ("crypto/ecc.py", "crypto/key_exchange.py", "security/secio", "discovery/upnp")
_REMOVED_LINES = (
    ("__init__.py", r"import .*\.secio\."),
    ("__init__.py", r" +TProtocol\(secio\.ID\)"),
    ("security/__init__.py", r"from \. import secio"),
    ("security/__init__.py", r' +"secio",'),
    ("host/basic_host.py", r"from .* import UpnpManager"),
)

_MODULE_PATTERN = f"(?:{'|'.join(_MODULES)})"
_IMPORT_REWRITES = (
    (rf"from ({_MODULE_PATTERN}(?:\.[\w.]+)? import )", rf"from {PACKAGE}.\2"),
    (rf"import ({_MODULE_PATTERN}(?:\.[\w.]+)? as \w+)", rf"import {PACKAGE}.\2"),
    # `import a.b` binds the name `a`.
    (rf"import ({_MODULE_PATTERN})(\.[\w.]+)", rf"import {PACKAGE}.\2\3; from {PACKAGE} import \2"),
    (rf"import ({_MODULE_PATTERN})\b", rf"from {PACKAGE} import \2"),
)
_MODIFICATION_NOTICE = "# Modified by wheel_build/hook.py of localai-cluster."  # Apache-2.0 requires one


class VendoringError(Exception):
    """A vendored distribution could not be downloaded or patched."""


def build_pip_env(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env`, with uv's default index as pip's unless `PIP_INDEX_URL` is set. pip reads none of uv's settings."""
    uv_index = env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL")
    defaults = {"PIP_INDEX_URL": re.sub(r"^[\w.-]+=", "", uv_index)} if uv_index else {}  # uv accepts NAME=URL
    return defaults | dict(env)


def download_wheels(requirements_path: Path, output_directory: Path) -> list[Path]:
    """Return a wheel for each requirement. pip checks a source distribution's hash before it runs its code."""
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--require-hashes"]
    command += ["--requirement", str(requirements_path), "--wheel-dir", str(output_directory)]
    if status := subprocess.run(command, env=build_pip_env(os.environ), stdin=subprocess.DEVNULL).returncode:
        raise VendoringError(
            f"pip exited with status {status} while downloading the distributions of {requirements_path.name}. "
            "If this machine uses a private package index, set PIP_INDEX_URL to it."
        )
    return sorted(output_directory.glob("*.whl"))


def extract_wheel(wheel_path: Path, package_directory: Path) -> None:
    """Extract the modules of `_MODULES`, and the licences. METADATA is kept since varint has no licence file."""
    with zipfile.ZipFile(wheel_path) as wheel:
        for name in wheel.namelist():
            top_level, _, relative_path = name.partition("/")
            if top_level.removesuffix(".py") in _MODULES:
                wheel.extract(name, package_directory)
            elif top_level.endswith(".dist-info") and re.search(r"(METADATA|LICENSE|AUTHORS)[^/]*$", relative_path):
                target = package_directory / "licenses" / top_level.removesuffix(".dist-info") / Path(name).name
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(wheel.read(name))


def replace_line(path: Path, pattern: str, replacement: str = "") -> None:
    """Replace the one line of `path` that starts with `pattern`. The other lines keep their numbers."""
    line = f"{replacement}  {_MODIFICATION_NOTICE}"
    source, match_count = re.subn(rf"(?m)^{pattern}.*$", line, path.read_text("utf-8"))
    if match_count != 1:
        raise VendoringError(f"{match_count} lines of {path} match {pattern!r}; expected 1")
    path.write_text(source, "utf-8")


def patch_libp2p(directory: Path) -> None:
    """Remove the features that import an extension module, and the lookups of the version."""
    for path in (directory / name for name in _REMOVED_PATHS):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for name, pattern in _REMOVED_LINES:
        replace_line(directory / name, pattern)
    # These two read the metadata of an installed libp2p.
    replace_line(directory / "__init__.py", r"__version__ = ")
    replace_line(directory / "utils/version.py", r"( +)return .*\{version\(", r'\1return "py-libp2p"')
    shutil.copyfile(_HOOK_DIRECTORY / "secp256k1.py", directory / "crypto" / "secp256k1.py")


def relocate_source(source: str, module_name: str) -> str:
    """Return `source` with its imports of `_MODULES` moved into `PACKAGE`."""
    for pattern, replacement in _IMPORT_REWRITES:
        source = re.sub(rf"(?m)^( *){pattern}", rf"\1{replacement}", source)
    # py-libp2p silences its loggers, and LIBP2P_DEBUG enables them, by their original names.
    return source.replace("getLogger(__name__)", f"getLogger({module_name!r})")


def create_package(wheel_paths: list[Path], package_directory: Path) -> None:
    for wheel_path in wheel_paths:
        extract_wheel(wheel_path, package_directory)
    patch_libp2p(package_directory / "libp2p")
    for path in [*package_directory.rglob("*.py"), *package_directory.rglob("*.pyi")]:
        module_name = ".".join(path.relative_to(package_directory).with_suffix("").parts).removesuffix(".__init__")
        source = path.read_text("utf-8")
        if (relocated := relocate_source(source, module_name)) != source:
            path.write_text(f"{relocated}\n{_MODIFICATION_NOTICE}\n", "utf-8")
    (package_directory / "__init__.py").write_text('"""py-libp2p and its multiformats libraries. See licenses/."""\n')
    (package_directory / "py.typed").touch()


class VendoringHook(BuildHookInterface[Any]):
    """Adds `PACKAGE` to a standard or an editable wheel. It writes nothing to the source tree."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        directory = Path(self._temporary_directory.name)
        create_package(download_wheels(_HOOK_DIRECTORY / "vendored.txt", directory / "wheels"), directory / PACKAGE)
        build_data["force_include"][str(directory / PACKAGE)] = PACKAGE

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary_directory.cleanup()
