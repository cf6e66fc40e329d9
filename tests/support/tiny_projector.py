"""A small vision projector with random weights."""

import gguf
import numpy as np

IMAGE_SIZE = 64
_WIDTH, _PATCH_SIZE = 32, 4


def write_projector(path, output_width):
    """Write a one-layer Gemma 3 projector, which maps an image to 16 tokens of `output_width` values."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_string("clip.projector_type", "gemma3")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    sizes = {"embedding_length": _WIDTH, "feed_forward_length": _WIDTH, "projection_dim": output_width}
    sizes |= {"block_count": 1, "attention.head_count": 2, "image_size": IMAGE_SIZE, "patch_size": _PATCH_SIZE}
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    shapes = {f"v.blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices}
    shapes["v.patch_embd"] = (_WIDTH, 3, _PATCH_SIZE, _PATCH_SIZE)
    shapes["v.position_embd"] = ((IMAGE_SIZE // _PATCH_SIZE) ** 2, _WIDTH)
    shapes["mm.input_projection"] = (_WIDTH, output_width)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / np.float32(5))
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
