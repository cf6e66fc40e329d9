"""Compares a cluster's logprobs with those of one plain llama-server on the CPU."""

import yaml

REFERENCE_FLAGS = ("-np", 4, "--kv-unified", "--no-repack", "--cache-ram", 0, "--device", "none")


def fetch_logprobs(server, prompt, token_count=6, model="", forced_token=None):
    """Return the top logprobs of each step. `forced_token` is sampled every time, so that a near tie has no effect."""
    body = {"model": model, "prompt": prompt, "max_tokens": token_count, "temperature": 0, "logprobs": 10}
    body |= {"logit_bias": {str(forced_token): 1000}} if forced_token is not None else {}
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    steps = response.json()["choices"][0]["logprobs"]["content"]
    assert len(steps) == token_count
    return [{top["id"]: top["logprob"] for top in step["top_logprobs"]} for step in steps]


def compute_max_error(actual, expected):
    """Return the largest logprob difference. A token that one side omits is at most as likely as that side's last."""
    errors = []
    for one, other in [*zip(actual, expected, strict=True), *zip(expected, actual, strict=True)]:
        min_logprob = min(other.values())
        errors += [abs(value - other[id]) if id in other else max(0, value - min_logprob) for id, value in one.items()]
    return max(errors)


def register_model(harness, name, path, **settings):
    """Write a YAML file for the model at `path` into the coordinator's models directory."""
    config = {"parameters": {"model": str(path)}, **settings}
    (harness.directory / "models" / f"{name}.yaml").write_text(yaml.safe_dump(config))


def unload_model(server, name):
    server.admin.post("/api/models/unload", json={"model": name}).raise_for_status()


def get_shards(server, name):
    (deployment,) = (
        candidate for candidate in server.get_cluster_status()["deployments"] if candidate["model"] == name
    )
    return deployment["shards"]
