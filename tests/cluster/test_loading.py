"""Models are loaded and unloaded only when necessary, and one model's pending load never blocks another model."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_error_after_fault,
    get_reservations,
    list_child_processes,
    start_long_stream,
)
from tests.support.harness import wait_until
from tests.support.oracle import register_model, unload_model

ONE_SLOT = ("--context-size", 2048, "--parallel", 1, "--max-replicas", 1)


def get_model_states(server):
    return {model["name"]: (model["state"], model["problem"]) for model in server.get_cluster_status()["models"]}


def test_startup_models_do_not_evict_each_other(harness):
    paths = [tiny_models.write_model(harness.directory / f"{name}.gguf", seed=seed) for seed, name in enumerate("xy")]
    server = harness.start_coordinator(*paths, *ONE_SLOT, "--single-active-backend").wait_ready()
    time.sleep(0.5)
    assert server.log.count("Loading") == 1
    assert sorted(get_model_states(server).values()) == [("ready", None), ("unloaded", None)]
    assert complete_chat(server, model="x") != complete_chat(server, model="y")


@pytest.mark.full
def test_pending_eviction_blocks_no_other_model(harness, model):
    (harness.directory / "models" / "busy.gguf").symlink_to(model)
    register_model(harness, "contender", model, context_size=1024)
    small = tiny_models.write_model(harness.directory / "models" / "small.gguf")
    expected = {"small": complete_reference_chat(harness, small), "contender": complete_reference_chat(harness, model)}
    server = harness.start_coordinator("--no-worker", *ONE_SLOT)
    harness.start_worker("a", "--memory", "480MiB")
    server.wait_live("a")
    chunks = start_long_stream(server, "busy")
    with ThreadPoolExecutor() as pool:
        try:
            contender = pool.submit(complete_chat, server, model="contender")
            wait_until(lambda: "Unloading busy" in server.log)
            harness.start_worker("b", "--memory", "100MiB")
            server.wait_live("b")
            assert pool.submit(complete_chat, server, model="small").result(60) == expected["small"]
            assert not contender.done() and next(chunks)
        finally:
            chunks.close()
        assert contender.result() == expected["contender"]


def test_sampling_variants_share_one_deployment(harness, tiny_model):
    def write_config(name, tokens):
        text = f"parameters: {{model: {tiny_model}, max_tokens: {tokens}, temperature: 0}}\nsystem_prompt: {name}\n"
        (harness.directory / "models" / f"{name}.yaml").write_text(text)

    def get_output_length(name):
        return len(complete_chat(server, STORY_PROMPT, None, name))

    write_config("short", 3), write_config("long", 9)
    server = harness.start_coordinator(*ONE_SLOT).wait_ready()
    assert (get_output_length("short"), get_output_length("long")) == (3, 9)
    engines = list_child_processes(harness)
    assert len(engines) == 1 and get_model_states(server) == dict.fromkeys(("long", "short"), ("ready", None))
    write_config("short", 5)
    wait_until(lambda: get_output_length("short") == 5)
    (harness.directory / "models" / "short.yaml").unlink()
    wait_until(lambda: "short" not in get_model_states(server))
    assert get_output_length("long") == 9 and list_child_processes(harness) == engines


@pytest.mark.full
def test_unload_cancels_load(create_lab_harness, model):
    harness = create_lab_harness(2, "wan")
    register_model(harness, "m", model, tensor_split="0,1")
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS)
    harness.start_worker("a", host=1)
    server.wait_live("a")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(server.http.post, "/api/models/load", json={"model": "m"})
        wait_until(lambda: ("a", "m") in get_reservations(server))
        unload_model(server, "m")
        assert loading.result().status_code == 503 and "was unloaded" in loading.result().text
    assert not server.get_cluster_status()["deployments"] and not list_child_processes(harness)
    assert harness.lab.get_traffic(0)[0] < model.stat().st_size / 2, "the load was not cancelled early"


@pytest.mark.full
def test_model_state_follows_node_availability(harness, tiny_model):
    register_model(harness, "m", tiny_model, tensor_split="1,1")
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS).wait_ready()
    with pytest.raises(openai.InternalServerError, match="needs 2 nodes"):
        complete_chat(server)
    assert get_model_states(server)["m"][1]
    worker = harness.start_worker("a")
    server.wait_live("a")
    wait_until(lambda: get_model_states(server)["m"] == ("unloaded", None), 20)

    server.http.post("/api/models/load", json={"model": "m"}).raise_for_status()
    worker.kill()
    wait_until(lambda: "node a was lost" in (get_model_states(server)["m"][1] or ""))
    worker.start()
    wait_until(lambda: get_model_states(server)["m"] == ("ready", None))


@pytest.mark.full
def test_sigterm_fails_requests_with_shutdown_error(harness, model):
    server = harness.start_coordinator(model, *SMALL_CONTEXT_FLAGS, "--drain-timeout", 5).wait_ready()
    worker = harness.start_worker("a")
    server.wait_live("a")
    chunks = start_long_stream(server)
    worker.send_signal(signal.SIGTERM)
    server.send_signal(signal.SIGTERM)
    wait_until(lambda: server.http.get("/readyz").status_code == 503)
    rejected = server.http.post("/v1/chat/completions", json=build_chat_request())
    assert (rejected.status_code, rejected.json()["error"]["code"]) == (503, "shutting_down")
    error, _ = get_error_after_fault(lambda: None, chunks)
    assert error.code == "shutting_down"
    assert server.popen.wait(60) == 0


@pytest.mark.full
def test_transient_yaml_error_causes_no_reload(harness, tiny_model):
    path, text = harness.directory / "models" / "m.yaml", f"parameters: {{model: {tiny_model}}}\n"
    path.write_text(text)
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS).wait_ready()
    complete_chat(server, tokens=1)
    engines = server.list_children("llama-server")
    for content, state in ((text + "stopwords: [", "unavailable"), (text, "ready"), ("[", "unavailable")):
        path.write_text(content)
        wait_until(lambda: [model["state"] for model in server.get_cluster_status()["models"]] == [state])  # noqa: B023
        assert server.list_children("llama-server") == engines
    path.unlink()
    wait_until(lambda: not server.list_children("llama-server"))
