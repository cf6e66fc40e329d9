"""The layer split search, the choice of context configuration, and the accounting of available memory."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.cluster.resources import NodeView, compute_available_resources
from coordinator.planner import load_time, plan, search
from coordinator.planner.device_constraints import DeviceConstraints
from coordinator.planner.inputs import DeviceResources, ModelRequirements
from coordinator.planner.plan import PlanConstraints
from coordinator.planner.refusal import build_no_fit_error
from p2p.auth.admission import PeerInfo
from p2p.streams.link_probe import LinkStats
from tests.support.fake_planners import compute_memory
from tests.support.simulated_clusters import GIB, GPT_OSS_120B, LLAMA_70B, MIB, make_cluster, make_node
from worker.engines.llama import flags
from worker.protocol.layout import CPU, ContextConfig, Layout, Stage
from worker.protocol.messages import DeviceStatus, ReservationStatus, WorkerStatus


def list_stage_devices(choice):
    return [(stage.node, stage.device) for stage in choice.layout.stages]


@st.composite
def generate_problems(draw):
    weights = draw(st.lists(st.integers(100 * MIB, 900 * MIB), min_size=1, max_size=40))
    experts = tuple(size * 9 // 10 for size in weights) if draw(st.booleans()) else (0,) * len(weights)
    last_split_point = draw(st.sampled_from([len(weights) - 1, len(weights) // 2]))
    requirements = ModelRequirements(
        weight_bytes=tuple(weights),
        expert_bytes=experts,
        dense_read_bytes=tuple(size - part for size, part in zip(weights, experts, strict=True)),
        expert_read_bytes=tuple(part // 10 for part in experts),
        cache_bytes=tuple(draw(st.sampled_from([MIB, 60 * MIB])) for _ in weights),
        compute_bytes=200 * MIB,
        output_bytes=400 * MIB,
        output_extra_bytes=MIB,
        host_bytes=300 * MIB,
        activation_bytes=16384,
        split_points=(*range(last_split_point + 1), len(weights)),
    )
    nodes = []
    for number in range(draw(st.integers(1, 6))):
        gpus = draw(st.lists(st.tuples(st.floats(0, 12), st.integers(5, 900)), max_size=2))
        nodes.append(make_node(f"n{number}", draw(st.floats(0, 10)), *gpus, ram_speed=draw(st.integers(10, 80))))
    resources = make_cluster(*nodes, round_trip=draw(st.sampled_from([0.0005, 0.03])))
    if draw(st.booleans()):  # all on one machine
        shared = {
            n: replace(s, devices=tuple(replace(o, pool=o.name) for o in s.devices)) for n, s in resources.nodes.items()
        }
        resources = replace(resources, nodes=shared, pools=dict.fromkeys((CPU, "CUDA0", "CUDA1"), 9 * GIB))
    return requirements, resources


@given(generate_problems(), st.lists(st.integers(0, 3), max_size=3).filter(lambda shares: not shares or any(shares)))
def test_layout_is_valid_for_any_cluster(problem, shares):
    requirements, resources = problem
    choice = (
        search.apply_layer_shares(requirements, resources, shares)
        if shares
        else search.find_layer_split(requirements, resources)
    )
    if choice is None:
        assert (
            shares
            or max(s.get_device(CPU).available_bytes for s in resources.nodes.values())
            < requirements.min_bytes + 1.5 * GIB
        )
        return
    layout = choice.layout
    layers = [layer for s in layout.stages for layer in range(s.first_layer, s.first_layer + s.layer_count)]
    assert layers == list(range(len(requirements.weight_bytes)))
    assert all(stage.first_layer in requirements.split_points for stage in layout.stages)
    assert not plan.compute_overcommit(compute_memory(requirements, layout), resources)
    assert all(s.first_layer == 0 for s in layout.stages if (s.node, s.device) == (layout.head, CPU))
    endpoints = {node: f"127.0.0.1:{node[1]}" for node in layout.shards}
    placement = flags.build_placement(layout, endpoints, tied_output=False, trailing_layers=0)
    on_head_cpu = sum(s.layer_count for s in layout.stages if (s.node, s.device) == (layout.head, CPU))
    assert sum(placement.shares) in (0, len(layers) - on_head_cpu + 1)


def compute_cost(choice):
    return choice.decode_seconds + choice.load_seconds / load_time.TOKENS_PER_LOAD


def remove_device(resources, node, device):
    """Return `resources` without `device`. Removing a CPU removes its whole node."""
    nodes = {
        id: replace(member, devices=tuple(other for other in member.devices if (id, other.name) != (node, device)))
        for id, member in resources.nodes.items()
        if (id, CPU) != (node, device)
    }
    return replace(resources, nodes=nodes)


@given(generate_problems(), st.booleans())
def test_extra_device_never_worsens_plan(problem, has_file):
    """The cost includes the amortized load. The only tolerance is the discount for a head with the model's files."""
    requirements, resources = problem
    resources = resources if has_file else replace(resources, local_node_id=None)
    with_all = search.find_layer_split(requirements, resources)
    for node in resources.nodes.values():
        for other in node.devices:
            if fewer := search.find_layer_split(requirements, remove_device(resources, node.id, other.name)):
                assert with_all is not None
                assert (
                    compute_cost(with_all)
                    <= compute_cost(fewer) / (search.LOCAL_HEAD_DISCOUNT if has_file else 1) + 2e-6
                )


