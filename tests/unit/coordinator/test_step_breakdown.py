"""The division of a decode step among nodes and the network."""

from types import SimpleNamespace

from coordinator.deployments.step_breakdown import StepBreakdown, StepBreakdownTracker
from rpc.load_meter import DecodeTime, LoadReport

LAYER_SPLIT = SimpleNamespace(head="head", rpc_nodes=("a", "b"), shares=())
TENSOR_SPLIT = SimpleNamespace(head="head", rpc_nodes=("head", "a"), shares=(1, 1))


def build_reports(engine_wait_seconds, lock_wait_seconds=0, **shard_seconds):
    """Return the nodes' reports for an engine that computes for 2 seconds in each step."""
    shards = {node: DecodeTime(seconds, lock_wait_seconds) for node, seconds in shard_seconds.items()}
    head = LoadReport(engine=DecodeTime(2, engine_wait_seconds), shard=shards.get("head"))
    return {node: LoadReport(shard=shard) for node, shard in shards.items()} | {"head": head}


def compute_breakdown(layout, *samples):
    tracker = StepBreakdownTracker(layout)
    for reports in samples:
        tracker.record_reports(reports)
    return tracker.breakdown


def test_no_breakdown_until_all_nodes_report():
    assert compute_breakdown(LAYER_SPLIT, build_reports(10, a=3)) is None


def test_network_gets_the_unexplained_wait():
    expected = StepBreakdown({"head": 2, "a": 3, "b": 4}, 13, is_measured=True)
    assert compute_breakdown(LAYER_SPLIT, build_reports(20, a=3, b=4)) == expected


def test_wait_for_other_engines_is_not_network_time():
    assert compute_breakdown(LAYER_SPLIT, build_reports(20, 6, a=3, b=4)).network_seconds == 1


def test_ranks_compute_in_parallel():
    expected = StepBreakdown({"head": 5, "a": 4}, 6, is_measured=True)
    assert compute_breakdown(TENSOR_SPLIT, build_reports(10, head=3, a=4)) == expected


def test_late_shard_report_is_not_network_time():
    before, after = build_reports(8, a=3, b=4), build_reports(50, a=3, b=4)
    assert compute_breakdown(LAYER_SPLIT, before, after, after).network_seconds == 1
    assert compute_breakdown(LAYER_SPLIT, before, after, after, after).network_seconds == 43
