"""The proxies' optimizations do not change the output of any architecture."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support import prompts, tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    get_client,
    get_error_after_fault,
    start_split_cluster,
    stream_chat,
)
from tests.support.harness import fetch_smollm, wait_until

REFERENCE_FLAGS = ("-c", 8192, "-np", 4, "--kv-unified", "--no-repack", "--swa-full", "--cache-ram", 0)
NO_PREFIX_CACHE = {"extra_body": {"cache_prompt": False}}
PROMPTS = [prompts.build_document(n, size) for n, size in enumerate((10, 60, 700, 1500))]  # a token for each character


def start_cluster(harness, shares, workers, *options):
    server = harness.start_coordinator("--tensor-split", shares, *SMALL_CONTEXT_FLAGS, *options)
    for name in workers:
        harness.start_worker(name)
    server.wait_live(*workers)
    return server


def get_forwarded_counts(server):
    """Return the number of tensors that each node has sent directly to the next."""
    (deployment,) = server.get_cluster_status()["deployments"]
    return [part["passed_on"] for part in deployment["parts"]]


@pytest.fixture(scope="module")
def four_nodes(shared_harness):
    return start_cluster(shared_harness, "1,1,1,1", "abc")


@pytest.mark.parametrize(
    ("shares", "architecture"),
    [
        *(("1,1,1,1", architecture) for architecture in ("dense", "hybrid")),
        *(pytest.param("0,1,1,1", architecture, marks=pytest.mark.full) for architecture in ("experts", "sliding")),
        *(
            pytest.param("1,1,1,1", architecture, marks=pytest.mark.exhaustive)
            for architecture in ("experts", "sliding")
        ),
        *(pytest.param("0,1,1,1", architecture, marks=pytest.mark.exhaustive) for architecture in ("dense", "hybrid")),
    ],
)
def test_output_matches_reference(shared_harness, four_nodes, architecture, shares):
    name = f"{architecture}-{shares[0]}"
    path = tiny_models.write_model(shared_harness.directory / f"{name}.gguf", architecture, layers=8)
    config = {"parameters": {"model": str(path)}, "tensor_split": shares}
    (shared_harness.directory / "models" / f"{name}.yaml").write_text(yaml.safe_dump(config))
    reference = shared_harness.start_llama_server(path, *REFERENCE_FLAGS, name=name)
    expected = [complete_chat(reference, prompt, 24, **NO_PREFIX_CACHE) for prompt in PROMPTS]
    reference.kill()
    assert len(set(expected)) >= 3, "the text depends on the prompt"

    assert [complete_chat(four_nodes, prompt, 24, name, **NO_PREFIX_CACHE) for prompt in PROMPTS] == expected
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda prompt: complete_chat(four_nodes, prompt, 24, name, **NO_PREFIX_CACHE), PROMPTS))
            == expected
        )
    wait_until(lambda: [count >= 24 for count in get_forwarded_counts(four_nodes)] == [False, True, True, False])
    four_nodes.http.post("/api/models/unload", json={"model": name}).raise_for_status()


def test_output_without_forwarding(harness, tiny_model):
    server = start_split_cluster(harness, tiny_model, "1,1,1", "--no-forwarding", "--no-speculation")
    reference = harness.start_llama_server(tiny_model, *REFERENCE_FLAGS)
    assert complete_chat(server, PROMPTS[3], 24) == complete_chat(reference, PROMPTS[3], 24)
    wait_until(lambda: server.get_cluster_status()["deployments"][0]["parts"][1]["steps"] > 8)
    assert get_forwarded_counts(server) == [0, 0, 0]


@pytest.mark.full
def test_speculative_decoding_is_lossless(harness):
    config = {"parameters": {"model": str(fetch_smollm("360M"))}, "draft_model": str(fetch_smollm("135M"))}
    (harness.directory / "m.yaml").write_text(yaml.safe_dump(config))
    server = start_split_cluster(harness, harness.directory / "m.yaml", "0,1,1")
    reference = harness.start_llama_server(fetch_smollm("360M"), *REFERENCE_FLAGS)
    for prompt in (STORY_PROMPT, prompts.REWRITES[0]):
        response = get_client(server).chat.completions.create(**build_chat_request(prompt, 64))
        assert response.timings["draft_n_accepted"] > 10
        assert response.choices[0].message.content == complete_chat(reference, prompt, 64)


@pytest.mark.full
class TestWeightCache:
    @pytest.fixture
    def path(self, harness):
        return tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=8)

    @staticmethod
    def get_cache_entries(harness, node):
        return {path: path.stat().st_ino for path in (harness.directory / node / "weights").iterdir()}

    @staticmethod
    def reload_model(server):
        server.http.post("/api/models/unload", json={"model": "m"}).raise_for_status()
        return complete_chat(server)

    def test_invalid_entries_are_refetched(self, harness, path):
        server = start_cluster(harness, "0,1,1", "ab")
        expected = complete_chat(server)
        cached = self.get_cache_entries(harness, "a")
        assert self.reload_model(server) == expected
        assert self.get_cache_entries(harness, "a") == cached, "nothing was fetched again"

        original = {entry: entry.read_bytes() for entry in cached}
        for number, entry in enumerate(cached):
            entry.write_bytes(original[entry][:-9] if number % 2 else bytes(len(original[entry])))
        assert self.reload_model(server) == expected
        assert {entry: entry.read_bytes() for entry in cached} == original

        tiny_models.write_model(path, layers=8, seed=1)
        changed = complete_chat(harness.start_llama_server(path, *REFERENCE_FLAGS))
        assert changed != expected
        assert complete_chat(server) == changed

    def test_overwritten_file_fails_request(self, harness, path):
        server = harness.start_coordinator("m.gguf", "--context-size", 8192).wait_ready()
        chunks = stream_chat(server, STORY_PROMPT, 8000)
        with path.open("r+b") as file:
            file.seek(-4096, 2)
            error, _ = get_error_after_fault(lambda: (file.write(bytes(4096)), file.flush()), chunks)
        assert error.code == "model_changed"

    def test_new_split_fetches_only_moved_layers(self, harness, path):
        config = harness.directory / "models" / "m.yaml"
        config.write_text("parameters: {model: m.gguf}\ntensor_split: 0,4,4")
        server = start_cluster(harness, "0,1,1", "ab")
        expected, a, b = (
            complete_chat(server),
            self.get_cache_entries(harness, "a"),
            self.get_cache_entries(harness, "b"),
        )
        config.write_text("parameters: {model: m.gguf}\ntensor_split: 0,5,3")
        wait_until(lambda: "changed on disk" in server.log)
        assert complete_chat(server) == expected
        assert self.get_cache_entries(harness, "b") == b
        assert self.get_cache_entries(harness, "a").items() > a.items()
        assert len(self.get_cache_entries(harness, "a")) == len(a) * 5 // 4

    def test_load_without_cache_entries(self, harness, path):
        copies = harness.directory / "copies"
        copies.mkdir()
        shutil.copy(path, copies)
        server = harness.start_coordinator("--tensor-split", "0,1,1", *SMALL_CONTEXT_FLAGS)
        harness.start_worker("a", "--cache-size", "1KB")
        harness.start_worker("b", "--models-path", copies)
        server.wait_live("a", "b")
        expected = complete_chat(harness.start_llama_server(path, *REFERENCE_FLAGS))
        assert complete_chat(server) == expected
        assert self.get_cache_entries(harness, "a") == self.get_cache_entries(harness, "b") == {}

        tiny_models.write_model(copies / "m.gguf", layers=8, seed=2)  # the same name and size
        assert self.reload_model(server) == expected


@pytest.mark.full
def test_proxy_memory_is_bounded(harness, tiny_model):
    def get_peak_rss():
        statuses = [f"/proc/{harness.processes[name].process.pid}/status" for name in ("main", "a")]
        with open(statuses[0]) as head, open(statuses[1]) as shard:
            return [int(file.read().split("VmHWM:")[1].split()[0]) << 10 for file in (head, shard)]

    (harness.directory / "models" / "tiny.gguf").symlink_to(tiny_model)
    # Each large tensor has 51 MB.
    large = tiny_models.write_model(harness.directory / "models" / "large.gguf", layers=4, hidden=100_000)
    server = start_cluster(harness, "0,1", "a")
    complete_chat(server, "a", 1, "tiny")
    before = get_peak_rss()
    complete_chat(server, "a", 1, "large")
    print("peak MB before and after:", *([peak // 10**6 for peak in peaks] for peaks in (before, get_peak_rss())))
    assert large.stat().st_size > 600e6
    assert all(after - first < 50e6 for after, first in zip(get_peak_rss(), before, strict=True)), (
        before,
        get_peak_rss(),
    )
