"""Compares splits with llama-server on the models that test-llama-archs generates. CI runs the popular ones."""

import functools
import os
import subprocess

import filelock
import pytest

from tests.conftest import open_harness
from tests.support.client_helpers import LONG_HEARTBEAT_TIMEOUTS, forbid_warnings
from tests.support.gpu import build_gpu_env, wait_for_gpu
from tests.support.media_models import fetch_llama_source
from tests.support.oracle import (
    REFERENCE_FLAGS,
    compute_max_error,
    fetch_logprobs,
    get_shards,
    register_model,
    unload_model,
)
from worker.common.paths import get_cache_dir
from worker.runtime import build, source

pytestmark = pytest.mark.full

PROMPTS = [[(7 * n + start) % 100 + 3 for n in range(length)] for start, length in ((0, 48), (31, 9))]
POPULAR_MODELS = [
    "llama-dense",
    "qwen2-dense",
    "qwen3-dense",
    "qwen3moe-moe",
    "qwen35-dense",
    "qwen35moe-moe",
    "qwen3next-moe",
    "gemma3-dense",
    "gemma4-dense",
    "gpt-oss-moe",
    "glm4moe-moe",
    "deepseek2-moe",
    "mistral3-dense",
    "phi3-dense",
    "granitehybrid-dense",
    "nemotron_h-dense",
]
DIFFUSION_MODELS = {"dream-dense", "llada-dense", "llada-moe-moe", "rnd1-moe"}
"""Models that llama-server cannot generate text with."""
VULKAN_MODELS = {"llama-dense", "qwen35-dense", "gpt-oss-moe"}
"""The popular models that CI also runs on Vulkan. The software device takes up to 30 s to compile each."""
NO_TENSOR_SPLIT = {"deepseek2-moe", "granitehybrid-dense", "nemotron_h-dense"}
"""The popular models for which llama.cpp has no tensor split."""
SINGLE_KV_HEAD = "qwen3-dense"
"""Plain llama.cpp aborts on a tensor split of this file."""

_reference_logprobs = {}


@functools.cache
def generate_models():
    """Return the model paths by name. The files are generated once, and kept in the cache directory."""
    runtime, directory = build.ensure_runtime(), get_cache_dir() / "tests" / f"architectures-{source.VERSION}"
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / "lock"):
        if not (directory / "done").exists():
            tree, program = fetch_llama_source(), directory / "write"
            includes = [f"-I{tree / part}" for part in ("include", "ggml/include", "common", "vendor")]
            libraries = [f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lllama-common", "-lllama", "-lggml", "-lggml-base"]
            compiler = [os.environ.get("CXX", "c++"), "-std=c++17", *includes, tree / "tests/test-llama-archs.cpp"]
            subprocess.run([*compiler, "-o", program, *libraries], check=True)
            subprocess.run([program, "--seed", "1", "--out", directory], check=True, capture_output=True)
            (directory / "done").touch()
    return {path.stem: path for path in sorted(directory.glob("*.gguf"))}


def collect_logprobs(server, name):
    return [fetch_logprobs(server, prompt, 3, name, forced_token=5) for prompt in PROMPTS]


def compare_with_reference(harness, server, name, shares, **settings):
    """Return the logprob error against llama-server, the logprob difference between two prompts, and the stages."""
    path = generate_models()[name]
    if name not in _reference_logprobs:
        reference = harness.start_llama_server(path, "-c", 1024, *REFERENCE_FLAGS, "--no-warmup", name="plain")
        try:
            _reference_logprobs[name] = collect_logprobs(reference, name)
        finally:
            reference.kill()
    expected = _reference_logprobs[name]
    if not any((harness.directory / "models").iterdir()):  # a directory that becomes empty counts as offline storage
        register_model(harness, "placeholder", path, context_size=256)
    register_model(harness, name, path, tensor_split=shares, **settings)
    try:
        return (
            max(map(compute_max_error, collect_logprobs(server, name), expected, strict=True)),
            compute_max_error(*expected),
            get_shards(server, name),
        )
    finally:
        unload_model(server, name)
        (harness.directory / "models" / f"{name}.yaml").unlink()


@pytest.fixture(scope="module")
def cpu_cluster(shared_harness):
    shared_harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
    server = shared_harness.start_coordinator("--parallel", 4)
    for name in "ab":
        shared_harness.start_worker(name)
    server.wait_live("a", "b")
    return shared_harness, server


@pytest.fixture(scope="module")
def gpu_cluster(tmp_path_factory):
    with open_harness(tmp_path_factory.mktemp("gpu")) as harness:
        harness.set_timeouts(LONG_HEARTBEAT_TIMEOUTS)
        server = harness.start_coordinator("--parallel", 4)
        harness.start_worker("a", **build_gpu_env(harness))
        harness.start_worker("b")
        wait_for_gpu(server)
        server.wait_live("a", "b")
        yield harness, server


def check_layer_split(harness, server, name):
    with forbid_warnings(server):
        error, spread, stages = compare_with_reference(harness, server, name, "0,1,1")
    print(f"{name}: within {error:.6f}, where prompts differ by {spread:.3f}")
    assert error < min(0.001, spread / 20) and [shard["node"] for shard in stages] == ["a", "b"]


def check_tensor_split(harness, server, name):
    """Return False if the tensor split is refused, and otherwise check its logprobs."""
    try:
        error, spread, stages = compare_with_reference(harness, server, name, "2,1,1", split_mode="tensor")
    except AssertionError as failure:
        if "can have no tensor split" in str(failure):
            return False
        raise
    print(f"{name}: within {error:.6f}, where prompts differ by {spread:.3f}")
    assert error < spread / 20 and len(stages) == 3
    return True


@pytest.mark.parametrize("name", POPULAR_MODELS)
def test_layer_split_matches_reference(cpu_cluster, name):
    check_layer_split(*cpu_cluster, name)


@pytest.mark.parametrize("name", [name for name in POPULAR_MODELS if name != SINGLE_KV_HEAD])
def test_tensor_split_matches_reference(cpu_cluster, name):
    assert check_tensor_split(*cpu_cluster, name) == (name not in NO_TENSOR_SPLIT)


@pytest.mark.parametrize(
    "name",
    [name if name in VULKAN_MODELS else pytest.param(name, marks=pytest.mark.exhaustive) for name in POPULAR_MODELS],
)
def test_vulkan_shard_matches_reference(gpu_cluster, name):
    harness, server = gpu_cluster
    with forbid_warnings(server):
        error, spread, stages = compare_with_reference(harness, server, name, "0,1,1")
    print(f"{name}: within {error:.5f}, where prompts differ by {spread:.3f}")
    assert error < spread / 20 and stages[0]["device"] == "Vulkan0"


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("check_split", [check_layer_split, check_tensor_split])
def test_other_architectures_match_reference(cpu_cluster, subtests, check_split):
    assert len(generate_models()) > 140
    for name in sorted(generate_models().keys() - DIFFUSION_MODELS - set(POPULAR_MODELS)):
        with subtests.test(name):
            check_split(*cpu_cluster, name)
