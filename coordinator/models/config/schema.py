"""The schema of a model's configuration. `yaml_loader.py` parses it from a file."""

import json
import re
import shlex
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, with_config

from coordinator.models.config import field_types as types
from coordinator.settings import SplitMode, parse_shares, parse_split_mode
from worker.common.units import parse_size
from worker.common.validation import build_text_validator, require_scalar
from worker.common.yaml_file import YamlMapping
from worker.engines.llama import arguments
from worker.engines.llama.arguments import EngineArgument

_SECTION_BY_FIELD = {"model": "parameters", "voice": "tts"}
_SECTION_BY_FIELD |= dict.fromkeys(("pipeline_type", "scheduler_type", "cfg_scale"), "diffusers")


def _get_yaml_key(name: str) -> str:
    """Return the YAML key of the `ModelConfig` field `name`, such as `tts.voice`."""
    return f"{_SECTION_BY_FIELD[name]}.{name}" if name in _SECTION_BY_FIELD else name


def _normalize_backend(text: str) -> str:
    """Map LocalAI's names for llama.cpp, such as `llama` and `cuda12-llama-cpp`, to `llama-cpp`."""
    return "llama-cpp" if re.fullmatch(r"(.*-)?llama([-._]?cpp.*)?", text.lower()) else text.lower()


def _parse_memory(text: str) -> int:
    if (size := parse_size(text)).is_fraction:
        raise ValueError("takes a size, like 6GB")
    return size.to_bytes(0)


def _parse_flash_attention(text: str) -> str:
    mode = {"auto": "auto", "enabled": "on", "disabled": "off"}.get(text.lower())
    return mode or ("on" if TypeAdapter(bool).validate_python(text) else "off")


def _parse_engine_args(value: object) -> list[EngineArgument]:
    """Parse `engine_args` from a command line, a list of words or fragments, or a `flag: value` mapping."""
    if isinstance(value, YamlMapping):
        return [argument for key, item in value.items() for argument in _parse_flag_entry(key, item)]
    items = types.parse_list(value)
    try:
        word_groups = [shlex.split(item) if item.lstrip().startswith("-") else [item] for item in items]
    except ValueError as error:
        raise ValueError(f"is not a command line: {str(error).lower()}") from None
    return list(arguments.parse_arguments(word for group in word_groups for word in group))


def _parse_flag_entry(key: str, value: object) -> list[EngineArgument]:
    flag = key.replace("_", "-") if key.startswith("_") else f"--{key.replace('_', '-')}"
    text = json.dumps(types.to_json_value(value)) if isinstance(value, YamlMapping) else require_scalar(value)
    if arguments.ALLOWED_FLAGS[arguments.get_canonical_name(flag)] is None:
        return [arguments.validate_argument(flag)] * TypeAdapter(bool).validate_python(text or "true")
    return [arguments.validate_argument(flag, text)]


def _parse_download_files(value: object) -> list[tuple[str, str]]:
    files: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(file, YamlMapping) and file.get("filename") for file in files):
        raise ValueError("takes a list of files, each with a filename and a uri")
    return [(require_scalar(file["filename"]).strip(), require_scalar(file.get("uri", "")).strip()) for file in files]


_TensorSplit = Annotated[
    tuple[float, ...], BeforeValidator(lambda value: parse_shares(",".join(types.parse_list(value))))
]
_CacheType = Annotated[
    Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"], build_text_validator(str.lower)
]


@with_config(ConfigDict(alias_generator=_get_yaml_key))
@dataclass(frozen=True)
class ModelConfig:
    """A model's configuration. The field names are YAML keys.

    `yaml_loader.py` validates YAML values with pydantic; the constructor itself does no validation.
    """

    name: types.ModelName
    model: types.StrippedText = ""
    """The unparsed path or Hugging Face source. Empty for an alias."""
    backend: Annotated[str, build_text_validator(_normalize_backend)] = "llama-cpp"
    context_size: types.Integer | None = None
    """In YAML, a negative value selects the maximum. In `Model.config`, it has been replaced by that number."""
    parallel: Annotated[types.Integer, Field(ge=1)] | None = None
    tensor_split: _TensorSplit = ()
    split_mode: Annotated[SplitMode, build_text_validator(parse_split_mode)] | None = None
    alias: types.NameList = ()
    """Without `model`, the single target of this alias. With `model`, additional names for the model."""
    pinned: types.Boolean = False
    nodes: types.NameList = ()
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)
    """Default values for parameters that a request omits."""
    stopwords: types.TextList = ()
    system_prompt: types.RawText | None = None
    chat_template: types.RawText | None = None
    """In YAML, Jinja source or a file path. In `Model.config`, a path has been replaced by the file's text."""
    embeddings: types.Boolean = False
    reranking: types.Boolean = False
    mmproj: types.StrippedText | None = None
    draft_model: types.StrippedText | None = None
    n_draft: types.Count | None = None
    lora_adapter: types.StrippedText | None = None
    lora_scale: types.Number | None = None
    lora_adapters: types.TextList = ()
    lora_scales: types.NumberList = ()
    flash_attention: Annotated[str, build_text_validator(_parse_flash_attention)] = "auto"
    cache_type_k: _CacheType = "f16"
    cache_type_v: _CacheType = "f16"
    engine_args: Annotated[tuple[EngineArgument, ...], BeforeValidator(_parse_engine_args)] = ()
    """Extra llama-server arguments, including those derived from other keys such as `rope_scaling`."""
    download_files: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_parse_download_files)] = ()
    """The (filename, uri) of each file."""
    memory: Annotated[int, build_text_validator(_parse_memory)] | None = None
    """The memory requirement of a speech or image model in bytes, which overrides the estimate from file sizes."""
    voice: types.StrippedText | None = None
    step: types.Count | None = None
    pipeline_type: types.StrippedText | None = None
    scheduler_type: types.StrippedText | None = None
    cfg_scale: Annotated[types.Number, Field(ge=0)] | None = None
    options: types.TextList = ()

    @property
    def cache_types(self) -> tuple[str, str]:
        return self.cache_type_k, self.cache_type_v

    @property
    def loras(self) -> list[tuple[str, float]]:
        """The (source, scale) of each LoRA adapter. As in LocalAI, a `lora_scale` of 0 means unset."""
        single = [(self.lora_adapter, self.lora_scale or 1.0)] if self.lora_adapter else []
        return [*single, *zip(self.lora_adapters, self.lora_scales or [1.0] * len(self.lora_adapters), strict=True)]


KEYS = [_get_yaml_key(entry.name) for entry in fields(ModelConfig) if entry.name != "defaults"]
