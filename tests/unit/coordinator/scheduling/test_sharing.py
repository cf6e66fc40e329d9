"""Models that are used together share memory, simulated with a model of 200 GiB that takes 7 minutes to load."""

import random
from dataclasses import replace

import pytest
import trio

from tests.support.fake_planners import SimulatedModel
from tests.support.simulation import SimulatedMachine, run_simulation
from worker.protocol.layout import ContextConfig

HOUR = 3600
CHAT, EMBED = SimulatedModel(200, 16), SimulatedModel(8, 16, is_generative=False)
# Beside the 2 GiB of headroom, 220 GiB fit `CHAT` alone with a context of 32,768, or both with one of 16,384.
TIGHT = 222
LONG_SWEEP = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]


def simulate(scenario, memory=(TIGHT,), models=None, **options):
    """Run `scenario` with `models` on machines that are given as `SimulatedMachine`s or as sizes in GiB."""

    async def run_with_models(cluster):
        for name, model in (models or {"chat": CHAT, "embed": EMBED}).items():
            cluster.add_model(name, model)
        await scenario(cluster)

    machines = [
        size if isinstance(size, SimulatedMachine) else SimulatedMachine(f"m{index}", size, link_speed=1)
        for index, size in enumerate(memory)
    ]
    return run_simulation(run_with_models, machines, **options)


async def run_turns(cluster, names=("chat", "embed"), turn_count=4):
    for name in tuple(names) * turn_count:
        assert await cluster.send_request(name, 0.2 if name == "embed" else 30) == "completed"
        await trio.sleep(2)


def list_warnings(cluster):
    return [note for load in cluster.loads for note in load.plan.notes]


@pytest.mark.parametrize("order", [("chat", "embed"), ("embed", "chat")])
@pytest.mark.parametrize("memory", [(TIGHT,), (112, 112)])
def test_unknown_companion_costs_one_reload(order, memory):
    async def scenario(cluster):
        await run_turns(cluster, order, 1)
        await trio.sleep(1200)
        first_turn_loads = cluster.count_loads()
        await run_turns(cluster, order, 50)
        assert cluster.count_loads() == first_turn_loads and first_turn_loads.total() <= 3
        assert first_turn_loads[order[1]] == 1
        assert cluster.get_config("chat") == ContextConfig(16384) and not list_warnings(cluster)

    simulate(scenario, memory)


@pytest.mark.parametrize("order", [("chat", "embed"), ("embed", "chat")])
@pytest.mark.parametrize("method", ["pin_model", "keep_loaded"])
@pytest.mark.parametrize("seed", range(3))
def test_known_companions_load_once(order, method, seed):
    async def scenario(cluster):
        for name in order:
            getattr(cluster, method)(name)
        await trio.sleep(HOUR)
        assert cluster.get_phases("chat") == cluster.get_phases("embed") == ["ready"]
        await run_turns(cluster, order)
        assert cluster.count_loads() == {"chat": 1, "embed": 1}

    simulate(scenario, seed=seed)


@pytest.mark.parametrize("unload", ["by hand", "idle timeout"])
def test_companions_are_remembered_across_unload(unload):
    async def scenario(cluster):
        await run_turns(cluster)
        for name in ("chat", "embed") if unload == "by hand" else ():
            cluster.loop.unload_model(name)
        await trio.sleep(20 * HOUR)
        assert not cluster.loop.state.deployments
        cluster.loads.clear()
        await run_turns(cluster)
        assert cluster.count_loads() == {"chat": 1, "embed": 1}

    simulate(scenario, idle_timeout=HOUR)


def test_pinned_model_is_resized_but_never_evicted():
    async def scenario(cluster):
        cluster.pin_model("chat")
        await trio.sleep(HOUR)
        assert cluster.get_config("chat") == ContextConfig(32768)
        await run_turns(cluster, ["embed"], 1)
        assert (await cluster.send_request("large")).pinned_models == ("chat",)
        await trio.sleep(HOUR)
        assert cluster.get_phases("chat") == cluster.get_phases("embed") == ["ready"]

    simulate(scenario, models={"chat": CHAT, "embed": EMBED, "large": SimulatedModel(100, 1)})


def test_spare_slots_give_way_before_context():
    async def scenario(cluster):
        await run_turns(cluster, ["chat"], 1)
        assert cluster.get_config("chat") == ContextConfig(32768, 2)
        await run_turns(cluster, ["other", "chat"])
        assert cluster.get_config("chat") == ContextConfig(32768) and cluster.count_loads() == {"chat": 2, "other": 1}

    simulate(scenario, [255], {"chat": CHAT, "other": SimulatedModel(30, 2)})


