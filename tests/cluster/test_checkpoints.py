"""The checkpoints of a hybrid or sliding-window model stay on the shards that created them."""

import pytest

from tests.support import prompts, tiny_models
from tests.support.client_helpers import get_deployment_ids
from tests.support.harness import wait_until
from tests.support.oracle import REFERENCE_FLAGS, compute_max_error, fetch_logprobs, register_model

pytestmark = pytest.mark.full

FORCED_TOKEN = 270


def run_turns(server, count):
    """Return the logprobs of `count` turns. Each edits the end of the previous prompt, which restores a checkpoint."""
    text = prompts.build_document(0, 300)
    return [
        step for n in range(count) for step in fetch_logprobs(server, text + "ab " * n + "z" * 3, 2, "m", FORCED_TOKEN)
    ]


@pytest.mark.parametrize(
    ("shape", "mode", "checkpoint_bytes"),
    [
        ("delta", "layer", 6 * 48 << 16),
        pytest.param("delta", "tensor", 6 * 48 << 16, marks=pytest.mark.exhaustive),
        pytest.param("sliding", "layer", 7 * 340 * 4096, marks=pytest.mark.exhaustive),
        ("sliding", "tensor", 7 * 340 * 4096),
    ],
)
def test_checkpoints_stay_on_shards(create_lab_harness, shape, mode, checkpoint_bytes):
    """The turn count exceeds the shards' checkpoint capacity, so discarded checkpoints must be freed."""
    harness = create_lab_harness(3)
    sizes = (
        {"width": 1024, "context": 65536, "extra_keys": {"attention.sliding_window": 512}}
        if shape == "sliding"
        else {"state": 48}
    )
    path = tiny_models.write_model(
        harness.directory / "m.gguf", shape, layers=8, **{"width": 256, "hidden": 512} | sizes
    )
    register_model(harness, "m", path, tensor_split="0,1,1", split_mode=mode)
    server = harness.start_coordinator("--context-size", 65536 if shape == "sliding" else 8192, "--parallel", 1)
    for host, name in enumerate("ab", 1):  # with this little memory, a sliding window is not widened
        harness.start_worker(name, *(["--memory", "800MiB"] if shape == "sliding" else []), host=host)
    wait_until(lambda: len(server.get_cluster_status()["links"]) == 3, 60, 0.2)
    expected = run_turns(harness.start_llama_server(path, "-c", 8192, *REFERENCE_FLAGS), 16)
    run_turns(server, 1)
    before, deployment_ids = harness.lab.get_traffic(0), get_deployment_ids(server)
    assert compute_max_error(run_turns(server, 16), expected) < 0.02
    traffic_ratio = (sum(harness.lab.get_traffic(0)) - sum(before)) / 16 / checkpoint_bytes
    print(f"a turn moves {traffic_ratio:.3f} of a checkpoint's size to and from the head")
    assert "--swa-full" not in server.list_children("llama-server")[0].cmdline()
    assert traffic_ratio < 0.05 and get_deployment_ids(server) == deployment_ids
