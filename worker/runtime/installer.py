"""Installation of a release: its archives are downloaded, unpacked and tested, and then put in place by one rename."""

import fnmatch
import shutil
import tarfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path, PurePosixPath

import trio

from p2p.network_errors import describe_network_error
from worker.common.errors import ClusterError
from worker.runtime import download, self_test, system_libraries
from worker.runtime.release import Release
from worker.runtime.steps import BuildRunner

MAX_UNPACKED_BYTES = 8 << 30
_CUDA_LIBRARIES = "libcu*"


def install_programs(release: Release, directory: Path, programs: Sequence[str], runner: BuildRunner) -> None:
    """Install `programs` and their libraries in `directory`. Raise ClusterError, and leave nothing, on any failure."""

    async def check_files(staged: Path) -> None:
        system_libraries.ensure_libraries(staged, staged)
        await self_test.check_programs(staged)

    _install_release(release, directory, programs, "lib*", check_files, runner)


def install_module(release: Release, library: Path, program_dir: Path, runner: BuildRunner) -> None:
    """Install the GPU module `library`, with CUDA's libraries beside it, after testing it with `program_dir`."""

    async def check_files(staged: Path) -> None:
        system_libraries.ensure_libraries(staged, program_dir)
        await self_test.check_module(program_dir, {"GGML_BACKEND_PATH": str(staged / library.name)})

    _install_release(release, library.parent, [library.name], _CUDA_LIBRARIES, check_files, runner)


def _install_release(
    release: Release,
    directory: Path,
    required_files: Sequence[str],
    library_pattern: str,
    check_files: Callable[[Path], Awaitable[None]],
    runner: BuildRunner,
) -> None:
    work_dir = Path(f"{directory}.download")
    staged = work_dir / "files"
    try:
        release.check_libc()
        shutil.rmtree(work_dir, ignore_errors=True)  # a killed process leaves it
        staged.mkdir(parents=True)
        for name in release.archives:
            with runner.show_progress(f"Downloading {name}") as report:
                trio.run(download.download_archive, name, work_dir / name, report)
            unpack_archive(work_dir / name, staged, [*required_files, library_pattern, "LICENSE"])
            (work_dir / name).unlink()
        if missing := [name for name in required_files if not (staged / name).is_file()]:
            raise ClusterError(f"the archive lacks {missing[0]}")
        trio.run(check_files, staged)
        shutil.rmtree(directory, ignore_errors=True)
        staged.rename(directory)
    except (ClusterError, OSError) as error:
        cause = describe_network_error(error).rstrip(".")
        raise ClusterError(f"The prebuilt {release.name} cannot be used: {cause}.") from None
    finally:
        shutil.rmtree(work_dir, ignore_errors=True)


def unpack_archive(archive: Path, directory: Path, patterns: Sequence[str]) -> None:
    """Extract the files whose names match `patterns` into `directory`, without the archive's own directories.

    Raises ClusterError if any member, whether or not it matches, leads outside `directory` or is a special file.
    """
    total_bytes = 0

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        nonlocal total_bytes
        if (path := PurePosixPath(member.name)).is_absolute():  # the standard filter would make it relative
            raise tarfile.AbsolutePathError(member)
        if member.islnk():  # the workflow packs none, and its target would have another name here
            raise tarfile.SpecialFileError(member)
        tarfile.data_filter(member, destination)
        if (total_bytes := total_bytes + member.size) > MAX_UNPACKED_BYTES:
            raise ClusterError(f"{archive.name} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
        if member.isdir() or not any(fnmatch.fnmatchcase(path.name, pattern) for pattern in patterns):
            return None
        return tarfile.data_filter(member.replace(name=path.name), destination)

    try:
        with tarfile.open(archive, "r|gz") as tar:
            tar.extractall(directory, filter=filter_member)
    except tarfile.FilterError as error:
        raise ClusterError(f"{archive.name} has the unsafe member {error.tarinfo.name!r}") from None
    except tarfile.TarError as error:
        raise ClusterError(f"{archive.name} is damaged: {error}") from None
