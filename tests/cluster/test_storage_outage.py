"""Remounting a network share causes no reload, failed request or rehashing."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, complete_chat, list_child_processes, run_cli
from tests.support.fake_network_share import open_share
from tests.support.harness import wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def share(tmp_path):
    with open_share(tmp_path) as share:
        yield share


def get_models(server):
    return {model["name"]: model for model in server.get_cluster_status()["models"]}


def test_remounted_share_keeps_models(harness, share, tiny_model):
    # This file is too large to be identified by its sampled fingerprint alone.
    tiny_models.write_model(share.export / "large.gguf", width=512, hidden=1024)
    shutil.copy(tiny_model, share.export / "cold.gguf")
    share.mount()
    models = harness.directory / "models"
    (models / "pinned.yaml").write_text(f"pinned: true\nparameters: {{model: {share.mount_point}/large.gguf}}")
    (models / "cold.gguf").symlink_to(share.mount_point / "cold.gguf")
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS).wait_ready()
    expected, engines = complete_chat(server, "a", 8, "pinned"), list_child_processes(harness)
    device = (share.mount_point / "large.gguf").stat().st_dev

    share.unmount()
    problem = wait_until(lambda: get_models(server)["cold"]["problem"])
    assert problem == f"cold cannot be loaded, because {share.mount_point} is not mounted."
    assert complete_chat(server, "a", 8, "pinned") == expected
    with ThreadPoolExecutor() as pool:
        pending_load = pool.submit(server.http.post, "/api/models/load", json={"model": "cold"})
        wait_until(lambda: get_models(server)["cold"]["queue"])
        share.mount()
        assert pending_load.result().status_code == 200
    assert (share.mount_point / "large.gguf").stat().st_dev != device
    assert complete_chat(server, "a", 8, "pinned") == expected
    assert set(engines) < set(list_child_processes(harness))

    (models / "pinned.yaml").unlink()
    wait_until(lambda: not set(engines) & set(list_child_processes(harness)))
    # This empties the directory; `rm` reports the deletion, so it is not treated as an outage.
    assert run_cli("coordinator", "rm", "cold", "--data-dir", harness.directory / "main").returncode == 0
    with pytest.raises(openai.NotFoundError):
        complete_chat(server, model="cold")
