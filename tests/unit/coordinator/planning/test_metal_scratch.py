"""Plans for a Mac, with llama.cpp's real dry run and the scratch space that Metal's flash attention asks for."""

import math

import pytest

from coordinator.models.catalog.model_factory import load_model
from coordinator.planner.inputs import DeviceResources, NodeResources
from coordinator.planner.plan import compute_overcommit
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.support.simulated_clusters import GIB, MIB, make_cluster
from tests.support.sparse_models import write_sparse_model
from worker.protocol.layout import CPU
from worker.protocol.queries import SupportResult
from worker.runtime import build


def compute_metal_scratch(operation):
    """Return the `ggml_metal_op_flash_attn_ext_extra_*` sizes of ggml-metal-ops.cpp, less two of under 1 MiB."""
    if not operation.label.startswith("FLASH_ATTN_EXT"):
        return 0
    query, key, value, _, _, rows, *_ = operation.sources
    partial_results = 4 * min(query.sizes[1], 32) * query.sizes[2] * query.sizes[3] * 32 * (value.sizes[0] + 2)
    f16_copy = 2 * (math.prod(key.sizes) + math.prod(value.sizes))
    row_bytes = 2 * (key.sizes[0] * key.sizes[2] + value.sizes[0] * value.sizes[2])
    return partial_results + f16_copy + (row_bytes * math.prod(rows.sizes) if rows else 0)


async def query_metal(_node_id, query):
    return [SupportResult(scratch_bytes=max(map(compute_metal_scratch, graph))) for graph in query.graphs]


def make_mac(free_gib, gpu_gib):
    cpu = DeviceResources(CPU, int(free_gib * GIB), 1e11, "ram")
    return make_cluster(NodeResources("mac", "mac", (DeviceResources("MTL0", int(gpu_gib * GIB), 4e11, "ram"), cpu)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An 8B with 7 GiB of weights. A token takes 128 KiB of its KV cache, and 4 KiB of one layer's."""
    return load_model(write_sparse_model(tmp_path_factory.mktemp("8b") / "m.gguf", "llama", 32, 4096, 14336), None)


async def create_planner(model, **settings):
    planner = LlamaPlanner(model, CoordinatorSettings(**settings), build.ensure_runtime(), query_metal)
    await planner.profile_model()
    return planner


async def test_row_attention_is_used_only_with_spare_memory(model):
    planner = await create_planner(model, context_size=131072, parallel=1)
    small, large = [await planner.create_plan(make_mac(*sizes)) for sizes in ((27, 25.5), (120, 96))]
    assert small.layout == large.layout and [stage.device for stage in small.layout.stages] == ["MTL0"]
    assert [(plan.context_config.attention, plan.context_config.sequence_count) for plan in (small, large)] == [
        ("flash", 16),
        ("rows", 16),
    ]
    assert large.memory["mac"]["MTL0"] - small.memory["mac"]["MTL0"] == pytest.approx(8 * GIB, rel=0.05)


async def test_small_overcommit_shrinks_plan(model):
    """The search knows no scratch space, so at this size it finds a plan that has hundreds of MiB to spare."""
    planner = await create_planner(model, parallel=4)
    unlimited = await planner.create_plan(make_mac(27, 26))
    mac = make_mac(27, (unlimited.memory["mac"]["MTL0"] - MIB) / GIB)
    plan = await planner.create_plan(mac)
    assert plan.memory != unlimited.memory and not compute_overcommit(plan.memory, mac)