@pytest.mark.parametrize("others", [0, 40])
@pytest.mark.parametrize("vram", [0.7, 1.2, 2, 3])
def test_small_gpu_does_not_block_moe_in_ram(vram, others):
    small_nodes = [make_node(f"n{number}", 0.5) for number in range(others)]
    alone = search.find_layer_split(GPT_OSS_120B, make_cluster(make_node("desk", 128), *small_nodes))
    assert (
        search.find_layer_split(
            GPT_OSS_120B, make_cluster(make_node("desk", 128, (vram, 100)), *small_nodes)
        ).decode_seconds
        <= alone.decode_seconds
    )
    assert search.apply_layer_shares(GPT_OSS_120B, make_cluster(make_node("desk", 128, (vram, 100))), [1])


def test_small_gpu_spills_whole_layers_to_ram():
    choice = search.find_layer_split(GPT_OSS_120B, make_cluster(make_node("desk", 128, (2.5, 300), ram_speed=20)))
    assert list_stage_devices(choice) == [("desk", CPU), ("desk", "CUDA0")]
    assert choice.layout.stages[1].experts_in_ram == choice.layout.stages[1].layer_count > 10


def test_node_without_engine_is_never_head():
    nodes = make_cluster(make_node("home", 4), replace(make_node("new", 64, (80, 2500)), can_be_head=False))
    assert search.find_layer_split(LLAMA_70B, nodes).layout == Layout("home", (Stage("new", "CUDA0", 0, 80),))
    assert search.apply_layer_shares(LLAMA_70B, replace(nodes, local_node_id=None), [0, 1]).layout.head == "home"


def test_model_runs_unsplit_on_fastest_worker():
    choice = search.find_layer_split(
        LLAMA_70B, make_cluster(make_node("home", 64), make_node("h100", 32, (80, 2500)), make_node("b", 16, (24, 800)))
    )
    assert list_stage_devices(choice) == [("h100", "CUDA0")]
    assert (choice.layout.head, choice.layout.output_device) == ("h100", "CUDA0")


def test_fast_gpus_fill_first():
    nodes = (
        make_node("home", 128),
        make_node("a", 16, (24, 800)),
        make_node("b", 16, (24, 800)),
        make_node("old", 16, (8, 150)),
    )
    assert sorted(list_stage_devices(search.find_layer_split(LLAMA_70B, make_cluster(*nodes)))) == [
        ("a", "CUDA0"),
        ("b", "CUDA0"),
    ]


def test_slowest_device_gets_remainder():
    choice = search.find_layer_split(
        LLAMA_70B, make_cluster(make_node("home", 64, (24, 800)), make_node("b", 0.5, (16, 400)))
    )
    layers = {(stage.node, stage.device): stage.layer_count for stage in choice.layout.stages}
    assert layers == {("home", CPU): 3, ("b", "CUDA0"): 30, ("home", "CUDA0"): 47}


