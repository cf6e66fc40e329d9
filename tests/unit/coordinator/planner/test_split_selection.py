"""The choice between a layer split and a tensor split."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.planner import hypothetical_clusters, split_selection
from tests.support.simulated_clusters import GIB, GPT_OSS_120B, LLAMA_70B, get_overhead_bytes, make_cluster, make_node
from worker.protocol.layout import CPU, parse_slices_key

LAN, WIFI = 0.0004, 0.008


def make_cpu_nodes(*sizes, speed=50):
    return [make_node(name, size, ram_speed=speed) for name, size in zip("abcdefghijkl", sizes, strict=False)]


def run_selection(*nodes, requirements=LLAMA_70B, round_trip=LAN, mode="auto", **changes):
    return split_selection.select_split(
        requirements, replace(make_cluster(*nodes, round_trip=round_trip), **changes), mode
    )


def test_wired_cpus_use_tensor_split():
    single, split = run_selection(*make_cpu_nodes(64)), run_selection(*make_cpu_nodes(64, 64, 64, 64))
    assert split.layout.shares == (1, 1, 1, 1) and split.uses_extra_nodes
    assert split.decode_seconds < single.decode_seconds / 1.5 and split.prefill_seconds < single.prefill_seconds


@pytest.mark.parametrize(
    "arguments",
    [
        {"round_trip": WIFI},
        {"requirements": replace(LLAMA_70B, slicing=None)},
        {"mode": "layer"},
        {"occupied_nodes": frozenset("bcd")},
    ],
)
def test_model_stays_on_one_node_without_gain(arguments):
    choice = run_selection(*make_cpu_nodes(64, 64, 64, 64), **arguments)
    assert not choice.layout.shards and not choice.uses_extra_nodes


def test_fast_gpus_keep_layer_split():
    choice = run_selection(*(make_node(name, 32, (24, 900)) for name in "abc"))
    assert choice.layout.split_mode == "layer" and choice.layout.shards


def test_colocated_workers_avoid_tensor_split():
    workers = [replace(node, devices=(replace(node.devices[0], pool="one"),)) for node in make_cpu_nodes(64, 64, 64)]
    assert not run_selection(*workers).layout.shares


def test_shares_follow_device_resources():
    unequal_nodes = make_node("a", 64, ram_speed=90), make_node("b", 64, ram_speed=30)
    assert run_selection(*unequal_nodes, mode="tensor").layout.shares == (3, 1)
    assert run_selection(make_node("a", 64, ram_speed=52), make_node("b", 64, ram_speed=49)).layout.shares == (1, 1)
    large, small = run_selection(*make_cpu_nodes(64, 12), mode="tensor").layout.shares
    assert 0.2 < small / (large + small) < 0.3


def test_cached_slices_keep_their_ranks():
    requirements, all_layers = replace(LLAMA_70B, weights_key="k"), range(-1, 80)
    nodes = make_cpu_nodes(64, 64, 64)
    nodes[0] = replace(nodes[0], cached_layers={"k/1,1,1/2": all_layers})
    nodes[2] = replace(nodes[2], cached_layers={"k/1,1,1/0": all_layers})
    choice = run_selection(*nodes, requirements=requirements)
    assert choice.layout.rpc_nodes == ["c", "b", "a"]
    assert parse_slices_key(choice.layout.get_weights_key("k", "b")) == ("k", (1, 1, 1), 1)


NODE_SPECS = st.tuples(st.integers(4, 128), st.integers(10, 200), st.lists(st.integers(4, 48), max_size=1))


@settings(max_examples=60)
@given(
    st.sampled_from([LLAMA_70B, GPT_OSS_120B]), st.lists(NODE_SPECS, min_size=2, max_size=6), st.floats(0.0001, 0.02)
)
def test_selected_tensor_split_is_valid(requirements, sizes, round_trip):
    nodes = [make_node(f"n{n}", ram, *((g, 400) for g in gpus), ram_speed=s) for n, (ram, s, gpus) in enumerate(sizes)]
    layers, selected = (
        run_selection(*nodes, requirements=requirements, round_trip=round_trip, mode=mode) for mode in ("layer", "auto")
    )
    assert (selected is None) == (layers is None)
    if selected and (layout := selected.layout).shares:
        assert selected.decode_seconds < layers.decode_seconds and selected.workload_seconds < layers.amortized_seconds
        assert min(layout.shares) * requirements.slicing.max_ranks >= sum(layout.shares), (
            "every rank must get an attention head"
        )
        for stage, share in zip(layout.stages, layout.shares, strict=True):
            required_bytes = (sum(requirements.weight_bytes) + sum(requirements.cache_bytes)) * share / sum(
                layout.shares
            ) + requirements.compute_bytes
            required_bytes += requirements.host_bytes * (
                (stage.node, stage.device) == (layout.head, CPU)
            ) + get_overhead_bytes(stage.device)
            assert (
                required_bytes
                <= next(node for node in nodes if node.id == stage.node).get_device(stage.device).available_bytes
                < 200 * GIB
            )


def test_cluster_upgrades_speed_up_cpus():
    wifi = make_cluster(*make_cpu_nodes(64, 64, 64, speed=20), round_trip=WIFI)
    wired = hypothetical_clusters.with_gigabit_links(wifi)
    more = hypothetical_clusters.with_cloned_node(wired, "a")
    assert more.available_bytes == wired.available_bytes * 4 // 3 and more.get_link(
        "another machine", "a"
    ) == more.get_link("b", "a")
    slow, fast, faster = (
        split_selection.select_split(LLAMA_70B, cluster, "auto").decode_seconds for cluster in (wifi, wired, more)
    )
    assert slow > 1.5 * fast and fast > faster
