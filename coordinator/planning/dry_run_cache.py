"""An on-disk cache of dry run results. Without it, a load after a restart waits for three or more child processes."""

import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import trio
from blake3 import blake3

from coordinator.models.file_signature import read_cached, read_signature

_SOURCE_GLOBS = (
    "coordinator/planning/dry_run.py",
    "rpc/**/*.py",
    "worker/engines/llama/**/*.py",
    "worker/protocol/*.py",
)


async def run_cached[T](
    runtime: Path, paths: Sequence[Path], inputs: object, result_type: Any, run: Callable[[], Awaitable[T]]
) -> T:
    """Return the result of `run`, or a stored one for the same `inputs`, model `paths`, libraries and source code."""

    def get_result() -> T:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "LLAMA_")))
        key = f"dry run {_hash_source()} {variables} {msgspec.msgpack.encode(inputs).hex()}"
        signature = read_signature([*paths, *sorted(runtime.glob("lib*"))])
        return read_cached(key, signature, result_type, lambda: trio.from_thread.run(run))

    return await trio.to_thread.run_sync(get_result)


@functools.cache
def _hash_source() -> str:
    root = Path(__file__).parents[2]
    paths = [path for pattern in _SOURCE_GLOBS for path in sorted(root.glob(pattern))]
    return blake3(b"".join(path.read_bytes() for path in paths)).hexdigest()
