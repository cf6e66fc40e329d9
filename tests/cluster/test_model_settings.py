"""YAML settings change a split model's output exactly as the same flags change a reference llama-server's."""

import pytest

from tests.support import tiny_models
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

PROMPT = "the quick brown fox jumps over the lazy dog " * 14  # one token per character, so prefill takes two batches
MAX_EQUAL_DISTANCE, MIN_CHANGED_DISTANCE = 1e-4, 0.2


@pytest.fixture(scope="module")
def server(shared_harness):
    server = shared_harness.start_coordinator(
        "--context-size", 2048, "--parallel", 1, "--no-speculation", "--max-replicas", 1
    )
    for name in "abc":
        shared_harness.start_worker(name)
    server.wait_live(*"abc")
    return server


def get_reference_logprobs(harness, path, *flags, prompt=PROMPT):
    reference = harness.start_llama_server(path, *REFERENCE_FLAGS, "-c", 2048, *flags)
    result = fetch_logprobs(reference, prompt, forced_token=270)
    reference.kill()
    return result


def get_deployments(server, name):
    return [deployment for deployment in server.get_cluster_status()["deployments"] if name in deployment["models"]]


@pytest.mark.parametrize(("shape", "nodes"), [("dense", ["main", "a", "b"]), ("experts", ["a", "b", "c"])])
def test_split_lora_matches_reference(shared_harness, server, shape, nodes):
    """In the `experts` case the head is not the coordinator, so it must fetch the adapters."""
    path = tiny_models.write_model(shared_harness.directory / f"{shape}.gguf", shape)
    one, two = (
        tiny_models.write_lora(shared_harness.directory / f"{shape}{seed}.gguf", path, seed=seed) for seed in (1, 2)
    )
    (punctuated := one.with_name(f"{shape}, v1:2.gguf")).symlink_to(one)
    adapters = {"lora_adapters": [punctuated.name, str(two)], "lora_scales": [1, -0.5]}
    register_model(shared_harness, shape, path, tensor_split="1,1,1", nodes=nodes, **adapters)
    actual = fetch_logprobs(server, PROMPT, model=shape, forced_token=270)
    assert sorted(shard["node"] for shard in get_shards(server, shape)) == sorted(nodes)
    assert (
        compute_max_error(actual, get_reference_logprobs(shared_harness, path, "--lora-scaled", f"{one}:1,{two}:-0.5"))
        < MAX_EQUAL_DISTANCE
    )
    assert compute_max_error(actual, get_reference_logprobs(shared_harness, path)) > MIN_CHANGED_DISTANCE
    unload_model(server, shape)


def test_node_reserves_lora_memory(shared_harness, server, tiny_model):
    """A shard rejects allocations beyond its reservation, and this adapter is much larger than its model."""
    lora = tiny_models.write_lora(shared_harness.directory / "large.gguf", tiny_model, rank=4096, only=r"ffn_(up|down)")
    reserved = {}
    for name, settings in (("bare", {}), ("adapted", {"lora_adapter": str(lora)})):
        register_model(shared_harness, name, tiny_model, tensor_split="0,1,1", **settings)
        fetch_logprobs(server, "a", model=name)
        node_name = get_shards(server, name)[-1]["node"]

        def get_reserved_bytes(name=name, node_name=node_name):
            (node,) = (node for node in server.get_cluster_status()["nodes"] if node["name"] == node_name)
            return sum(entry["bytes"] for entry in node["devices"][0]["claims"] if entry["model"] == name)

        reserved[name] = wait_until(get_reserved_bytes)
        unload_model(server, name)
    assert lora.stat().st_size / 2 < reserved["adapted"] - reserved["bare"] < lora.stat().st_size


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_rope_scaling_extends_context(shared_harness, server, kind):
    path = tiny_models.write_model(shared_harness.directory / f"{kind}.gguf", context=256)
    parameters = {"model": str(path), "rope_freq_scale": 0.25}
    register_model(
        shared_harness, kind, path, parameters=parameters, rope_scaling=kind, context_size=1024, tensor_split="1,1"
    )
    flags = ["--rope-scaling", kind, "--rope-scale", 4]
    flags += ["--override-kv", "llama.context_length=int:1024"] * (kind == "linear")  # YaRN raises the limit itself
    assert (
        compute_max_error(
            fetch_logprobs(server, PROMPT, model=kind, forced_token=270),
            get_reference_logprobs(shared_harness, path, *flags),
        )
        < MAX_EQUAL_DISTANCE
    )
    assert get_deployments(server, kind)[0]["context_size"] == 1024
    unload_model(server, kind)


