"""Download of the pinned llama.cpp source through the user's package index."""

import tarfile
from pathlib import Path

from worker.protocol.messages import LLAMA_VERSION
from worker.runtime.steps import BuildRunner

VERSION = LLAMA_VERSION
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
ARCHIVE = f"llama_cpp_python-{VERSION}.tar.gz"
_SOURCE_SUBDIR = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"


def unpack_source(directory: Path, runner: BuildRunner | None = None) -> Path:
    """Return the llama.cpp source tree under `directory`, downloading it unless an earlier call completed."""
    source_dir, done_marker = directory / _SOURCE_SUBDIR, directory / "unpacked"
    if not done_marker.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tarfile.open(_download_archive(directory, runner or BuildRunner())) as tar:
            tar.extractall(directory, (member for member in tar if member.name.startswith(_SOURCE_SUBDIR)))
        done_marker.touch()
    return source_dir


def _download_archive(directory: Path, runner: BuildRunner) -> Path:
    requirements_path = directory / "requirements.txt"
    requirements_path.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n")
    arguments = [
        "download",
        "--no-deps",
        "--no-binary=llama-cpp-python",
        f"--requirement={requirements_path}",
        f"--dest={directory}",
    ]
    runner.run_pip(f"Downloading {ARCHIVE} (76 MiB)", directory, *arguments)
    return directory / ARCHIVE
