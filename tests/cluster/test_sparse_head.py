"""What a head that has the whole model reads from disk when it loads a split."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import tiny_models
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, complete_chat, complete_reference_chat
from tests.support.harness import wait_until
from tests.support.oracle import unload_model

pytestmark = pytest.mark.full


def evict_pages(*paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def get_disk_bytes(node):
    """Return the bytes that `node` and its running engine have read from disk."""
    processes = [node.process, *node.list_children("llama-server")]
    return sum(process.io_counters().read_bytes for process in processes)


def unload_engine(server, head):
    unload_model(server, "m")
    wait_until(lambda: not head.list_children("llama-server"))


@pytest.mark.parametrize(("memory", "uses_mmap"), [("2GiB", True), ("200MiB", False)])
def test_warm_load_reads_only_head_share(harness, memory, uses_mmap):
    path = tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=8, hidden=18_000)
    options = ("--tensor-split", "1,7", "--context-size", 256, "--parallel", 1, "--memory", memory)
    server = harness.start_coordinator(*options)
    harness.start_worker("a")
    server.wait_live("a")
    expected = complete_reference_chat(harness, path, "a", 8)
    assert complete_chat(server, "a", 8) == expected
    (sparse_path,) = harness.directory.glob("main/weights/*.sparse")
    share_bytes = sparse_path.stat().st_blocks * 512
    assert share_bytes == pytest.approx(path.stat().st_size / 8, rel=0.1)

    unload_engine(server, server)
    evict_pages(path, sparse_path)
    before = get_disk_bytes(server)
    assert complete_chat(server, "a", 8) == expected
    assert get_disk_bytes(server) - before == pytest.approx(share_bytes, rel=0.3)
    (engine,) = server.list_children("llama-server")
    assert (sparse_path.name in Path(f"/proc/{engine.pid}/maps").read_text()) == uses_mmap

    unload_engine(server, server)
    content = sparse_path.read_bytes()
    with sparse_path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x3c" * (2 << 20), share_bytes // 2)
    assert complete_chat(server, "a", 8) == expected
    assert sparse_path.read_bytes() == content
    assert ("damaged chunks" in server.log) != uses_mmap


def test_overwritten_local_copy_does_not_change_answers(harness):
    path = tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=4)
    copies = shutil.copytree(path.parent, harness.directory / "copies")
    server = harness.start_coordinator("--no-worker", "--tensor-split", "1,1", *SMALL_CONTEXT_FLAGS)
    for name in "ab":
        harness.start_worker(name, "--models-path", copies)
    server.wait_live("a", "b")
    complete_chat(server, "b", 1)
    with (copies / "m.gguf").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert complete_chat(server) == complete_reference_chat(harness, path)
