"""The wheel is self-contained, and installing it builds nothing."""

import ast
import email
import json
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.paths import ROOT


def read_wheel(wheel_path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(wheel_path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def test_wheel_has_no_direct_reference_or_build_path(wheel_path):
    metadata = read_wheel(wheel_path)[f"{wheel_path.name.partition('-py3')[0]}.dist-info/METADATA"]
    requirements = [Requirement(line) for line in email.message_from_bytes(metadata).get_all("Requires-Dist")]
    assert requirements and not [requirement for requirement in requirements if requirement.url]
    assert ROOT.as_uri().encode() not in metadata
    assert wheel_path.name.endswith("-py3-none-any.whl")


def test_dependencies_resolve_to_wheels(wheel_path):
    options = ["--dry-run", "--ignore-installed", "--only-binary=:all:", "--quiet", "--report", "-"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "pip", "install", *options, wheel_path]))
    urls = {item["metadata"]["name"]: item["download_info"]["url"] for item in report["install"]}
    assert "aioquic" in urls and not [url for url in urls.values() if not url.endswith(".whl")]


def test_vendored_modules_import_no_unvendored_copy(wheel_path):
    """An import that the hook missed would work only where the original distribution is installed too."""
    files = {name: content for name, content in read_wheel(wheel_path).items() if name.endswith((".py", ".pyi"))}
    vendored_names = {Path(Path(name).parts[1]).stem for name in files if name.startswith("localai_vendor/")}
    assert {"libp2p", "multiaddr", "varint"} <= vendored_names and not any(name.startswith("libp2p/") for name in files)
    imported_names = set()
    for node in (node for content in files.values() for node in ast.walk(ast.parse(content))):
        if isinstance(node, ast.Import):
            imported_names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            imported_names.add(node.module.partition(".")[0])
    assert not imported_names & (vendored_names | {"coincurve", "fastecdsa", "lru", "miniupnpc"})


def test_wheel_has_vendored_licenses(wheel_path):
    paths = [Path(name) for name in read_wheel(wheel_path) if name.startswith("localai_vendor/licenses/")]
    lines = (ROOT / "wheel_build/vendored.txt").read_text().splitlines()
    pins = [line.split()[0].replace("-", "_").replace("==", "-") for line in lines if "--hash=" in line]
    assert {path.parent.name for path in paths} == set(pins)
    assert {path.name for path in paths if path.parent.name.startswith("libp2p-")} >= {"LICENSE-APACHE", "LICENSE-MIT"}
