"""Each process that uses a GPU is charged its measured overhead, on the GPU and in RAM."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.planner import engines, search
from coordinator.planner.layout_memory import estimate_memory
from coordinator.planner.plan import compute_overcommit
from tests.support.simulated_clusters import GIB, GPT_OSS_120B, LLAMA_70B, make_cluster, make_node
from worker.protocol.layout import CPU, Layout, Stage


def set_overheads(cluster, device_bytes, host_bytes, *, shares_ram=False):
    def update_gpu(node_id, device):
        pool = f"{node_id}/{CPU}" if shares_ram else device.pool
        updated = replace(device, overhead_bytes=device_bytes, host_overhead_bytes=host_bytes, pool=pool)
        return device if device.name == CPU else updated

    return cluster.map_devices(update_gpu)


@pytest.mark.parametrize(("engine_count", "head_process_count"), [(1, 1), (3, 4)])
def test_every_process_is_charged(engine_count, head_process_count):
    cluster = make_cluster(make_node("head", 16, (48, 900)), make_node("shard", 16, (48, 900)))
    layout = Layout("head", (Stage("head", "CUDA0", 0, 40), Stage("shard", "CUDA0", 40, 40)), "CUDA0")
    requirements = engines.scale_requirements(LLAMA_70B, engine_count)
    free, charged = (
        estimate_memory(requirements, set_overheads(cluster, *sizes), layout) for sizes in ((0, 0), (2 * GIB, GIB))
    )
    for node_id, count in (("head", head_process_count), ("shard", 1)):
        added = {name: size - free[node_id].get(name, 0) for name, size in charged[node_id].items()}
        assert added == {"CUDA0": count * 2 * GIB, CPU: count * GIB}


def test_gpu_needs_ram_for_its_process():
    cluster = make_cluster(make_node("head", 2), make_node("shard", 0.4, (48, 900)))
    assert search.find_layer_split(LLAMA_70B, set_overheads(cluster, GIB, GIB // 4)).layout.shards == ["shard"]
    assert search.find_layer_split(LLAMA_70B, set_overheads(cluster, GIB, GIB // 2)) is None


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.floats(1, 60), st.floats(2, 40)), min_size=2, max_size=3), st.integers(1, 3), st.booleans()
)
def test_packed_layout_has_room_for_overheads(sizes, engine_count, shares_ram):
    nodes = (make_node(f"n{index}", ram, (vram, 900)) for index, (ram, vram) in enumerate(sizes))
    cluster = set_overheads(make_cluster(*nodes), GIB, GIB, shares_ram=shares_ram)
    requirements = engines.scale_requirements(GPT_OSS_120B, engine_count)
    choice = search.find_layer_split(requirements, cluster)
    assert not (choice and compute_overcommit(estimate_memory(requirements, cluster, choice.layout), cluster))
