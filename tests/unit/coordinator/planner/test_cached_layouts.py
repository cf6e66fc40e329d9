"""A reload uses the nodes that have its weights cached, although measured speeds vary from day to day."""

import random
from dataclasses import replace

import pytest

from coordinator.planner import load_time
from coordinator.planner.split_selection import select_split
from p2p.streams.link_probe import LinkStats
from tests.support.simulated_clusters import GPT_OSS_120B, LLAMA_70B, make_cluster, make_node
from worker.protocol.messages import HEAD_TENSORS


def make_noisy_cluster(generator, sizes, link_speed):
    """Return workers with the RAM `sizes` and the same speed to within 6%. None of them has the model's files."""
    nodes = [make_node(f"n{index}", size, ram_speed=50 * generator.uniform(0.94, 1.06)) for index, size in sizes]
    return replace(make_cluster(*nodes), local_node_id=None, get_link=lambda *_: LinkStats(0.0002, link_speed))


def add_cache(resources, requirements, layout):
    """Return `resources` as they are after a load of `layout`."""
    cached = {id: {} for id in resources.nodes}
    cached[layout.head][requirements.weights_key] = {HEAD_TENSORS}
    for stage in layout.stages:
        key = layout.get_weights_key(requirements.weights_key, stage.node)
        cached[stage.node].setdefault(key, set()).update(layout.get_layers(stage.node))
    nodes = {id: replace(node, cached_layers=cached[id]) for id, node in resources.nodes.items()}
    return replace(resources, nodes=nodes)


@pytest.mark.parametrize("mode", ["layer", "tensor"])
@pytest.mark.parametrize("link_speed", [1.1e8, 1.1e9])
def test_reload_fetches_no_layer(mode, link_speed):
    for seed in range(25):
        generator = random.Random(seed)
        requirements = replace(generator.choice([LLAMA_70B, GPT_OSS_120B]), weights_key="m", head_file_bytes=1 << 30)
        sizes = list(enumerate(generator.choices([24, 32, 80], k=generator.randint(3, 5))))
        first = select_split(requirements, make_noisy_cluster(generator, sizes, link_speed), mode)
        resources = add_cache(make_noisy_cluster(generator, sizes, link_speed), requirements, first.layout)
        second = select_split(requirements, resources, mode)
        missing = load_time.sum_weights_by_node(requirements, second.layout, missing_from=resources)
        assert missing.total() <= requirements.head_file_bytes, f"seed {seed}: {first.layout} became {second.layout}"


def test_clearly_faster_node_beats_cached_node():
    requirements = replace(LLAMA_70B, weights_key="m")
    resources = make_cluster(make_node("old", 64), make_node("new", 64, ram_speed=65))
    resources = replace(resources, local_node_id=None)
    first = select_split(requirements, replace(resources, nodes={"old": resources.nodes["old"]}), "layer")
    assert select_split(requirements, add_cache(resources, requirements, first.layout), "layer").layout.head == "new"


def test_survivors_keep_their_layers_after_restart():
    requirements, generator = replace(LLAMA_70B, weights_key="m"), random.Random(0)
    resources = make_noisy_cluster(generator, enumerate([12.5] * 5), 1.1e8)
    first = select_split(requirements, resources, "layer").layout
    resources = add_cache(resources, requirements, first)
    for lost in first.shards:
        # Reversed names change the order in which a search without `previous_nodes` finds the nodes.
        nodes = {id: replace(node, name=str(9 - int(id[1]))) for id, node in resources.nodes.items() if id != lost}
        second = select_split(requirements, replace(resources, nodes=nodes), "layer").layout
        assert [node for node in second.shards if node in first.shards] == [n for n in first.shards if n != lost]
