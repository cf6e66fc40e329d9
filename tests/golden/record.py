"""`python -m tests.golden.record CHECKOUT`: records the golden data from the source tree of a release.

Make that tree with `mkdir /tmp/release && git archive COMMIT | tar -x -C /tmp/release`. It runs in this virtual
environment. The data in `data/` is from commit c4c1448. Never record from the working tree to make a test pass.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.golden.checkout import DATA_DIRECTORY, Checkout
from tests.golden.cluster import GoldenCluster
from tests.golden.command_line import observe_command_line


def record_cluster(checkout):
    with GoldenCluster(checkout) as cluster:
        cluster.start_coordinator()
        cluster.start_worker()
        observed = cluster.observe_serving()
        payloads = {name: cluster.dial_node(name) for name in ("main", "attic")}
        payloads["refusal"] = cluster.dial_node("main", secret="a wrong secret")
        cluster.observe_shutdown()
    files = observed["files"]
    (checkout.directory / "main" / "token").write_text(files["main/token"])  # the shutdown has changed it
    stored = {"files": files, "weights": observed.pop("weights"), "printed_token": cluster.run_command("token")}
    return {
        "stored": stored,
        "handshake": {name: [payload.hex() for payload in sent] for name, sent in payloads.items()},
        "api": {"responses": cluster.responses, "metrics": observed["metrics"], "operations": observed["operations"]},
    }


def record_golden_data(source):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        recordings = {"command_line": observe_command_line(Checkout(source, Path(first).resolve()))}
        recordings |= record_cluster(Checkout(source, Path(second).resolve()))
    for name, recording in recordings.items():
        (DATA_DIRECTORY / f"{name}.json").write_text(json.dumps(recording, indent=1) + "\n")


if __name__ == "__main__":
    record_golden_data(Path(sys.argv[1]).resolve())
