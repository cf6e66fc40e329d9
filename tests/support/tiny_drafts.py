"""Small models and drafts with random weights, for each kind of speculative decoding.

They all have the same embeddings and output, and the embeddings are about as large as what the layers add. So some
draft tokens are accepted, and the text still depends on every layer's state.
"""

import gguf
import numpy as np

from tests.support.tiny_models import CHATML, _write_vocabulary

WIDTH, HEADS, HEAD, HIDDEN, VOCABULARY_SIZE, LAYERS = 128, 4, 32, 256, 286, 6
TARGET_LAYERS = [1, 3, 5]
"""On two shards of three layers each: one inside the first, the tensor between them, and one inside the second."""
_MASK = 3
_FFN = {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
_ATTENTION = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
_HEAD_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
_EMBEDDING_AND_OUTPUT = {
    "token_embd": (VOCABULARY_SIZE, WIDTH),
    "output_norm": (WIDTH,),
    "output": (VOCABULARY_SIZE, WIDTH),
}


def _build_norm_shapes(*names):
    return dict.fromkeys(names, (WIDTH,))


def _prefix_layer_names(index, tensors):
    return {f"blk.{index}.{name}": size for name, size in tensors.items()}


def _generate_values(name, size, random):
    if name in ("token_embd", "output") and size == (VOCABULARY_SIZE, WIDTH):
        values = np.random.default_rng(len(name)).standard_normal(size, np.float32)
        if name == "output":
            values[:-27] = 0
        values[_MASK] = 0  # so that a DFlash draft depends only on the hidden states
        return values * (3 if name == "token_embd" else 1)
    if name == "token_embd":  # it is also the output, and a draft stops unless some token stands out
        return random.standard_normal(size, np.float32)
    if name.endswith("ssm_a"):
        return np.full(size, -0.05, np.float32)
    if len(size) == 1:
        return np.ones(size, np.float32)
    values = random.standard_normal(size, np.float32) * np.float32(1.5 / size[-1] ** 0.5)
    if name.endswith("eh_proj"):  # the embedding passes through, and the hidden state disturbs it
        values[:, :WIDTH] = 4 * np.eye(WIDTH)
    return values


def _write_gguf(path, architecture, layers, tensors, keys, arrays=None):
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"block_count": layers, "context_length": 8192, "embedding_length": WIDTH} | keys
    keys = {"feed_forward_length": HIDDEN, "attention.head_count": HEADS, "attention.head_count_kv": HEADS} | keys
    for key, value in keys.items():
        add = {int: writer.add_uint32, bool: writer.add_bool, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(CHATML)
    assert _write_vocabulary(writer) == VOCABULARY_SIZE
    writer.add_mask_token_id(_MASK)
    random = np.random.default_rng(0)
    for name, size in tensors.items():
        suffix = "" if name.endswith(("ssm_a", ".bias")) else ".weight"
        values = _generate_values(name, size, random)
        if name == "output_norm" and "fc" in tensors:  # with low confidence, a draft's length depends on its input
            values /= 4
        writer.add_tensor(name + suffix, values)
    for name, values in (arrays or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_hybrid(path, *, trunk=True, mtp=False, layers=LAYERS, state=32):
    """Write a Qwen3.5 model, half of whose layers are recurrent. With `mtp` and no `trunk`, write an `mtp-` draft.

    A tensor split needs a `state` of at least 64.
    """
    common = _build_norm_shapes("attn_norm", "post_attention_norm") | _FFN
    attention = common | _ATTENTION | _HEAD_NORMS | {"attn_q": (2 * WIDTH, WIDTH)}
    inner = HEADS * state
    recurrent = common | {"attn_qkv": (3 * inner, WIDTH), "attn_gate": (inner, WIDTH), "ssm_conv1d": (3 * inner, 4)}
    recurrent |= {"ssm_dt.bias": (HEADS,), "ssm_a": (HEADS,), "ssm_beta": (HEADS, WIDTH), "ssm_alpha": (HEADS, WIDTH)}
    recurrent |= {"ssm_norm": (state,), "ssm_out": (WIDTH, inner)}
    tensors = dict(_EMBEDDING_AND_OUTPUT)
    for index in range(layers * trunk):
        tensors |= _prefix_layer_names(index, attention if index % 2 else recurrent)
    if mtp:
        tensors |= _prefix_layer_names(
            layers, attention | _build_norm_shapes("nextn.enorm", "nextn.hnorm") | {"nextn.eh_proj": (WIDTH, 2 * WIDTH)}
        )
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state, "ssm.time_step_rank": HEADS}
    keys |= {"ssm.group_count": HEADS, "full_attention_interval": 2, "rope.dimension_sections": [6, 5, 5, 0]}
    return _write_gguf(path, "qwen35", layers + mtp, tensors, keys | {"nextn_predict_layers": int(mtp)})


def write_dense(path):
    tensors = dict(_EMBEDDING_AND_OUTPUT)
    for index in range(LAYERS):
        tensors |= _prefix_layer_names(index, _build_norm_shapes("attn_norm", "ffn_norm") | _ATTENTION | _FFN)
    return _write_gguf(path, "llama", LAYERS, tensors, {})


def write_unusable_mtp(path):
    """Write a GLM-4 model, whose MTP layer llama.cpp has no graph for."""
    layer = _build_norm_shapes("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm") | _ATTENTION
    layer |= {"ffn_up": (2 * HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    tensors = _EMBEDDING_AND_OUTPUT | _prefix_layer_names(
        2, _build_norm_shapes("nextn.enorm", "nextn.hnorm") | {"nextn.eh_proj": (WIDTH, 2 * WIDTH)}
    )
    for index in range(3):
        tensors |= _prefix_layer_names(index, layer)
    return _write_gguf(path, "glm4", 3, tensors, {"nextn_predict_layers": 1})


def write_eagle3(path, *, target_layers=TARGET_LAYERS, width=WIDTH, hidden=HIDDEN, damaged=False):
    """Write an EAGLE-3 draft with no embeddings or output of its own. A `damaged` one loads, then aborts the engine."""
    layer = _build_norm_shapes("attn_norm", "attn_norm_2", "ffn_norm") | _ATTENTION
    layer |= {f"attn_{name}": (WIDTH, 2 * WIDTH) for name in "qkv"}
    layer |= {"ffn_gate": (hidden, WIDTH), "ffn_up": (hidden, WIDTH), "ffn_down": (WIDTH, hidden)}
    tensors = {"fc": (WIDTH, 3 * width)} | _build_norm_shapes("output_norm") | _prefix_layer_names(0, layer)
    keys = {"target_layers": target_layers, "target_hidden_size": width, "feed_forward_length": hidden}
    return _write_gguf(
        path, "eagle3", 1, tensors, keys, {"d2t": np.full(VOCABULARY_SIZE, 1 << 40, np.int64)} if damaged else None
    )


def write_dflash(path, *, dspark=False):
    """Write a DFlash draft with no embeddings or output of its own, or a DSpark draft with no confidence head."""
    tensors = {"fc": (WIDTH, len(TARGET_LAYERS) * WIDTH)} | _build_norm_shapes("enc.output_norm", "output_norm")
    tensors |= _prefix_layer_names(0, _build_norm_shapes("attn_norm", "ffn_norm") | _ATTENTION | _HEAD_NORMS | _FFN)
    keys = {"target_layers": TARGET_LAYERS, "block_size": 5}
    if dspark:
        tensors |= {"markov_w1": (VOCABULARY_SIZE, 32), "markov_w2": (VOCABULARY_SIZE, 32)}
        keys["has_confidence_head"] = False
    return _write_gguf(path, "dflash", 1, tensors, keys)


def write_gemma(path, *, assistant=False):
    """Write a Gemma 4 model, or its MTP draft, which attends to the cache of the model's last two layers."""
    width, layers = (WIDTH // 2, 2) if assistant else (WIDTH, LAYERS)
    layer = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))
    layer |= {"attn_q": (WIDTH, width), "attn_output": (width, WIDTH), "attn_q_norm": (HEAD,)}
    layer |= {"ffn_gate": (HIDDEN, width), "ffn_up": (HIDDEN, width), "ffn_down": (width, HIDDEN)}
    layer |= {"layer_output_scale": (1,)} | ({} if assistant else _ATTENTION | _HEAD_NORMS)
    tensors = {"token_embd": (VOCABULARY_SIZE, width), "output_norm": (width,), "rope_freqs": (HEAD // 2,)}
    keys = {f"attention.{name}_length{kind}": HEAD for name in ("key", "value") for kind in ("", "_swa")}
    keys |= {"attention.sliding_window": 64, "attention.sliding_window_pattern": [True, False] * (layers // 2)}
    keys |= {"embedding_length": width, "embedding_length_per_layer_input": 0}
    for index in range(layers):
        tensors |= _prefix_layer_names(index, layer)
    if not assistant:
        return _write_gguf(path, "gemma4", layers, tensors | _EMBEDDING_AND_OUTPUT, keys)
    tensors |= {"nextn.pre_projection": (width, 2 * WIDTH), "nextn.post_projection": (WIDTH, width)}
    keys |= {"embedding_length_out": WIDTH, "nextn_predict_layers": layers}
    return _write_gguf(path, "gemma4-assistant", layers, tensors, keys)
