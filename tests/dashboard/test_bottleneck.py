"""`status`, `bench` and the dashboard name the node that has become slow, and `status` shows a prefill's progress."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dashboard.conftest import check_responsive_layout
from tests.support import tiny_models
from tests.support.client_helpers import run_cli
from tests.support.graph_delay import GraphDelays
from tests.support.harness import wait_until
from tests.support.oracle import register_model

pytestmark = pytest.mark.full

NODES = ("main", "a", "b")
DELAY_MS = 100
"""Several times what a step of the tiny model takes on a loaded machine."""


def test_slow_node_is_named(harness, page, expect):
    delays = GraphDelays(harness.directory)
    register_model(harness, "m", tiny_models.write_model(harness.directory / "m.gguf"), tensor_split="1,1,1")
    options = ("--threads", 1)  # on a loaded machine, threads that wait for each other would add a delay of their own
    server = harness.start_coordinator(*options, "--context-size", 2048, "--no-speculation", **delays.get_env("main"))
    for name in NODES[1:]:
        harness.start_worker(name, *options, **delays.get_env(name))
    server.wait_live(*NODES)
    server.http.post("/api/models/load", json={"model": "m"}).raise_for_status()
    (deployment,) = server.get_cluster_status()["deployments"]
    assert deployment["engines"] == 1

    def run_command(*arguments):
        result = run_cli("coordinator", *arguments, "--data-dir", harness.directory / "main")
        assert result.returncode == 0, result.stderr
        return result.stdout

    page.goto(server.url)
    card = page.locator(".deployment")
    expect(card).to_contain_text(re.compile(r"Predicted \(~\): a decode step takes ~"))
    expect(card.locator(".node-load")).to_contain_text([re.compile(r"% busy · ~")] * len(NODES))
    status = run_command("status")
    assert len(re.findall(r"^m .* ~\S+ *$", status, re.MULTILINE)) == len(NODES) + 2  # the network and the model

    for index, node in enumerate(part["node"] for part in deployment["parts"]):
        graph_count = 2 if node == deployment["head"] else 1  # the head has a graph before and after the shards
        delays.set_delays(**{node: DELAY_MS // graph_count})
        report = json.loads(run_command("bench", "m", "--concurrency", 1, "--seconds", 1, "--json"))
        (decode,) = report["decode"]
        assert report["token_time"]["bottleneck"] == node, json.dumps(report)
        # Busy time is elapsed time, so on a loaded machine the other nodes' fractions have no upper bound.
        assert decode["busy_fractions"][node] > 0.5 * decode["tokens_per_second"] * DELAY_MS / 1000, json.dumps(report)
        status = run_command("status")
        assert re.search(rf"^m +ready +0 +[\d.]+ +~[\d.]+ +{node} *$", status, re.MULTILINE), status
        assert len(re.findall(r"^m .* ready +\d+% +[\d.]+ *$", status, re.MULTILINE)) == len(NODES)
        expect(card).to_contain_text(re.compile(rf"Measured: .* The bottleneck is {node}\."))
        expect(card.locator(".node-load").nth(index)).to_contain_text(re.compile(r"[1-9]\d*% busy · \d"))
    check_responsive_layout(page, "bottleneck")

    delays.set_delays(**{deployment["head"]: 1500})
    with ThreadPoolExecutor(1) as pool:
        body = {"model": "m", "prompt": "word " * 350, "max_tokens": 1}
        response = pool.submit(server.http.post, "/v1/completions", json=body)
        try:
            pattern = re.compile(r"^m +\S+ +[1-9]\d*% +[\d,]+ of [\d,]+ +\d+ +~\d", re.MULTILINE)
            wait_until(lambda: pattern.search(run_command("status")), 30)
        finally:
            delays.set_delays()
        response.result().raise_for_status()
