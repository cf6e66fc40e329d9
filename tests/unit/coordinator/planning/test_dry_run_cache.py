"""The reuse of dry runs by a later planner, as after a restart."""

import pytest
import trio

from coordinator.models import file_signature
from coordinator.models.catalog.model_factory import load_model
from coordinator.planning import dry_run
from coordinator.planning.dry_run_cache import run_cached
from coordinator.planning.model_planner import LlamaPlanner
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_models
from tests.support.simulated_clusters import make_cluster, make_node
from worker.runtime import build


@pytest.mark.parametrize("split_mode", ["layer", "tensor"])
async def test_plan_is_reproduced_without_dry_runs(tmp_path, monkeypatch, split_mode):
    queries, run_query = [], dry_run.run_query
    monkeypatch.setattr(dry_run, "run_query", lambda *arguments: queries.append(arguments) or run_query(*arguments))
    monkeypatch.setattr(file_signature, "_MIN_FILE_AGE_SECONDS", 0)
    path = tiny_models.write_model(tmp_path / "m.gguf", layers=2)

    async def create_plan():
        queries.clear()
        settings = CoordinatorSettings(tensor_split=(1, 1), split_mode=split_mode, context_size=512)
        planner = LlamaPlanner(load_model(path, None), settings, build.ensure_runtime(), None)
        await planner.profile_model()
        return await planner.create_plan(make_cluster(make_node("a", 4), make_node("b", 4)))

    measured_plan = await create_plan()
    assert queries
    assert await create_plan() == measured_plan and not queries


async def test_changed_input_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setattr(file_signature, "_MIN_FILE_AGE_SECONDS", 0)
    model, library, counter = tmp_path / "m.gguf", tmp_path / "libllama.so", iter(range(9))

    async def count_run():
        await trio.lowlevel.checkpoint()
        return next(counter)

    async def get_result(inputs="a"):
        return await run_cached(tmp_path, [model], inputs, int, count_run)

    model.write_text("1")
    library.write_text("1")
    assert [await get_result(), await get_result(), await get_result("b")] == [0, 0, 1]
    model.write_text("22")
    assert await get_result() == 2
    library.write_text("22")
    assert await get_result() == 3
    monkeypatch.setenv("GGML_EXAMPLE", "1")
    assert [await get_result(), await get_result()] == [4, 4]