def test_low_latency_beats_slightly_faster_node():
    resources = make_cluster(
        make_node("home", 16, (24, 800)), make_node("far", 16, (24, 900)), make_node("near", 16, (24, 800))
    )
    resources = replace(resources, get_link=lambda *pair: LinkStats(0.08 if "far" in pair else 0.001, 1e8))
    assert {node for node, _ in list_stage_devices(search.find_layer_split(LLAMA_70B, resources))} == {"home", "near"}


def test_ring_groups_nearby_nodes():
    resources = make_cluster(*(make_node(name, 4, (13.5, 500)) for name in ("a1", "b1", "a2", "b2")))
    resources = replace(resources, get_link=lambda one, other: LinkStats(0.001 if one[0] == other[0] else 0.05, 1e8))
    sites = "".join(node[0] for node, _ in list_stage_devices(search.find_layer_split(LLAMA_70B, resources)))
    assert sites in ("aabb", "abba")


def test_moe_offloads_experts_to_ram():
    choice = search.find_layer_split(GPT_OSS_120B, make_cluster(make_node("home", 8), make_node("desk", 64, (16, 600))))
    (stage,) = choice.layout.stages
    assert (stage.node, stage.device, stage.layer_count) == ("desk", "CUDA0", 36)
    assert 28 <= stage.experts_in_ram <= 30
    assert 15 < 1 / choice.decode_seconds < 30, "only the active experts are read"


def test_spare_node_takes_over_fixed_share():
    nodes = [make_node(name, 64) for name in ("home", "a", "c", "d")]
    choice = search.apply_layer_shares(
        LLAMA_70B, make_cluster(*nodes), (0, 1, 2, 1), previous_nodes=("home", "b", "c", "d")
    )
    assert [(stage.node, stage.layer_count) for stage in choice.layout.stages] == [("a", 20), ("c", 40), ("d", 20)]


def get_requirements(config):
    return replace(LLAMA_70B, cache_bytes=(4096 * config.kv_cache_tokens,) * 80)


@pytest.mark.parametrize(
    ("vram", "config"), [(140, ContextConfig(32768, 4)), (54, ContextConfig(32768)), (48, ContextConfig(16384))]
)
def test_context_shrinks_before_adding_slow_node(vram, config):
    candidate = plan.find_candidate(
        get_requirements,
        make_cluster(make_node("home", 4, (vram, 900)), make_node("slow", 64)),
        PlanConstraints(131072),
    )
    assert (candidate.context_config, list_stage_devices(candidate)) == (config, [("home", "CUDA0")])


def test_requested_context_never_shrinks():
    nodes, constraints = (
        make_cluster(make_node("home", 4, (48, 900)), make_node("slow", 64)),
        PlanConstraints(131072, context_size=32768),
    )
    assert plan.find_candidate(get_requirements, nodes, constraints).context_config.context_size == 32768
    small = make_cluster(make_node("a", 8), make_node("b", 10))
    assert plan.find_candidate(get_requirements, small, constraints) is None


def test_out_of_memory_lowers_device_limit():
    nodes, constraints = (
        make_cluster(make_node("home", 4, (24, 900)), make_node("b", 4, (40, 400))),
        PlanConstraints(4096),
    )
    planned_bytes = []
    for _ in range(3):
        candidate = plan.find_candidate(get_requirements, nodes, constraints)
        planned_bytes.append(
            compute_memory(get_requirements(candidate.context_config), candidate.layout)["home"]["CUDA0"]
        )
        constraints = replace(
            constraints,
            device_constraints=constraints.device_constraints.with_out_of_memory(
                {("home", "CUDA0"): planned_bytes[-1]}
            ),
        )
    assert planned_bytes[2] <= 0.9 * planned_bytes[1] <= 0.81 * planned_bytes[0]
    restricted = replace(constraints, device_constraints=DeviceConstraints().with_out_of_memory({("b", "CUDA0"): GIB}))
    assert "CUDA0 on b ran out of memory" in str(build_no_fit_error("big", get_requirements, nodes, restricted))


