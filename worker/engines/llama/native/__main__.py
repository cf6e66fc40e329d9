"""Runs one query. Usage: python -m worker.engines.llama.native RUNTIME_DIRECTORY QUERY_FILE RESULT_FILE"""

import os
import sys
from pathlib import Path

import msgspec

from worker.engines.llama.native import devices, dry_run, projector
from worker.engines.llama.native.bindings import NativeLibrary
from worker.protocol.queries import DryRunQuery, NativeQuery, PartitionQuery, ProjectorQuery, SupportQuery


def _run_query(runtime_directory: Path, query: NativeQuery) -> object:
    if isinstance(query, DryRunQuery):
        return dry_run.run_dry_run(NativeLibrary(runtime_directory, "llama"), query)
    if isinstance(query, PartitionQuery):
        return dry_run.query_partitions(NativeLibrary(runtime_directory, "llama"), query)
    if isinstance(query, ProjectorQuery):
        return projector.measure_projector(NativeLibrary(runtime_directory, "mtmd"), query)
    ggml = NativeLibrary(runtime_directory, "ggml")
    return devices.query_support(ggml, query) if isinstance(query, SupportQuery) else devices.list_devices(ggml)


def main() -> None:
    runtime_directory, query_path, result_path = map(Path, sys.argv[1:])
    try:
        result = _run_query(runtime_directory, msgspec.msgpack.decode(query_path.read_bytes(), type=NativeQuery))
    except OSError as error:
        sys.exit(f"error: {error}")
    result_path.write_bytes(msgspec.msgpack.encode(result))
    os._exit(0)  # some GPU drivers crash or hang when they are unloaded


if __name__ == "__main__":
    main()
