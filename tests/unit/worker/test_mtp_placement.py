"""Where a model's own MTP layers go when its last layers are not on the head's output device."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.models.catalog.model_factory import load_model
from coordinator.planning.speculative_planner import create_llama_planner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_drafts
from tests.support.simulated_clusters import MIB, make_cluster, make_node
from worker.engines.llama import flags, speculative_flags
from worker.protocol.layout import CPU, ContextConfig, EngineOptions, Layout, Stage
from worker.protocol.messages import LlamaEngineSpec
from worker.protocol.queries import SupportResult
from worker.protocol.speculative import SpeculativeConfig
from worker.runtime import build

MTP_OPTIONS = EngineOptions(speculative_config=SpeculativeConfig("mtp", 3, mtp_layers=1))
GPU_HEAD_CLUSTER = make_cluster(make_node("home", 8, (8, 900)), make_node("worker", 8))


@st.composite
def generate_layouts(draw):
    head_devices = [name for name in (CPU, "CUDA0", "CUDA1") if draw(st.booleans())]
    shards = ["a", "b"][: draw(st.integers(0 if head_devices else 1, 2))]
    devices = [*(("head", name) for name in head_devices), *((node, "CUDA0") for node in shards)]
    stages = tuple(Stage(node, name, 2 * index, 2) for index, (node, name) in enumerate(devices))
    return Layout("head", stages, draw(st.sampled_from([CPU, "CUDA0", "CUDA1"])))


@given(generate_layouts())
def test_no_device_is_named_twice(layout):
    endpoints = {node: f"{node}:1" for node in layout.rpc_nodes}
    if speculative_flags.get_local_server_device(layout, MTP_OPTIONS):
        endpoints[speculative_flags.LOCAL_SERVER] = "local:1"
    spec = LlamaEngineSpec(("model",), {}, False, ContextConfig(512), MTP_OPTIONS, trailing_layers=1)
    arguments = flags.build_engine_flags(spec, layout, endpoints, {"model": "model.gguf"}, Path("socket"), 1)
    devices = arguments[arguments.index("--device") + 1].split(",")
    assert len(devices) == len(set(devices))


async def plan_with_gpu_head(tmp_path, is_unsupported=lambda _: False, **settings):
    async def query_support(_node, query):
        unsupported = [next(filter(is_unsupported, graph), None) for graph in query.graphs]
        return [
            SupportResult(operation.label, operation.is_pinned) if operation else SupportResult()
            for operation in unsupported
        ]

    model = load_model(tiny_drafts.write_hybrid(tmp_path / "model.gguf", mtp=True), None)
    settings = CoordinatorSettings(tensor_split=(1, 1), context_size=512, parallel=1, **settings)
    model_planner = create_llama_planner(model, settings, build.ensure_runtime(), query_support)
    await model_planner.profile_model()
    return await model_planner.create_plan(GPU_HEAD_CLUSTER)


async def test_local_server_memory_is_reserved(tmp_path):
    speculative, plain = [await plan_with_gpu_head(tmp_path, no_speculation=value) for value in (False, True)]
    assert (speculative.notes, speculative.context_config.attention) == ((), "rows")
    assert speculative.memory["home"]["CUDA0"] - plain.memory["home"]["CUDA0"] == pytest.approx(600 * MIB, rel=0.1)


async def test_local_server_limits_attention_kind(tmp_path):
    plan = await plan_with_gpu_head(tmp_path, lambda op: op.label.startswith("FLASH_ATTN_EXT") and op.sources[5])
    assert (plan.notes, plan.context_config.attention) == ((), "flash")


async def test_unsupported_operation_disables_mtp(tmp_path):
    plan = await plan_with_gpu_head(tmp_path, lambda operation: operation.label.startswith("ROPE"))
    (note,) = plan.notes
    assert note.startswith("the MTP layer is not used, because the head's CUDA0 cannot run ROPE")