def test_unrelated_model_is_evicted_rather_than_context_reduced():
    async def scenario(cluster):
        await run_turns(cluster, ["embed"], 1)
        await trio.sleep(HOUR)
        await run_turns(cluster, ["chat"], 1)
        assert cluster.get_config("chat") == ContextConfig(32768) and not cluster.get_phases("embed")

    simulate(scenario)


@pytest.mark.parametrize("chat", [replace(CHAT, context_size=32768), CHAT], ids=["requested", "needed"])
def test_requested_or_needed_context_never_shrinks(chat):
    async def scenario(cluster):
        cluster.pin_model("chat")
        assert await cluster.send_request("chat", token_count=100 if chat.context_size else 15_000) == "completed"
        assert (await cluster.send_request("embed")).pinned_models == ("chat",)
        await trio.sleep(HOUR)
        outcome = await cluster.send_request("embed")
        assert (outcome == "completed") == (chat.context_size is None), "a need lasts only while conversations run"

    simulate(scenario, models={"chat": chat, "embed": EMBED})


def test_long_prompt_grows_reduced_context():
    async def scenario(cluster):
        await run_turns(cluster)
        assert await cluster.send_request("chat", token_count=40_000) == "too_long"
        assert cluster.count_loads()["chat"] == 2
        async with trio.open_nursery() as sub_agents:
            for _ in range(3):
                sub_agents.start_soon(lambda: cluster.send_request("chat", token_count=21_000))
        assert cluster.outcomes["too_long"] == 1 and cluster.count_loads()["chat"] == 3
        assert cluster.get_config("chat").context_size == 32768

    simulate(scenario)


def test_long_prompt_never_evicts_pinned_model():
    async def scenario(cluster):
        cluster.pin_model("embed")
        await run_turns(cluster)
        assert await cluster.send_request("chat", token_count=21_000) == "too_long"
        await run_turns(cluster)
        assert cluster.count_loads() == {"chat": 1, "embed": 1}

    simulate(scenario)


@pytest.mark.parametrize(
    ("request_count", "keeps_companion", "slot_count"), [(1, False, 1), (4, True, 1), (4, False, 2)]
)
def test_slots_grow_back_only_if_worth_a_reload(request_count, keeps_companion, slot_count):
    async def scenario(cluster):
        cluster.keep_loaded("other")
        await run_turns(cluster, ["chat"], 1)
        if not keeps_companion:
            cluster.loop.unload_model("other")
        for _ in range(10):
            async with trio.open_nursery() as sub_agents:
                for _ in range(request_count):
                    sub_agents.start_soon(cluster.send_request, "chat", 60)
            await trio.sleep(600)
        assert cluster.get_config("chat").slot_count == cluster.count_loads()["chat"] == slot_count

    simulate(scenario, [255], {"chat": CHAT, "other": SimulatedModel(30, 2)})


def make_fast_and_slow_machines(fast_gib):
    return [SimulatedMachine("fast", fast_gib, 900, link_speed=1), SimulatedMachine("slow", 300, 50, link_speed=1)]


def test_embedding_model_never_displaces_large_model_for_speed():
    async def scenario(cluster):
        await run_turns(cluster, turn_count=20)
        assert cluster.count_loads() == {"chat": 1, "embed": 1}

    simulate(scenario, make_fast_and_slow_machines(207))


def test_model_switch_evicts_rather_than_running_slowly():
    async def scenario(cluster):
        await run_turns(cluster, ["chat", "other"], 1)
        (deployment,) = cluster.loop.state.deployments.values()
        assert (deployment.model, deployment.nodes) == ("other", ["fast"]) and len(cluster.loads) == 2

    simulate(scenario, make_fast_and_slow_machines(TIGHT), {"chat": CHAT, "other": CHAT})


def test_slowed_model_takes_memory_of_unused_companion():
    async def scenario(cluster):
        await run_turns(cluster, ["chat", "small"], 1)
        assert cluster.loads[-1].plan.layout.shards or cluster.loads[-1].plan.layout.head == "slow"
        for _ in range(10):
            await cluster.send_request("small", 60)
            await trio.sleep(400)
        (deployment,) = cluster.loop.state.deployments.values()
        assert deployment.nodes == ["fast"] and cluster.count_loads() == {"chat": 1, "small": 2}

    simulate(scenario, make_fast_and_slow_machines(205), {"chat": CHAT, "small": SimulatedModel(1.5, 1)})


