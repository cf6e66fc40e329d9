"""Tests of a cluster that several keys share: fairness, revocation, privacy and the request list."""

import getpass
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import STORY_PROMPT, build_chat_request, get_client, run_cli
from tests.support.harness import wait_until

CONFIGURED_KEY = "a-key-from-a-flag"


@pytest.fixture(scope="module")
def server(shared_harness, streaming_model):
    models = shared_harness.directory / "models"
    for name, seed in (("pinned", 1), ("spare", 2)):
        tiny_models.write_model(models / f"{name}-weights.gguf", seed=seed)
        settings = f"name: {name}\nparameters:\n  model: {name}-weights.gguf\npinned: {name == 'pinned'}\n"
        (models / f"{name}.yaml").write_text(settings + "context_size: 512\n")
    (models / "broken.gguf").write_text("not a model")
    tiny_models.write_model(models / "unloadable.gguf", seed=3).write_bytes(
        (models / "unloadable.gguf").read_bytes().replace(b"attn_q.", b"attn_x.")
    )
    options = ("--api-key", CONFIGURED_KEY, "--context-size", 8192, "--parallel", 1, "--max-queue", 80)
    server = shared_harness.start_coordinator(streaming_model, *options, "--no-speculation").wait_ready()
    server.run_command = lambda *arguments: run_cli(
        "coordinator", *arguments, "--data-dir", shared_harness.directory / "main"
    )
    return server


def add_key(server, name):
    key = server.admin.post("/api/admin/keys", json={"name": name}).raise_for_status().json()["key"]
    return httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=120, limits=httpx.Limits())


def post_chat(client, tokens=1, model="streaming", prompt="Hi", **options):
    return client.post("/v1/chat/completions", json=build_chat_request(prompt, tokens, model, **options))


def start_stream(server, client):
    request = build_chat_request(STORY_PROMPT, 8000, "streaming", stream=True, extra_body={"ignore_eos": True})
    chunks = get_client(server, client.headers["x-api-key"]).chat.completions.create(**request)
    next(chunks)
    return chunks


def list_requests(client, limit=1000):
    return client.get("/api/requests", params={"limit": limit}).raise_for_status().json()


def test_flooding_key_delays_only_itself(server):
    flooder, other = add_key(server, "flooder"), add_key(server, "other")
    with ThreadPoolExecutor(81) as pool:
        with start_stream(server, flooder):
            flood = [pool.submit(post_chat, flooder) for _ in range(80)]
            wait_until(lambda: len(list_requests(flooder)["running"]) == 81)
            refusal = post_chat(flooder)
            assert refusal.status_code == 429 and "80 requests waiting from this key" in refusal.text
            late = pool.submit(post_chat, other)
            wait_until(lambda: [entry["phase"] for entry in list_requests(other)["running"]] == ["queued"])
        assert {future.result().status_code for future in (late, *flood)} == {200}
    finished = [(entry["key"], entry["outcome"]) for entry in reversed(list_requests(server.admin, 82)["recent"])]
    assert finished == [("flooder", "cancelled"), ("other", "ok"), *[("flooder", "ok")] * 80]


def test_revocation_ends_requests(server):
    key = server.run_command("keys", "add", "guest").stdout.strip()
    guest = httpx.Client(base_url=server.url, headers={"x-api-key": key}, timeout=120)
    usage = post_chat(guest, 5, ignore_eos=True).json()["usage"]
    (entry,) = (
        key for key in json.loads(server.run_command("keys", "list", "--json").stdout)["keys"] if key["name"] == "guest"
    )
    assert [entry["usage"][name] for name in ("requests", "prompt_tokens", "output_tokens")] == [
        1,
        usage["prompt_tokens"],
        5,
    ]
    assert "settings-1" in server.run_command("keys", "list").stdout

    with ThreadPoolExecutor(1) as pool, start_stream(server, guest) as chunks:
        queued = pool.submit(post_chat, guest)
        wait_until(lambda: len(list_requests(guest)["running"]) == 2)
        assert server.run_command("keys", "revoke", "GUEST").stdout == "Revoked guest.\n"
        assert guest.get("/v1/models").status_code == queued.result().status_code == 401
        with pytest.raises(openai.APIError, match="has been revoked"):
            list(chunks)
    assert not list_requests(server.admin)["running"] and key not in server.log
    assert "not a named key" in server.run_command("keys", "revoke", "settings-1").stderr
    assert (
        get_client(server, CONFIGURED_KEY).chat.completions.create(**build_chat_request("Hi", 1, "streaming")).choices
    )


