"""The differential test runs every combination of engine options that the planner can produce."""

import contextlib
import dataclasses
import random
from typing import get_args

import pytest
import yaml
from msgspec.structs import replace

from coordinator.models.catalog.model_factory import load_model
from coordinator.planner.plan import NoFitError
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.differential.configurations import classify_options, list_configurations
from tests.differential.models import MODEL_KINDS
from tests.support.simulated_clusters import make_cluster, make_node, reject_flash_attention
from worker.protocol.layout import ContextConfig
from worker.protocol.queries import AttentionKind
from worker.protocol.speculative import DraftKind
from worker.runtime import build

GPU_CLUSTER = make_cluster(*(make_node(name, 0.5, (4, 900), ram_speed=0.01) for name in "ab"))


def generate_cluster(generator):
    """Return a random cluster, from too little memory to ample, with slow or fast devices and links."""

    def generate_node(name):
        gpus = [(0.6 + 10 ** generator.uniform(-2.5, 0), 900)] * (generator.random() < 0.3)
        return make_node(name, 10 ** generator.uniform(-1.7, 0.5), *gpus, ram_speed=10 ** generator.uniform(-3, 1))

    return make_cluster(
        *map(generate_node, "abc"[: generator.randint(1, 3)]), round_trip=10 ** generator.uniform(-5, -2)
    )


async def list_planned_options(model):
    """Run the real planner on seeded clusters, including one whose GPUs lack flash attention."""
    generator, planned_options = random.Random(0), set()
    for split_mode in ("auto", "tensor"):
        settings = CoordinatorSettings(split_mode=split_mode)
        planner = LlamaPlanner(model, settings, build.ensure_runtime(), reject_flash_attention)
        await planner.profile_model()
        plans = []
        with contextlib.suppress(NoFitError):
            plans.append(await planner.create_plan(GPU_CLUSTER))
        plans += filter(None, [await planner.find_candidate(generate_cluster(generator)) for _ in range(60)])
        # Validation turns flash attention into attention by rows when every shard supports it.
        flash_plans = [plan for plan in plans if plan.context_config.attention == "flash"]
        plans += [
            dataclasses.replace(plan, context_config=replace(plan.context_config, attention="rows"))
            for plan in flash_plans
        ]
        for plan in plans:
            split = plan.layout.split_mode if plan.layout.rpc_nodes else "single"
            planned_options.add(classify_options(plan.context_config, split, plan.layout.output_on_ranks))
    return planned_options


def list_tested_options(model_kind):
    configurations = [case for case in list_configurations() if case.model_kind == model_kind]
    configs = {
        case: ContextConfig(**case.choose_options(random.Random(0))["context_config"]) for case in configurations
    }
    return {classify_options(config, case.split, case.output_on_ranks) for case, config in configs.items()}


@pytest.mark.parametrize(
    "model_kind",
    [
        pytest.param(name, marks=() if name in ("dense", "sliding", "hybrid-mtp") else pytest.mark.full)
        for name in MODEL_KINDS
    ],
)
async def test_planned_options_are_tested(tmp_path, model_kind):
    model_path, settings = MODEL_KINDS[model_kind].write_files(tmp_path / "files")
    config_path = tmp_path / "model.yaml"
    config_path.write_text(yaml.safe_dump({"parameters": {"model": str(model_path)}, **settings}))
    planned_options = await list_planned_options(load_model(config_path, None))
    if not MODEL_KINDS[model_kind].can_split:
        planned_options = {options for options in planned_options if ("split", "single") in options}
    assert planned_options - list_tested_options(model_kind) == set()
    assert len(planned_options) >= 5, "the clusters are too alike to explore the planner's choices"


def test_all_engine_kinds_are_tested():
    assert {kind.draft_kind for kind in MODEL_KINDS.values()} == {None, *get_args(DraftKind)}
    assert {case.attention for case in list_configurations()} == set(get_args(AttentionKind))
