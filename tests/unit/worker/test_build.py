"""Tests of the runtime build, with a small CMake project in place of llama.cpp."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fake_llama_source import FakeLlamaSource
from tests.support.harness import wait_until
from worker.common.errors import ClusterError
from worker.runtime import build, options, steps, toolchain

COMMAND = [sys.executable, "-m", "worker.cli", "runtime"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = FakeLlamaSource(tmp_path / "project", build.ensure_runtime())
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=OFF -DGGML_VULKAN=OFF")
    monkeypatch.delenv("LOCALAI_RUNTIME_DIR", raising=False)
    project.install_project()
    return project


@pytest.fixture
def hip_project(project, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_HIP=ON")
    project.install_project()
    return project


def start_build():
    return subprocess.Popen(COMMAND, stdout=subprocess.PIPE, text=True)


def run_build(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)


def test_killed_build_resumes_once(project):
    project.get_control_file("llama-server", "held").touch()
    with start_build() as killed:
        wait_until(lambda: project.count_attempts("llama-server") == 1)
        killed.send_signal(signal.SIGKILL)
    assert not build.is_built(build.get_runtime_dir())

    with start_build() as one, start_build() as other:
        wait_until(lambda: project.count_attempts("llama-server") == 2)
        project.get_control_file("llama-server", "held").unlink()
        directories = {process.communicate(timeout=60)[0].strip() for process in (one, other)}
    assert len(directories) == 1 and build.is_built(Path(directories.pop()))
    assert run_build().returncode == 0
    assert (project.count_attempts("ggml-rpc-server"), project.count_attempts("llama-server")) == (1, 2)


@pytest.mark.timeout(60)
def test_shard_starts_during_other_head_build(project):
    project.get_control_file("llama-server", "held").touch()
    with start_build() as other:
        try:
            wait_until(lambda: project.count_attempts("ggml-rpc-server"))
            runtime = build.build_initial_runtime(head=False)
            assert (runtime.directory / "ggml-rpc-server").exists() and not runtime.can_head
        finally:
            other.kill()


def test_build_environment(hip_project, monkeypatch):
    for name in ("LOCALAI_TOKEN", "LOCALAI_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "open-sesame")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(hip_project.directory))
    build.ensure_runtime()
    for target in ("ggml-rpc-server", "llama-server", "ggml-hip"):
        assert "open-sesame" not in hip_project.get_control_file(target, "env").read_text()
    assert "open-sesame" not in steps.run_command(["env"])[1]

    (hip_project.directory / "pip").mkdir()
    (hip_project.directory / "pip" / "pip.conf").write_text("[global]\nretries = 7\n")
    monkeypatch.delenv("PIP_CONFIG_FILE", raising=False)
    steps.BuildRunner().run_pip("Asking pip", hip_project.directory, "config", "get", "global.retries")
    assert (hip_project.directory / "pip.log").read_text().strip() == "7"


def test_failed_module_build_is_retried(hip_project):
    hip_project.get_control_file("ggml-hip", "broken").touch()
    result = run_build()
    assert result.returncode == 1 and "error: it is broken" in result.stderr and "Install ROCm" in result.stderr
    runtime = build.get_current_runtime()
    assert runtime.can_head and not runtime.env and not runtime.gpu_pending
    assert "error: it is broken" in runtime.problems[0]
    assert build.build_initial_runtime(head=False).gpu_pending

    hip_project.get_control_file("ggml-hip", "broken").unlink()
    build.ensure_runtime()
    assert build.find_built_module() and "it is broken" not in build.get_current_runtime().problems[0]


def test_unloadable_module_is_only_copied(hip_project, tmp_path):
    result = run_build("--copy-to", tmp_path / "image")
    assert result.returncode == 0 and "HIP is not used, because it does not start" in result.stderr
    assert "failed to load" in result.stderr and not build.get_current_runtime().env
    assert build.is_built(tmp_path / "image") and (tmp_path / "image" / "libggml-hip.so").exists()
    assert "exists already" in run_build("--copy-to", tmp_path / "image").stderr


def test_runtime_directory_key(monkeypatch):
    monkeypatch.delenv("LOCALAI_RUNTIME_DIR", raising=False)

    def get_directory(flags):
        monkeypatch.setenv("CMAKE_ARGS", flags)
        return build.get_runtime_dir()

    default_dir = get_directory("")
    for flags in ("-DGGML_VULKAN=ON", "-D GGML_HIP:BOOL=1 -DGPU_TARGETS=gfx1100", "-DCMAKE_CUDA_ARCHITECTURES=89"):
        assert get_directory(flags) == default_dir
    assert get_directory("-DGGML_BLAS=ON") != default_dir
    monkeypatch.setattr(toolchain, "get_cpu_signature", lambda: "another")
    assert get_directory("") != default_dir


def test_malformed_cmake_args_are_rejected(monkeypatch):
    monkeypatch.setitem(os.environ, "CMAKE_ARGS", "-DA='b")
    with pytest.raises(ClusterError, match="CMAKE_ARGS cannot be read"):
        options.get_program_flags()


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("fatal: not a git repository\n-- a\n-- b\nCMake Error at x:\n\n  No Vulkan.\n", "CMake Error at x: No Vulkan"),
        ("c++ -Werror=format a.c\nnvcc fatal   : Unsupported gpu\nninja: stopped", "nvcc fatal   : Unsupported gpu"),
        ("one\ntwo\nthree\nfour\n", "two three four"),
    ],
)
def test_extract_first_error(output, cause):
    assert steps.extract_first_error(output).startswith(cause)
