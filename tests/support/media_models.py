"""The models that need PyTorch to make or to run, for the tests and benchmarks."""

import string
import subprocess
import sys
from pathlib import Path
from typing import Any

import filelock

from coordinator.models.hub import client
from coordinator.models.source import HubSource
from worker.common.paths import get_cache_dir
from worker.runtime import source

PIPER = "huggingface://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "openai/whisper-tiny"


def fetch_llama_source() -> Path:
    directory = get_cache_dir() / "tests" / source.VERSION
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / "source.lock"):
        return source.unpack_source(directory)


def convert_to_gguf(repo: str, output_type: str = "f16", *options: str) -> Path:
    """Convert `repo` with llama.cpp's converter unless the GGUF is cached, and return its path."""
    target = get_cache_dir() / "tests" / source.VERSION / f"{repo.split('/')[1]}{''.join(options)}-{output_type}.gguf"
    script, partial = fetch_llama_source() / "convert_hf_to_gguf.py", target.with_name(f"mmproj-{target.name}.part")
    with filelock.FileLock(f"{target}.lock"):
        if not target.exists():
            directory = client.fetch_model(HubSource(repo, is_directory=True))
            command = [
                sys.executable,
                str(script),
                str(directory),
                *options,
                "--outtype",
                output_type,
                "--outfile",
                str(partial),
            ]
            subprocess.run(command, check=True)
            partial.rename(target)
    return target


def write_tiny_pipeline(directory: Path) -> Path:
    """Write a Stable Diffusion pipeline with a few random weights."""
    import diffusers
    import transformers

    parts: Any = diffusers
    vocabulary = [
        "<|startoftext|>",
        "<|endoftext|>",
        *string.ascii_lowercase,
        *(f"{c}</w>" for c in string.ascii_lowercase),
    ]
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    text = transformers.CLIPTextConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=1, **sizes)
    blocks = {"block_out_channels": (32, 32), "layers_per_block": 1}
    parts.StableDiffusionPipeline(
        vae=parts.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer({word: n for n, word in enumerate(vocabulary)}, [], model_max_length=77),
        unet=parts.UNet2DConditionModel(
            sample_size=16,
            cross_attention_dim=32,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            **blocks,
        ),
        scheduler=parts.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(directory)
    return directory