@pytest.mark.parametrize(
    ("chat", "machine", "max_models", "remedy"),
    [
        (CHAT, TIGHT, 1, "set --max-active-backends to 2, without --single-active-backend"),
        (replace(CHAT, context_size=32768), TIGHT, 0, "set `context_size: 16384` for chat"),
        (replace(CHAT, context_size=8192, parallel=4), TIGHT, 0, "set `parallel: 1` for chat"),
        (CHAT, SimulatedMachine("m0", 208, total_gib=256), 0, "raise --memory on m0"),
        (CHAT, 208, 0, "add a worker, or use a smaller quantisation"),
    ],
)
def test_thrashing_warning_names_remedy(chat, machine, max_models, remedy):
    async def scenario(cluster):
        await run_turns(cluster, ["chat", "embed", "chat"], 1)
        assert not list_warnings(cluster), "one return to a model is not thrashing"
        await run_turns(cluster, ["embed"], 1)
        (warning,) = list_warnings(cluster)
        assert "chat and embed keep evicting each other" in warning
        assert warning.endswith(f"To keep them loaded, {remedy}.")

    simulate(scenario, [machine], {"chat": chat, "embed": EMBED}, max_models=max_models)


def generate_models(generator):
    """Return two to four models, and the memory that they need together with the shortest contexts."""
    models = {}
    for index in range(generator.randint(2, 4)):
        weights_gib = generator.choice([1, 8, 30, 60, 200])
        models[f"model{index}"] = SimulatedModel(
            weights_gib,
            generator.choice([4, 16, 32]),
            is_generative=weights_gib > 8 or generator.random() < 0.5,
            context_size=generator.choice([None, None, None, 8192]),
            parallel=generator.choice([None, None, None, 2]),
        )
    return models, sum(
        model.weights_gib + 0.2 + model.cache_gib * (model.context_size or 4096) * (model.parallel or 1) / 32768
        for model in models.values()
    )


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=LONG_SWEEP)])
def test_models_that_fit_together_stop_reloading(seeds):
    for seed in seeds:
        generator = random.Random(seed)
        models, required_gib = generate_models(generator)

        async def scenario(cluster, generator=generator, names=tuple(models), seed=seed):
            known = [name for name in names if generator.random() < 0.4]
            for name in known:
                generator.choice([cluster.pin_model, cluster.keep_loaded])(name)
            await run_turns(cluster, generator.sample(names, len(names)), 1)
            await run_turns(cluster, generator.sample(names, len(names)), 1)
            loads = cluster.count_loads()
            # A model reloads at most once for each model that was not known when it loaded.
            assert max(loads.values()) <= 1 + len(names) - len(known), f"seed {seed}: {loads}"
            await run_turns(cluster, generator.choices(names, k=60), 1)
            assert cluster.count_loads() == loads and not list_warnings(cluster), f"seed {seed}"

        simulate(scenario, [2 + required_gib * generator.uniform(1, 1.3)], models, seed=seed)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 150), marks=LONG_SWEEP)])
def test_contending_clients_never_starve_or_livelock(seeds):
    """The models need not fit together, and clients overlap, cancel and send long prompts while a node restarts."""
    for seed in seeds:
        generator = random.Random(seed)
        models, required_gib = generate_models(generator)
        sizes = [2 + required_gib * generator.uniform(0.3, 0.9) for _ in range(2)]
        machines = [
            SimulatedMachine(f"m{index}", size, generator.choice([100, 400]), 1) for index, size in enumerate(sizes)
        ]

        async def scenario(cluster, generator=generator, names=tuple(models), seed=seed):
            async def run_client(name):
                for _ in range(12):
                    await trio.sleep(generator.choice([1, 1, 30, 600, HOUR]))
                    timeout, token_count = generator.choice([100, 1e9, 1e9]), generator.choice([100] * 6 + [20_000])
                    await cluster.send_request(name, generator.choice([1, 30, 300]), timeout, token_count)

            for name in names:
                if generator.random() < 0.3:
                    cluster.pin_model(name)
            with trio.fail_after(100 * HOUR):
                async with trio.open_nursery() as clients:
                    for name in names * 2:
                        clients.start_soon(run_client, name)
                    await trio.sleep(generator.uniform(0, 2 * HOUR))
                    await cluster.disconnect_node("m1", 90)
            await trio.sleep(2 * HOUR)
            load_count = len(cluster.loads)
            assert load_count <= cluster.outcomes.total(), f"seed {seed}: more loads than requests"
            assert max(cluster.max_waits.values(), default=0) < 3 * HOUR, f"seed {seed}"
            await trio.sleep(10 * HOUR)
            assert len(cluster.loads) == load_count, f"seed {seed}: a model reloaded while no request came"

        simulate(scenario, machines, models, seed=seed)
