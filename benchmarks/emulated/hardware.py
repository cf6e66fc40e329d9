"""The emulated hosts: their configuration, and the model file and the library that they need."""

import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support import random_model
from tests.support.media_models import fetch_llama_source
from tests.support.random_model import ModelShape
from worker.common.paths import get_cache_dir
from worker.runtime import source

MODEL_SHAPES = {"thin-moe": ModelShape(ffn_size=32), "thin-dense": ModelShape(ffn_size=1024, expert_count=0)}
"""With an expert scale of 96, these stand for a mixture of experts of 66 GB and a dense model of 17 GB."""
_MODEL_VERSION = 1  # increment it when `random_model` writes different files
_GIGABYTES_PER_SECOND, _TERAFLOPS = 200, 8
_UNEQUAL_SPEEDS, _UNEQUAL_SHARES = (2, 1, 0.5, 1), (2, 3, 1, 2)
_RESIDENT_TOKENS = 49_152  # more than the five conversations of the agent session


def get_benchmark_directory() -> Path:
    return get_cache_dir() / "benchmarks" / "emulated"


@dataclass(frozen=True)
class EmulationConfig:
    model: str = "thin-moe"
    expert_scale: float = 96
    host_count: int = 4
    link: str = "lan"
    unequal: bool = False
    token_scale: float = 1
    """The factor by which the lengths of prompts and responses are multiplied, for a quick check."""

    @property
    def speeds(self) -> list[float]:
        return [_UNEQUAL_SPEEDS[host % 4] if self.unequal else 1 for host in range(self.host_count)]

    @property
    def shares(self) -> list[int]:
        return [_UNEQUAL_SHARES[host % 4] if self.unequal else 1 for host in range(self.host_count)]

    def describe(self) -> str:
        hosts = f"{self.host_count} {'unequal ' * self.unequal}hosts on {self.link}"
        token_scale = f", token counts scaled by {self.token_scale:g}" * (self.token_scale != 1)
        return f"Emulated GPUs: {hosts}, {self.model} with an expert scale of {self.expert_scale:g}{token_scale}"


def ensure_model(name: str) -> Path:
    """Return the path of the model `name`, writing it unless it is cached."""
    path = get_benchmark_directory() / f"{name}-v{_MODEL_VERSION}.gguf"
    if not path.exists():
        random_model.write_model(path.with_suffix(".part"), MODEL_SHAPES[name]).rename(path)
    return path


def ensure_emulator() -> Path:
    """Return the path of the emulator's library, compiling it against the pinned llama.cpp unless it is cached."""
    source_path = Path(__file__).with_name("gpu.c")
    digest = hashlib.sha256(source_path.read_bytes()).hexdigest()[:12]
    path = get_benchmark_directory() / f"gpu-{source.VERSION}-{digest}.so"
    if not path.exists():
        ggml, partial_path = fetch_llama_source() / "ggml", path.with_suffix(".part")
        flags = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{ggml}/include", f"-I{ggml}/src"]
        subprocess.run(["cc", *flags, source_path, "-o", partial_path, "-lm"], check=True)
        partial_path.rename(path)
    return path


def build_host_environments(config: EmulationConfig) -> list[dict[str, str]]:
    """Return the environment variables that give each host its GPU."""
    directory = get_benchmark_directory()
    common = {
        "LD_PRELOAD": str(ensure_emulator()),
        "GPU_EXPERT_SCALE": str(config.expert_scale),
        "GPU_RESIDENT_ROWS": str(round(_RESIDENT_TOKENS * config.token_scale)),
        "GPU_MIN_TOKEN_ID": str(random_model.FIRST_WORD_TOKEN),
    }
    return [
        common
        | {
            "GPU_LOCK": str(directory / f"gpu{host}.lock"),
            "GPU_GBPS": str(_GIGABYTES_PER_SECOND * speed),
            "GPU_TFLOPS": str(_TERAFLOPS * speed),
            # Device speeds are cached by device name, which is the same for every emulated GPU.
            "LOCALAI_CACHE_DIR": str(directory / f"cache-speed-{speed:g}"),
        }
        for host, speed in enumerate(config.speeds)
    ]
