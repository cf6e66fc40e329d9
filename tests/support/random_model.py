"""Qwen3 models with a real model's tensor shapes and random 4-bit weights, and prompts with exact token counts.

Every token from `FIRST_WORD_TOKEN` on is a capitalized word, and every prefix of a word is a word too. So concatenated
words tokenize into the same words, at about four characters each, and a generated response is reused in the next turn.
"""

import itertools
import math
import random
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests.support.tiny_models import CHATML

_HEAD_SIZE = 128
_CONTROL_TOKENS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
_RESERVED_TOKENS = (
    ("<unk>", gguf.TokenType.UNKNOWN),
    *((token, gguf.TokenType.CONTROL) for token in _CONTROL_TOKENS),
    *((f"<0x{value:02X}>", gguf.TokenType.BYTE) for value in range(256)),
)
FIRST_WORD_TOKEN = len(_RESERVED_TOKENS)
GENERATION_PROMPT_TOKENS = 1 + len("assistant\n")
_Q4_K, _Q4_0 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q4_0


@dataclass(frozen=True)
class ModelShape:
    """The defaults are Qwen3-30B-A3B's."""

    ffn_size: int = 768
    expert_count: int = 128
    """0 for a dense model."""
    layer_count: int = 48
    hidden_size: int = 2048
    head_count: int = 32
    kv_head_count: int = 4
    vocab_size: int = 151_936
    """At least 18,539, so that every word of `generate_words` is a token."""

    @property
    def state_bytes_per_token(self) -> int:
        """The size of one token's keys and values as F16."""
        return self.layer_count * 2 * self.kv_head_count * _HEAD_SIZE * 2


def generate_words(rng: random.Random, token_count: int) -> str:
    return "".join("".join(rng.choices(string.ascii_lowercase, k=3)).capitalize() for _ in range(token_count))


def count_words(text: str) -> int:
    return sum(map(str.isupper, text))


def count_prompt_tokens(messages: Sequence[Mapping[str, str]]) -> int:
    """Return the token count of a chat whose contents are words. Roles and line feeds take a token per character."""
    message_tokens = sum(len(message["role"]) + count_words(message["content"]) + 4 for message in messages)
    return 1 + message_tokens + GENERATION_PROMPT_TOKENS  # the first is BOS


def _iter_words() -> Iterator[str]:
    for length in itertools.count(1):
        yield from ("".join(word).capitalize() for word in itertools.product(string.ascii_lowercase, repeat=length))


def _list_tensors(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    """Return each tensor's dimensions, in numpy's order."""
    hidden, query, key = shape.hidden_size, shape.head_count * _HEAD_SIZE, shape.kv_head_count * _HEAD_SIZE
    layer = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_q_norm": (_HEAD_SIZE,), "attn_k_norm": (_HEAD_SIZE,)}
    layer |= {"attn_q": (query, hidden), "attn_k": (key, hidden), "attn_v": (key, hidden)}
    layer |= {"attn_output": (hidden, query)}
    ffn = dict.fromkeys(("ffn_gate", "ffn_up"), (shape.ffn_size, hidden)) | {"ffn_down": (hidden, shape.ffn_size)}
    if shape.expert_count:
        ffn = {f"{name}_exps": (shape.expert_count, *size) for name, size in ffn.items()}
        ffn["ffn_gate_inp"] = (shape.expert_count, hidden)
    tensors = {"token_embd": (shape.vocab_size, hidden), "output_norm": (hidden,), "output": (shape.vocab_size, hidden)}
    for index in range(shape.layer_count):
        tensors |= {f"blk.{index}.{name}": size for name, size in (layer | ffn).items()}
    return {f"{name}.weight": size for name, size in tensors.items()}


def _choose_quantization(name: str, size: tuple[int, ...]) -> gguf.GGMLQuantizationType | None:
    if len(size) == 1 or "gate_inp" in name:
        return None
    return _Q4_0 if size[-1] % 256 else _Q4_K


def _generate_tensor(rng: np.random.Generator, name: str, size: tuple[int, ...]) -> np.ndarray:
    if (quantization := _choose_quantization(name, size)) is None:
        return np.ones(size, np.float32) if len(size) == 1 else rng.standard_normal(size, np.float32) / size[1] ** 0.5
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
    byte_count = math.prod(size) // block_weights * block_bytes
    blocks = rng.bit_generator.random_raw(byte_count // 8).view(np.uint8).reshape(-1, block_bytes)
    scale = 0.006 / size[-1] ** 0.5 * (3 if name == "output.weight" else 1)
    scales = np.array([scale, 7.5 * scale] if quantization == _Q4_K else [30 * scale], np.float16)
    blocks[:, : scales.nbytes] = scales.view(np.uint8)
    rows = blocks.reshape(*size[:-1], -1)
    if name == "output.weight":  # only words get nonzero logits, so a response never ends
        rows[:FIRST_WORD_TOKEN] = 0
    return rows


def _write_metadata(writer: gguf.GGUFWriter, shape: ModelShape) -> None:
    writer.add_block_count(shape.layer_count)
    writer.add_context_length(131_072)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.ffn_size)
    writer.add_head_count(shape.head_count)
    writer.add_head_count_kv(shape.kv_head_count)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.expert_count:
        writer.add_expert_count(shape.expert_count)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(shape.ffn_size)
    words = ((word, gguf.TokenType.NORMAL) for word in _iter_words())
    tokens, token_types = zip(
        *itertools.islice(itertools.chain(_RESERVED_TOKENS, words), shape.vocab_size), strict=True
    )
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(list(map(int, token_types)))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(CHATML)


def write_model(path: Path, shape: ModelShape) -> Path:
    """Write the model one tensor at a time, so that it need not fit in memory, and return `path`."""
    writer = gguf.GGUFWriter(path, "qwen3moe" if shape.expert_count else "qwen3")
    _write_metadata(writer, shape)
    tensors = _list_tensors(shape)
    for name, size in tensors.items():
        if quantization := _choose_quantization(name, size):
            byte_shape = gguf.quant_shape_to_byte_shape(size, quantization)
            writer.add_tensor_info(name, byte_shape, np.uint8, math.prod(byte_shape), quantization)
        else:
            writer.add_tensor_info(name, size, np.float32, 4 * math.prod(size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, size in tensors.items():
        writer.write_tensor_data(_generate_tensor(rng, name, size))
    writer.close()
    return path
