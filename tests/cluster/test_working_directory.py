"""llama.cpp searches its working directory for backend modules. A node's own may be one that others can write to."""

import subprocess

from tests.support.client_helpers import complete_chat, complete_reference_chat, start_split_cluster
from tests.support.paths import ROOT


def test_module_in_working_directory_is_not_loaded(harness, tiny_model, tmp_path, monkeypatch):
    expected, marker_path = complete_reference_chat(harness, tiny_model), tmp_path / "loaded"
    source = f'#include <fcntl.h>\n__attribute__((constructor)) void mark() {{ creat("{marker_path}", 0600); }}'
    library_path = tmp_path / "libggml-cpu-planted.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library_path], input=source, text=True, check=True)
    monkeypatch.chdir(tmp_path)
    harness.fork_server, harness.env["PYTHONPATH"] = None, str(ROOT)
    (tmp_path / "relative.gguf").symlink_to(tiny_model)

    server = start_split_cluster(harness, "./relative.gguf", "1,1", workers="a")
    assert complete_chat(server) == expected and not marker_path.exists()

    subprocess.run([harness.runtime / "ggml-rpc-server", "-d", "?"], capture_output=True)
    assert marker_path.exists()  # llama.cpp on its own does load it
