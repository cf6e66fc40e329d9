"""Draft model discovery, and the conditions under which a plan drops the draft."""

from dataclasses import replace

import pytest

from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.model_factory import load_model
from coordinator.models.hub.file_selection import select_draft
from coordinator.planner.plan import NoFitError
from coordinator.planning.speculative_planner import create_llama_planner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_drafts, tiny_models
from tests.support.simulated_clusters import GIB, make_cluster, make_node
from tests.unit.coordinator.models.test_downloads import hub, models_directory, run_pull, scan_catalog  # noqa: F401  # two are fixtures
from worker.common.errors import ClusterError
from worker.protocol.failures import Failure
from worker.protocol.layout import CPU
from worker.runtime import build

THREE_NODES = make_cluster(*(make_node(name, 8) for name in ("home", "a", "b")))


def get_draft_names(catalog):
    return {name: model.draft and model.draft.parts[0].name for name, model in catalog.models.items()}


def load_with_yaml(path, text):
    config = path.with_name("m.yaml")
    config.write_text(f"parameters: {{model: {path.name}}}\n{text}")
    return load_model(config, None)


def test_draft_pairs_only_with_matching_models(tmp_path, caplog):
    for name in ("Owl3.5-7B-Q8_0", "Owl3.5-7B-UD-Q4_K_XL", "Owl3.6-7B-Q8_0", "Kite-Q8_0", "Wren-Q8_0", "Lark"):
        tiny_drafts.write_hybrid(tmp_path / f"{name}.gguf")
    tiny_drafts.write_hybrid(tmp_path / "Owl3.5-7B-MTP-Q8_0.gguf", mtp=True)
    tiny_drafts.write_eagle3(tmp_path / "eagle3-Owl3.5-7B-Q8_0.gguf")
    tiny_drafts.write_dflash(tmp_path / "Owl3.5-7B-DFlash-BF16.gguf")
    tiny_drafts.write_eagle3(tmp_path / "eagle3-Kite.gguf", width=64)
    tiny_drafts.write_eagle3(tmp_path / "eagle3-Kite-F16.gguf", target_layers=[1, 3, 7])
    tiny_drafts.write_hybrid(tmp_path / "mtp-Kite.gguf", mtp=True, trunk=False, layers=8)
    (tmp_path / "dflash-Wren.gguf").write_bytes((tmp_path / "Owl3.5-7B-DFlash-BF16.gguf").read_bytes()[:-999])
    (tmp_path / "MTP").mkdir()
    tiny_drafts.write_hybrid(tmp_path / "MTP" / "mtp-Lark-Q4_0.gguf", mtp=True, trunk=False)
    catalog = scan_catalog(tmp_path)
    assert not catalog.problems and get_draft_names(catalog) == {
        "Owl3.5-7B-Q8_0": "Owl3.5-7B-DFlash-BF16.gguf",
        "Owl3.5-7B-UD-Q4_K_XL": "Owl3.5-7B-DFlash-BF16.gguf",
        "Lark": "mtp-Lark-Q4_0.gguf",
        **dict.fromkeys(("Owl3.5-7B-MTP-Q8_0", "Owl3.6-7B-Q8_0", "Kite-Q8_0", "Wren-Q8_0")),
    }
    assert catalog.models["Owl3.5-7B-MTP-Q8_0"].speculative_config.mtp_layers == 1
    assert all(reason in caplog.text for reason in ("of width 64", "reads layers [1, 3, 7]", "of 8 layers"))


def test_draft_kind_comes_from_header(tmp_path):
    path = tiny_drafts.write_hybrid(tmp_path / "m.gguf", mtp=True)
    tiny_drafts.write_eagle3(tmp_path / "a.gguf"), tiny_drafts.write_dflash(tmp_path / "b.gguf", dspark=True)
    (
        tiny_drafts.write_hybrid(tmp_path / "c.gguf", mtp=True, trunk=False),
        tiny_drafts.write_hybrid(tmp_path / "d.gguf", mtp=True, layers=2),
    )
    configs = [load_with_yaml(path, f"draft_model: {name}.gguf\nn_draft: 9").speculative_config for name in "abcd"]
    assert [(config.kind, config.max_draft_tokens) for config in configs] == [
        ("eagle3", 9),
        ("dflash", 4),
        ("mtp", 9),
        ("simple", 9),
    ]
    assert (
        load_with_yaml(path, "draft_model: none").speculative_config
        is load_with_yaml(path, "embeddings: true").speculative_config
        is None
    )
    tiny_drafts.write_eagle3(tmp_path / "e.gguf", width=64)
    with pytest.raises(ClusterError, match=r"e\.gguf cannot be the draft_model of .*width 64, and this has 128"):
        load_with_yaml(path, "draft_model: e.gguf")


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ("eagle3-Owl-Q8_0 dflash-Owl-BF16 mtp-Owl-BF16 mtp-Owl-Q4_0", "mtp-Owl-Q4_0"),
        ("dflash-Owl-Q8_0 dspark/dspark-Owl-Q8_0", "dspark/dspark-Owl-Q8_0"),
        ("MTP/mtp-Owl-shared-Q4_0 MTP/mtp-Owl-Q8_0", "MTP/mtp-Owl-Q8_0"),
        ("MTP/Owl-MTP-Q8_0", "MTP/Owl-MTP-Q8_0"),
        ("mtp-q2_0", "mtp-q2_0"),
        ("Kite-Q4_K_M mtp-Kite-Q4_0 old/mtp-Owl-Q4_0 mmproj-Owl-F16 Owl-draft-Q8_0", None),
    ],
)
def test_select_best_repo_draft(others, expected):
    files = {"Owl-Q4_K_M.gguf": 100, "Owl-mtp-Q4_K_M.gguf": 102} | {f"{name}.gguf": 9 for name in others.split()}
    assert select_draft(files, "Owl-Q4_K_M.gguf") == (expected and f"{expected}.gguf")


