"""Divides the time of a deployment's decode step among its nodes and the network, from the nodes' load reports."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.planner.plan import Plan
from rpc.load_meter import LoadReport
from worker.protocol.layout import Layout

SAMPLE_INTERVAL_SECONDS = 1
_NETWORK_SAMPLE_COUNT = 3  # spans more than the 1.8 s by which one node's report can be older than another's


@dataclass(frozen=True)
class StepBreakdown:
    node_seconds: Mapping[str, float]
    """The compute time of each node, by ID. The head's includes its engine: the output layer, sampling and drafts."""
    network_seconds: float
    is_measured: bool
    """This applies to all the times, because a measurement cannot be compared with a prediction."""


def predict_breakdown(plan: Plan) -> StepBreakdown:
    layout = plan.layout
    node_seconds = {node_id: plan.compute_seconds.get(node_id, 0) for node_id in (layout.head, *layout.shards)}
    compute_seconds = (max if layout.shares else sum)(node_seconds.values())
    return StepBreakdown(node_seconds, max(0, plan.decode_seconds - compute_seconds), is_measured=False)


class StepBreakdownTracker:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._network_samples = deque[float](maxlen=_NETWORK_SAMPLE_COUNT)
        self.breakdown: StepBreakdown | None = None
        """None until the head and all shards have measured enough steps."""

    def record_reports(self, reports: Mapping[str, LoadReport]) -> None:
        """Update `breakdown` from each node's latest report. Call this every `SAMPLE_INTERVAL_SECONDS`."""
        layout = self._layout
        engine = reports[layout.head].engine if layout.head in reports else None
        shards = {id: shard for id in layout.rpc_nodes if id in reports and (shard := reports[id].shard)}
        if not engine or len(shards) < len(layout.rpc_nodes):
            return
        node_seconds = {layout.head: 0.0} | {node_id: shard.compute_seconds for node_id, shard in shards.items()}
        node_seconds[layout.head] += engine.compute_seconds
        shard_seconds = [shard.compute_seconds + shard.wait_seconds for shard in shards.values()]
        # The network's time is the part of the engine's wait that no shard accounts for. A shard that has just become
        # slow also increases that until its own report arrives, so an increase counts only once it has lasted.
        self._network_samples.append(max(0, engine.wait_seconds - (max if layout.shares else sum)(shard_seconds)))
        self.breakdown = StepBreakdown(node_seconds, min(self._network_samples), is_measured=True)
