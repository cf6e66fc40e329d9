"""`python -m benchmarks.emulated`: compares localai-cluster with llama.cpp on emulated GPUs, and prints a table."""

import argparse
import dataclasses
import sys
from pathlib import Path

import filelock
import msgspec

from benchmarks.emulated import hardware, table
from benchmarks.emulated.hardware import EmulationConfig
from benchmarks.emulated.runner import ROW_NAMES, SIDE_NAMES, EmulatedRunner
from tests.support.network_lab import LINK_PROFILES

_MIN_TOKEN_SCALE = 0.1  # a smaller turn of the agent session has no room for the chat template
_MAX_HOST_COUNT = 14  # llama.cpp's limit of devices


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.emulated", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROW_NAMES, default=ROW_NAMES)
    parser.add_argument("--sides", nargs="+", choices=SIDE_NAMES, default=SIDE_NAMES)
    parser.add_argument("--link", choices=LINK_PROFILES)
    parser.add_argument("--hosts", dest="host_count", type=int, choices=range(2, _MAX_HOST_COUNT + 1), metavar="N")
    parser.add_argument("--unequal", action="store_true", help="give the hosts unequal speeds and shares")
    parser.add_argument("--model", choices=hardware.MODEL_SHAPES)
    parser.add_argument("--expert-scale", type=float, help="the factor by which an expert or a dense FFN is enlarged")
    parser.add_argument("--token-scale", type=float, help="shorten the prompts and responses, for a quick check")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.set_defaults(**dataclasses.asdict(EmulationConfig()))
    arguments = parser.parse_args()
    if not 0 < arguments.expert_scale <= 1000:
        parser.error(f"--expert-scale must be above 0 and at most 1000, not {arguments.expert_scale}")
    if not _MIN_TOKEN_SCALE <= arguments.token_scale <= 1:
        parser.error(f"--token-scale must be from {_MIN_TOKEN_SCALE} to 1, not {arguments.token_scale}")
    if set(arguments.rows) == {"prefix-cache"} and not {"ours", "ours-single"} & set(arguments.sides):
        parser.error(f"the prefix-cache row needs ours or ours-single in --sides, not {' '.join(arguments.sides)}")
    if arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"the directory of --output does not exist: {arguments.output.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    config = EmulationConfig(**{f.name: getattr(arguments, f.name) for f in dataclasses.fields(EmulationConfig)})
    directory = hardware.get_benchmark_directory()
    directory.mkdir(parents=True, exist_ok=True)
    runner = EmulatedRunner(config, arguments.rows, arguments.sides)
    try:
        with filelock.FileLock(directory / "run.lock", timeout=0):
            runner.run_sides()
    except filelock.Timeout:
        sys.exit(f"Another run of this benchmark is using {directory}.")
    finally:
        if runner.results:  # a failed row does not discard the earlier ones
            print(table.render_table(config.describe(), runner.side_names, runner.results))
            if arguments.output:
                arguments.output.write_bytes(msgspec.json.encode({"emulation": config, "results": runner.results}))


main()
