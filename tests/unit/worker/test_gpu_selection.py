"""Tests of GPU module selection, with fake GPUs, drivers and compilers."""

import functools
import itertools
import platform
import re
import sys
from types import SimpleNamespace

import pytest
import yaml

from tests.support.media_models import fetch_llama_source
from tests.support.paths import ROOT
from worker.common.errors import ClusterError
from worker.protocol.messages import LLAMA_BUILD
from worker.runtime import cuda, cuda_packages, download, gpu, release, vulkan
from worker.runtime.module import ReleaseModule
from worker.runtime.steps import BuildRunner
from worker.system import nvidia

GTX_1080, RTX_3090, RTX_4090, RTX_5090, UNKNOWN_GPU = (
    nvidia.NvidiaGpu(f"GPU-{name}", name, architecture)
    for name, architecture in (("1080", "61"), ("3090", "86"), ("4090", "89"), ("5090", "120"), ("9090", "990"))
)
H100, GB10 = nvidia.NvidiaGpu("GPU-H100", "H100", "90"), nvidia.NvidiaGpu("GPU-GB10", "GB10", "121")
ARCHITECTURES_BY_VERSION = {
    "11.5": "61 86",
    "12.0": "61 86 89",
    "12.9": "61 86 89 120",
    "13.0": "86 89 120",
    "13.2": "86 89 120",
}
NVCC = """#!/bin/sh
case "$*" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.1" ;;
  --list-gpu-code) printf 'sm_%s\\n' {known} ;;
  *g++-12) ;;
  *) echo "#error -- unsupported GNU version! gcc versions later than 12 are not supported!"; exit 1 ;;
esac
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that fakes a machine and returns its module candidates.

    The first of `toolkits` is on the PATH, like a distribution's. The others are in NVIDIA's default directories.
    """

    def configure_machine(gpus=(), driver=13, toolkits=(), vendors=(), has_vulkan=True, hidden=(), flags=""):
        for index, version in enumerate(toolkits):
            directory = tmp_path / (f"usr/local/cuda-{version}/bin" if index else "usr/bin")
            write_script(directory / "nvcc", NVCC.format(version=version, known=ARCHITECTURES_BY_VERSION[version]))
        monkeypatch.setattr(
            nvidia,
            "get_inventory",
            lambda include_hidden=False: nvidia.GpuInventory([*gpus, *(hidden if include_hidden else ())]),
        )
        monkeypatch.setattr(
            nvidia, "get_driver_cuda_version", lambda: (driver, 0) if isinstance(driver, int) else driver
        )
        monkeypatch.setattr(vulkan, "has_loader", lambda: has_vulkan)
        monkeypatch.setattr(nvidia, "get_display_vendors", lambda: set(vendors))
        monkeypatch.setattr(vulkan, "has_tools", lambda: has_vulkan)
        monkeypatch.setenv("CMAKE_ARGS", flags)
        return gpu.find_candidates()

    for name in ("CUDACXX", "CUDAHOSTCXX", "GGML_VK_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "usr/bin"))
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cuda, "find_installed_compilers", functools.partial(cuda.find_installed_compilers, tmp_path))
    return configure_machine


def list_module_names(candidates):
    """Return each candidate's backend name, or for CUDA its compiler version."""
    modules = [module for tier in candidates.tiers for module in tier]
    names = [
        ".".join(re.findall(r"\d+", module.toolchain_id)) if module.name == "CUDA" else module.name
        for module in modules
    ]
    return ["pip" if name == "{}.{}".format(*cuda_packages.VERSION) else name for name in names]


