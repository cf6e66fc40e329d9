"""A refusal gives the true cause, and only advice that works."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.planner.inputs import ClusterResources, DeviceResources, NodeResources
from coordinator.planner.plan import PlanConstraints, find_candidate
from coordinator.planner.refusal import build_no_fit_error
from tests.support.simulated_clusters import GIB, LLAMA_70B, MIB, make_cluster, make_node
from worker.protocol.layout import CPU, ContextConfig

LONG_CONTEXT = PlanConstraints(131072, context_size=32768)


def get_requirements(config):
    return replace(LLAMA_70B, cache_bytes=(4096 * config.kv_cache_tokens,) * 80)


def get_refusal(resources, constraints=LONG_CONTEXT):
    assert find_candidate(get_requirements, resources, constraints) is None
    return str(build_no_fit_error("m", get_requirements, resources, constraints))


def make_macs(count, ram_gib, gpu_gib):
    nodes = {}
    for id in (f"mac{index}" for index in range(count)):
        devices = DeviceResources(CPU, int(ram_gib * GIB), 1e11, id), DeviceResources("MTL0", gpu_gib * GIB, 4e11, id)
        nodes[id] = NodeResources(id, id, devices)
    return ClusterResources(nodes, dict.fromkeys(nodes, int(ram_gib * GIB)), local_node_id="mac0")


def test_no_live_node():
    assert get_refusal(ClusterResources({}, {})) == (
        "m needs 50.0 GiB with a context of 32768, and no node is live. Add a worker, or resume a paused one."
    )


def test_weights_alone_do_not_fit():
    assert get_refusal(make_cluster(make_node("a", 8), make_node("b", 10))) == (
        "m needs 50.0 GiB with a context of 32768; 2 live nodes have 18.0 GiB free. "
        "Its weights alone take 39.0 GiB. Add a worker, or use a smaller quantisation."
    )


def test_advice_names_context_that_fits():
    assert get_refusal(make_cluster(make_node("a", 46))).endswith("Add a worker, or set context_size to 16384.")


def test_advice_names_parallel():
    refusal = get_refusal(make_cluster(make_node("a", 65)), replace(LONG_CONTEXT, slot_count=4))
    assert "with 4 slots and a context of 32768" in refusal
    assert refusal.endswith("Add a worker, or set context_size to 16384, or set parallel to 2.")


def test_single_device_refusal_counts_process_overhead():
    size = get_requirements(ContextConfig(32768)).min_bytes + MIB
    refusal = get_refusal(make_cluster(make_node("a", size / GIB)))
    assert "divide" not in refusal and "the engine's process needs 16 MiB more" in refusal


def test_unified_memory_counts_once():
    refusal = get_refusal(make_macs(1, 50.1, 43), replace(LONG_CONTEXT, shares=(1,), context_size=33000))
    assert max(map(float, re.findall(r"([\d.]+) GiB", refusal))) == 50.1
    assert "(mac0 25.1 GiB, mac1 25.1 GiB)" in get_refusal(make_macs(2, 25.1, 19))


def test_spare_slots_leave_half_of_unified_memory():
    """The second Mac is not in the layout, so its memory must not make the first one seem larger."""
    constraints = PlanConstraints(131072, context_size=32768)
    configs = [find_candidate(get_requirements, make_macs(n, 64, 63), constraints).context_config for n in (1, 2)]
    assert configs == [ContextConfig(32768, 1)] * 2


@pytest.mark.parametrize("slot_count", [None, 4])
@given(st.lists(st.floats(5, 30), min_size=1, max_size=3))
def test_advised_setting_fits(slot_count, sizes):
    resources = make_cluster(*(make_node(f"n{index}", size) for index, size in enumerate(sizes)))
    constraints = replace(LONG_CONTEXT, slot_count=slot_count)
    if find_candidate(get_requirements, resources, constraints) is None:
        for setting, value in re.findall(r"set (\w+) to (\d+)", get_refusal(resources, constraints)):
            advised = replace(constraints, **{setting.replace("parallel", "slot_count"): int(value)})
            assert find_candidate(get_requirements, resources, advised)
