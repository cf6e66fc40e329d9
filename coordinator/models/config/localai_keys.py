"""Handling of LocalAI's YAML keys that have no `ModelConfig` field. See LocalAI's core/config/model_config.go."""

import re
from collections.abc import Iterator

from coordinator.models.config.field_types import parse_list
from worker.common.validation import require_scalar
from worker.common.yaml_file import YamlMapping
from worker.engines.llama import arguments
from worker.engines.llama.arguments import EngineArgument


def _split_keys(text: str, section: str = "") -> set[str]:
    return {f"{section}.{key}".lstrip(".") for key in text.split()}


SECTIONS = ("parameters", "tts", "diffusers", "reasoning", "template")

# Some gallery versions wrote these keys at the top level. LocalAI ignores them there, but applies the same values by
# model name, so reading them reproduces LocalAI's output.
_SAMPLING_KEYS = _split_keys("temperature top_p top_k min_p repeat_penalty presence_penalty")
KEY_ALIASES = {key: f"parameters.{key}" for key in _SAMPLING_KEYS | _split_keys("rope_freq_base rope_freq_scale")}
KEY_ALIASES |= {"cfg_scale": "diffusers.cfg_scale"}

_ROPE_KEYS = ("rope_scaling", "parameters.rope_freq_base", "parameters.rope_freq_scale")
_YARN_KEYS = ("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow")
FLAG_BY_KEY = {key: f"--{key.removeprefix('parameters.').replace('_', '-')}" for key in (*_ROPE_KEYS, *_YARN_KEYS)}
FLAG_BY_KEY["overrides"] = "--override-kv"

# Keys that are ignored without a warning.
IGNORED_KEYS = _split_keys("description usage known_usecases known_input_modalities known_output_modalities license")
IGNORED_KEYS |= _split_keys("urls tags icon lora_base template.use_tokenizer_template") | set(SECTIONS)

# Keys that are ignored with a warning.
UNUSED_KEYS = _split_keys("gpu_layers threads f16 mmap mmlock low_vram main_gpu numa cuda batch no_kv_offloading")
UNUSED_KEYS |= _split_keys("no_mulmatq prompt_cache_path prompt_cache_all prompt_cache_ro rms_norm_eps ngqa type debug")
UNUSED_KEYS |= _split_keys("feature_flags grpc roles function concurrency_groups limits agent env artifacts")
UNUSED_KEYS |= _split_keys("batch n_keep tfz tokenizer", "parameters")
UNUSED_KEYS |= _split_keys("cuda enable_parameters", "diffusers")
UNUSED_KEYS |= _split_keys("disable_reasoning_tag_prefill thinking_start_tokens tag_pairs", "reasoning")

# Keys that would change the output, and so are rejected if set.
UNSUPPORTED_KEYS = _split_keys("cutstrings extract_regex trimspace trimsuffix template.reply_prefix tts.audio_path")
UNSUPPORTED_KEYS |= _split_keys("mcp pii router proxy failover pipeline profile vision_alias compression client_tools")
UNSUPPORTED_KEYS |= _split_keys("echo language translate clip_skip pooling", "parameters")
UNSUPPORTED_KEYS |= _split_keys("negative_prompt negative_prompt_scale", "parameters")
UNSUPPORTED_KEYS |= _split_keys("control_net clip_skip clip_model img2img", "diffusers")
UNSUPPORTED_KEYS |= {"reasoning.strip_reasoning_only"}

# These are entries of `options`, from LocalAI's backend/cpp/llama-cpp/grpc-server.cpp.
_KEY_BY_OPTION = dict.fromkeys(("parallel", "n_parallel"), "parallel")
_KEY_BY_OPTION |= dict.fromkeys(("spec_n_max", "draft_max"), "n_draft")
_FLAG_BY_OPTION = {"pooling_type": "--pooling", "embedding_normalize": "--embd-normalize"}
_FLAG_BY_OPTION |= dict.fromkeys(_split_keys("thinking_budget thinking_budget_tokens"), "--reasoning-budget")
_FLAG_BY_OPTION |= {"reasoning_budget_tokens": "--reasoning-budget"}
_FLAG_BY_OPTION |= {
    name: f"--{name.replace('_', '-')}"
    for name in _split_keys("pooling embd_normalize image_min_tokens image_max_tokens")
    | _split_keys("reasoning_format reasoning_budget reasoning_budget_message")
}
_PLACEMENT_FLAGS = _split_keys("-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe")
_PLACEMENT_FLAGS |= _split_keys("-ot --override-tensor -t --threads -b --batch-size -ub --ubatch-size")
_PLACEMENT_FLAGS |= _split_keys("-dev --device -fit --fit -cram --cache-ram")


def is_set(value: object) -> bool:
    """Return whether `value` enables anything. LocalAI's editor writes many no-op values, such as 0 or false."""
    if isinstance(value, YamlMapping):
        return is_set(value["enabled"]) if "enabled" in value else any(map(is_set, value.values()))
    if isinstance(value, list):
        return any(map(is_set, value))
    return not re.fullmatch(r"|false|no|off|0+(\.0*)?", str(value), re.IGNORECASE)


def convert_to_flags(key: str, value: object) -> Iterator[EngineArgument]:
    """Yield the engine arguments for a `key` of `FLAG_BY_KEY`. Raises ValueError for an invalid `value`."""
    for text in parse_list(value) if key == "overrides" else [require_scalar(value).lower()]:
        if not re.fullmatch(r"0+(\.0*)?", text.strip()):
            yield arguments.validate_argument(FLAG_BY_KEY[key], text.strip())


class LocalAiOptions:
    """The parsed `options` of a llama.cpp model. Each option is `name:value`, `name` or `--flag:value`."""

    def __init__(self, raw_options: object) -> None:
        """Parse `raw_options`. Raises ValueError for an unsupported option that would change the output."""
        self.keys: dict[str, str] = {}
        self.flags: list[EngineArgument] = []
        self.unused: list[str] = []
        for option in parse_list(raw_options):
            name, has_value, value = option.partition(":")
            self._add_option(name.strip(), value.strip() if has_value else None)

    def _add_option(self, name: str, value: str | None) -> None:
        if name in _KEY_BY_OPTION and value:
            self.keys[_KEY_BY_OPTION[name]] = value
        elif name == "enable_reasoning":
            self.keys["reasoning"] = {"0": "off", "1": "on", "-1": "auto", None: "on"}.get(value, value or "")
        elif name == "spec_type" and value == "none":
            self.keys["draft_model"] = "none"
        elif name in _FLAG_BY_OPTION or (name.startswith("-") and name not in _PLACEMENT_FLAGS):
            self.flags.append(arguments.validate_argument(_FLAG_BY_OPTION.get(name, name), value))
        elif name == "prefill_assistant" and not is_set(value):
            raise ValueError("cannot turn prefill_assistant off, because an interrupted answer goes on that way")
        elif name not in ("use_jinja", "jinja"):  # templates are always Jinja here
            self.unused.append(name)
