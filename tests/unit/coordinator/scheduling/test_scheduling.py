"""The scheduling rules, simulated with models of 70B to 700B and load times of minutes to hours."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import trio

from coordinator.planner.plan import NO_SIZE_LIMITS, CandidatePlan, NoFitError
from coordinator.scheduling.eviction import select_victims
from tests.support.fake_planners import MODELS, FakeModelPlanner
from tests.support.simulated_clusters import GIB
from tests.support.simulation import SimulatedMachine, run_simulation
from worker.protocol.layout import ContextConfig

HOUR = 3600


def make_machine_pair(*extra_machines):
    """Return two machines that together fit the 70B model, which loads in about six minutes, and `extra_machines`."""
    return [SimulatedMachine("a", 30), SimulatedMachine("b", 30), *extra_machines]


def start_request(cluster, *arguments, **options):
    """Start a request in the background. Return a list that will receive its outcome and its end time."""
    result = []

    async def send_request():
        result.extend((await cluster.send_request(*arguments, **options), trio.current_time()))

    cluster.nursery.start_soon(send_request)
    return result


def get_last_node(cluster):
    (deployment,) = cluster.loop.state.deployments.values()
    return deployment.nodes[-1]


@pytest.mark.parametrize("spare", [[], [SimulatedMachine("c", 30)]])
@pytest.mark.parametrize("while_loading", [False, True])
def test_transient_outage_causes_no_reload(spare, while_loading):
    async def scenario(cluster):
        if not while_loading:
            await cluster.send_request("70B")
        result = start_request(cluster, "70B", 60)
        await trio.sleep(20)
        await cluster.disconnect_node(get_last_node(cluster), 12)
        await trio.sleep(HOUR)
        assert result[0] == "completed" and len(cluster.loads) == 1

    run_simulation(scenario, make_machine_pair(*spare))


def test_long_stall_fails_requests_without_reload():
    async def scenario(cluster):
        await cluster.send_request("70B")
        result, node, start_time = start_request(cluster, "70B", 600), get_last_node(cluster), trio.current_time()
        await cluster.disconnect_node(node, 50)
        assert result[0].format_message("70B", {}) == f"70B stopped, because node {node} stopped answering."
        assert 12.75 <= result[1] - start_time < 16
        assert await cluster.send_request("70B") == "completed" and len(cluster.loads) == 1

    run_simulation(scenario, make_machine_pair(SimulatedMachine("c", 30)))


def test_late_recovery_fails_request_early():
    async def scenario(cluster):
        await cluster.send_request("70B")
        result = start_request(cluster, "70B", 600)
        await trio.sleep(5)
        cluster.kill_node(get_last_node(cluster))
        start_time = trio.current_time()
        await trio.sleep(1)
        await cluster.wait_until_ready("70B")
        assert result[1] - start_time < 2.1 < 100 < trio.current_time() - start_time
        assert re.search(
            r"was lost\. .* should be ready in about \d+ (s|minutes)\.$", result[0].format_message("70B", {})
        )

    run_simulation(scenario, make_machine_pair(SimulatedMachine("c", 30)))


def test_slow_load_restarts_on_cached_node():
    async def scenario(cluster):
        cluster.keep_loaded("70B")
        await cluster.wait_until_ready("70B")
        cluster.kill_node(node := get_last_node(cluster))
        await trio.sleep(10)
        cluster.join_node("c")
        await trio.sleep(60)
        cluster.join_node(node)
        with trio.fail_after(200):
            await cluster.wait_until_ready("70B")
        assert get_last_node(cluster) != "c"

    async def run_without_c(cluster):
        cluster.kill_node("c")
        await scenario(cluster)

    run_simulation(run_without_c, make_machine_pair(SimulatedMachine("c", 30, link_speed=0.005)))


def test_preload_never_evicts():
    async def scenario(cluster):
        cluster.keep_loaded("70B")
        cluster.keep_loaded("120B")
        await trio.sleep(10 * HOUR)
        assert len(cluster.loads) == 1
        assert not any(model.load_requested or model.problem for model in cluster.loop.state.models.values())

    run_simulation(scenario, [SimulatedMachine("a", 80)])


def test_blocked_load_blocks_no_other_model():
    async def scenario(cluster):
        cluster.kill_node("late")
        cluster.kill_node("b")
        await cluster.send_request("120B")
        start_request(cluster, "120B", 10 * HOUR)
        blocked = start_request(cluster, "405B")
        await trio.sleep(HOUR)
        cluster.join_node("b")
        with trio.fail_after(900):
            assert await cluster.send_request("70B") == "completed"
        assert not blocked
        cluster.join_node("late")
        await trio.sleep(2 * HOUR)
        assert blocked[0] == "completed" and cluster.get_phases("120B") == ["ready"]

    run_simulation(
        scenario,
        [
            SimulatedMachine("a", 245),
            SimulatedMachine("b", 45, memory_speed=200),
            SimulatedMachine("late", 250, memory_speed=90),
        ],
    )


def test_abandoned_request_cancels_eviction():
    async def scenario(cluster):
        await cluster.send_request("70B")
        start_request(cluster, "70B", HOUR)
        await trio.sleep(1)
        assert await cluster.send_request("120B", timeout=1800) == "cancelled"
        await trio.sleep(HOUR)
        assert cluster.get_phases("70B") == ["ready"] and len(cluster.loads) == 1

    run_simulation(scenario, [SimulatedMachine("a", 80)])


@pytest.mark.parametrize("timeout", [200, 600])
def test_busy_models_time_share_despite_retries(timeout):
    async def scenario(cluster):
        async def run_agent(model):
            while True:
                await cluster.send_request(model, 20, timeout=timeout)
                await trio.sleep(3)

        for model in ("70B", "120B"):
            cluster.nursery.start_soon(run_agent, model)
        await trio.sleep(4 * HOUR)

    cluster = run_simulation(scenario, [SimulatedMachine("a", 80)])
    assert min(cluster.success_counts.values()) > 80 and cluster.success_counts.total() * 23 > 1.7 * HOUR, (
        cluster.success_counts
    )


def test_unload_then_persistent_reload():
    async def scenario(cluster):
        result = start_request(cluster, "70B")
        await trio.sleep(60)
        cluster.loop.unload_model("70B")
        await trio.sleep(5)
        assert result[0].kind == "unloaded" and not cluster.machines["a"].reservations

        cluster.keep_loaded("70B")
        await cluster.wait_until_ready("70B")
        cluster.kill_node("b")
        await trio.sleep(HOUR)
        assert "node b was lost" in cluster.loop.state.models["70B"].problem.format_message("70B", {})
        cluster.join_node("b")
        with trio.fail_after(200):
            await cluster.wait_until_ready("70B")
        assert cluster.loop.state.models["70B"].problem is None

    run_simulation(scenario, make_machine_pair())


def test_failed_dry_run_evicts_idle_model():
    async def scenario(cluster):
        await cluster.send_request("70B")
        model_planner = cluster.loop.registrations["120B"].model_planner
        estimate = model_planner.create_plan

        async def create_plan(resources, limits=NO_SIZE_LIMITS):
            if resources.available_bytes < 100 * GIB:
                raise NoFitError("The dry run found more.")
            return await estimate(resources, limits)

        model_planner.create_plan = create_plan
        assert await cluster.send_request("120B") == "completed" and not cluster.get_phases("70B")

    run_simulation(scenario, [SimulatedMachine("a", 120)])


def test_cluster_change_clears_problem():
    async def scenario(cluster):
        cluster.kill_node("b")
        assert (await cluster.send_request("70B")).kind == "no_memory" and cluster.loop.state.models["70B"].problem
        cluster.join_node("b")
        await trio.sleep(1)
        assert cluster.loop.state.models["70B"].problem is None and not cluster.loads

    run_simulation(scenario, make_machine_pair())


@pytest.mark.parametrize(("queue_seconds", "load_count"), [(200, 1), (2000, 2)])
def test_replica_requires_long_queue(queue_seconds, load_count):
    async def scenario(cluster):
        await cluster.send_request("70B")
        for _ in range(3):
            start_request(cluster, "70B", queue_seconds)
        await trio.sleep(2 * HOUR)
        assert len(cluster.loads) == load_count and cluster.get_phases("70B") == ["ready"]

    run_simulation(scenario, [SimulatedMachine("a", 48), SimulatedMachine("b", 48)])


@pytest.mark.parametrize(("busy_seconds", "migrates"), [(30, False), (5 * HOUR, True)])
def test_upgrade_requires_payback(busy_seconds, migrates):
    async def scenario(cluster):
        cluster.kill_node("fast")
        await cluster.send_request("70B", busy_seconds)
        cluster.join_node("fast")
        await trio.sleep(2 * HOUR)
        assert len(cluster.loads) == 1 + migrates and cluster.get_phases("70B") == ["ready"]

    run_simulation(scenario, [SimulatedMachine("a", 48), SimulatedMachine("fast", 20, memory_speed=900)])


@pytest.mark.parametrize(
    ("needed", "victims"),
    [(set(), set()), ({"new"}, {"new"}), ({"busy"}, {"busy"}), (1, {"old"}), (2, {"old", "new"})],
)
async def test_select_victims(needed, victims):
    async def find_candidate(evicted):
        fits = len(evicted) >= needed if isinstance(needed, int) else set(evicted) >= needed
        return CandidatePlan(None, ContextConfig(1), 1, 1) if fits else None

    assert await select_victims(["old", "new", "busy"], 2, find_candidate) == victims


def run_chaos_scenario(fault_count, seed):
    """Inject outages, kills and joins about ten minutes apart, under agents, bursts and clients that time out."""
    sizes = ((192, 80, 0.11), (128, 400, 0.11), (128, 60, 0.3), (96, 250, 0.03), (64, 50, 0.012), (48, 900, 0.11))
    machines = [SimulatedMachine(f"m{number}", *size) for number, size in enumerate(sizes)]

    async def scenario(cluster):
        generator, stop_event, faulty_nodes = cluster.random, trio.Event(), set()

        async def run_client(model):
            while not stop_event.is_set():
                await trio.sleep(generator.expovariate(1 / (8 * HOUR)))
                timeout = generator.choice((600, 1e9, 1e9))
                for _ in range(generator.choice((1, 5, 20))):
                    async with trio.open_nursery() as burst:
                        for _ in range(generator.choice((1, 1, 1, 6))):
                            burst.start_soon(cluster.send_request, model, generator.choice((5, 60, 900)), timeout)
                    await trio.sleep(generator.expovariate(1 / 10))

        async def inject_fault(name):
            if generator.random() < 0.04:
                cluster.kill_node(name)
                await trio.sleep(generator.choice((5, 120, 3 * HOUR)))
                cluster.join_node(name)
            else:
                await cluster.disconnect_node(name, generator.choices((1, 5, 11, 30, 90), (8, 8, 4, 4, 1))[0])
            faulty_nodes.discard(name)

        cluster.keep_loaded("70B")
        cluster.keep_loaded("405B")
        async with trio.open_nursery() as nursery:
            for model in MODELS:
                nursery.start_soon(run_client, model)
            for _ in range(fault_count):
                await trio.sleep(generator.expovariate(1 / 600))
                faulty_nodes.add(name := generator.choice(sorted(cluster.machines.keys() - faulty_nodes)))
                nursery.start_soon(inject_fault, name)
            stop_event.set()
            nursery.cancel_scope.relative_deadline = 30 * 24 * HOUR
        assert not nursery.cancel_scope.cancelled_caught, "a request never ended"
        for model in MODELS:
            assert await cluster.send_request(model) == "completed"

    cluster = run_simulation(scenario, machines, seed=seed)
    load_times = sorted(load._load_seconds for load in cluster.loads)
    print(f"{fault_count} faults: {dict(cluster.outcomes)}; completed: {dict(cluster.success_counts)}")
    print(f"{len(load_times)} loads, of {load_times[0]:.0f} s to {load_times[-1] / HOUR:.1f} h")
    print(f"the longest wait for a slot was {max(cluster.max_waits.values()) / HOUR:.1f} h")
    # In the worst case a request loses two loads, and each attempt waits for the load and time slice of every model.
    assert max(cluster.max_waits.values()) < 3 * len(MODELS) * 2 * load_times[-1]
    assert all(cluster.success_counts[model] > fault_count / 100 for model in MODELS), "a model starved"


def test_two_hundred_faults():
    run_chaos_scenario(200, seed=1)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_ten_thousand_faults():
    run_chaos_scenario(10_000, seed=2)


def test_replaced_planner_restarts_planning():
    async def scenario(cluster):
        old = cluster.loop.registrations["70B"]
        new_planner = FakeModelPlanner(cluster, MODELS["70B"])
        new_planner.profile_model = mock.AsyncMock()
        cluster.nursery.start_soon(cluster.send_request, "70B")
        await trio.sleep(0.05)
        assert cluster.loop.state.models["70B"].planning_task
        cluster.loop.register_model("70B", replace(old, model_planner=new_planner))
        await cluster.wait_until_ready("70B")
        new_planner.profile_model.assert_awaited_once()

    run_simulation(scenario, [SimulatedMachine("a", 80)])