@pytest.mark.parametrize(
    ("hardware", "expected", "advice"),
    [
        ({}, [], None),
        ({"gpus": [RTX_4090]}, ["pip", "Vulkan"], None),
        ({"gpus": [RTX_4090], "toolkits": ["11.5"]}, ["pip", "Vulkan"], None),
        ({"gpus": [RTX_5090], "toolkits": ["12.0", "12.9"]}, ["12.9", "pip", "Vulkan"], None),
        ({"gpus": [RTX_3090], "toolkits": ["12.0", "12.9", "13.0"]}, ["13.0", "pip", "Vulkan"], None),
        ({"gpus": [RTX_3090], "toolkits": ["13.2"]}, ["pip", "Vulkan"], None),
        ({"gpus": [RTX_3090], "toolkits": ["13.0", "12.9"], "driver": 12}, ["12.9", "Vulkan"], None),
        ({"gpus": [RTX_3090], "toolkits": ["13.0"], "driver": 12}, ["Vulkan"], "3090.*Update the NVIDIA driver to"),
        ({"gpus": [GTX_1080], "toolkits": ["13.0"]}, ["Vulkan"], "1080.*Install CUDA Toolkit 12"),
        ({"gpus": [GTX_1080, RTX_4090], "toolkits": ["13.0", "12.9"]}, ["12.9", "Vulkan"], None),
        ({"gpus": [GTX_1080, RTX_4090]}, ["Vulkan", "pip"], r"not used for 1080\. "),
        ({"gpus": [GTX_1080, RTX_4090], "has_vulkan": False}, ["pip"], r"not used for 1080\. "),
        ({"gpus": [RTX_4090], "hidden": [GTX_1080]}, ["pip"], None),
        ({"hidden": [RTX_4090], "vendors": [gpu.INTEL]}, [], None),
        ({"gpus": [UNKNOWN_GPU]}, ["Vulkan"], "Install a newer CUDA Toolkit"),
        ({"vendors": [gpu.AMD]}, ["Vulkan"], None),
        ({"vendors": [gpu.INTEL]}, ["Vulkan"], None),
        ({"vendors": ["0x1a03"]}, [], None),
        ({"vendors": [gpu.AMD], "flags": "-DGGML_VULKAN=OFF"}, [], None),
        ({"vendors": [gpu.AMD], "flags": "-DGGML_HIP=ON"}, ["HIP"], None),
        ({"vendors": [gpu.INTEL], "flags": "-DGGML_SYCL=ON"}, [], None),
        ({"gpus": [RTX_4090], "flags": "-DGGML_VULKAN=ON"}, ["Vulkan"], None),
        (
            {"driver": None, "toolkits": ["12.9"], "flags": "-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=61;120a-real"},
            ["12.9"],
            None,
        ),
        (
            {"gpus": [RTX_5090], "toolkits": ["12.0"], "flags": "-DCMAKE_CUDA_COMPILER=nvcc"},
            ["Vulkan"],
            "CMAKE_ARGS names",
        ),
    ],
    ids=lambda value: re.sub(r"NvidiaGpu\(uuid='GPU-(\w+)[^)]*\)", r"\1", str(value)),
)
def test_candidate_module_order(machine, hardware, expected, advice):
    candidates = machine(**hardware)
    assert list_module_names(candidates) == expected
    assert re.search(advice, candidates.problems[0]) if advice else not candidates.problems


def test_cuda_build_covers_supported_gpus(machine):
    ((module,),) = machine([RTX_5090], hidden=[GTX_1080, RTX_3090]).tiers
    assert "-DCMAKE_CUDA_ARCHITECTURES=86-real;120-real" in module.flags


def test_missing_vulkan_tools_install_hint(machine, tmp_path):
    selection = gpu.select_module(machine(vendors=[gpu.AMD], has_vulkan=False), tmp_path, {})
    assert selection.pending is None and re.search("the AMD GPU.*install -y glslc libvulkan-dev", selection.problems[0])


def test_nvcc_falls_back_to_older_gcc(machine, tmp_path):
    module = machine([RTX_3090], toolkits=["12.0"]).tiers[0][0]
    with pytest.raises(ClusterError, match=r"needs GCC 12 or older, such as the package g\+\+-12"):
        module.prepare(BuildRunner())
    for version in (12, 14):
        write_script(tmp_path / f"usr/bin/g++-{version}", "")
    assert module.prepare(BuildRunner()) == [f"-DCMAKE_CUDA_HOST_COMPILER={tmp_path}/usr/bin/g++-12"]


def test_build_failure_selects_next_module(machine, tmp_path):
    candidates = machine([RTX_4090], toolkits=["12.0"])
    (own, packaged), (fallback,) = candidates.tiers
    failures = {}
    for module in (own, packaged, fallback):
        assert gpu.select_module(candidates, tmp_path, failures).pending == module
        failures[module.directory] = f"Failure {len(failures)}."
    last = gpu.select_module(candidates, tmp_path, failures)
    assert last.pending is last.active is None
    assert re.findall(r"Failure (\d)", " ".join(last.problems)) == ["0", "1", "2"]


