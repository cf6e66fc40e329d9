"""Hashing, transfer and storage of weights during a load, and file changes that keep a model loaded."""

import json
import os
from pathlib import Path

import pytest

from tests.models.test_architectures import compare_with_reference
from tests.support import tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    STORY_PROMPT,
    build_chat_request,
    complete_chat,
    get_client,
    stream_chat,
)
from tests.support.harness import wait_until
from tests.support.oracle import REFERENCE_FLAGS, register_model, unload_model

pytestmark = pytest.mark.full


def start_remote_head_cluster(harness, *options):
    """Start a coordinator without a worker, and two workers. The head gets no layers."""
    server = harness.start_coordinator("--no-worker", "--tensor-split", "0,1", *SMALL_CONTEXT_FLAGS)
    for name in "ab":
        harness.start_worker(name, *options)
    server.wait_live("a", "b")
    return server


def get_head_name(harness):
    (name,) = (name for name in "ab" if harness.processes[name].list_children("llama-server"))
    return name


def get_stored_bytes(harness, node):
    return sum(path.stat().st_blocks * 512 for path in (harness.directory / node / "weights").iterdir())


def test_remote_head_stores_only_its_tensors(harness):
    path = tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=8, hidden=2000, parts=3)
    server = start_remote_head_cluster(harness, "--cache-size", "100KB")
    assert complete_chat(server) == complete_chat(harness.start_llama_server(path, "-c", 2048, *REFERENCE_FLAGS))
    assert (
        get_stored_bytes(harness, get_head_name(harness))
        < sum(part.stat().st_size for part in path.parent.iterdir()) / 10
    )


def test_remote_head_with_draft_model(harness):
    path = tiny_models.write_model(harness.directory / "m.gguf", layers=2)
    register_model(
        harness,
        "m",
        path,
        draft_model=str(tiny_models.write_model(harness.directory / "draft.gguf", layers=2, parts=2)),
    )
    server = start_remote_head_cluster(harness)
    response = get_client(server).chat.completions.create(**build_chat_request("a", 16))
    assert response.timings["draft_n_accepted"] > 0
    assert response.choices[0].message.content == complete_chat(
        harness.start_llama_server(path, "-c", 2048, *REFERENCE_FLAGS), "a", 16
    )
    records = [json.loads((harness.directory / name / "cached.json").read_text()) for name in "ab"]
    entries = sorted((key.partition("/")[2], list(layers)) for record in records for key, layers in record.items())
    assert entries == [("", ["-1"]), ("", ["0", "1"]), ("sparse", ["-1"])]


def test_reload_reads_no_weights(harness):
    def get_bytes_read(name):
        return int(Path(f"/proc/{harness.processes[name].process.pid}/io").read_text().split()[1])

    path = tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=4, hidden=20_000)
    server = start_remote_head_cluster(harness)
    expected = complete_chat(server, "a", 4)
    wait_until(lambda: get_bytes_read("main") > 2 * path.stat().st_size)  # once to hash it, and once to send it
    unload_model(server, "m")
    server.kill()
    server.start()
    server.wait_live("a", "b")
    before = {name: get_bytes_read(name) for name in ("main", "a", "b")}
    assert complete_chat(server, "a", 4) == expected
    head = get_head_name(harness)
    assert all(get_bytes_read(name) - before[name] < path.stat().st_size / 2 for name in ("main", head))


def test_metadata_changes_keep_model_loaded(harness):
    path = tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=2, hidden=4000)
    server = harness.start_coordinator("m.gguf", "--context-size", 8192).wait_ready()
    engine, chunks = server.list_children("llama-server"), stream_chat(server, STORY_PROMPT, 300)
    next(chunks)
    engine[0].suspend()  # keeps the stream open during the changes
    for change in (lambda: path.chmod(0o600), lambda: os.link(path, harness.directory / "link"), path.touch):
        change()
        server.http.get("/v1/models/-")  # an unknown model name triggers a rescan
    engine[0].resume()
    assert [choice.finish_reason for chunk in chunks for choice in chunk.choices][-1] == "length"
    complete_chat(server, "a", 1)
    assert server.list_children("llama-server") == engine


UNUSUAL_ARCHITECTURES = ["gemma4-dense", "hrm_text-dense", "qwen3next-moe"]


def test_sparse_head_file_preserves_logprobs(harness):
    server = harness.start_coordinator("--no-worker", "--parallel", 4)
    for name in "ab":
        harness.start_worker(name)
    server.wait_live("a", "b")
    for name in UNUSUAL_ARCHITECTURES:
        error, spread, _ = compare_with_reference(harness, server, name, "0,1")
        assert error < min(0.001, spread / 20), name
    files = list(harness.directory.glob("[ab]/weights/*.sparse"))
    assert len(files) == len(UNUSUAL_ARCHITECTURES)
    assert all(file.stat().st_blocks * 512 < file.stat().st_size for file in files)
