"""The choice of an engine count, and the calibration that corrects predictions with measurements."""

import dataclasses
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.deployments.timings import TimingWindows
from coordinator.planner import cost_model, engines
from coordinator.planner.calibration import Calibration, Measurements, fit_calibration
from coordinator.planner.plan import MAX_SLOWDOWN, PlanConstraints, compute_overcommit, find_candidate
from coordinator.planner.split_selection import select_split
from rpc.shard.step_times import StepTimes, StepTotals
from tests.support.simulated_clusters import GPT_OSS_120B, LLAMA_70B, make_cluster, make_node


def find_plan(model, cluster, **constraints):
    def get_requirements(config):
        cache_bytes = tuple(size * config.per_engine.kv_cache_tokens // 4096 for size in model.cache_bytes)
        requirements = dataclasses.replace(model, cache_bytes=cache_bytes)
        return (
            requirements if config.engine_count == 1 else engines.scale_requirements(requirements, config.engine_count)
        )

    return find_candidate(
        get_requirements,
        cluster,
        PlanConstraints(
            32768, is_generative=True, runs_short_requests_in_idle_slots=True, split_mode="layer", **constraints
        ),
    )


def make_gpu_cluster(*sizes, speeds=(200,) * 4, ram=8):
    return make_cluster(*(make_node(f"n{n}", ram, (size, speeds[n]), ram_speed=1) for n, size in enumerate(sizes)))


def make_one_machine():
    cluster = make_cluster(*(make_node(name, 256, ram_speed=200) for name in "abcd"), round_trip=0.02)
    return cluster.map_devices(lambda _, device: dataclasses.replace(device, pool="a/CPU"))


EQUAL_SHARES = {"shares": (1, 1, 1, 1)}


def test_experts_get_an_engine_for_each_stage():
    plan = find_plan(GPT_OSS_120B, make_gpu_cluster(32, 32, 32, 32, speeds=(400, 200, 200, 200)), **EQUAL_SHARES)
    assert (plan.context_config.engine_count, plan.layout.has_head_shard) == (4, True)
    assert (plan.context_config.slot_count, plan.context_config.request_limit) == (4, 16)


def test_parallel_caps_engines_and_requests():
    config = find_plan(GPT_OSS_120B, make_gpu_cluster(32, 32, 32, 32), slot_count=2, **EQUAL_SHARES).context_config
    assert (config.engine_count, config.request_limit) == (2, 2)


@pytest.mark.parametrize(
    ("model", "cluster", "constraints"),
    [
        pytest.param(GPT_OSS_120B, make_gpu_cluster(128), {}, id="one-node"),
        pytest.param(GPT_OSS_120B, make_one_machine(), EQUAL_SHARES, id="one-machine"),
        pytest.param(
            LLAMA_70B, make_gpu_cluster(*[32] * 4, speeds=(2000, 2000, 2000, 50)), EQUAL_SHARES, id="one-slow-stage"
        ),
        pytest.param(
            LLAMA_70B,
            dataclasses.replace(make_gpu_cluster(*[32] * 4), batch_exponent=0),
            EQUAL_SHARES,
            id="free-batches",
        ),
        pytest.param(GPT_OSS_120B, make_gpu_cluster(12, 32, 32, 32, ram=32), EQUAL_SHARES, id="head-experts-in-ram"),
    ],
)
def test_one_engine_where_more_would_not_pay(model, cluster, constraints):
    plan = find_plan(model, cluster, **constraints)
    assert (plan.context_config.engine_count, plan.layout.has_head_shard) == (1, False)


@pytest.mark.parametrize("seed", range(12))
def test_engines_fit_and_do_not_slow_a_lone_request(seed, monkeypatch):
    generator = random.Random(seed)
    sizes, speeds = ([generator.uniform(*bounds) for _ in range(4)] for bounds in ((16, 28), (150, 300)))
    cluster = make_gpu_cluster(*sizes, speeds=speeds)
    plan = find_plan(GPT_OSS_120B, cluster)
    monkeypatch.setattr(engines, "MAX_ENGINES", 1)
    single = find_plan(GPT_OSS_120B, cluster)
    assert not compute_overcommit(plan.estimated_memory, cluster)
    assert plan.context_config.engine_count <= len({stage.node for stage in plan.layout.stages})
    assert plan.context_config.context_size == single.context_config.context_size
    assert plan.decode_seconds <= single.decode_seconds * MAX_SLOWDOWN


@given(st.lists(st.floats(0.5, 8), min_size=4, max_size=4), st.floats(0.5, 8))
def test_calibration_recovers_each_node(factors, prefill_factor):
    cluster = make_gpu_cluster(32, 32, 32, 32)
    layout = select_split(GPT_OSS_120B, cluster, "layer", (1, 1, 1, 1)).layout
    actual = Calibration(dict(zip(cluster.nodes, factors, strict=True)), prefill_factor)
    inputs = GPT_OSS_120B, actual.scale_speeds(cluster), layout
    measurements = Measurements(
        cost_model.predict_decode_seconds(*inputs),
        {node: seconds for node, seconds in cost_model.predict_layer_seconds(*inputs).items() if node != layout.head},
        [(5120, 5120 * cost_model.predict_prefill_seconds(*inputs, 10))],
    )
    fitted = fit_calibration(Calibration(), GPT_OSS_120B, cluster, layout, measurements)
    assert fitted.decode_factors == pytest.approx(actual.decode_factors, rel=0.02)
    assert fitted.prefill_factor == pytest.approx(prefill_factor, rel=0.02)


def test_slow_measurement_moves_a_model_from_one_machine_to_a_split():
    cluster = make_cluster(*(make_node(name, 64, ram_speed=40) for name in "abcd"), round_trip=0.008)
    first = select_split(LLAMA_70B, cluster, "auto")
    measurements = Measurements(step_seconds=2 * first.decode_seconds)
    calibration = fit_calibration(Calibration(), LLAMA_70B, cluster, first.layout, measurements)
    second = select_split(LLAMA_70B, calibration.scale_speeds(cluster), "auto")
    assert (first.layout.shards, second.layout.split_mode) == ([], "tensor")


def test_timing_windows_ignore_brief_traffic():
    windows = TimingWindows()
    windows.record_decode(100, 4)
    windows.record_prefill(100, 60)
    times = StepTimes(StepTotals(100, 100, 1), StepTotals(100, 400, 2))
    assert windows.take_measurements({"a": times}) is None
    windows.record_decode(100, 6)
    assert windows.take_measurements({"a": times}) == Measurements(0.05, {"a": 0.01}, [], 0.5)
    windows.record_decode(100, 10)
    later = StepTimes(StepTotals(200, 200, 4), StepTotals(100, 400, 2))
    assert windows.take_measurements({"a": later}) == Measurements(0.1, {"a": 0.03}, [], 0)
