"""Compares estimates from GGUF headers with llama.cpp's dry run and the planner's full search."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.management import repos
from coordinator.management.estimates import EstimateInputs, estimate_fit
from coordinator.models.catalog.model_factory import load_model
from coordinator.models.gguf import header
from coordinator.models.gguf.size_profile import build_size_profile
from coordinator.planner.placement_estimate import estimate_placement
from coordinator.planner.search import find_layer_split
from coordinator.planning.header_estimator import HeaderEstimator
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_models
from tests.support.simulated_clusters import GIB, GPT_OSS_120B, LLAMA_70B, make_cluster, make_node
from tests.unit.coordinator.models.test_downloads import hub  # noqa: F401
from worker.common.errors import ClusterError
from worker.protocol.layout import ContextConfig, EngineOptions
from worker.runtime import build

# ruff: noqa: F811
SETTINGS = CoordinatorSettings()


@pytest.mark.parametrize("shape", ["dense", "experts", "shared-experts", "sliding", "hybrid", "mamba", "delta"])
async def test_header_sizes_match_dry_run(tmp_path, shape):
    model = load_model(tiny_models.write_model(tmp_path / "m.gguf", shape, layers=8), None)
    planner = LlamaPlanner(model, SETTINGS, build.ensure_runtime(), None)
    await planner.profile_model()
    exact = planner.memory_estimator.get_requirements(ContextConfig(4096))
    estimated = HeaderEstimator(model.metadata.size_profile, EngineOptions()).get_requirements(ContextConfig(4096))
    assert sum(estimated.weight_bytes) == pytest.approx(sum(exact.weight_bytes), rel=0.02)
    assert estimated.sum_read_bytes(0, 8) == pytest.approx(exact.sum_read_bytes(0, 8), rel=0.05)
    assert sum(estimated.cache_bytes) == pytest.approx(sum(exact.cache_bytes), rel=0.15)


@pytest.mark.parametrize("requirements", [LLAMA_70B, GPT_OSS_120B], ids=["dense", "experts"])
def test_placement_estimate_matches_search(requirements):
    generator, agreements, slowdowns = random.Random(1), [], []
    for _ in range(40):
        gpus = [(), (), [(8, 300)], [(24, 900)], [(24, 900)] * 2]
        nodes = [
            make_node(f"n{n}", generator.choice([8, 16, 32, 64]), *generator.choice(gpus))
            for n in range(generator.randint(1, 5))
        ]
        estimated, searched = (
            estimate_placement(requirements, make_cluster(*nodes)),
            find_layer_split(requirements, make_cluster(*nodes)),
        )
        assert searched or not estimated
        agreements.append(bool(estimated) == bool(searched))
        slowdowns += [estimated.decode_seconds / searched.decode_seconds] if estimated else []
    assert sum(agreements) >= 39 and 10 < len(slowdowns) < 40
    assert sorted(slowdowns)[len(slowdowns) * 9 // 10] < 1.15


def test_only_default_context_shrinks_for_speed(tmp_path):
    profile = load_model(tiny_models.write_model(tmp_path / "m.gguf", context=1 << 20), None).metadata.size_profile
    layers = tuple(layer._replace(weight_bytes=3 * GIB, kv_values_per_token=16384) for layer in profile.layers)
    profile = replace(profile, layers=layers)
    cluster = make_cluster(make_node("a", 64, (21, 900)))
    automatic, fixed, oversized = (
        estimate_fit(EstimateInputs.from_profile(profile, CoordinatorSettings(context_size=size)), cluster)
        for size in (None, 32768, 1 << 20)
    )
    assert (automatic.context_size, fixed.context_size) == (8192, 32768)
    assert automatic.tokens_per_second > 2 * fixed.tokens_per_second
    assert oversized.fits is False


@given(st.integers(8, 12_000), st.binary(min_size=1, max_size=4))
def test_estimate_accepts_corrupted_header(tiny_model, offset, noise):
    with tiny_model.open("rb") as file:
        data = file.read(1 << 15)
    try:
        parsed = header.parse_header(data[:offset] + noise + data[offset + len(noise) :], "m", file_size=1 << 40)
    except ClusterError:
        return
    assert (
        estimate_fit(
            EstimateInputs.from_profile(build_size_profile([parsed]), SETTINGS), make_cluster(make_node("a", 8))
        ).needs_bytes
        > 0
    )


def test_repo_estimate_reads_one_header_per_size(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(repos, "_HEADER_BYTES", (1000, 20_000))
    tiny_models.write_model(tmp_path / "m-7B-Q4_K_M.gguf", parts=2)
    hub.files = {f"Q4/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files |= {"m-7B-F16.gguf": b"", "m-1B-Q8_0.gguf": b"<html>", "mtp-m-7B-Q4_0.gguf": b""}
    hub.sizes, sent = {"m-7B-F16.gguf": 40 * GIB}, []
    hub.transform_body = lambda body: sent.append(len(body)) or body
    repo = repos.describe_repo("o/r", SETTINGS, make_cluster(make_node("a", 16)), None)
    actual = {
        model.source: (model.is_default, model.fit and (model.fit.fits, model.fit.basis)) for model in repo.models
    }
    assert actual == {
        "o/r:Q4_K_M": (True, (True, "header")),
        "o/r:F16": (False, (False, "scaled")),
        "o/r:Q8_0": (False, None),
    }
    assert "is not a GGUF" in repo.notes[0] and sum(sent) < 50_000
    hub.ignores_ranges = True
    assert repos.describe_repo("o/r", SETTINGS, make_cluster(make_node("a", 16)), None).models == repo.models