@pytest.fixture
def built(machine, tmp_path):
    """Return candidates of which the packaged compiler's CUDA module and the Vulkan module are built."""
    candidates = machine([RTX_4090], toolkits=["12.0"])
    (_, packaged), (fallback,) = candidates.tiers
    for module in (packaged, fallback):
        write_script(module.library, "")
    return SimpleNamespace(candidates=candidates, cuda=packaged, vulkan=fallback)


def test_working_module_is_not_rebuilt(built, tmp_path):
    write_script(tmp_path / "ggml-rpc-server", "#!/bin/sh\necho '  CUDA0: RTX 4090 (24 MiB, 24 MiB free)'")
    assert gpu.select_module(built.candidates, tmp_path, {}) == gpu.ModuleSelection((), active=built.cuda)


def test_crashing_module_is_skipped(built, tmp_path):
    crash = 'case $GGML_BACKEND_PATH in *cuda.so) echo "CUDA error: no driver"; kill -KILL $$ ;; esac'
    write_script(tmp_path / "ggml-rpc-server", f"#!/bin/sh\n{crash}\necho '  Vulkan0: RTX 4090 (24 MiB, 24 MiB free)'")
    selection = gpu.select_module(built.candidates, tmp_path, {})
    assert selection.active == built.vulkan and "CUDA error: no driver" in selection.problems[0]


def test_supplied_runtime_reports_unused_gpu(machine, tmp_path):
    machine([RTX_4090])
    write_script(tmp_path / "ggml-rpc-server", "#!/bin/sh\necho 'error: unknown device: ?'\necho '  CPU: EPYC (1 MiB)'")
    assert "4090 is unused" in gpu.find_supplied_runtime_problems(tmp_path)[0]
    write_script(tmp_path / "ggml-rpc-server", "#!/bin/sh\necho '  CUDA0: RTX 4090 (24 MiB, 24 MiB free)'")
    assert not gpu.find_supplied_runtime_problems(tmp_path)


def test_pinned_cuda_version_matches():
    assert "\nnvidia-cuda-nvcc=={}.{}.".format(*cuda_packages.VERSION) in cuda_packages.REQUIREMENTS_PATH.read_text()


@pytest.fixture(scope="module")
def workflow_archives():
    """Return the job of each archive that the pinned release workflow uploads, with its matrix values filled in."""
    workflow = yaml.safe_load((fetch_llama_source() / ".github/workflows/release.yml").read_text())
    assert "-DGGML_RPC=ON" in workflow["env"]["CMAKE_ARGS"]
    archives = {}
    for job in workflow["jobs"].values():
        for row in job.get("strategy", {}).get("matrix", {}).get("include", [{}]):
            values = {f"matrix.{key}": str(value) for key, value in row.items()}
            values["env.ROCM_VERSION_SHORT"] = row.get("ROCM_VERSION", "").rpartition(".")[0]
            values["needs.check-release.outputs.tag_name"] = LLAMA_BUILD
            text = yaml.safe_dump(job, width=1000)
            text = re.sub(r"\$\{\{ (\S+) }}", lambda match, values=values: values.get(match[1], ""), text)
            expanded = yaml.safe_load(text)
            for step in expanded.get("steps", ()):
                if step.get("uses", "").startswith("actions/upload-artifact"):
                    archives[step["with"]["path"]] = expanded
    return archives