def test_yaml_settings_reach_engine(shared_harness, server, tiny_model):
    template = "{{ messages[0].content }}{% if enable_thinking is not defined or enable_thinking %}hmmmm{% endif %}"
    (shared_harness.directory / "models" / "t.jinja").write_text(template)
    settings = {"chat_template": "t.jinja", "engine_args": "--logit-bias 260+1000"}
    register_model(shared_harness, "quiet", tiny_model, reasoning="off", **settings)
    register_model(shared_harness, "pensive", tiny_model, reasoning="on", **settings)

    def count_prompt_tokens(model, route="chat/completions", **extra):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, **extra}
        response = server.http.post(f"/v1/{route}", json=body).raise_for_status()
        assert '"aaa"' in response.text
        usage = response.json()["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)

    baseline = count_prompt_tokens("quiet")
    assert (count_prompt_tokens("quiet", "messages"), count_prompt_tokens("pensive")) == (baseline, baseline + 5)
    assert count_prompt_tokens("quiet", chat_template_kwargs={"enable_thinking": True}) == baseline + 5
    assert len(get_deployments(server, "quiet")) == 1 and get_deployments(server, "pensive") == get_deployments(
        server, "quiet"
    )
    unload_model(server, "quiet")


def test_pooling_flag_matches_reference(shared_harness, server, tiny_model):
    register_model(shared_harness, "pooled", tiny_model, embeddings=True, options=["pooling:cls"], tensor_split="1,1")
    reference = shared_harness.start_llama_server(tiny_model, *REFERENCE_FLAGS, "--embeddings", "--pooling", "cls")
    body = {"model": "pooled", "input": "abc"}
    actual, expected = (
        target.http.post("/v1/embeddings", json=body).json()["data"][0] for target in (server, reference)
    )
    reference.kill()
    assert actual["embedding"] == pytest.approx(expected["embedding"], abs=MAX_EQUAL_DISTANCE)
    unload_model(server, "pooled")


def test_alias_shares_pinned_deployment(shared_harness, server, tiny_model):
    register_model(shared_harness, "kept", tiny_model, pinned=True, nodes="C", context_size=-1)
    (shared_harness.directory / "models" / "mini.yaml").write_text("name: gpt-4o-mini\nalias: kept")
    (before,) = wait_until(lambda: [entry for entry in get_deployments(server, "kept") if entry["state"] == "ready"])
    assert ({shard["node"] for shard in before["shards"]}, before["context_size"]) == ({"c"}, 8192)
    response = server.http.post("/v1/completions", json={"model": "gpt-4o-mini", "prompt": "a", "max_tokens": 1}).json()
    assert response["model"] == "gpt-4o-mini"
    assert [entry["id"] for entry in get_deployments(server, "gpt-4o-mini")] == [before["id"]]


@pytest.mark.parametrize(
    ("settings", "status", "reason"),
    [
        ({"disabled": True}, 404, "is disabled. Remove `disabled`"),
        ({"nodes": "den"}, 503, "no live node is called den"),
    ],
)
def test_unavailable_model_reports_reason(shared_harness, server, tiny_model, settings, status, reason):
    register_model(shared_harness, name := f"absent-{status}", tiny_model, **settings)
    response = server.http.post("/v1/completions", json={"model": name, "prompt": "a"})
    assert response.status_code == status and reason in response.json()["error"]["message"]
