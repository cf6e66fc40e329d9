"""Inference on a GPU backend: llama.cpp's Vulkan backend, on Mesa's software device."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.differential.cluster import DifferentialCluster
from tests.differential.configurations import EngineConfiguration
from tests.support import prompts, tiny_models
from tests.support.client_helpers import get_deployment_ids
from tests.support.gpu import build_gpu_env, wait_for_gpu
from tests.support.harness import wait_until
from tests.support.oracle import (
    REFERENCE_FLAGS,
    compute_max_error,
    fetch_logprobs,
    get_shards,
    register_model,
    unload_model,
)

pytestmark = pytest.mark.full

TOLERANCE = 0.05
"""The maximum error in the top ten logprobs. The models' logits span about 30."""
SETTINGS = ("--context-size", 1024, "--parallel", 4)
PROMPTS = [
    f"{secret} {prompts.build_document(n, 40 + 30 * n)}" for n, secret in enumerate(("walrus", "1, 2, 3", "zz", "q"))
]
LETTER_TOKEN = 270


def run_conversation(server, prompt, model=""):
    """Return the logprobs of two turns, of which the second reuses the prefix cache."""
    return [
        step for turn in ("", " and then") for step in fetch_logprobs(server, prompt + turn, 4, model, LETTER_TOKEN)
    ]


def check_conversations(harness, server, path, name):
    reference = harness.start_llama_server(path, "-c", 4096, *REFERENCE_FLAGS, name=f"plain-{name}")
    expected = [run_conversation(reference, prompt) for prompt in PROMPTS]
    reference.kill()
    assert min(compute_max_error(expected[0], other) for other in expected[1:]) > 10 * TOLERANCE, "prompts must differ"
    server.http.post("/api/models/load", json={"model": name}).raise_for_status()
    deployment_ids = get_deployment_ids(server)
    sequential = [run_conversation(server, prompt, name) for prompt in PROMPTS]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(lambda prompt: run_conversation(server, prompt, name), PROMPTS[::-1]))[::-1]
    max_error = max(map(compute_max_error, sequential + concurrent, expected * 2, strict=True))
    print(f"{name}: the logprobs differ by at most {max_error:.4f}")
    assert max_error < TOLERANCE
    assert get_deployment_ids(server) == deployment_ids, "the deployment failed and was replaced"


def start_cluster(harness, role, *options):
    """Start a coordinator and a worker. The coordinator has the GPU if `role` is "head", and otherwise the worker."""
    if role == "head":
        server = harness.start_coordinator(*SETTINGS, *options, **build_gpu_env(harness))
        harness.start_worker("a")
    else:
        server = harness.start_coordinator(*SETTINGS)
        harness.start_worker("a", *options, **build_gpu_env(harness))
    wait_for_gpu(server)
    server.wait_live("a")
    return server


def list_gpu_shards(server, name):
    return [shard for shard in get_shards(server, name) if shard["device"] == "Vulkan0"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("role", "shapes"),
    [
        ("shard", ["dense", "sliding", "hybrid"]),
        ("head", ["dense"]),
        pytest.param("head", ["sliding", "hybrid"], marks=pytest.mark.exhaustive),
    ],
)
def test_gpu_logprobs_match_reference(harness, role, shapes):
    server = start_cluster(harness, role)
    for shape in shapes:
        path = tiny_models.write_model(harness.directory / f"{shape}.gguf", shape, layers=4)
        register_model(harness, shape, path, tensor_split="1,1")
        check_conversations(harness, server, path, shape)
        assert [shard["node"] for shard in list_gpu_shards(server, shape)] == ["main" if role == "head" else "a"]
        unload_model(server, shape)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("role", ["shard", "head"])
def test_offloaded_experts_match_reference(harness, role):
    # Each layer has 6 MiB of experts.
    path = tiny_models.write_model(harness.directory / "m.gguf", "shared-experts", layers=4, experts=16)
    register_model(harness, "m", path, tensor_split="1,0" if role == "head" else "0,1")
    server = start_cluster(harness, role, "--memory", "640MiB")  # the overhead and the workspace take 600 MiB
    check_conversations(harness, server, path, "m")
    (stage,) = list_gpu_shards(server, "m")
    assert (stage["first_layer"], stage["last_layer"]) == (0, 3) and 0 < stage["experts_in_ram"] < 4


@pytest.mark.timeout(900)
def test_plan_avoids_unsupported_flash_attention(harness):
    """Vulkan has no flash attention for a head size of 36."""
    server = start_cluster(harness, "shard")
    model_path = tiny_models.write_model(harness.directory / "odd.gguf", layers=2, width=144)
    register_model(harness, "odd", model_path, tensor_split="0,1")
    check_conversations(harness, server, model_path, "odd")
    assert list_gpu_shards(server, "odd")
    assert "-fa off" in " ".join(harness.processes["main"].list_children("llama-server")[0].cmdline())

    register_model(harness, "forced", model_path, tensor_split="0,1", flash_attention=True)
    check_conversations(harness, server, model_path, "forced")
    assert [shard["device"] for shard in get_shards(server, "forced")] == ["CPU"]
    assert "Vulkan0 on a is left out, because it cannot run FLASH_ATTN_EXT" in server.log


@pytest.mark.timeout(900)
@pytest.mark.parametrize("shapes", [["dense"], pytest.param(["experts", "delta"], marks=pytest.mark.exhaustive)])
def test_tensor_split_with_vulkan_rank(harness, shapes):
    server = start_cluster(harness, "shard")
    harness.start_worker("b")
    server.wait_live("b")
    for shape in shapes:
        path = tiny_models.write_model(
            harness.directory / f"{shape}.gguf", shape, layers=4, width=256, hidden=512, state=4
        )
        register_model(harness, shape, path, tensor_split="2,1,1", split_mode="tensor")
        check_conversations(harness, server, path, shape)
        assert [(shard["node"], shard["share"]) for shard in list_gpu_shards(server, shape)] == [("a", 0.25)]
        unload_model(server, shape)


@pytest.mark.timeout(900)
def test_engines_share_vulkan_devices(harness):
    """The head's GPU computes both its shard's layers and each engine's output layer."""
    env = build_gpu_env(harness)
    cluster = DifferentialCluster(harness, env, **env)
    wait_until(lambda: sum(len(node["devices"]) for node in cluster.server.get_cluster_status()["nodes"]) == 5, 240)
    configuration = EngineConfiguration("experts", "layer", "flash", True, True, has_engines=True)
    report = cluster.run_case("experts", "layer", 0, 6, configuration, events=())
    assert report.mismatches == [] and report.cached_token_count > 0
    assert "on main (Vulkan0)" in cluster.server.log and "on a (Vulkan0)" in cluster.server.log
