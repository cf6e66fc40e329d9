"""Selection of the GPU module: the candidates for this machine in order of preference, and the active one."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from worker.runtime import cuda, options, release, vulkan
from worker.runtime.module import GpuModule, ReleaseModule, SourceModule, find_gpu_problem
from worker.system import nvidia

AMD, INTEL = "0x1002", "0x8086"
_VENDOR_NAMES = {AMD: "AMD", INTEL: "Intel"}
# These backends are built into the programs. An additional module would list the same GPU twice.
_BUILT_IN_BACKENDS = ("SYCL", "MUSA", "CANN", "OPENCL", "OPENVINO")


@dataclass(frozen=True)
class ModuleCandidates:
    """GPU modules in tiers of equal preference. A tier is used only if all earlier tiers fail."""

    tiers: list[list[GpuModule]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    fallback_advice: list[str] = field(default_factory=list)
    """Advice that is reported only if no module works."""


@dataclass(frozen=True)
class ModuleSelection:
    problems: tuple[str, ...]
    active: GpuModule | None = None
    pending: GpuModule | None = None
    """The module to install next."""


def find_candidates() -> ModuleCandidates:
    if requested := [backend for backend in options.GPU_BACKENDS if options.get_backend_override(backend)]:
        return _list_requested_candidates(requested)
    if any(map(options.get_backend_override, _BUILT_IN_BACKENDS)):
        return ModuleCandidates()
    inventory, candidates = nvidia.get_inventory(), ModuleCandidates()
    gpus = [] if options.get_backend_override("CUDA") is False else inventory.gpus
    if inventory.problem and options.get_backend_override("CUDA") is None:
        candidates.problems.append(inventory.problem)
    required = _get_architectures(gpus)
    covers_all = _add_cuda(candidates, required) if gpus else False
    _add_vulkan(candidates, gpus)
    if not covers_all and (newer := required & cuda.get_packaged_compiler().architectures) and newer != required:
        candidates.tiers.append(_create_cuda_modules(newer))
    return candidates


def _list_requested_candidates(backends: list[str]) -> ModuleCandidates:
    """Return candidates for the `backends` that CMAKE_ARGS enables. No GPU need be present, as in an image build."""
    candidates = ModuleCandidates()
    if "CUDA" in backends:
        configured = {
            int(number) for number in re.findall(r"\d+", options.get_variable("CMAKE_CUDA_ARCHITECTURES") or "")
        }
        _add_cuda(candidates, configured or _get_architectures(nvidia.get_inventory().gpus))
    if "HIP" in backends:
        fix = "Install ROCm 6.3 or later, with this account in the groups render and video, or unset CMAKE_ARGS."
        source_module = SourceModule("HIP", fix, fix, options.get_module_flags("HIP"))
        candidates.tiers.append(_list_allowed_modules("HIP", fix, release.find_rocm_release(), [source_module]))
    if "VULKAN" in backends:
        candidates.tiers.append(vulkan.list_modules(is_requested=True))
    return candidates


def _list_allowed_modules(
    name: str, start_fix: str, prebuilt: release.Release | None, source_modules: list[SourceModule]
) -> list[GpuModule]:
    return [
        *([ReleaseModule(name, "", start_fix, prebuilt)] if prebuilt and options.allows_download() else ()),
        *(source_modules if options.allows_build() else ()),
    ]


def _get_architectures(gpus: list[nvidia.NvidiaGpu]) -> set[int]:
    return {int(gpu.architecture) for gpu in gpus}


def _create_cuda_modules(required: set[int]) -> list[GpuModule]:
    """Return CUDA modules that also cover hidden GPUs, so that workers with any CUDA_VISIBLE_DEVICES share one."""
    architectures = _get_architectures(nvidia.get_inventory(include_hidden=True).gpus)
    driver = nvidia.get_driver_cuda_version()
    compilers = cuda.select_compilers(cuda.list_compilers(), required, driver)
    source_modules = [cuda.create_module(compiler, architectures) for compiler in compilers]
    return _list_allowed_modules("CUDA", cuda.START_FIX, release.find_cuda_release(required, driver), source_modules)


def _add_cuda(candidates: ModuleCandidates, required: set[int]) -> bool:
    if modules := _create_cuda_modules(required):
        candidates.tiers.append(modules)
        return True
    gpus = nvidia.get_inventory().gpus
    unknown = [gpu for gpu in gpus if int(gpu.architecture) not in cuda.get_packaged_compiler().architectures]
    names = " and ".join(dict.fromkeys(gpu.name for gpu in unknown or gpus)) or "the cards that CMAKE_ARGS names"
    candidates.problems.append(
        f"CUDA is not used for {names}. {cuda.explain_no_compiler(required, nvidia.get_driver_cuda_version())}"
    )
    return False


def _add_vulkan(candidates: ModuleCandidates, gpus: list[nvidia.NvidiaGpu]) -> None:
    names = [gpu.name for gpu in gpus]
    names += [
        f"the {vendor_name} GPU"
        for vendor, vendor_name in _VENDOR_NAMES.items()
        if vendor in nvidia.get_display_vendors()
    ]
    # Vulkan ignores CUDA_VISIBLE_DEVICES, so it would use the GPUs that the user has hidden.
    has_hidden_gpus = (
        len(gpus) < len(nvidia.get_inventory(include_hidden=True).gpus) and "GGML_VK_VISIBLE_DEVICES" not in os.environ
    )
    if not names or has_hidden_gpus or options.get_backend_override("VULKAN") is False:
        return
    if modules := vulkan.list_modules():
        candidates.tiers.append(modules)
    else:
        candidates.fallback_advice.append(
            f"Vulkan could run {' and '.join(dict.fromkeys(names))}. {vulkan.get_install_advice()}"
        )


def select_module(candidates: ModuleCandidates, runtime_dir: Path, failures: Mapping[Path, str]) -> ModuleSelection:
    """Select the first module that works, or else the first still to be installed. `failures` is keyed by directory."""
    problems = list(candidates.problems)
    for tier in candidates.tiers:
        if installed := next((module for module in tier if module.is_installed()), None):
            if not (runtime_dir / "ggml-rpc-server").exists() or not (
                reason := find_gpu_problem(runtime_dir, installed.env)
            ):
                return ModuleSelection(tuple(problems), active=installed)
            problems.append(f"{installed.name} is not used, because it does not start: {reason}. {installed.start_fix}")
        elif pending := next((module for module in tier if module.directory not in failures), None):
            return ModuleSelection(tuple(problems), pending=pending)
        else:
            problems += [
                f"{module.name} is not used. {failures[module.directory]} {module.install_fix}".strip()
                for module in tier
            ]
    return ModuleSelection((*problems, *candidates.fallback_advice))


def find_supplied_runtime_problems(runtime_dir: Path) -> tuple[str, ...]:
    inventory = nvidia.get_inventory()
    name = inventory.gpus[0].name if inventory.gpus else "The AMD GPU" if AMD in nvidia.get_display_vendors() else None
    if not (name or inventory.problem) or not (reason := find_gpu_problem(runtime_dir, {})):
        return ()
    fix = "Use a runtime or an image that was built for it, or unset LOCALAI_RUNTIME_DIR."
    return (inventory.problem or f"{name} is unused by the runtime in {runtime_dir}: {reason}. {fix}",)
