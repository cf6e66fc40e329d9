"""An engine whose device has failed for good, as Metal's does after one failed command buffer."""

import subprocess

import pytest

from tests.support import tiny_models
from tests.support.client_helpers import NO_LOAD_EXTRAPOLATION, complete_chat, join_deltas, stream_chat

FAILING_BACKEND = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int ggml_graph_compute(void *graph, void *plan) {
    static int has_failed;
    if (unlink(getenv("FAILURE_TRIGGER")) == 0) has_failed = fprintf(stderr, "command buffer 0 failed\\n");
    Dl_info caller;  // the CPU module, whose symbols are not in the global scope
    dladdr(__builtin_return_address(0), &caller);
    int (*compute)(void *, void *) = dlsym(dlopen(caller.dli_fname, RTLD_NOW | RTLD_NOLOAD), "ggml_graph_compute");
    return has_failed ? -1 : compute(graph, plan);
}
"""


@pytest.mark.parametrize("is_streamed", [False, pytest.param(True, marks=pytest.mark.full)])
def test_engine_with_compute_error_is_replaced(harness, is_streamed):
    library, trigger = harness.directory / "failing.so", harness.directory / "trigger"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=FAILING_BACKEND, text=True, check=True)
    harness.set_timeouts(NO_LOAD_EXTRAPOLATION)
    model_path = tiny_models.write_model(harness.directory / "m.gguf")
    server = harness.start_coordinator(model_path, LD_PRELOAD=str(library), FAILURE_TRIGGER=str(trigger)).wait_ready()

    def get_text():
        return join_deltas(stream_chat(server, "a", 8)) if is_streamed else complete_chat(server, "a", 8)

    expected, (engine,) = get_text(), server.list_children("llama-server")
    trigger.touch()
    assert get_text() == expected
    assert engine not in server.list_children("llama-server")
    assert "llama-server reported a compute error. Its last output: command buffer 0 failed" in server.log
