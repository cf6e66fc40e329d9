"""Pinned models and node selection, simulated with models that take minutes to load."""

import pytest
import trio

from coordinator.planner import node_selection
from coordinator.planner.inputs import ClusterResources, NodeResources
from coordinator.planner.plan import NoFitError
from tests.support.simulation import SimulatedMachine, run_simulation

HOUR = 3600


def test_pinned_model_stays_until_unpinned():
    async def scenario(cluster):
        cluster.pin_model("70B")
        await trio.sleep(10 * HOUR)
        rejection = await cluster.send_request("120B")
        assert rejection.format_message("120B", {}).endswith("keep their memory until they are unloaded: 70B.")
        assert cluster.get_phases("70B") == ["ready"] and len(cluster.loads) == 1
        cluster.loop.set_pinned("70B", pinned=False)
        assert await cluster.send_request("120B") == "completed" and not cluster.get_phases("70B")

    run_simulation(scenario, [SimulatedMachine("a", 80)], idle_timeout=900)


def test_pinning_cancels_eviction():
    async def scenario(cluster):
        await cluster.send_request("70B")
        cluster.nursery.start_soon(cluster.send_request, "70B", 5 * HOUR)
        await trio.sleep(1)
        cluster.nursery.start_soon(cluster.send_request, "120B")
        await trio.sleep(HOUR)
        assert cluster.get_phases("70B") == ["draining"]
        cluster.pin_model("70B")
        await trio.sleep(10 * HOUR)
        assert cluster.get_phases("70B") == ["ready"] and cluster.outcomes == {"completed": 2, "no_memory": 1}

    run_simulation(scenario, [SimulatedMachine("a", 80)])


def test_pinned_model_reloads_unless_unloaded():
    async def scenario(cluster):
        cluster.pin_model("70B")
        await trio.sleep(HOUR)
        cluster.kill_node("a")
        await trio.sleep(HOUR)
        cluster.join_node("a")
        await trio.sleep(HOUR)
        assert cluster.get_phases("70B") == ["ready"]
        cluster.loop.unload_model("70B")
        await trio.sleep(HOUR)
        assert not cluster.get_phases("70B") and await cluster.send_request("70B") == "completed"
        assert (await cluster.send_request("120B")).pinned_models == ("70B",)

    run_simulation(scenario, [SimulatedMachine("a", 80)])


def test_pinned_model_replica_is_evictable():
    async def scenario(cluster):
        cluster.pin_model("70B")
        async with trio.open_nursery() as burst:
            for _ in range(12):
                burst.start_soon(cluster.send_request, "70B", HOUR)
        assert cluster.get_phases("70B") == ["ready", "ready"]
        assert await cluster.send_request("120B") == "completed" and cluster.get_phases("70B") == ["ready"]

    run_simulation(
        scenario, [SimulatedMachine("a", 62), SimulatedMachine("b", 62)], max_models=1, replica_idle_timeout=100 * HOUR
    )


def test_node_selection_reports_missing_nodes():
    names = {"12D3KooW3f9cA": "Attic@3f9c", "12D3KooWKq7xB": "study", "12D3KooWm2RtC": "shed"}
    resources = ClusterResources({id: NodeResources(id, name, ()) for id, name in names.items()}, {})
    assert node_selection.select_nodes(resources, ()) is resources
    with (
        pytest.raises(NoFitError) as rejection,
        node_selection.use_selected_nodes(resources, ("attic", "Kq7x", "den"), "m") as selected,
    ):
        assert list(selected.nodes) == list(names)[:2]
        raise NoFitError("It is too large.")
    assert str(rejection.value).endswith(
        "large. The `nodes` of m allow only attic, Kq7x, den, and no live node is called den."
    )
