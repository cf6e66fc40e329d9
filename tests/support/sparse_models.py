"""Full-size GGUF files whose tensor data is a hole. Planning reads no weights."""

import math
import os

import gguf
import numpy as np

VOCABULARY_SIZE, HEAD_SIZE, KV_HEAD_COUNT = 32000, 128, 8


def write_sparse_model(path, architecture, layer_count, width, hidden_size, expert_count=0, window=0):
    """Write a Q8_0 language model, and return `path`."""
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"block_count": layer_count, "context_length": 131072, "embedding_length": width}
    keys |= {"feed_forward_length": hidden_size, "attention.sliding_window": window}
    keys |= {"attention.head_count": width // HEAD_SIZE, "attention.head_count_kv": KV_HEAD_COUNT}
    keys |= {"attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE}
    keys |= {"expert_count": expert_count, "expert_used_count": min(8, expert_count)}
    for key, value in keys.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"t{index}" for index in range(len(tokens), VOCABULARY_SIZE)])

    kv_shape = (KV_HEAD_COUNT * HEAD_SIZE, width)
    layer = {"attn_q": (width, width), "attn_k": kv_shape, "attn_v": kv_shape, "attn_output": (width, width)}
    layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
    ffn = {"ffn_gate": (hidden_size, width), "ffn_up": (hidden_size, width), "ffn_down": (width, hidden_size)}
    if expert_count:
        ffn = {f"{name}_exps": (expert_count, *shape) for name, shape in ffn.items()}
        ffn["ffn_gate_inp"] = (expert_count, width)
    if architecture == "gemma3":
        layer |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
        layer |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    shapes = {"token_embd": (VOCABULARY_SIZE, width), "output": (VOCABULARY_SIZE, width), "output_norm": (width,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layer_count) for name, shape in (layer | ffn).items()}
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    _write_sparse_tensors(path, writer, tensors, gguf.GGMLQuantizationType.Q8_0)
    return path


def write_sparse_projector(path, output_width, layer_count=2, window_pattern=8, max_pixels=0):
    """Write an F16 projector with the widths of Qwen2.5-VL's, or with no `window_pattern` as Qwen2-VL's."""
    width, hidden_size = 1280, 3420
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_string("clip.projector_type", "qwen2.5vl_merger" if window_pattern else "qwen2vl_merger")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_silu", True)
    keys = {"embedding_length": width, "feed_forward_length": hidden_size, "projection_dim": output_width}
    keys |= {"block_count": layer_count, "attention.head_count": 16, "image_size": 560, "patch_size": 14}
    keys |= {"n_wa_pattern": window_pattern} | ({"image_max_pixels": max_pixels} if max_pixels else {})
    for key, value in keys.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    layer |= {"ffn_gate": (hidden_size, width), "ffn_up": (hidden_size, width), "ffn_down": (width, hidden_size)}
    layer |= {"ln1": (width,), "ln2": (width,)}
    shapes = {f"v.blk.{index}.{name}": shape for index in range(layer_count) for name, shape in layer.items()}
    shapes |= {"v.post_ln": (width,), "mm.0": (4 * width, 4 * width), "mm.2": (output_width, 4 * width)}
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": shape[:1] for name, shape in shapes.items() if len(shape) > 1}
    tensors |= dict.fromkeys(("v.patch_embd.weight", "v.patch_embd.weight.1"), (width, 3, 14, 14))
    _write_sparse_tensors(path, writer, tensors, gguf.GGMLQuantizationType.F16)
    return path


def _write_sparse_tensors(path, writer, shapes, matrix_type):
    data_bytes = 0
    for name, shape in shapes.items():
        tensor_type = matrix_type if len(shape) > 1 else gguf.GGMLQuantizationType.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, tensor_type))
        writer.add_tensor_info(name, shape, np.float32, size, tensor_type)
        data_bytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
