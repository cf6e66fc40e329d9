"""Pipeline parallelism with a real model and real processes, compared with a single llama-server."""

import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import prompts, tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_client,
    get_reservations,
    get_shard_nodes,
    join_deltas,
    list_child_processes,
    start_split_cluster,
    stream_chat,
)
from tests.support.harness import wait_until

REFERENCE_FLAGS = ("-c", 8192, "-np", 4, "--kv-unified", "--no-repack")


@pytest.fixture(scope="module")
def plain(shared_harness, model):
    return shared_harness.start_llama_server(model, *REFERENCE_FLAGS)


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:2])


@pytest.mark.parametrize(
    ("options", "nodes"),
    [((), ["main", "a", "b"]), pytest.param(("--no-worker",), ["a", "b", "c"], marks=pytest.mark.full)],
)
def test_layer_split_matches_reference(harness, model, options, nodes):
    server = start_split_cluster(harness, model, "1,1,1", *options, workers=[node for node in nodes if node != "main"])
    shards = server.get_cluster_status()["deployments"][0]["shards"]
    assert [(s["node"], s["first_layer"], s["last_layer"]) for s in shards] == list(
        zip(nodes, (0, 10, 20), (9, 19, 29), strict=True)
    )
    servers = [harness.processes[node].list_children("ggml-rpc")[0] for node in nodes[1:]]
    before = [get_cpu_seconds(process) for process in servers]

    long_prompts = [] if options else [prompts.build_document(0, 5000)]  # three batches
    for prompt in (STORY_PROMPT, prompts.REWRITES[0], *long_prompts):
        expected = complete_reference_chat(harness, model, prompt, 64)
        assert join_deltas(stream_chat(server, prompt, 64, extra_body={"cache_prompt": False})) == expected

    for process, cpu in zip(servers, before, strict=True):
        assert process.memory_info().rss > 10 * 3_700_000, "the shard holds ten layers"
        assert get_cpu_seconds(process) - cpu > 0.2, "the shard computed its layers"
    if options:
        assert not server.list_children()
        assert model.stat().st_size in [path.stat().st_size for path in (harness.directory / "a" / "weights").iterdir()]


@pytest.mark.full
def test_usage_of_concurrent_requests(harness, model, plain):
    server = start_split_cluster(harness, model, "1,1,1")
    api, name = get_client(server), "SmolLM2-135M-Instruct"
    assert [entry.id for entry in api.models.list()] == [name]
    chat_prompt = get_client(plain).chat.completions.create(**build_chat_request(STORY_PROMPT, 1)).usage.prompt_tokens
    text = {"model": name, "prompt": "The capital of France is", "temperature": 0}
    usage_options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    jobs = [
        lambda: [api.chat.completions.create(**build_chat_request(STORY_PROMPT, 9, name))],
        lambda: list(api.chat.completions.create(**build_chat_request(STORY_PROMPT, 10, name, **usage_options))),
        lambda: [api.completions.create(**text, max_tokens=3)],
        lambda: list(api.completions.create(**text, max_tokens=12, **usage_options)),
    ]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda job: job(), jobs * 2))
    usages = [(response[-1].usage.prompt_tokens, response[-1].usage.completion_tokens) for response in responses]
    assert usages == [(chat_prompt, 9), (chat_prompt, 10), (5, 3), (5, 12)] * 2
    assert {chunk.model for response in responses for chunk in response} == {name}
    assert responses[2][0].choices[0].text.startswith(" Paris")

    follow_up = build_chat_request(STORY_PROMPT, 4, name)
    follow_up["messages"] += [responses[0][0].choices[0].message, {"role": "user", "content": "Go on."}]
    assert api.chat.completions.create(**follow_up).usage.prompt_tokens_details.cached_tokens >= chat_prompt


@pytest.mark.full
def test_split_respects_memory_limits(harness, model, plain):
    limits = {"main": 250 << 20, "a": 200 << 20, "b": 200 << 20}
    server = harness.start_coordinator(model, "--memory", "250MiB", "--context-size", 2048, "--parallel", 2)
    wait_until(lambda: "needs" in server.http.get("/readyz").text)
    with pytest.raises(openai.InternalServerError) as caught:
        complete_chat(server)
    assert re.search(r"needs \d+ MiB with 2 slots .* 2048; 1 live node has 250 MiB free", caught.value.message)
    assert not list_child_processes(harness)

    for name in "ab":
        harness.start_worker(name, "--memory", "200MiB")
    server.wait_ready()
    assert complete_chat(server) == complete_chat(plain)
    complete_chat(server, prompts.build_document(1, 6000), 4)
    assert len(get_shard_nodes(server)[0]) > 1
    nodes = {node["name"]: node for node in server.get_cluster_status()["nodes"]}
    for name, limit in limits.items():
        # The head reads the whole file through mmap. Those pages are reclaimable page cache, so they are excluded.
        used = [child.memory_info() for child in harness.processes[name].list_children()]
        reserved_bytes = sum(reservation["bytes"] for reservation in nodes[name]["devices"][0]["claims"])
        assert sum(memory_info.rss - memory_info.shared for memory_info in used) <= reserved_bytes <= limit


def test_small_model_is_not_split(harness, tiny_model):
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS)
    harness.start_worker("a")
    server.wait_live("a")
    (harness.directory / "models" / "tiny.gguf").symlink_to(tiny_model)
    assert complete_chat(server, model="tiny") == complete_reference_chat(harness, tiny_model)
    assert get_shard_nodes(server) == [["main"]]
    assert get_reservations(server) == [("main", "tiny")]


@pytest.mark.parametrize("options", [(), ("--no-worker",)])
def test_multipart_model_is_served(harness, options):
    first = tiny_models.write_model(harness.directory / "models" / "parted.gguf", parts=3)
    server = start_split_cluster(harness, first, "1,1", *options, workers="ab" if options else "a")
    assert [entry.id for entry in get_client(server).models.list()] == ["parted"]
    assert complete_chat(server) == complete_chat(harness.start_llama_server(first, *REFERENCE_FLAGS))


def test_thread_count_is_capped_at_cores(harness, tiny_model):
    server = harness.start_coordinator(tiny_model, "--threads", 200).wait_ready()
    command_line = server.list_children("llama-server")[0].cmdline()
    assert int(command_line[command_line.index("-t") + 1]) == server.get_cluster_status()["nodes"][0]["threads"] < 200
    assert "not 200" in server.log
