"""Corrects the cost model for one model, so that it reproduces what a deployment has measured.

Devices are benchmarked on plain matrix products, which says little about a model's own graphs, its context or the
processes around it. A calibration scales each node's speed instead of replacing a time, so it applies to other layouts.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from coordinator.planner import cost_model
from coordinator.planner.inputs import ClusterResources, DeviceResources, ModelRequirements
from worker.protocol.layout import PHYSICAL_BATCH_SIZE, Layout

_MIN_FACTOR, _MAX_FACTOR = 1 / 16, 256.0
_BISECTION_STEPS = 16


@dataclass(frozen=True)
class Measurements:
    """The times that a deployment has measured since its last calibration. Any of them may be missing."""

    step_seconds: float | None = None
    """The time of a decode step of a request that ran alone."""
    shard_seconds: Mapping[str, float] = field(default_factory=dict)
    """Each shard's time for a step of one token, in a layer split."""
    prefills: Sequence[tuple[int, float]] = ()
    """The token count and the time of each prefill that ran alone."""
    batch_exponent: float | None = None


@dataclass(frozen=True)
class Calibration:
    """The factors by which a model's measured times exceed the predicted ones."""

    decode_factors: Mapping[str, float] = field(default_factory=dict)
    """The factor of each measured node. Other nodes get the median, so that none looks fast for being unmeasured."""
    prefill_factor: float = 1
    batch_exponent: float | None = None

    def get_decode_factor(self, node_id: str) -> float:
        return self.decode_factors.get(node_id) or statistics.median(self.decode_factors.values() or [1])

    def scale_speeds(self, resources: ClusterResources) -> ClusterResources:
        def scale_device(node_id: str, device: DeviceResources) -> DeviceResources:
            return replace(
                device,
                bytes_per_second=device.bytes_per_second / self.get_decode_factor(node_id),
                multiplies_per_second=device.prefill_speed / self.prefill_factor,
            )

        if self == Calibration():
            return resources
        return replace(resources.map_devices(scale_device), batch_exponent=self.batch_exponent)

    def with_decode_factors(self, factors: Mapping[str, float]) -> Calibration:
        return replace(self, decode_factors={**self.decode_factors, **factors})


def _solve_factor(predict_seconds: Callable[[float], float], measured_seconds: float) -> float:
    """Return the factor for which the increasing function `predict_seconds` is closest to `measured_seconds`."""
    low, high = _MIN_FACTOR, _MAX_FACTOR
    for _ in range(_BISECTION_STEPS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if predict_seconds(middle) < measured_seconds else (low, middle)
    return math.sqrt(low * high)


def fit_calibration(
    previous: Calibration,
    requirements: ModelRequirements,
    resources: ClusterResources,
    layout: Layout,
    measurements: Measurements,
) -> Calibration:
    """Return `previous` with the factors for which `layout` has `measurements`. `resources` must not be scaled."""
    nodes = [layout.head, *layout.shards]
    resources = replace(resources, nodes={node_id: resources.nodes[node_id] for node_id in nodes})

    def fit_shard(node_id: str, seconds: float) -> float:
        def predict_seconds(factor: float) -> float:
            scaled = Calibration({node_id: factor}).scale_speeds(resources)
            return cost_model.predict_layer_seconds(requirements, scaled, layout)[node_id]

        return _solve_factor(predict_seconds, seconds)

    fitted = previous.with_decode_factors({id: fit_shard(id, time) for id, time in measurements.shard_seconds.items()})
    if measurements.step_seconds:
        # The rest of a step's time is the head's if the engine computes layers itself. Otherwise all nodes share it.
        is_head_unmeasured = layout.get_layers(layout.head) and layout.head not in layout.rpc_nodes
        base = fitted.with_decode_factors({node_id: fitted.get_decode_factor(node_id) for node_id in nodes})
        adjusted = [layout.head] if is_head_unmeasured and measurements.shard_seconds else nodes

        def scale_factors(scale: float) -> Calibration:
            return base.with_decode_factors({node_id: scale * base.decode_factors[node_id] for node_id in adjusted})

        def predict_step(scale: float) -> float:
            return cost_model.predict_decode_seconds(requirements, scale_factors(scale).scale_speeds(resources), layout)

        fitted = scale_factors(_solve_factor(predict_step, measurements.step_seconds))

    def predict_prefills(factor: float) -> float:
        scaled = Calibration(prefill_factor=factor).scale_speeds(resources)
        return sum(
            count
            * cost_model.predict_prefill_seconds(requirements, scaled, layout, max(1, count / PHYSICAL_BATCH_SIZE))
            for count, _ in measurements.prefills
        )

    if measurements.prefills:
        total_seconds = sum(seconds for _, seconds in measurements.prefills)
        fitted = replace(fitted, prefill_factor=_solve_factor(predict_prefills, total_seconds))
    if measurements.batch_exponent is not None:
        fitted = replace(fitted, batch_exponent=measurements.batch_exponent)
    return fitted
