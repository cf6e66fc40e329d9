"""Observes a checkout's flags, settings and model YAML keys. No daemon runs."""

import json
from pathlib import Path

import yaml

_MODEL_KEYS = """
name parameters.model backend context_size parallel tensor_split split_mode alias pinned nodes stopwords system_prompt
chat_template embeddings reranking mmproj draft_model n_draft lora_adapter lora_scale lora_adapters lora_scales
flash_attention cache_type_k cache_type_v engine_args download_files memory tts.voice step diffusers.pipeline_type
diffusers.scheduler_type diffusers.cfg_scale options parameters.temperature parameters.top_p parameters.min_p
parameters.typical_p parameters.repeat_penalty parameters.repeat_last_n parameters.presence_penalty
parameters.frequency_penalty parameters.top_k parameters.max_tokens parameters.seed parameters.ignore_eos
parameters.logit_bias mirostat mirostat_eta mirostat_tau grammar chat_template_kwargs reasoning reasoning_effort
reasoning.disable rope_scaling parameters.rope_freq_base parameters.rope_freq_scale yarn_ext_factor yarn_attn_factor
yarn_beta_fast yarn_beta_slow overrides disabled
"""


def _find_known_model_keys(checkout):
    """Return the keys for which an invalid value is an error that names the key. An unknown key is only a note."""
    directory = checkout.directory / "invalid-models"
    directory.mkdir()
    for key in [*_MODEL_KEYS.split(), "no_such_key"]:
        config, (section, _, name) = {"parameters": {"model": "missing.gguf"}}, key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = [["invalid"]]
        (directory / f"{key}.yaml").write_text(yaml.safe_dump(config))
    listing = json.loads(checkout.run("coordinator", "list", "--json", "--models-path", directory))
    return [model["name"] for model in listing["models"] if f": {model['name']} " in model["problem"]]


def observe_command_line(checkout):
    output = checkout.run_python(Path(__file__).with_name("cli_probe.py"), json.dumps(checkout.entry_points))
    return json.loads(output) | {"model_keys": sorted(_find_known_model_keys(checkout))}
