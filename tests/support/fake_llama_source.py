"""A small CMake project that replaces llama.cpp's source, so that a complete build takes a second."""

from pathlib import Path

from worker.runtime import build, gpu, source
from worker.runtime.module import SourceModule

_PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(small NONE)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
foreach(name %s ggml-cuda ggml-hip ggml-vulkan)
  add_custom_command(OUTPUT ${name}.done COMMAND sh %s ${name})
  add_custom_target(${name} DEPENDS ${name}.done)
endforeach()
"""
_STEP = """
here=$(dirname $0)
env > $here/$1.env
nice > $here/$1.nice
echo $1 >> $here/steps
while [ -e $here/$1.held ]; do sleep 0.05; done
if [ -e $here/$1.broken ]; then echo "$1.c:1: error: it is broken"; exit 1; fi
case $1 in
  ggml-rpc-server) cp -P $here/real/ggml-rpc-server $here/real/lib* bin/ ;;
  ggml-*) cp $here/$1.real bin/lib$1.so || echo "not a library" > bin/lib$1.so ;;
  *) cp $here/real/$1 bin/ ;;
esac
touch $1.done
"""


class FakeLlamaSource:
    """A fake source tree. It outputs copies of the real programs, and GPU modules that by default do not load."""

    def __init__(self, directory: Path, runtime_dir: Path) -> None:
        self.directory = directory
        directory.mkdir()
        (directory / "real").symlink_to(runtime_dir)
        (directory / "step.sh").write_text(_STEP)
        (directory / "steps").touch()

    def install_project(self) -> None:
        """Write the project to each directory in which a build with this process's environment unpacks llama.cpp."""
        modules = [
            module for tier in gpu.find_candidates().tiers for module in tier if isinstance(module, SourceModule)
        ]
        for directory in (build.get_runtime_dir(), *(module.directory for module in modules)):
            build_dir = Path(f"{directory}.build")
            build_dir.mkdir(parents=True, exist_ok=True)
            (build_dir / "unpacked").touch()
            source_dir = source.unpack_source(build_dir)
            source_dir.mkdir(parents=True, exist_ok=True)
            (source_dir / "CMakeLists.txt").write_text(
                _PROJECT % (" ".join(build.PROGRAMS), self.directory / "step.sh")
            )

    def get_control_file(self, target: str, kind: str) -> Path:
        """Return the path of the file of this `kind` for build target `target`.

        Create `held` to block the step, `broken` to fail it, or `real` to supply its output. The step writes its
        environment to `env` and its priority to `nice`.
        """
        return self.directory / f"{target}.{kind}"

    def count_attempts(self, target: str) -> int:
        return (self.directory / "steps").read_text().split().count(target)