LINUX_X64, LINUX_ARM = ("linux", "x86_64"), ("linux", "aarch64")
RELEASE_CHOICES = [
    (LINUX_X64, {}, ["ubuntu-x64"]),
    (LINUX_ARM, {}, ["ubuntu-arm64"]),
    (("darwin", "arm64"), {}, ["macos-arm64"]),
    (("darwin", "x86_64"), {}, ["macos-x64"]),
    (LINUX_X64, {"gpus": [RTX_4090]}, ["ubuntu-x64", "ubuntu-cuda-13.5-x64", "ubuntu-vulkan-x64"]),
    (LINUX_X64, {"gpus": [RTX_3090], "driver": 12}, ["ubuntu-x64", "ubuntu-cuda-12.8-x64", "ubuntu-vulkan-x64"]),
    (LINUX_X64, {"gpus": [H100], "driver": (13, 5)}, ["ubuntu-x64", "ubuntu-cuda-13.5-x64", "ubuntu-vulkan-x64"]),
    (LINUX_X64, {"gpus": [H100]}, ["ubuntu-x64", "ubuntu-cuda-12.8-x64", "ubuntu-vulkan-x64"]),
    (LINUX_X64, {"gpus": [GTX_1080, RTX_5090]}, ["ubuntu-x64", "ubuntu-cuda-12.8-x64", "ubuntu-vulkan-x64"]),
    (LINUX_X64, {"gpus": [GTX_1080], "driver": (12, 4)}, ["ubuntu-x64", "ubuntu-vulkan-x64"]),
    (LINUX_ARM, {"gpus": [GB10]}, ["ubuntu-arm64", "ubuntu-cuda-13.5-arm64", "ubuntu-vulkan-arm64"]),
    (LINUX_X64, {"vendors": [gpu.AMD]}, ["ubuntu-x64", "ubuntu-vulkan-x64"]),
    (LINUX_X64, {"vendors": [gpu.INTEL]}, ["ubuntu-x64", "ubuntu-vulkan-x64"]),
    (LINUX_ARM, {"vendors": [gpu.AMD]}, ["ubuntu-arm64", "ubuntu-vulkan-arm64"]),
    (LINUX_X64, {"vendors": [gpu.AMD], "has_vulkan": False}, ["ubuntu-x64"]),
    (LINUX_X64, {"vendors": [gpu.AMD], "flags": "-DGGML_HIP=ON"}, ["ubuntu-x64", "ubuntu-rocm-10.0-x64"]),
    (("linux", "riscv64"), {"vendors": [gpu.AMD]}, []),
]


@pytest.mark.parametrize(("system", "hardware", "expected"), RELEASE_CHOICES)
def test_chosen_archives_exist_in_workflow(workflow_archives, machine, monkeypatch, system, hardware, expected):
    archives = workflow_archives
    monkeypatch.setenv("LOCALAI_RUNTIME_SOURCE", "auto")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system[0])
        patch.setattr(platform, "machine", lambda: system[1])
        tiers, programs = machine(**hardware).tiers, release.find_program_release()
    modules = [tier[0] for tier in tiers if isinstance(tier[0], ReleaseModule)]
    releases = [*filter(None, [programs]), *(module.release for module in modules)]
    assert [chosen.variant for chosen in releases] == expected
    for chosen in releases:
        assert set(chosen.archives) == {name for name in archives if name.endswith(f"-bin-{chosen.variant}.tar.gz")}
        job = archives[chosen.archives[0]]
        host = re.search(r"ubuntu-?(\d\d)", job.get("container") or job["runs-on"])
        assert chosen.min_glibc == {None: (), "22": (2, 34), "24": (2, 38)}[host and host[1]]
    for module in modules:
        commands = str(archives[module.release.archives[0]]["steps"])
        assert f"-DGGML_{module.name.upper()}=ON" in commands and "-DGGML_BACKEND_DL=ON" in commands


def test_manual_lists_tested_archives():
    listed = set(re.findall(r"`((?:ubuntu|macos)-[\w.-]+)`", (ROOT / "docs/deploy.md").read_text()))
    assert listed == set(itertools.chain.from_iterable(expected for *_, expected in RELEASE_CHOICES))


def test_pinned_digests_name_workflow_archives(workflow_archives):
    digests = download.parse_digests(download.DIGESTS_PATH.read_text())
    assert len(set(digests.values())) == 10 and digests.keys() <= workflow_archives.keys()


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        ("", "", ["ReleaseModule", "SourceModule"]),
        ("auto", "-DGGML_CUDA=ON", ["ReleaseModule", "SourceModule"]),
        ("auto", "-DGGML_CUDA_FA_ALL_QUANTS=ON", ["SourceModule"]),
        (" Download\r", "", ["ReleaseModule"]),
        ("build", "", ["SourceModule"]),
    ],
)
def test_source_setting_selects_module_kinds(machine, monkeypatch, source, flags, expected):
    monkeypatch.setenv("LOCALAI_RUNTIME_SOURCE", source)
    assert [type(module).__name__ for module in machine([RTX_4090], flags=flags).tiers[0]] == expected
