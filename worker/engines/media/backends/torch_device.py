"""Device and precision selection for the PyTorch backends."""

import os

import torch

from worker.engines.media.backend_pb2 import ModelOptions


def select_device(options: ModelOptions) -> tuple[str, torch.dtype]:
    """Return the device and dtype. The worker exposes only the planned GPU, and sets LOCALAI_METAL for Apple's."""
    torch.set_num_threads(options.Threads or 1)
    if options.CUDA:
        if not torch.cuda.is_available():
            raise RuntimeError("this PyTorch cannot use the GPU. Install a CUDA build of it")
        return "cuda", torch.float16
    return ("mps", torch.float16) if os.environ.get("LOCALAI_METAL") else ("cpu", torch.float32)
