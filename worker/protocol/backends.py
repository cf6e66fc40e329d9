"""The built-in media backends and their requirements."""

import importlib.util
from dataclasses import dataclass


@dataclass(frozen=True)
class BuiltinBackend:
    kind: str
    modules: tuple[str, ...]
    uses_gpu: bool
    base_bytes: int
    """The memory of the backend's process and its working set, excluding the weights."""


BUILTIN_BACKENDS = {
    "piper": BuiltinBackend("speech", ("piper", "av"), uses_gpu=False, base_bytes=400 << 20),
    "whisper": BuiltinBackend("transcription", ("torch", "transformers", "av"), uses_gpu=True, base_bytes=700 << 20),
    "diffusers": BuiltinBackend("image", ("torch", "transformers", "diffusers"), uses_gpu=True, base_bytes=1500 << 20),
}


def list_installed_backends() -> list[str]:
    return [name for name, backend in BUILTIN_BACKENDS.items() if all(map(importlib.util.find_spec, backend.modules))]


def format_install_hint(backend: str) -> str:
    if backend in BUILTIN_BACKENDS:
        return f'On a worker, run `pip install ".[{backend}]"` in the localai-cluster directory, and start it again.'
    return f"Start a worker with --external-grpc-backends {backend}:HOST:PORT, or {backend}:/path/run.sh."
