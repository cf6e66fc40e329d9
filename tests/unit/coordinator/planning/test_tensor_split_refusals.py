"""A tensor split that llama.cpp cannot run is rejected with the correct reason, before any load."""

import pytest

from coordinator.models.catalog.model_factory import load_model
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_models
from tests.support.simulated_clusters import make_cluster, make_node, reject_flash_attention
from worker.common.errors import ClusterError
from worker.runtime import build

SLOW_NODES = make_cluster(*(make_node(name, 19, ram_speed=0.001) for name in "ab"))
INDIVISIBLE_MODELS = {
    "too few KV heads to divide blk.0.attn_": {"shape": "sliding", "kv_head_count": 1},
    "a row of blk.0.ffn_down_exps.weight is too short": {"shape": "experts", "width": 512, "q4_k": True},
}


async def make_plan(model_path, nodes, query_support=None, **settings):
    planner = LlamaPlanner(
        load_model(model_path, None), CoordinatorSettings(**settings), build.ensure_runtime(), query_support
    )
    await planner.profile_model()
    return await planner.create_plan(nodes)


@pytest.mark.parametrize("reason", INDIVISIBLE_MODELS)
@pytest.mark.parametrize("shares", [(), (1, 1)])
async def test_indivisible_tensor_is_named(tmp_path, reason, shares):
    model_path = tiny_models.write_model(tmp_path / "model.gguf", layers=2, **INDIVISIBLE_MODELS[reason])
    with pytest.raises(ClusterError, match=f"can have no tensor split, because .*{reason}"):
        await make_plan(model_path, SLOW_NODES, split_mode="tensor", tensor_split=shares)


async def test_rank_limit_is_named(tmp_path):
    model_path = tiny_models.write_model(tmp_path / "model.gguf", layers=12, hidden=8192, kv_head_count=2)  # 146 MiB
    nodes = make_cluster(*(make_node(name, 0.14) for name in "abcd"))
    with pytest.raises(ClusterError, match=r"fits in a layer split, but not .* among at most 2 nodes"):
        await make_plan(model_path, nodes, split_mode="tensor", context_size=256)


async def test_single_share_is_named(tiny_model):
    with pytest.raises(ClusterError, match="from 2 to 14 nodes must each hold their share"):
        await make_plan(tiny_model, SLOW_NODES, split_mode="tensor", tensor_split=(1, 0))


async def test_gpu_without_flash_attention_is_named(tiny_model):

    nodes = make_cluster(make_node("a", 0.2, (4, 900)), make_node("b", 0.001, (4, 900)))
    with pytest.raises(ClusterError, match="CUDA0 on b is left out, because it cannot run FLASH_ATTN_EXT"):
        await make_plan(tiny_model, nodes, reject_flash_attention, split_mode="tensor")
