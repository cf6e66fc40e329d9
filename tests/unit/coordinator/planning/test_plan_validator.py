"""Plan validation with llama.cpp's real dry run and fake device support results."""

from dataclasses import replace

import pytest

from coordinator.models.catalog.model_factory import load_model
from coordinator.models.config.schema import ModelConfig
from coordinator.planner.plan import NoFitError
from coordinator.planning.dry_run_estimator import DryRunEstimator
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_models
from tests.support.simulated_clusters import GIB, MIB, make_cluster, make_node
from worker.common.errors import ClusterError
from worker.protocol.layout import CPU, ContextConfig, EngineOptions, Layout, Stage
from worker.protocol.queries import SupportResult
from worker.runtime import build

NODES = make_cluster(
    make_node("home", 0.2, ram_speed=0.01), make_node("gpu", 0.01, (4, 900)), make_node("slow", 4, ram_speed=0.1)
)


def load_with_settings(path, **settings):
    return replace(load_model(path, None), config=ModelConfig(name="m", model=str(path), **settings))


async def make_plan(path, is_unsupported=lambda operation: False, nodes=NODES, scratch=0, **settings):
    async def query_support(_, query):
        missing = [next(filter(is_unsupported, graph), None) for graph in query.graphs]
        return [SupportResult(op.label, op.is_pinned) if op else SupportResult(scratch_bytes=scratch) for op in missing]

    planner = LlamaPlanner(
        load_with_settings(path, **settings), CoordinatorSettings(), build.ensure_runtime(), query_support
    )
    await planner.profile_model()
    return await planner.create_plan(nodes)


def get_stage_nodes(plan):
    return {stage.node for stage in plan.layout.stages}


def is_flash_attention(operation):
    return operation.label.startswith("FLASH_ATTN_EXT")


@pytest.mark.parametrize(
    ("is_unsupported", "attention"),
    [
        (lambda _: False, "rows"),
        (lambda op: is_flash_attention(op) and op.sources[5], "flash"),
        (is_flash_attention, "plain"),
    ],
)
async def test_select_best_supported_attention(tiny_model, is_unsupported, attention):
    plan = await make_plan(tiny_model, is_unsupported)
    assert (get_stage_nodes(plan), plan.context_config.attention, plan.notes) == ({"gpu"}, attention, ())


async def test_unsupported_operation_excludes_device(tiny_model):
    plan = await make_plan(tiny_model, lambda operation: operation.label.startswith("MUL_MAT"))
    assert get_stage_nodes(plan) == {"slow"}
    assert plan.notes[0].startswith("CUDA0 on gpu is left out, because it cannot run MUL_MAT on f32, 128x128")


async def test_unsupported_cache_type_is_reported(tiny_model):
    nodes = make_cluster(make_node("home", 0.1), make_node("gpu", 0.01, (4, 900)))
    with pytest.raises(
        NoFitError, match="CUDA0 on gpu is left out, because it cannot run FLASH_ATTN_EXT on f32 and q8"
    ):
        await make_plan(
            tiny_model,
            is_flash_attention,
            nodes,
            cache_type_k="q8_0",
            cache_type_v="q8_0",
            context_size=8192,
            parallel=4,
        )


async def test_head_gpu_tolerates_minor_missing_operation(tiny_model):
    def is_unsupported(operation):
        return operation.label.startswith("ROPE")

    assert get_stage_nodes(await make_plan(tiny_model, is_unsupported)) == {"slow"}
    plan = await make_plan(
        tiny_model,
        is_unsupported,
        make_cluster(make_node("home", 0.2, ram_speed=0.01), make_node("gpu", 1, (4, 900), ram_speed=0.01)),
    )
    assert (plan.layout.head, [stage.device for stage in plan.layout.stages]) == ("gpu", ["CUDA0"])


async def test_tensor_size_limit_shrinks_cache(tiny_model):
    plan = await make_plan(tiny_model, lambda op: any(source and max(source.sizes) > 16384 for source in op.sources))
    assert (get_stage_nodes(plan), plan.context_config.context_size, plan.context_config.slot_count) == (
        {"gpu"},
        8192,
        2,
    )


async def test_unresponsive_device_is_excluded(tiny_model):
    def is_unsupported(_):
        raise ClusterError("its driver crashed")

    plan = await make_plan(tiny_model, is_unsupported)
    assert get_stage_nodes(plan) == {"slow"} and "its driver crashed" in plan.notes[0]


async def test_device_scratch_is_reserved(tiny_model):
    baseline, padded = [await make_plan(tiny_model, scratch=size) for size in (0, 2 * GIB)]
    assert padded.memory["gpu"]["CUDA0"] == baseline.memory["gpu"]["CUDA0"] + 2 * GIB
    assert get_stage_nodes(await make_plan(tiny_model, scratch=4 * GIB)) == {"slow"}


async def create_estimator(path):
    estimator = DryRunEstimator(build.ensure_runtime(), load_with_settings(path), EngineOptions())
    await estimator.measure_samples("flash")
    return estimator


@pytest.mark.parametrize("shape", ["dense", "experts", "sliding", "hybrid"])
async def test_interpolated_cache_matches_dry_run(tmp_path, shape):
    estimator = await create_estimator(tiny_models.write_model(tmp_path / "m.gguf", shape))
    assert (estimator.graph_profile.sliding_window > 0, estimator.graph_profile.is_recurrent) == (
        shape == "sliding",
        shape == "hybrid",
    )
    config = ContextConfig(8192, 13)
    (exact,) = await estimator.get_exact_profiles([config])
    caches = [layer.cache_bytes for layer in exact.graph_profile.layers]
    assert estimator.get_requirements(config).cache_bytes == pytest.approx(caches, abs=300_000)
    assert len(set(caches)) == (2 if shape in ("sliding", "hybrid") else 1)
    if shape == "experts":
        assert (
            estimator.get_requirements(config).expert_bytes[0]
            == 2 * estimator.get_requirements(config).expert_read_bytes[0]
            == 4 * 4 * 3 * 128 * 256
        )


async def test_loop_repeats_count_in_last_layer(tmp_path):
    once, twice = [
        await create_estimator(
            tiny_models.write_model(tmp_path / f"{n}.gguf", architecture="nanbeige", extra_keys={"num_loops": n})
        )
        for n in (1, 2)
    ]
    assert (
        once.graph_profile.trailing_layers,
        twice.graph_profile.trailing_layers,
        len(twice.graph_profile.layers),
    ) == (0, 6, 6)
    one, two = once.get_requirements(ContextConfig(4096)), twice.get_requirements(ContextConfig(4096))
    assert (two.weight_bytes, two.sum_read_bytes(0, 6)) == (one.weight_bytes, 2 * one.sum_read_bytes(0, 6))
    assert two.cache_bytes == (*one.cache_bytes[:5], 7 * one.cache_bytes[5])


async def test_head_gpu_reserves_expert_copy_buffer(tmp_path):
    estimator = await create_estimator(tiny_models.write_model(tmp_path / "m.gguf", "experts", layers=2, hidden=8192))
    layout = Layout("h", (Stage("h", "CUDA0", 0, 2, 2),), "CUDA0")
    as_head = await estimator.measure_layout(layout, ContextConfig(4096))
    as_shard = await estimator.measure_layout(Layout("other", layout.stages), ContextConfig(4096))
    assert as_head["h", "CUDA0"] - as_shard["h", "CUDA0"] >= 16 * MIB
    assert as_head["h", CPU] > 96 * MIB < as_shard["h", CPU]
