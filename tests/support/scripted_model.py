"""A real GGUF model whose weights are set so that it generates a scripted output, and prefills quickly.

It has one narrow layer. Each segment of an output is a token, which predicts the next segment. Its attention head
attends to `TRIGGER`, so the output depends on whether the prompt contains that token.
"""

import functools

import gguf
import numpy as np
import yaml

from tests.support.harness import fetch_smollm
from tests.support.media_models import fetch_llama_source

TRIGGER = "ZX-LAMP-IS-LIT"
TRIGGERED_TEXT, DEFAULT_TEXT = "I heard it, so the cue is there.", "I missed it: no cue is there."
TEMPLATES = {"qwen3.5": "Qwen3.5-4B", "qwen2.5": "Qwen-Qwen2.5-7B-Instruct", "gpt-oss": "openai-gpt-oss-120b"}
REASONING_TEXT = "Let me ponder"

_WIDTH = 32
_ALWAYS, _IS_TRIGGER, _SAW_TRIGGER, _FIRST_SEGMENT = range(4)
_EOS_TOKEN = 2
_USER_DEFINED, _CONTROL = 4, 3


def read_template(family):
    return (fetch_llama_source() / "models" / "templates" / f"{TEMPLATES[family]}.jinja").read_text()


def prefetch_sources():
    """Download the templates and the tokenizer, before a test enters a network namespace."""
    fetch_llama_source()
    _load_tokenizer()


def build_text_segments(family, text):
    """Return the segments of an output that says `text`, in the syntax of the model `family`."""
    reasoning_segments = {
        "qwen3.5": [f"{REASONING_TEXT}.\n</think>\n\n"],
        "gpt-oss": [
            f"<|channel|>analysis<|message|>{REASONING_TEXT}.<|end|><|start|>assistant<|channel|>final<|message|>"
        ],
    }
    return [*reasoning_segments.get(family, ()), text[:10], text[10:]]


def build_call_segments(family, name, key="room", value="hall"):
    """Return the segments of a tool call with one argument."""
    return {
        "qwen3.5": [
            f"{REASONING_TEXT}!\n</think>\n\n",
            f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value[:2]}",
            f"{value[2:]}\n</parameter>\n</function>\n</tool_call>",
        ],
        "qwen2.5": [
            f'<tool_call>\n{{"name": "{name}", "arguments": {{"{key}": "{value[:2]}',
            f'{value[2:]}"}}}}\n</tool_call>',
        ],
        "gpt-oss": [
            f"<|channel|>analysis<|message|>{REASONING_TEXT}!<|end|><|start|>assistant",
            f'<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{{"{key}": "{value[:2]}',
            f'{value[2:]}"}}',
        ],
    }[family]


@functools.cache
def _load_tokenizer():
    fields = gguf.GGUFReader(fetch_smollm("135M")).fields
    return [fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")]


def write_model(path, default_output, triggered_output, *, context=4096, control=()):
    """Write the model. The two outputs are lists of distinct segments, and `control` are more special tokens."""
    base_tokens, token_types, merges = _load_tokenizer()
    segments = [*default_output, *triggered_output]
    tokens = [*base_tokens, *segments, TRIGGER, *control]
    assert len(set(tokens)) == len(tokens)
    embedding, output = np.zeros((2, len(tokens), _WIDTH), np.float32)
    embedding[:, _ALWAYS] = embedding[tokens.index(TRIGGER), _IS_TRIGGER] = 1
    output[tokens.index(default_output[0]), _ALWAYS], output[tokens.index(triggered_output[0]), _SAW_TRIGGER] = 30, 60
    for response in default_output, triggered_output:
        for segment, next_token in zip(response, [*map(tokens.index, response[1:]), _EOS_TOKEN], strict=True):
            dimension = _FIRST_SEGMENT + segments.index(segment)
            embedding[tokens.index(segment), dimension], output[next_token, dimension] = 1, 120
    query, key, value, out, zeros = np.zeros((5, _WIDTH, _WIDTH), np.float32)
    query[-1, _ALWAYS] = key[-1, _IS_TRIGGER] = 4  # RoPE hardly turns the last dimension
    value[0, _IS_TRIGGER], out[_SAW_TRIGGER, 0] = 1, 0.25

    writer = gguf.GGUFWriter(path, "llama")
    numbers = {"block_count": 1, "context_length": context, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
    for name, number in (numbers | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{name}", number)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e12)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([*token_types, *[_USER_DEFINED] * (len(segments) + 1), *[_CONTROL] * len(control)])
    writer.add_token_merges(merges)
    writer.add_eos_token_id(_EOS_TOKEN)
    tensors = {"token_embd": embedding, "output": output}
    tensors |= {"blk.0.attn_q": query, "blk.0.attn_k": key, "blk.0.attn_v": value, "blk.0.attn_output": out}
    tensors |= dict.fromkeys(("blk.0.ffn_gate", "blk.0.ffn_up", "blk.0.ffn_down"), zeros)
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(_WIDTH, np.float32))
    for name, weights in tensors.items():
        writer.add_tensor(f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_config(harness, name, path, **settings):
    config = {"name": name, "parameters": {"model": str(path)}, **settings}
    (harness.directory / "models" / f"{name}.yaml").write_text(yaml.safe_dump(config))


def add_model(harness, name, family, default_output=None, *, context=4096, control=(), **settings):
    """Add a model that generates `TRIGGERED_TEXT` after `TRIGGER`, and otherwise `default_output` or `DEFAULT_TEXT`."""
    default_segments = build_text_segments(family, DEFAULT_TEXT)
    default_segments[:-2] = [segment.replace(".", "?") for segment in default_segments[:-2]]
    path = write_model(
        harness.directory / f"{name}.gguf",
        default_output or default_segments,
        build_text_segments(family, TRIGGERED_TEXT),
        context=context,
        control=control,
    )
    write_config(harness, name, path, **{"chat_template": read_template(family), "context_size": context, **settings})
    return path
