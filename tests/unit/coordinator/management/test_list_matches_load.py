"""`list`, which estimates from headers, agrees with `load`, which plans from dry runs, on full-size models."""

import random

import pytest

from coordinator.management.estimates import EstimateInputs, estimate_fit
from coordinator.models.catalog.model_factory import load_model
from coordinator.planner.plan import NoFitError
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_drafts
from tests.support.simulated_clusters import GIB, make_cluster, make_node
from tests.support.sparse_models import write_sparse_model
from worker.runtime import build

CLUSTER_COUNT = 60
MEMORY_MARGIN = 0.03
"""The two may disagree on a fit only if this relative change of every device's memory reverses the load's result."""
MIN_AGREEMENT, MAX_NODE_DIFFERENCE = 0.85, 2
"""Where the model fits, the node counts must be equal on this fraction of clusters, and never differ by more."""
MODELS = {
    "dense": {"architecture": "llama", "layer_count": 32, "width": 4096, "hidden_size": 14336},
    "experts": {"architecture": "llama", "layer_count": 24, "width": 2048, "hidden_size": 1024, "expert_count": 64},
    "sliding": {"architecture": "gemma3", "layer_count": 48, "width": 4096, "hidden_size": 15360, "window": 1024},
}


def generate_cluster(generator, model_gib):
    """Return one to five nodes whose total memory is near `model_gib`, so that many fits are marginal."""
    node_count = generator.randint(1, 5)

    def generate_node(name):
        ram, vram = (model_gib / node_count * generator.uniform(0.3, 2) for _ in range(2))
        return make_node(name, ram, *[(vram, generator.choice([300, 900]))] * (generator.random() < 0.4))

    return make_cluster(*map(generate_node, "abcde"[:node_count]))


def scale_memory(cluster, factor):
    scaled = cluster.map_devices(lambda _, device: device.with_available_bytes(int(device.available_bytes * factor)))
    return make_cluster(*scaled.nodes.values())


@pytest.mark.parametrize("options", [{}, {"context_size": 16384, "parallel": 4}], ids=["default", "fixed"])
@pytest.mark.parametrize("kind", MODELS)
async def test_list_agrees_with_load(tmp_path, kind, options):
    model = load_model(write_sparse_model(tmp_path / "m.gguf", **MODELS[kind]), None)
    settings = CoordinatorSettings(split_mode="layer", **options)  # only a dry run can predict a tensor split
    planner, inputs = (
        LlamaPlanner(model, settings, build.ensure_runtime(), None),
        EstimateInputs.from_model(model, settings),
    )
    await planner.profile_model()
    generator, node_differences = random.Random(0), []
    for index in range(CLUSTER_COUNT):
        cluster = generate_cluster(generator, estimate_fit(inputs, None).needs_bytes / GIB)
        fit, candidate = estimate_fit(inputs, cluster), await planner.find_candidate(cluster)
        if fit.fits != bool(candidate):
            scaled = scale_memory(cluster, 1 + MEMORY_MARGIN if fit.fits else 1 - MEMORY_MARGIN)
            assert bool(await planner.find_candidate(scaled)) == fit.fits, f"cluster {index}: {fit}"
        elif candidate:
            node_differences.append(len(fit.nodes) - 1 - len(candidate.layout.shards))
    assert 0.5 * CLUSTER_COUNT < len(node_differences) < 0.95 * CLUSTER_COUNT, "the clusters must test both results"
    assert max(map(abs, node_differences)) <= MAX_NODE_DIFFERENCE
    assert node_differences.count(0) >= MIN_AGREEMENT * len(node_differences)


async def test_list_gives_same_reason_as_load(tiny_model):
    model, settings = load_model(tiny_model, None), CoordinatorSettings(tensor_split=(1, 1))
    planner, cluster = LlamaPlanner(model, settings, build.ensure_runtime(), None), make_cluster(make_node("a", 8))
    await planner.profile_model()
    with pytest.raises(NoFitError) as raised:
        await planner.create_plan(cluster)
    fit = estimate_fit(EstimateInputs.from_model(model, settings), cluster)
    assert (fit.fits, fit.reason) == (False, str(raised.value).replace(model.name, "The model", 1))


def test_only_explicit_draft_counts_as_required(tmp_path):
    path = tiny_drafts.write_hybrid(tmp_path / "m.gguf")
    draft_path = tiny_drafts.write_eagle3(tmp_path / "eagle3-m.gguf")
    (tmp_path / "m.yaml").write_text(f"parameters: {{model: m.gguf}}\ndraft_model: {draft_path.name}")
    models = [load_model(source, None) for source in (path, tmp_path / "m.yaml")]
    assert all(model.draft for model in models)
    inputs = {EstimateInputs.from_model(model, CoordinatorSettings()) for model in models}
    assert {entry.auxiliary_bytes for entry in inputs} == {0, draft_path.stat().st_size}
