"""Runs one query against llama.cpp's libraries in a child process."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec
import trio

from worker.common.errors import ClusterError
from worker.processes import children
from worker.protocol.queries import NativeQuery

QUERY_TIMEOUT_SECONDS = 120  # a GPU's driver may compile kernels when it is first opened
# The child imports this copy of the package, and nothing from the daemon's working directory.
_PACKAGE_ROOT = str(Path(__file__).parents[4])
_BOOTSTRAP_CODE = f"import sys; sys.path[0] = {_PACKAGE_ROOT!r}; from {__package__}.__main__ import main; main()"


async def run_query[T](runtime: Path, env: Mapping[str, str], query: NativeQuery, result_type: type[T]) -> T:
    """Return the result of `query`. If the child fails, raise a ClusterError that quotes llama.cpp's output."""
    with tempfile.TemporaryDirectory(prefix="localai-") as directory, trio.move_on_after(QUERY_TIMEOUT_SECONDS):
        query_path, result_path = Path(directory, "query"), Path(directory, "result")
        query_path.write_bytes(msgspec.msgpack.encode(query))
        command = [sys.executable, "-c", _BOOTSTRAP_CODE, str(runtime), str(query_path), str(result_path)]
        async with children.spawn_child(command, env) as child:
            if await child.wait():
                raise ClusterError(child.get_error_summary())
        return msgspec.msgpack.decode(result_path.read_bytes(), type=result_type)
    raise ClusterError(f"llama.cpp gave no answer within {QUERY_TIMEOUT_SECONDS} s")
