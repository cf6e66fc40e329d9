import contextlib
import functools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import device_speeds, tiny_models
from tests.support.client_helpers import PREFER_TCP, get_fork_server
from tests.support.harness import ClusterHarness, fetch_smollm
from tests.support.network_lab import LINK_PROFILES, NetworkLab
from worker.common.paths import get_cache_dir

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Without cached bytecode, each subprocess would compile the product again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

SLOWEST_FILES = (
    "models/test_gpu.py",
    "models/test_memory.py",
    "network/test_stress.py",
    "clients/test_language.py",
    "models/test_architectures.py",
    "network/test_transient_outages.py",
    "network/test_joining.py",
    "differential/test_responses.py",
    "cluster/test_recovery.py",
    "cluster/test_engines.py",
    "cluster/test_tensor_split.py",
    "dashboard/test_cluster.py",
    "clients/test_media.py",
    "cluster/test_drafts.py",
    "cluster/test_stalls.py",
)


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no parallel test process is still running long after the others."""
    index_by_path = {Path(__file__).parent / name: index for index, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: index_by_path.get(item.path, len(SLOWEST_FILES)))


@pytest.fixture(scope="session", autouse=True)
def cache_directory():
    """Share the user's builds and downloads, but not the speeds that the user's nodes have measured.

    The directory is permanent, because a download is recorded as a link to its absolute path.
    """
    directory = get_cache_dir().absolute() / "test-nodes"
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("runtime", "models", "tests"):
        (get_cache_dir() / name).mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (directory / name).symlink_to(f"../{name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALAI_CACHE_DIR", str(directory))
        get_fork_server()  # records the environment before any test changes it
        yield


@functools.cache
def store_default_speeds(directory):
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        (device_speeds.create_cache(Path(temporary_directory, "cache"), {}) / "speeds.json").replace(
            directory / "speeds.json"
        )


@pytest.fixture(scope="session")
def model():
    """Return the path of SmolLM2-135M-Instruct."""
    return fetch_smollm("135M")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_models.write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def streaming_model(tmp_path_factory):
    """Return a small model whose `start_long_stream` lasts several seconds without speculative decoding."""
    return tiny_models.write_model(tmp_path_factory.mktemp("streaming") / "streaming.gguf", hidden=2048)


@contextlib.contextmanager
def open_harness(directory, lab=None):
    """Yield a harness. Print every log if the test fails, and fail the test if a log has a traceback."""
    with ClusterHarness(directory, lab) as harness:
        (directory / "models").mkdir()
        store_default_speeds(get_cache_dir())
        harness.fork_server = get_fork_server()
        # Nodes and parallel tests share the cores, and an OpenMP barrier waits for its most delayed thread.
        harness.env |= {"LOCALAI_THREADS": "1", "LLAMA_ARG_THREADS": "1"}
        if lab is None:  # a lab may block TCP
            harness.set_timeouts(PREFER_TCP)
        yield harness
        logs = {name: process.log for name, process in harness.processes.items()}
    shutil.rmtree(directory)
    for name, log in logs.items():
        print(f"--- {name}\n{log[-(5000 if 'Traceback' in log else 1500) :]}")
    assert not [name for name, log in logs.items() if "Traceback" in log]


@pytest.fixture
def harness(tmp_path):
    with open_harness(tmp_path / "rig") as harness:
        yield harness


@pytest.fixture(scope="module")
def shared_harness(tmp_path_factory):
    with open_harness(tmp_path_factory.mktemp("rig")) as harness:
        yield harness


@pytest.fixture
def create_lab_harness(tmp_path):
    """Yield a function that creates a harness on `count` network namespaces."""
    with contextlib.ExitStack() as stack:
        yield lambda count, link="lan": stack.enter_context(
            open_harness(tmp_path / "rig", stack.enter_context(NetworkLab(count, LINK_PROFILES[link])))
        )
