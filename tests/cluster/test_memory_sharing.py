"""A chat model and an embedding model that fit together stop reloading, with real engines."""

import pytest

from tests.support import tiny_models
from tests.support.client_helpers import (
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_client,
    get_deployment_ids,
)
from tests.support.harness import wait_until

pytestmark = pytest.mark.full

# The chat model fits this with a context of 32,768 alone, and with a shorter one beside the embedding model.
MEMORY_LIMIT = "215MiB"


def start_server(harness, *, pinned):
    directory = harness.directory / "models"
    for seed, (name, setting) in enumerate([("chat", ""), ("embed", "embeddings: true")]):
        tiny_models.write_model(directory / f"{name}-weights.gguf", seed=seed, context=32768)
        (directory / f"{name}.yaml").write_text(
            f"name: {name}\nparameters: {{model: {name}-weights.gguf}}\npinned: {pinned}\n{setting}"
        )
    return harness.start_coordinator("--memory", MEMORY_LIMIT).wait_ready()


def get_ready_contexts(server):
    deployments = server.get_cluster_status()["deployments"]
    return {entry["model"]: entry["context_size"] for entry in deployments if entry["state"] == "ready"}


@pytest.mark.parametrize(
    ("first", "pinned", "min_context"), [("chat", False, 16384), ("embed", False, 8192), ("chat", True, 16384)]
)
def test_models_stop_reloading_after_first_turn(harness, first, pinned, min_context):
    server = start_server(harness, pinned=pinned)
    expected_text = complete_reference_chat(harness, harness.directory / "models/chat-weights.gguf", STORY_PROMPT, 8)

    def run_turn():
        for name in sorted(["chat", "embed"], key=lambda name: name != first):
            if name == "chat":
                assert complete_chat(server, STORY_PROMPT, 8, name) == expected_text
            else:
                response = get_client(server).embeddings.create(model=name, input="a text")
                assert len(response.data[0].embedding) == tiny_models.WIDTH

    run_turn()
    wait_until(lambda: len(get_ready_contexts(server)) == 2, timeout=30)
    deployment_ids = get_deployment_ids(server)
    run_turn()
    run_turn()
    assert get_deployment_ids(server) == deployment_ids
    assert min_context <= get_ready_contexts(server)["chat"] < 32768, "MEMORY_LIMIT must force the models to share"
    assert server.log.count("Loading chat: ") + server.log.count("Loading embed: ") <= (2 if pinned else 3)


def test_long_prompt_grows_reduced_context(harness):
    server = start_server(harness, pinned=False)
    get_client(server).embeddings.create(model="embed", input="a text")
    complete_chat(server, STORY_PROMPT, 1, "chat")
    context_size = get_ready_contexts(server)["chat"]
    request = build_chat_request("a" * context_size, 1, "chat")
    response = server.http.post("/v1/chat/completions", json=request)
    if response.status_code == 503:
        assert "reloading with a longer context" in response.text
        response = server.http.post("/v1/chat/completions", json=request)
    assert response.raise_for_status().json()["usage"]["prompt_tokens"] > context_size