def test_placement_flags_follow_ring_order():
    stages = Stage("h", CPU, 0, 2), Stage("h", "CUDA0", 2, 3), Stage("b", "CUDA0", 5, 4, 2), Stage("c", CPU, 9, 1)
    layout = Layout("h", stages, "CUDA0")
    placement = flags.build_placement(layout, {"b": "B", "c": "C"}, tied_output=True, trailing_layers=3)
    assert flags._build_placement_flags(placement) == [
        *("--rpc", "B,C", "-fit", "off", "--device", "CUDA0,RPC0,RPC1,RPC2", "-ngl", 12, "-ts", "3,4,0,5"),
        *("-ot", rf"^blk\.(5|6)\.{flags.EXPERTS_PATTERN}=RPC1[B],^(output|token_embd)=CUDA0"),
    ]
    assert layout.get_boundary_tensors("b") == {b"l_out-8", b"norm-9"}
    assert not layout.get_boundary_tensors("c")


def make_node_view(name, free, used=0, reservations=()):
    gpu = DeviceStatus("CUDA0", "", "one card", 24 * GIB, free * GIB, 24 * GIB, used * GIB, 1e9)
    return NodeView(PeerInfo(name, name, ()), "live", WorkerStatus((gpu,), 1, reservations=tuple(reservations)))


def test_shared_gpu_memory_counts_once_during_load():
    planned, reservation = {"d": {"a": {"CUDA0": 10 * GIB}}}, [ReservationStatus("d", {"CUDA0": 10 * GIB})]
    stages = [
        ([make_node_view("a", 24), make_node_view("b", 24)], planned),
        ([make_node_view("a", 24, 0, reservation), make_node_view("b", 24)], planned),
        ([make_node_view("a", 18, 6, reservation), make_node_view("b", 18)], planned),
        ([make_node_view("a", 14, 10, reservation), make_node_view("b", 14)], {}),  # ended, but not yet freed
    ]
    for nodes, reservations in stages:
        assert compute_available_resources(nodes, reservations).available_bytes == 13.5 * GIB
        assert compute_available_resources(nodes, reservations, excluded_ids={"d"}).available_bytes == 23.5 * GIB
    assert compute_available_resources(nodes, reservations).nodes["b"].devices == (
        DeviceResources("CUDA0", 13.5 * GIB, 1e9, "one card"),
    )


def test_ram_headroom_is_reserved():
    ram = DeviceStatus(CPU, "", "ram", 64 * GIB, 60 * GIB, 64 * GIB, 0, 1e9)
    resources = compute_available_resources([NodeView(PeerInfo("a", "a", ()), "live", WorkerStatus((ram,), 1))], {})
    assert 58 * GIB < resources.nodes["a"].available_bytes == resources.pools["ram"] < 59 * GIB


def test_load_time_outweighs_small_speedup():
    nodes = make_cluster(make_node("home", 16, (48, 900)), make_node("other", 16, (48, 1100)))
    assert search.find_layer_split(LLAMA_70B, nodes).layout.get_layers("other") == list(range(80))
    over_wifi = replace(nodes, get_link=lambda *_: LinkStats(0.003, 5e6))
    choice = search.find_layer_split(LLAMA_70B, over_wifi)
    assert choice.layout.head == "home" and not choice.layout.shards and 80 < choice.load_seconds < 90
    warm = replace(nodes.nodes["other"], cached_layers={LLAMA_70B.weights_key: range(-1, 80)})
    assert search.find_layer_split(
        LLAMA_70B, replace(over_wifi, nodes=nodes.nodes | {"other": warm})
    ).layout.get_layers("other")


def test_only_head_weights_must_fit_disk():
    small_disk = replace(make_node("big", 16, (80, 2500)), disk_available_bytes=10 * GIB)
    assert search.find_layer_split(LLAMA_70B, make_cluster(make_node("home", 4), small_disk)).layout.head == "home"
    alone, constraints = replace(make_cluster(small_disk), local_node_id=None), PlanConstraints(4096)
    assert plan.find_candidate(get_requirements, alone, constraints) is None
    assert "As the head, big could keep only 10.0 GiB on its disk" in str(
        build_no_fit_error("m", get_requirements, alone, constraints)
    )
