"""Several models share workers, and release their memory when they are unloaded."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import (
    COUNT_PROMPT,
    LONG_HEARTBEAT_TIMEOUTS,
    NO_LOAD_EXTRAPOLATION,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_client,
    get_error_after_fault,
    get_reservations,
    get_shard_nodes,
    get_warnings,
    list_child_processes,
    start_long_stream,
    stream_chat,
)
from tests.support.harness import wait_until

pytestmark = pytest.mark.full

ONE_SLOT = ("--context-size", 2048, "--parallel", 1, "--max-replicas", 1)


@pytest.fixture
def names(harness):
    for seed, name in enumerate("xyz"):
        tiny_models.write_model(harness.directory / "models" / f"{name}.gguf", seed=seed)
    return "xyz"


def list_loaded_models(server):
    return sorted(deployment["model"] for deployment in server.get_cluster_status()["deployments"])


@pytest.mark.parametrize("load_count", [8, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_alternating_loads_leak_nothing(harness, names, load_count):
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = harness.start_coordinator("--tensor-split", "0,1", *ONE_SLOT)
    worker = harness.start_worker("a", "--memory", "45MiB")
    server.wait_live("a")
    expected = {name: complete_chat(server, STORY_PROMPT, 8, name) for name in "xy"}
    server.http.post("/backend/shutdown", json={"model": "y"}).raise_for_status()
    nodes = [process.process for process in (server, worker)]
    before = [(node.num_fds(), node.memory_info().rss) for node in nodes]
    start_time = time.time()
    for name in "xy" * (load_count // 2):
        assert complete_chat(server, STORY_PROMPT, 8, name) == expected[name]
        assert list_loaded_models(server) == [name]
        assert len(worker.list_children()) == 1
    warnings = get_warnings(server, start_time)
    assert warnings and all("x and y keep evicting each other" in warning for warning in warnings), warnings
    assert "raise --memory on a" in warnings[0]
    server.http.post("/api/models/unload", json={"model": "y"}).raise_for_status()
    assert not get_reservations(server) and not list_child_processes(harness)
    for node, (descriptors, memory) in zip(nodes, before, strict=True):
        wait_until(lambda: node.num_fds() <= descriptors + 2)  # noqa: B023
        assert node.memory_info().rss < memory + 25e6


def test_concurrent_loads_never_overcommit(harness, names):
    harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = harness.start_coordinator("--memory", "80MiB", *ONE_SLOT).wait_ready()
    expected = {
        name: complete_reference_chat(harness, harness.directory / "models" / f"{name}.gguf", STORY_PROMPT, 40)
        for name in names
    }
    max_reservations = 0

    def send_requests(name):
        nonlocal max_reservations
        for _ in range(3):
            assert complete_chat(server, STORY_PROMPT, 40, name) == expected[name]
            max_reservations = max(max_reservations, len(get_reservations(server)))

    start_time = time.time()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send_requests, names * 2))
    assert all("keep evicting each other" in warning for warning in get_warnings(server, start_time))
    assert max_reservations == 1


def test_eviction_selects_lru_idle_model(harness, names, model):
    (harness.directory / "models" / "busy.gguf").symlink_to(model)
    server = harness.start_coordinator(*ONE_SLOT, MAX_ACTIVE_BACKENDS="3").wait_ready()
    chunks = start_long_stream(server, "busy")
    for name in "xyxz":
        complete_chat(server, STORY_PROMPT, 1, name)
    assert list_loaded_models(server) == ["busy", "x", "z"]
    assert next(chunks)


def test_model_reloads_after_watchdog_unload(harness, model):
    idle = {"LOCALAI_WATCHDOG_IDLE": "true", "LOCALAI_WATCHDOG_IDLE_TIMEOUT": "1s"}
    server = harness.start_coordinator(model, *ONE_SLOT, **idle, WATCHDOG_BUSY="true", WATCHDOG_BUSY_TIMEOUT="5s")
    expected = complete_chat(server.wait_ready(), COUNT_PROMPT, 4)
    wait_until(lambda: not list_child_processes(harness))
    assert server.http.get("/readyz").status_code == 200
    assert complete_chat(server, COUNT_PROMPT, 4) == expected
    error, _ = get_error_after_fault(lambda: None, start_long_stream(server))
    assert error.code == "busy_timeout"
    assert complete_chat(server, COUNT_PROMPT, 4) == expected


def test_catalog_follows_model_files(harness, model):
    server = harness.start_coordinator(*ONE_SLOT).wait_ready()
    directory = harness.directory / "models"
    with pytest.raises(openai.NotFoundError, match="directory is empty"):
        complete_chat(server, model="m")
    (directory / "m.gguf").symlink_to(model)
    (directory / "cut.gguf").write_bytes(model.read_bytes()[:3_000_000])
    (directory / "bad.yaml").write_text("name: bad\ncontext_size: lots\n")
    chunks = stream_chat(server, STORY_PROMPT, 300, "m", extra_body={"ignore_eos": True})
    next(chunks)  # a keep-alive can send the headers before the load ends
    assert [entry.id for entry in get_client(server).models.list()] == ["m"]
    with pytest.raises(openai.InternalServerError, match=r"cut\.gguf is (still being copied in|truncated)"):
        complete_chat(server, model="cut")
    with pytest.raises(openai.InternalServerError, match=r"bad\.yaml, line 2: context_size"):
        complete_chat(server, model="bad")

    (directory / "m.gguf").unlink()
    with pytest.raises(openai.NotFoundError):
        complete_chat(server, model="nothing")
    assert list(chunks)[-1].choices[0].finish_reason == "length", "the stream was not drained"
    wait_until(lambda: not list_child_processes(harness))


def test_full_queue_rejects_excess_requests(harness, model):
    server = harness.start_coordinator(model, *ONE_SLOT, "--max-queue", 8).wait_ready()
    blocking_stream = start_long_stream(server)
    with ThreadPoolExecutor(80) as pool:
        futures = [
            pool.submit(server.http.post, "/v1/chat/completions", json=build_chat_request(tokens=1)) for _ in range(80)
        ]
        wait_until(lambda: sum(future.done() for future in futures) >= 72)
        rejected = [future.result() for future in futures if future.done()]
        blocking_stream.close()
    assert [response.status_code for response in rejected] == [429] * 72
    assert all(response.headers["retry-after"] for response in rejected)
    assert sum(future.result().status_code == 200 for future in futures) == 8


def test_long_requests_do_not_exhaust_kv_cache(harness, tiny_model):
    api = get_client(harness.start_coordinator(tiny_model, "--context-size", 512, "--parallel", 2).wait_ready())
    with ThreadPoolExecutor(6) as pool:
        responses = list(
            pool.map(lambda n: api.chat.completions.create(**build_chat_request(f"{n}" * 300, 9999)), range(6))
        )
    assert {(response.choices[0].finish_reason, response.usage.total_tokens) for response in responses} == {
        ("length", 512)
    }
    with pytest.raises(openai.BadRequestError, match=r"too long: (at least )?6\d\d tokens > 512 maximum") as caught:
        api.chat.completions.create(**build_chat_request("a" * 600))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("warm_up_count", "request_count"), [(200, 300), pytest.param(1000, 5000, marks=pytest.mark.exhaustive)]
)
def test_memory_is_flat_over_many_requests(harness, tiny_model, warm_up_count, request_count):
    server = harness.start_coordinator(tiny_model, "--tensor-split", "1,1", "--no-worker", "--context-size", 512)
    for name in "ab":
        harness.start_worker(name)
    server.wait_ready()

    def post_chat(n):
        server.http.post(
            "/v1/chat/completions", json=build_chat_request(f"{n}" * (n % 9), 2, stream=n % 2 == 0)
        ).raise_for_status()

    def get_rss_mib():
        processes = [process.process for process in harness.processes.values()] + list_child_processes(harness)
        return [process.memory_info().rss >> 20 for process in processes]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(post_chat, range(warm_up_count)))
        before = get_rss_mib()
        list(pool.map(post_chat, range(warm_up_count, warm_up_count + request_count)))
    print("MiB before and after:", before, get_rss_mib())
    assert all(after - first <= 8 for after, first in zip(get_rss_mib(), before, strict=True))


def test_replica_lifecycle(harness, model):
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    timeouts = ("--replica-idle-timeout", "5s", "--recovery-timeout", 60)
    server = harness.start_coordinator(model, "--no-worker", *ONE_SLOT[:4], *timeouts)
    for name in "ab":
        harness.start_worker(name)
    server.wait_ready().wait_live("a", "b")
    expected = complete_chat(server, COUNT_PROMPT, 80)
    chunks = stream_chat(server, STORY_PROMPT, 1900, extra_body={"ignore_eos": True})
    assert complete_chat(server, COUNT_PROMPT, 80) == expected
    assert len(get_shard_nodes(server)) == 2
    chunks.close()
    wait_until(lambda: len(get_shard_nodes(server)) == 1)

    blocking_stream = start_long_stream(server)
    turn = build_chat_request("A chat of several turns. " * 20, 4)
    api = get_client(server)
    api.chat.completions.create(**turn)
    blocking_stream.close()
    wait_until(lambda: not any(d["active_requests"] for d in server.get_cluster_status()["deployments"]))
    turn["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    assert api.chat.completions.create(**turn).usage.prompt_tokens_details.cached_tokens > 100, (
        "the chat changed replica"
    )

    chunks = stream_chat(server, COUNT_PROMPT, 80)
    text = "".join(next(chunks).choices[0].delta.content or "" for _ in range(10))
    (busy,) = [d["head"] for d in server.get_cluster_status()["deployments"] if d["active_requests"]]
    harness.processes[busy].kill()
    assert text + "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
