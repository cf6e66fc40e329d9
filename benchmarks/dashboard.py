"""The effect of an open dashboard on the token rate, with 30 nodes. The browser shares the inference cores."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.interference import measure_interference
from tests.support.browser import open_page
from tests.support.harness import ClusterHarness, fetch_smollm, is_running, wait_until

_INTERVAL_COUNT = 60
_INTERVAL_SECONDS = 3  # the page's polling interval, so each interval has one update


def measure_dashboard() -> Iterator[str]:
    model, workers = fetch_smollm("360M"), [f"w{index}" for index in range(29)]
    with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness, open_page() as page:
        (harness.directory / "models").mkdir()
        (harness.directory / "models" / "m.yaml").write_text(f"parameters: {{model: {model}}}\nnodes: main")
        del harness.env["GOMP_SPINCOUNT"]
        server = harness.start_coordinator("m.yaml", "--context-size", 4096, "--no-speculation").wait_ready()
        for name in workers:
            harness.start_worker(name)
        server.wait_live(*workers, timeout=300)
        wait_until(lambda: len(server.get_cluster_status()["links"]) > 150, 300, 1)
        page.goto(server.url)
        page.get_by_text(workers[-1]).first.wait_for(state="attached")
        browser = [process for process in psutil.Process().children(recursive=True) if "chrom" in process.name()]

        def run_interval(is_open: bool) -> None:
            with contextlib.ExitStack() as stack:
                for process in [] if is_open else filter(is_running, browser):
                    process.suspend()
                    stack.callback(process.resume)
                time.sleep(_INTERVAL_SECONDS)

        effect = measure_interference(server, browser, run_interval, _INTERVAL_COUNT)
        yield f"Token rate with the dashboard open on 30 nodes: {effect}."
        times = [server.http.get("/api/cluster").elapsed.total_seconds() * 1000 for _ in range(50)]
        yield f"Its request for the cluster's state takes {median(times):.1f} ms."
