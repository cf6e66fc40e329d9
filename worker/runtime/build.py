"""The installation of llama.cpp, in the order in which a node can use it: shard program, head program, GPU module.

Each stage is downloaded if possible. Otherwise it is built, once per pinned version, CPU and set of flags, and an
interrupted build resumes. All functions block.
"""

import contextlib
import functools
import hashlib
import os
import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from worker.common.errors import ClusterError
from worker.common.paths import get_cache_dir
from worker.runtime import gpu, options, release, source, toolchain
from worker.runtime.state import Runtime
from worker.runtime.steps import BuildRunner

PROGRAMS = ("ggml-rpc-server", "llama-server")
_SHARD_PROGRAMS = PROGRAMS[:1]
_CMAKE_INCLUDE = Path(__file__).with_name("quick-build.cmake")
_JOB_BYTES = 1 << 30


def _is_supplied() -> bool:
    return bool(os.environ.get("LOCALAI_RUNTIME_DIR"))


def get_runtime_dir() -> Path:
    """Return the directory that holds this machine's programs. Before they exist, it is that of a source build."""
    if _is_supplied():
        return Path(os.environ["LOCALAI_RUNTIME_DIR"]).absolute()
    source_dir = _get_source_build_dir()
    if (prebuilt := _find_program_release()) and not (options.allows_build() and is_built(source_dir)):
        release_dir = source_dir.with_name(prebuilt.name)
        if is_built(release_dir) or not options.allows_build():
            return release_dir
    return source_dir


def _find_program_release() -> release.Release | None:
    return release.find_program_release() if options.allows_download() else None


def needs_compiler() -> bool:
    """Return whether the programs are missing, and can only be built from source."""
    return not is_built(get_runtime_dir()) and not _find_program_release()


def _get_source_build_dir() -> Path:
    key = repr((source.SHA256, options.get_program_flags(), toolchain.get_cpu_signature(), _CMAKE_INCLUDE.read_text()))
    return get_cache_dir() / "runtime" / f"{source.VERSION}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def is_built(directory: Path, programs: Sequence[str] = PROGRAMS) -> bool:
    return all((directory / name).exists() for name in programs)


def get_current_runtime() -> Runtime:
    """Return the runtime's current state, including the error of each failed module build, without building."""
    failure_files = (get_cache_dir() / "runtime").glob("*.failed")
    return _inspect_runtime({failure_file.with_suffix(""): failure_file.read_text() for failure_file in failure_files})


def build_initial_runtime(*, head: bool) -> Runtime:
    """Install the programs that a shard needs, or with `head` those of a head. Failed modules become pending."""
    _install_shard_programs(BuildRunner())
    if head:
        _build_programs(PROGRAMS, BuildRunner())
    return _inspect_runtime({})


def build_remaining_runtime(runner: BuildRunner) -> Iterator[Runtime]:
    """Install the remaining stages, and yield the runtime after each. Only the programs' failures are raised."""
    if not is_built(get_runtime_dir()):
        _build_programs(PROGRAMS, runner)
        yield _inspect_runtime({})
    if _is_supplied():
        return
    candidates, failures = gpu.find_candidates(), dict[Path, str]()
    selection = gpu.select_module(candidates, get_runtime_dir(), failures)
    while module := selection.pending:
        failure_file = Path(f"{module.directory}.failed")
        try:
            failure_file.unlink(missing_ok=True)
            module.install(get_runtime_dir(), runner)
        except (ClusterError, OSError) as error:
            failures[module.directory] = f"{str(error).rstrip('.')}."
            with contextlib.suppress(OSError):
                failure_file.write_text(failures[module.directory])
        selection = gpu.select_module(candidates, get_runtime_dir(), failures)
        if selection.pending and module.directory in failures:  # otherwise the runtime's problems report it
            runner.report_message(f"{failures[module.directory]} Trying another {selection.pending.name} module.")
        yield _describe_runtime(selection)
    yield _describe_runtime(selection)


def ensure_runtime() -> Path:
    """Install every stage, and return the directory of the programs."""
    _install_shard_programs(BuildRunner())
    for _ in build_remaining_runtime(BuildRunner()):
        pass
    return get_runtime_dir()


def find_built_module() -> Path | None:
    """Return the library of the preferred module among those installed, even if this machine has no GPU for it."""
    modules = () if _is_supplied() else (module for tier in gpu.find_candidates().tiers for module in tier)
    return next((module.library for module in modules if module.is_installed()), None)


def _inspect_runtime(failures: Mapping[Path, str]) -> Runtime:
    if _is_supplied():
        return Runtime(
            get_runtime_dir(),
            can_head=is_built(get_runtime_dir()),
            problems=gpu.find_supplied_runtime_problems(get_runtime_dir()),
        )
    return _describe_runtime(gpu.select_module(gpu.find_candidates(), get_runtime_dir(), failures))


def _describe_runtime(selection: gpu.ModuleSelection) -> Runtime:
    env = selection.active.env if selection.active else {}
    return Runtime(
        get_runtime_dir(), env, is_built(get_runtime_dir()), selection.pending is not None, selection.problems
    )


def _install_shard_programs(runner: BuildRunner) -> None:
    """Download both programs if they are missing. If that fails, build the shard's."""
    if not _is_supplied() and not is_built(get_runtime_dir()) and options.allows_download():
        try:
            _download_programs(runner)
        except ClusterError as error:
            if not options.allows_build():
                raise ClusterError(f"{error} LOCALAI_RUNTIME_SOURCE=download forbids a build from source.") from None
            runner.report_message(f"{error} Building it from source instead.")
    _build_programs(_SHARD_PROGRAMS, runner)


def _download_programs(runner: BuildRunner) -> None:
    from worker.runtime import installer  # its imports would slow every start

    if not (prebuilt := release.find_program_release()):
        raise ClusterError(f"llama.cpp has no prebuilt archive for {platform.system()} on {platform.machine()}.")
    directory = _get_source_build_dir().with_name(prebuilt.name)
    install = functools.partial(installer.install_programs, prebuilt, directory, PROGRAMS, runner)
    runner.run_once(directory, lambda: is_built(directory), install)


def _build_programs(programs: Sequence[str], runner: BuildRunner) -> None:
    directory = get_runtime_dir()
    if is_built(directory, PROGRAMS if _is_supplied() else programs):
        return
    if _is_supplied():
        raise ClusterError(f"LOCALAI_RUNTIME_DIR is {directory}, which lacks one of {', '.join(PROGRAMS)}.")
    toolchain.require_compiler()

    def compile_programs() -> None:
        build_dir = Path(f"{directory}.build")
        title = f"Building llama.cpp's {'shard' if programs == _SHARD_PROGRAMS else 'head'} (once)"
        flags = [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_CMAKE_INCLUDE}", *options.get_program_flags()]
        _install_files(
            runner.compile_targets(
                title, source.unpack_source(build_dir, runner), build_dir, flags, programs, _JOB_BYTES
            ),
            directory,
        )
        if is_built(directory):
            shutil.rmtree(build_dir)

    runner.run_once(directory, lambda: is_built(directory, programs), compile_programs)


def _install_files(output_dir: Path, directory: Path) -> None:
    """Copy `output_dir` into `directory`, which may be in use: each file atomically, and libraries before programs."""
    directory.mkdir(exist_ok=True)
    for path in sorted(output_dir.iterdir(), key=lambda path: path.name in PROGRAMS):
        partial = directory / ".partial"
        partial.unlink(missing_ok=True)
        shutil.copy(path, partial, follow_symlinks=False)
        partial.replace(directory / path.name)