def test_api_key_cannot_unload_shared_model(server):
    first, second = add_key(server, "first"), add_key(server, "second")

    def get_state(name):
        return next(
            model["state"] for model in server.admin.get("/api/cluster").json()["models"] if model["name"] == name
        )

    post_chat(first, model="spare").raise_for_status()
    assert (
        first.post("/api/models/unload", json={"model": "spare"}).status_code == 200
        and get_state("spare") == "unloaded"
    )
    post_chat(first, model="spare").raise_for_status()
    wait_until(lambda: get_state("pinned") == "ready")
    for name, reason in (("pinned", "is pinned"), ("spare", "Another key is using")):
        attempts = [
            ("/api/models/unload", {}),
            ("/backend/shutdown", {"wait": False}),
            ("/api/generate", {"keep_alive": 0}),
        ]
        for path, fields in attempts:
            response = second.post(path, json={"model": name, **fields})
            assert response.status_code == 403 and reason in response.text
    body = {"model": "spare", "prompt": "a", "keep_alive": 0, "stream": False, "options": {"num_predict": 1}}
    second.post("/api/generate", json=body).raise_for_status()
    assert get_state("spare") == get_state("pinned") == "ready"
    assert server.admin.post("/api/models/unload", json={"model": "spare"}).status_code == 200


def test_api_key_sees_no_private_data(server, shared_harness):
    owner, viewer = add_key(server, "owner-of-secrets"), add_key(server, "viewer")
    post_chat(owner, prompt="open sesame").raise_for_status()

    def collect_responses(client):
        texts = []
        for name in ("broken", "unloadable"):
            texts.append(post_chat(client, model=name).text)
            texts += [client.post(path, json={"model": name}).text for path in ("/api/show", "/api/models/load")]
            texts += [client.post("/api/generate", json={"model": name, "prompt": "a"}).text]
            texts += [client.get(f"/api/models/{name}").text, client.get(f"/v1/models/{name}").text]
        texts.append(client.post("/api/show", json={"model": "spare"}).text)
        paths = client.get("/openapi.json").json()["paths"]
        return "\n".join(texts + [client.get(path).text for path in paths if "get" in paths[path]])

    private = (str(shared_harness.directory.parent), f'"{getpass.getuser()}"', "owner-of-secrets", "is ready, after")
    visible, everything = collect_responses(viewer), collect_responses(server.admin)
    assert [text for text in private if text in visible] == [] and "…/broken.gguf is not a GGUF" in visible
    assert all(text in everything for text in private) and "open sesame" not in everything
    assert {entry["key"] for entry in list_requests(viewer)["recent"]} == {"viewer"}


@pytest.mark.parametrize("stream", [True, False])
def test_request_list_follows_phases(server, stream):
    client, entries = add_key(server, f"phases-{stream}"), []
    prompt, fields = "word " * 900, {"stream_options": {"include_usage": True}} if stream else {}
    post_chat(client, prompt=prompt[:1000]).raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        start_time = time.monotonic()
        future = pool.submit(post_chat, client, 400, prompt=prompt, stream=stream, ignore_eos=True, **fields)
        while not future.done():
            entries += list_requests(client)["running"]
            time.sleep(0.1)
    text = future.result().raise_for_status().text
    usage = json.loads(text.split("data: ")[-2] if stream else text)["usage"]
    progress = [entry for entry in entries if entry["prefilled_tokens"] is not None]
    counts = [entry["prefilled_tokens"] for entry in progress]
    assert counts == sorted(counts) and len(set(counts)) > 1 and counts[-1] < usage["prompt_tokens"]
    assert (
        progress[-1]["prompt_tokens"] == usage["prompt_tokens"] and progress[-1]["predicted_seconds_left"] is not None
    )
    assert entries[-1]["phase"] == "decode" and 0 < entries[-1]["output_tokens"] <= 403

    done = list_requests(client)["recent"][0]
    assert (done["phase"], done["outcome"], done["model"], done["output_tokens"]) == ("done", "ok", "streaming", 400)
    assert done["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    seconds = [done[f"{phase}_seconds"] for phase in ("queue", "prefill", "decode")]
    assert min(seconds[1:]) > 0 and sum(seconds) < time.monotonic() - start_time
    assert f"phases-{stream}  streaming  ok" in server.run_command("requests", "-n", 1).stdout


def test_first_key_closes_keyless_api(harness):
    server = harness.start_coordinator("--no-worker").wait_ready()
    preflight = {"origin": "https://page.example", "access-control-request-method": "GET"}
    assert server.http.get("/v1/models").status_code == 200
    assert server.http.options("/v1/models", headers=preflight).status_code == 403
    result = run_cli("coordinator", "keys", "add", "ada", "--data-dir", harness.directory / "main")
    assert "every client needs a key" in result.stderr and server.http.get("/v1/models").status_code == 401
    assert server.http.options("/v1/models", headers=preflight).status_code == 200
    assert server.http.get("/v1/models", headers={"x-api-key": result.stdout.strip()}).status_code == 200
