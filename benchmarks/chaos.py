"""`python -m benchmarks.chaos [FAULT_COUNT [SEED]]`: injects faults of every kind under concurrent clients."""

import sys
import tempfile
from pathlib import Path

from tests.support.chaos import HOST_COUNT, run_chaos
from tests.support.harness import ClusterHarness, fetch_smollm
from tests.support.network_lab import LINK_PROFILES, NetworkLab


def main(fault_count: int = 200, seed: int = 1) -> None:
    model, log_directory = fetch_smollm("135M"), Path(tempfile.mkdtemp(prefix="localai-chaos-"))
    with NetworkLab(HOST_COUNT, LINK_PROFILES["lan"]) as lab, ClusterHarness(log_directory, lab) as harness:
        result = run_chaos(harness, model, fault_count, seed)
    print(f"{result.format_summary()}\nThe logs are in {log_directory}.")
    sys.exit(bool(result.violations))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