@pytest.fixture
def repo(hub, tmp_path):  # noqa: F811
    files = {
        "Owl-Q4_K_M.gguf": tiny_drafts.write_hybrid(tmp_path / "m"),
        "eagle3-q2_0.gguf": tiny_drafts.write_eagle3(tmp_path / "d"),
    }
    hub.files = {name: path.read_bytes() for name, path in files.items()}
    return hub


def test_download_includes_repo_draft(repo, models_directory):  # noqa: F811
    assert get_draft_names(scan_catalog(models_directory, "o/r")) == {"r": "Owl-Q4_K_M.draft.gguf"}
    run_pull("o/r", models_directory)
    assert get_draft_names(scan_catalog(models_directory)) == {"Owl-Q4_K_M": "Owl-Q4_K_M.draft.gguf"}


def test_unneeded_draft_is_not_downloaded(repo, models_directory, tmp_path):  # noqa: F811
    Catalog(["o/r"], models_directory, speculation=False)
    repo.files["Owl-Q8_0.gguf"] = tiny_drafts.write_hybrid(tmp_path / "own", mtp=True).read_bytes()
    run_pull("o/r:Q8_0", models_directory)
    assert {name for name, _ in repo.served} == {"Owl-Q4_K_M.gguf", "Owl-Q8_0.gguf"}


def test_corrupt_draft_does_not_block_model(repo, models_directory, caplog):  # noqa: F811
    repo.files["eagle3-q2_0.gguf"] = b"<html>"
    run_pull("o/r", models_directory)
    assert (
        get_draft_names(scan_catalog(models_directory)) == {"Owl-Q4_K_M": None}
        and "will run without its draft" in caplog.text
    )


async def create_planner(model, **settings):
    model = replace(model, config=replace(model.config, context_size=4096, parallel=2))
    planner = create_llama_planner(model, CoordinatorSettings(**settings), build.ensure_runtime(), None)
    await planner.profile_model()
    return planner


async def test_hybrid_mtp_memory_per_node(tmp_path):
    model = load_model(tiny_drafts.write_hybrid(tmp_path / "m.gguf", mtp=True, state=256), None)
    with_draft, without_draft = [
        (await (await create_planner(model, tensor_split=(0, 1, 1), no_speculation=off)).create_plan(THREE_NODES))
        for off in (False, True)
    ]
    added = {node: with_draft.memory[node][CPU] - without_draft.memory[node][CPU] for node in without_draft.memory}
    state_bytes = tiny_drafts.HEADS * 256 * 256 * 4
    snapshots = 3 * 3 * with_draft.context_config.sequence_count * state_bytes  # three layers, three draft tokens
    assert snapshots < added["a"] + added["b"] < 3 * snapshots, "snapshots also enlarge the compute buffers"
    cache = 2 * 4096 * tiny_drafts.WIDTH * 2 * 2
    assert added["home"] > cache + sum(
        size for name, (*_, size) in model.metadata.tensor_locations.items() if "blk.6." in name
    )


async def test_low_memory_drops_only_discovered_draft(tmp_path):
    path = tiny_drafts.write_hybrid(tmp_path / "m.gguf")
    tiny_drafts.write_eagle3(tmp_path / "eagle3-m.gguf", hidden=30_000)
    planner = await create_planner(load_model(path, None))
    unconstrained = await planner.create_plan(make_cluster(make_node("home", 8)))
    small_cluster = make_cluster(make_node("home", (unconstrained.memory["home"][CPU] - 40e6) / GIB))
    assert unconstrained.notes == () and await planner.find_candidate(small_cluster)
    assert (await planner.create_plan(small_cluster)).notes == (
        "the draft eagle3-m.gguf is not used, because there is not enough memory for it.",
    )
    with pytest.raises(NoFitError):
        await (await create_planner(load_with_yaml(path, "draft_model: eagle3-m.gguf"))).create_plan(small_cluster)

    planner.record_out_of_memory(unconstrained, Failure("memory", "home"))
    assert "ran out of memory with it" in (await planner.create_plan(THREE_NODES)).notes[-1]
    planner.clear_failures()
    assert (await planner.create_plan(THREE_NODES)).notes == ()


async def test_unloadable_draft_is_dropped_before_load(tmp_path):
    tiny_drafts.write_eagle3(tmp_path / "eagle3-untapped.gguf")
    for path in (
        tiny_drafts.write_unusable_mtp(tmp_path / "glm.gguf"),
        tiny_models.write_model(tmp_path / "untapped.gguf", "sliding"),
    ):
        (note,) = (await (await create_planner(load_model(path, None))).create_plan(THREE_NODES)).notes
        print(note)
        assert "is not used, because llama.cpp cannot load" in note


async def test_split_hybrid_rejects_state_copying_draft(tmp_path):
    tiny_drafts.write_dense(tmp_path / "small.gguf")
    model = load_with_yaml(tiny_drafts.write_hybrid(tmp_path / "m.gguf"), "draft_model: small.gguf")
    (note,) = (await (await create_planner(model, tensor_split=(1, 1))).create_plan(THREE_NODES)).notes
    assert "copy the model's recurrent state over the network" in note
    assert (await (await create_planner(model)).create_plan(THREE_NODES)).notes == ()
