"""Small GGUF models with random weights, in several graph shapes."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np

from worker.common.paths import get_cache_dir
from worker.system import machine

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WIDTH, HEADS, HIDDEN = 128, 4, 256
_ARCHITECTURES = {"sliding": "gemma3", "hybrid": "lfm2", "mamba": "jamba", "shared-experts": "qwen2moe"}
_ARCHITECTURES["delta"] = "qwen35"
_DELTA_HEAD, _DELTA_KEYS = 128, 4


def _write_vocabulary(writer):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    token_types = [2, 3, 3, *[6] * 256, *[1] * 27]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(token_types)
    writer.add_add_space_prefix(False)
    return len(tokens)


def _build_layer_shapes(shape, index, width, hidden, experts, state):
    """Return the tensor shapes of layer `index`, in numpy's order."""
    attention = {f"attn_{name}.weight": (width, width) for name in ("q", "k", "v", "output")}
    head_norms = {f"attn_{name}_norm.weight": (width // HEADS,) for name in "qk"}
    dense = {"ffn_gate.weight": (hidden, width), "ffn_up.weight": (hidden, width), "ffn_down.weight": (width, hidden)}
    norms = {"attn_norm.weight": (width,), "ffn_norm.weight": (width,)}
    routed = {name.replace(".", "_exps."): (experts, *size) for name, size in dense.items()}
    routed["ffn_gate_inp.weight"] = (experts, width)
    if shape == "experts":
        return norms | attention | routed
    if shape == "shared-experts":
        shared = {name.replace(".", "_shexp."): size for name, size in dense.items()}
        return norms | attention | routed | shared | {"ffn_gate_inp_shexp.weight": (width,)}
    if shape == "sliding":
        after = {"post_attention_norm.weight": (width,), "post_ffw_norm.weight": (width,)}
        return norms | attention | head_norms | dense | after
    if shape == "hybrid" and index % 2 == 0:
        convolution = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
        return norms | dense | {f"shortconv.{name}.weight": size for name, size in convolution.items()}
    if shape == "delta":
        norms = {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,)}
        if index % 4 == 3:
            return norms | attention | head_norms | dense | {"attn_q.weight": (2 * width, width)}
        values, mixed = state * _DELTA_HEAD, (2 * _DELTA_KEYS + state) * _DELTA_HEAD
        matrices = {"attn_qkv": (mixed, width), "attn_gate": (values, width), "ssm_conv1d": (mixed, 4)}
        matrices |= {"ssm_beta": (state, width), "ssm_alpha": (state, width), "ssm_out": (width, values)}
        others = {"ssm_dt.bias": (state,), "ssm_a": (state,), "ssm_norm.weight": (_DELTA_HEAD,)}
        return norms | dense | others | {f"{name}.weight": size for name, size in matrices.items()}
    if shape == "mamba" and index % 2 == 0:
        inner = 2 * width
        matrices = {"in": (2 * inner, width), "conv1d": (inner, 4), "x": (16 + 2 * state, inner), "dt": (inner, 16)}
        matrices |= {"out": (width, inner), "dt_norm": (16,), "b_norm": (state,), "c_norm": (state,)}
        others = {"ssm_conv1d.bias": (inner,), "ssm_dt.bias": (inner,), "ssm_a": (inner, state), "ssm_d": (inner,)}
        return norms | routed | others | {f"ssm_{name}.weight": size for name, size in matrices.items()}
    if shape == "mamba":
        return norms | attention | routed
    return norms | attention | dense | (head_norms if shape == "hybrid" else {})


def _generate_q4_k(random, size):
    """Return random Q4_K blocks of 256 weights: two F16 scales, then the sub-block scales and the weights."""
    blocks = random.integers(0, 256, (*size[:-1], size[-1] // 256, 144), np.uint8)
    blocks[..., :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
    return blocks.reshape(*size[:-1], -1)


def _stabilize_routing(name, values, expert_count):
    """Make the router read only dimensions that no layer writes, so that rounding errors cannot flip its choice."""
    if re.search(r"(attn_output|ffn_down\w*)\.", name):
        values[..., :expert_count, :] = 0
    elif "ffn_gate_inp." in name:
        values[:, expert_count:] = 0
        values *= 30


def write_model(
    path,
    shape="dense",
    *,
    layers=6,
    width=WIDTH,
    hidden=HIDDEN,
    experts=4,
    state=16,
    q4_k=False,
    seed=0,
    template=CHATML,
    parts=1,
    context=8192,
    extra_keys=None,
    architecture=None,
    stable_routing=False,
    kv_head_count=HEADS,
):
    """Write a model that generates letters and spaces without end. Return its path, or that of its first part.

    `extra_keys` are more GGUF metadata. In a `delta` model, `state` is the number of recurrent heads, each of
    which has 64 KiB of state. With `stable_routing`, the choice of experts depends only on the token.
    """
    random = np.random.default_rng(seed)
    architecture = architecture or _ARCHITECTURES.get(shape, "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=0 if parts == 1 else (9 * layers + 3) // parts + 1)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(
        [HEADS * (n % 2) for n in range(layers)] if shape in ("hybrid", "mamba") else kv_head_count
    )
    writer.add_layer_norm_rms_eps(1e-5)
    routing = {"expert_count": experts, "expert_used_count": 2}
    architecture_keys = {
        "experts": routing,
        "shared-experts": routing | {"expert_feed_forward_length": hidden, "expert_shared_feed_forward_length": hidden},
        "sliding": {"attention.sliding_window": 64},
        "hybrid": {"shortconv.l_cache": 3},
        "mamba": routing
        | {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * width, "ssm.state_size": state, "ssm.time_step_rank": 16},
        "delta": {"ssm.conv_kernel": 4, "ssm.inner_size": state * _DELTA_HEAD, "ssm.state_size": _DELTA_HEAD}
        | {"ssm.time_step_rank": state, "ssm.group_count": _DELTA_KEYS},
    }
    if shape == "delta":
        writer.add_rope_dimension_sections([width // HEADS // 8] * 4)
    for key, value in (architecture_keys.get(shape, {}) | (extra_keys or {})).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    if template:
        writer.add_chat_template(template)
    vocabulary_size = _write_vocabulary(writer)

    final_norm = "token_embd_norm.weight" if shape == "hybrid" else "output_norm.weight"
    tensors = {
        "token_embd.weight": (vocabulary_size, width),
        final_norm: (width,),
        "output.weight": (vocabulary_size, width),
    }
    for index in range(layers):
        layer = _build_layer_shapes(shape, index, width, hidden, experts, state)
        layer |= {name: (width // HEADS * kv_head_count, width) for name in layer if re.match(r"attn_[kv]\.", name)}
        tensors |= {f"blk.{index}.{name}": size for name, size in layer.items()}
    for name, size in tensors.items():
        if q4_k and re.search(r"(attn_(q|k|v|output)|ffn_(gate|up|down)(_exps)?)\.", name):
            writer.add_tensor(name, _generate_q4_k(random, size), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
            continue
        values = np.ones(size, np.float32)
        if len(size) > 1:
            values = random.standard_normal(size, np.float32) * np.float32(1.5 / size[-1] ** 0.5)
        if name == "output.weight":
            values[:-27] = 0
            values *= 8
        if stable_routing:
            _stabilize_routing(name, values, experts)
        writer.add_tensor(name, -abs(values) * (0.02 if shape == "delta" else 1) if name.endswith("ssm_a") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path if parts == 1 else path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf")


def write_lora(path, model, *, rank=4, seed=0, only=r"attn_(q|v|output)\.|ffn_(up|down)|^output\.|token_embd\."):
    """Write a LoRA with random weights for the matrices of `model` whose names match `only`."""
    random, reader = np.random.default_rng(seed), gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for tensor in (item for item in reader.tensors if re.search(only, item.name)):
        inputs, outputs, *experts = map(int, tensor.shape)
        sizes = [(outputs, rank), (inputs, rank)] if "token_embd" in tensor.name else [(rank, inputs), (outputs, rank)]
        for half, size in zip("ab", sizes, strict=True):
            values = random.standard_normal((*experts, *size), np.float32) * np.float32(0.4 / size[-1] ** 0.5)
            writer.add_tensor(f"{tensor.name}.lora_{half}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_MEASURE_SCRIPT = """
import trio
from worker.hardware.devices import DeviceManager
from worker.runtime import build
trio.run(DeviceManager(build.get_current_runtime(), {threads}).discover_devices)
"""


def measure_speeds(threads=None, env=None):
    """Measure the devices in a subprocess, because trio's cached threads would stay in the test's network namespace."""
    script = _MEASURE_SCRIPT.format(threads=threads or machine.count_usable_cores())
    subprocess.run([sys.executable, "-c", script], env=os.environ | (env or {}), check=True)
    return json.loads((get_cache_dir() / "speeds.json").read_text())


def set_fake_speed(harness, cache, bytes_per_second, threads=None):
    """Store `bytes_per_second` as the measured CPU speed in the cache directory `cache`."""
    speeds = measure_speeds(threads)
    Path(cache).mkdir()
    speeds |= {key: [time.time(), bytes_per_second] for key in speeds if not key.endswith("overhead")}
    Path(cache, "speeds.json").write_text(json.dumps(speeds))


def simulate_slow_machines(harness, speed):
    """Make the hosts of a lab seem to be separate, slow machines, on which a layer split gets several engines."""
    harness.isolate_machine_ids = True
    set_fake_speed(harness, directory := harness.directory / "slow", speed)
    harness.env |= {"LOCALAI_CACHE_DIR": str(directory), "LOCALAI_RUNTIME_DIR": str(harness.runtime)}
