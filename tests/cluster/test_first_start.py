"""Tests of a node's first start, when llama.cpp is not built yet."""

import os

import psutil
import pytest

from tests.support.fake_llama_source import FakeLlamaSource
from tests.support.harness import is_running, wait_until
from tests.support.vulkan import prepare_vulkan_env
from worker.runtime import build

pytestmark = pytest.mark.full


@pytest.fixture
def project(harness, monkeypatch):
    """Return a fake source tree in which the llama-server build blocks and the HIP build fails. Pass on its `env`."""
    project = FakeLlamaSource(harness.directory / "project", harness.runtime)
    project.env = {
        "LOCALAI_CACHE_DIR": str(harness.directory / "cache"),
        "LOCALAI_RUNTIME_DIR": "",
        "CMAKE_ARGS": "-DGGML_HIP=ON",
    }
    with monkeypatch.context() as patch:
        for name, value in project.env.items():
            patch.setenv(name, value)
        project.install_project()
    project.get_control_file("llama-server", "held").touch()
    project.get_control_file("ggml-hip", "broken").touch()
    return project


def get_node(server, name):
    return next(node for node in server.get_cluster_status()["nodes"] if node["name"] == name)


def test_worker_serves_during_background_build(harness, project):
    server = harness.start_coordinator().wait_ready("/healthz")
    worker = harness.start_worker("new", **project.env)
    server.wait_live("new")
    wait_until(lambda: project.count_attempts("llama-server"))
    assert not project.count_attempts("ggml-hip")
    assert int(project.get_control_file("ggml-rpc-server", "nice").read_text()) == os.nice(0)
    assert int(project.get_control_file("llama-server", "nice").read_text()) == 19

    project.get_control_file("llama-server", "held").unlink()
    (problem,) = wait_until(lambda: get_node(server, "new")["problems"])
    assert "HIP is not used" in problem and "error: it is broken" in problem
    assert "can now be a head" in worker.log
    node = get_node(server, "new")
    assert node["state"] == "live" and [device["name"] for device in node["devices"]] == ["CPU"]


def test_failed_head_build_leaves_shard(harness, project):
    project.get_control_file("llama-server", "held").rename(project.get_control_file("llama-server", "broken"))
    server = harness.start_coordinator().wait_ready("/healthz")
    harness.start_worker("new", **project.env)
    server.wait_live("new")
    (problem,) = wait_until(lambda: get_node(server, "new")["problems"])
    assert "can only be a shard" in problem and "error: it is broken" in problem


def test_stopping_worker_ends_build(harness, project):
    worker = harness.start_worker("new", **project.env)
    wait_until(lambda: project.count_attempts("llama-server"))
    (ninja,) = (child for child in psutil.Process(worker.popen.pid).children() if child.name() == "ninja")
    descendants = [ninja, *ninja.children(recursive=True)]
    worker.popen.terminate()
    assert worker.popen.wait(60) == 0
    wait_until(lambda: not any(map(is_running, descendants)))


@pytest.fixture(scope="module")
def vulkan():
    return prepare_vulkan_env()


def test_gpu_is_added_after_module_build(harness, project, vulkan, monkeypatch):
    """The fake build outputs the real Vulkan module."""
    env = project.env | vulkan
    with monkeypatch.context() as patch:
        for name, value in vulkan.items():
            patch.setenv(name, value)
        project.get_control_file("ggml-vulkan", "real").symlink_to(build.find_built_module())
        patch.setenv("LOCALAI_CACHE_DIR", env["LOCALAI_CACHE_DIR"])
        project.install_project()
    project.get_control_file("llama-server", "held").rename(project.get_control_file("ggml-vulkan", "held"))
    server = harness.start_coordinator(**env).wait_ready("/healthz")

    def get_device_names():
        return {device["name"] for device in get_node(server, "main")["devices"]}

    assert get_device_names() == {"CPU"}
    project.get_control_file("ggml-vulkan", "held").unlink()
    wait_until(lambda: get_device_names() == {"CPU", "Vulkan0"}, 480)  # the build yields to all other tests
    assert not get_node(server, "main")["problems"]
