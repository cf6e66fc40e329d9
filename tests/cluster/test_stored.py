"""A data directory from release 0.1 works unchanged. `test_downloads.py` in the unit tests covers pulled models."""

import sys

import gguf
import pytest
from blake3 import blake3

from coordinator import credentials
from coordinator.settings import CoordinatorSettings
from p2p.address import Address
from tests.support import tiny_models
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, complete_chat
from tests.support.harness import ManagedProcess, ServerProcess, allocate_port
from tests.support.oracle import REFERENCE_FLAGS

SECRET = "0123456789abcdef0123456789abcdef"
PRINTED_TOKEN = "lac1_VYK4xpLZIDAxMjM0NTY3ODlhYmNkZWYwMTIzNDU2Nzg5YWJjZGVmkA"
COORDINATOR_SEED, COORDINATOR_ID = "11" * 32, "12D3KooWPqT2nMDSiXUSx5D7fasaxhxKigVhcqfkKqrLghCq9jxz"
WORKER_SEED, WORKER_ID = "22" * 32, "12D3KooWLdJAwPtyQ5RFnr9wGXsQzpf3P2SeqFbYkqbfVehLu4Ns"


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data if isinstance(data, bytes) else f"{data}\n".encode())


def build_weight_cache(path):
    """Return release 0.1's cache: the whole file for a head, and 4 MiB chunks of tensors over 16 KiB for a shard."""
    content = path.read_bytes()
    tensors = [content[t.data_offset :][: t.n_bytes] for t in gguf.GGUFReader(path).tensors if t.n_bytes > 16 << 10]
    chunks = [tensor[offset : offset + (4 << 20)] for tensor in tensors for offset in range(0, len(tensor), 4 << 20)]
    return {f"weights/{blake3(data).hexdigest()}": data for data in (content, *chunks)}


def test_stored_api_key_is_used(tmp_path):
    write_files(tmp_path, {"api-key": "sk-stored"})
    settings = CoordinatorSettings(data_dir=tmp_path, address=Address("0.0.0.0", 8080))
    assert credentials.get_api_keys(settings) == ("sk-stored",)


@pytest.mark.full
def test_old_data_directory_is_reused(harness):
    path = tiny_models.write_model(harness.directory / "models" / "m.gguf", layers=2, hidden=10_000)
    write_files(harness.directory / "main", {"token": SECRET, "coordinator.key": COORDINATOR_SEED})
    write_files(harness.directory / "a", {"worker.key": WORKER_SEED} | build_weight_cache(path))
    write_files(harness.directory / "b", build_weight_cache(path))

    def get_cache_inodes():
        return {entry: entry.stat().st_ino for entry in harness.directory.glob("[ab]/weights/*")}

    before, port = get_cache_inodes(), allocate_port()
    argv = [sys.executable, "-m", "coordinator.cli", "serve", "--data-dir", harness.directory / "main", "--no-worker"]
    argv += ["--address", f"127.0.0.1:{port}", "--listen", harness.address, "--models-path", path.parent]
    server = harness.spawn(ServerProcess, "main", [*argv, "--tensor-split", "0,1", *SMALL_CONTEXT_FLAGS]).connect(port)
    for name in "ab":
        argv = [sys.executable, "-m", "worker.cli", "start", "--name", name, "--data-dir", harness.directory / name]
        argv += ["--token", PRINTED_TOKEN, "--peer", harness.address, "--listen", "127.0.0.1", "--no-mdns"]
        harness.spawn(ManagedProcess, name, argv)
    server.wait_live("a", "b")

    cluster = server.get_cluster_status()
    assert cluster["coordinator"]["id"] == COORDINATOR_ID
    assert [node["id"] for node in cluster["nodes"] if node["name"] == "a"] == [WORKER_ID]
    assert complete_chat(server) == complete_chat(harness.start_llama_server(path, "-c", 2048, *REFERENCE_FLAGS))
    assert get_cache_inodes() == before
