"""Conversion of small Llama safetensors models to Q8_0 GGUF. It matches llama.cpp's converter, without PyTorch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

from worker.common.progress import ProgressCallback

MAX_BYTES = 4 << 30
"""The maximum size of an imported model. The conversion holds all the weights in memory."""
_SMOLLM_PRE_TOKENIZER = [("Digits", True, None), ("ByteLevel", None, True)]
_FLOAT_DTYPES = {"F32": np.float32, "F16": np.float16}


def _read_json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    return content


def find_unsupported_feature(directory: Path) -> str | None:
    """Return the reason why the model cannot be converted correctly, or None. Reads only the config and tokenizer."""
    config, tokenizer = _read_json(directory / "config.json"), _read_json(directory / "tokenizer.json")
    if config.get("architectures") != ["LlamaForCausalLM"]:
        return f"its architecture is {', '.join(config.get('architectures') or ['unknown'])}"
    for key in ("rope_scaling", "quantization_config", "attention_bias", "mlp_bias", "rope_interleaved"):
        if config.get(key):
            return f"it uses {key}"
    if config.get("hidden_act", "silu") != "silu" or config.get("rope_parameters", {}).get("rope_type") not in (
        None,
        "default",
    ):
        return "it has an unusual activation or position encoding"
    steps = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", [])
    pre_tokenizer = [(step["type"], step.get("individual_digits"), step.get("use_regex")) for step in steps]
    if pre_tokenizer != _SMOLLM_PRE_TOKENIZER or steps[1].get("add_prefix_space") or tokenizer.get("normalizer"):
        return "its tokenizer is not SmolLM's kind of BPE"
    return None


def _iter_weights(directory: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for file in sorted(directory.glob("model*.safetensors")):
        # The raw bytes are read, because safetensors' numpy interface does not support bfloat16.
        tensors = dict(safetensors.deserialize(file.read_bytes()))  # type: ignore[no-untyped-call]
        for name in sorted(tensors):
            tensor = tensors.pop(name)
            if tensor["dtype"] == "BF16":
                values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
            else:
                values = np.frombuffer(tensor["data"], _FLOAT_DTYPES[tensor["dtype"]]).astype(np.float32)
            yield name, values.reshape(tensor["shape"])


def _add_vocabulary(writer: gguf.GGUFWriter, directory: Path, size: int) -> None:
    tokenizer = _read_json(directory / "tokenizer.json")
    entries = {index: (text, gguf.TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        text = added["content"]
        control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        entries[added["id"]] = (text, gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED)
    tokens = [entries.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_add_space_prefix(False)
    clean_spaces = _read_json(directory / "tokenizer_config.json").get("clean_up_tokenization_spaces", False)
    writer.add_bool("tokenizer.ggml.clean_spaces", bool(clean_spaces))
    special = gguf.SpecialVocab(directory, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def convert_model(directory: Path, target: Path, name: str, report: ProgressCallback) -> None:
    config = _read_json(directory / "config.json")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    _add_vocabulary(writer, directory, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for index, (source, values) in enumerate(_iter_weights(directory)):
        if source.endswith("rotary_emb.inv_freq"):
            continue
        if groups := {"q_proj": heads, "k_proj": kv_heads}.get(source.split(".")[-2]):
            # For RoPE, Transformers pairs the two halves of a head, and llama.cpp pairs adjacent rows. So reorder them.
            values = values.reshape(groups, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        quant_type = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else "F16" if values.shape[1] % 32 else "Q8_0"]
        tensor = names.get_name(source, try_suffixes=(".weight",))
        if tensor is None:
            raise ValueError(f"it has an unknown tensor, {source}")
        writer.add_tensor(tensor, gguf.quantize(values, quant_type), raw_dtype=quant_type)
        report(min(1, (index + 1) / (9 * layers + 2)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
