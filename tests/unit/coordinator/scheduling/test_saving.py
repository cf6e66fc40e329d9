"""A deployment that stops without a failure first saves its conversations."""

import math

import pytest
import trio

from coordinator.scheduling.saving_rules import SAVE_TIMEOUT_SECONDS, SHUTDOWN_SAVE_TIMEOUT_SECONDS
from tests.support.simulation import SimulatedMachine, run_simulation

HOUR = 3600
STOP_CAUSES = {
    "idle timeout": lambda cluster: cluster.loop.set_keep_alive("70B", 0),
    "eviction": lambda cluster: cluster.nursery.start_soon(cluster.send_request, "120B"),
    "unload": lambda cluster: cluster.loop.unload_model("70B"),
    "pause": lambda cluster: cluster.publish_status(cluster.machines["a"], "paused"),
    "node leaves": lambda cluster: cluster.publish_status(cluster.machines["a"], "draining"),
}


@pytest.mark.parametrize("cause", STOP_CAUSES)
@pytest.mark.parametrize("save_seconds", [20, math.inf])
def test_stop_waits_for_save_until_timeout(cause, save_seconds):
    async def scenario(cluster):
        cluster.save_seconds = save_seconds
        await cluster.send_request("70B")
        await trio.sleep(HOUR)
        (deployment,) = cluster.loads
        assert deployment.save_times == []
        STOP_CAUSES[cause](cluster)
        await trio.sleep(HOUR)
        (save_time,) = deployment.save_times
        assert deployment.stop_time - save_time == pytest.approx(min(save_seconds, SAVE_TIMEOUT_SECONDS))

    run_simulation(scenario, [SimulatedMachine("a", 80)])


def test_reload_in_place_waits_for_save():
    async def scenario(cluster):
        cluster.kill_node("fast")
        await cluster.send_request("70B", 5 * HOUR)
        cluster.join_node("fast")
        await trio.sleep(2 * HOUR)
        old, new = cluster.loads
        assert old.save_times[0] < old.stop_time <= new.start_time and not old.has_unsaved_state

    run_simulation(scenario, [SimulatedMachine("a", 48), SimulatedMachine("fast", 20, memory_speed=900)])


def test_request_during_save_is_saved_too():
    async def scenario(cluster):
        cluster.save_seconds = 20
        await cluster.send_request("70B")
        await trio.sleep(110)
        assert await cluster.send_request("70B") == "completed"
        await trio.sleep(HOUR)
        (deployment,) = cluster.loads
        assert len(deployment.save_times) == 2 and deployment.has_ended and not deployment.has_unsaved_state

    run_simulation(scenario, [SimulatedMachine("a", 80)], idle_timeout=100)


def test_stalled_deployment_stops_without_save():
    async def scenario(cluster):
        await cluster.send_request("70B")
        cluster.nursery.start_soon(cluster.disconnect_node, "a", 30)
        await trio.sleep(5)
        cluster.loop.unload_model("70B")
        await trio.sleep(1)
        assert cluster.loads[0].has_ended and cluster.loads[0].save_times == []

    run_simulation(scenario, [SimulatedMachine("a", 80)])


def test_busy_timeout_aborts_without_save():
    async def scenario(cluster):
        await cluster.send_request("70B", 10)
        await cluster.send_request("70B", HOUR, timeout=101)
        assert cluster.loads[0].has_ended and cluster.loads[0].save_times == []

    run_simulation(scenario, [SimulatedMachine("a", 80)], busy_timeout=100)


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.parametrize("save_seconds", [20, math.inf])
def test_shutdown_waits_for_save_until_timeout(is_busy, save_seconds):
    async def scenario(cluster):
        cluster.save_seconds = save_seconds
        await cluster.send_request("70B")
        if is_busy:
            cluster.nursery.start_soon(cluster.send_request, "70B", HOUR)
            await trio.sleep(1)
        start_time = trio.current_time()
        await cluster.loop.save_deployments()
        assert cluster.loads[0].save_times == [start_time]
        assert trio.current_time() - start_time == pytest.approx(min(save_seconds, SHUTDOWN_SAVE_TIMEOUT_SECONDS))

    run_simulation(scenario, [SimulatedMachine("a", 80)])
