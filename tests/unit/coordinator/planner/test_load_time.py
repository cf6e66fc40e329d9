"""The predicted load time of a 400 GB model, of which the head and three shards hold 100 GB each."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.planner.load_time import DISK_BYTES_PER_SECOND, HOLE_BYTES_PER_SECOND, predict_load_seconds
from tests.support.simulated_clusters import LLAMA_70B, make_cluster, make_node
from worker.protocol.layout import CPU, Layout, Stage, get_sparse_key

MODEL = replace(LLAMA_70B, weight_bytes=(5 * 10**9,) * 80, weights_key="m")
LAYOUT = Layout("head", tuple(Stage(name, CPU, 20 * index, 20) for index, name in enumerate(["head", *"abc"])))
SHARE_SECONDS = 100e9 / DISK_BYTES_PER_SECOND
HOLES_SECONDS = 300e9 / HOLE_BYTES_PER_SECOND


def predict_seconds(*, copied_layers=range(-1, 20), shard_layers=range(80), ram=119, disk=1e12, is_local=True):
    cached = {get_sparse_key("m"): copied_layers, "m": copied_layers}
    head = replace(make_node("head", ram), cached_layers=cached, disk_available_bytes=disk)
    shards = [replace(make_node(name, 119), cached_layers={"m": shard_layers}) for name in "abc"]
    resources = replace(make_cluster(head, *shards), local_node_id="head" if is_local else None)
    return predict_load_seconds(MODEL, resources, LAYOUT)


def test_warm_load_reads_one_share_and_skips_holes():
    assert predict_seconds() == pytest.approx(SHARE_SECONDS + HOLES_SECONDS, abs=1)


def test_first_load_copies_head_share():
    assert predict_seconds(copied_layers=()) - predict_seconds() == pytest.approx(2 * SHARE_SECONDS)


def test_head_without_disk_space_reads_whole_model():
    assert predict_seconds(copied_layers=(), disk=50e9) == pytest.approx(4 * SHARE_SECONDS, abs=1)
    assert predict_seconds(disk=0) == predict_seconds(), "an existing copy needs no space"


def test_remote_head_fetches_before_shards_start():
    assert predict_seconds(copied_layers=(), shard_layers=(), is_local=False) == pytest.approx(400e9 / 1e8, abs=1)


@given(st.sets(st.integers(-1, 19)), st.sets(st.integers(0, 79)), st.sampled_from([119, 600]), st.booleans())
def test_cached_layers_never_lengthen_load(copied_layers, shard_layers, ram, is_local):
    options = {"ram": ram, "is_local": is_local}
    seconds = predict_seconds(copied_layers=copied_layers, shard_layers=shard_layers, **options)
    assert predict_seconds(**options) <= seconds <= predict_seconds(copied_layers=(), shard_layers=(), **options)
