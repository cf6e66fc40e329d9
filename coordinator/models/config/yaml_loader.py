"""Parser for model YAML files. It accepts LocalAI's format, and several models per file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from coordinator.models.config import field_types, localai_keys, request_defaults, schema
from coordinator.models.config.schema import ModelConfig
from worker.common import yaml_file
from worker.common.errors import ClusterError
from worker.common.validation import describe_first_error, format_suggestion

KEYS = [*schema.KEYS, *request_defaults.KEYS, *localai_keys.FLAG_BY_KEY, "disabled"]
_ALIAS_KEYS = ("name", "alias", "pinned", "disabled", "backend")
_LLAMA_ONLY_KEYS = ("lora_adapter", "lora_adapters", "engine_args")
_CONFIG_ADAPTER = TypeAdapter(ModelConfig)
_NAME_ADAPTER = TypeAdapter(field_types.ModelName)
_BOOLEAN_ADAPTER = TypeAdapter(field_types.Boolean)


@dataclass(frozen=True)
class ConfigEntry:
    """One model entry of a YAML file. `config` is None if the entry has a `problem` or is disabled."""

    name: str
    config: ModelConfig | None = None
    problem: str | None = None
    model: str = ""
    """The value of `parameters.model`, which is available even if `config` is None."""
    is_model: bool = True
    """False if the file appears to belong to another program."""


def read_entries(path: Path) -> tuple[list[ConfigEntry], str | None]:
    """Return the file's entries, and a one-line warning about unused keys or None. Raises ClusterError for bad YAML."""
    parsers = [_ConfigEntryParser(path, mapping) for mapping in yaml_file.load_mappings(path)]
    entries = [parser.parse_entry() for parser in parsers]
    served = [parser for parser, entry in zip(parsers, entries, strict=True) if entry.config]
    unused = ", ".join(dict.fromkeys(key for parser in served for key in parser.unused_keys))
    warnings = [warning for parser in served for warning in parser.unknown_key_warnings]
    if unused:
        warnings.append(f"These are not used, because the cluster and the GGUF's own template decide: {unused}.")
    return entries, f"{path}: {' '.join(warnings)}" if warnings else None


class _ConfigEntryParser:
    def __init__(self, path: Path, mapping: yaml_file.YamlMapping) -> None:
        self._path = path
        self._content = content = mapping.flatten_sections(localai_keys.SECTIONS)
        self._values = {key: value for key, value in content.items() if value not in ("", [], {})}
        for alias, key in localai_keys.KEY_ALIASES.items():
            if alias in self._values:
                content.lines.setdefault(key, content.get_line_number(alias))
                self._values.setdefault(key, self._values.pop(alias))
        self.unused_keys: list[str] = []
        self.unknown_key_warnings: list[str] = []

    def parse_entry(self) -> ConfigEntry:
        values, name = self._values, self._path.stem
        model = text.strip() if isinstance(text := values.get("parameters.model"), str) else ""
        try:
            with self._report_errors_for("name"):
                name = _NAME_ADAPTER.validate_python(values.get("name", name))
            with self._report_errors_for("disabled"):
                if _BOOLEAN_ADAPTER.validate_python(values.get("disabled", "false")):
                    return ConfigEntry(name, model=model)
            return ConfigEntry(name, self._parse_config(name), model=model)
        except ClusterError as error:
            return ConfigEntry(name, problem=str(error), model=model, is_model=bool(model) or "alias" in values)

    def _parse_config(self, name: str) -> ModelConfig:
        self._classify_extra_keys()
        config, flags = self._validate_config(name), []
        if not config.model:
            return self._validate_alias(config)
        if config.backend != "llama-cpp":
            for key in filter(self._values.__contains__, _LLAMA_ONLY_KEYS):
                raise self._build_error(key, f"is only for the backend llama-cpp, and not for {config.backend}")
            return config
        if "options" in self._values:
            with self._report_errors_for("options"):
                options = localai_keys.LocalAiOptions(self._values["options"])
            self._content.lines = (
                dict.fromkeys(options.keys, self._content.get_line_number("options")) | self._content.lines
            )
            self._values, flags = options.keys | self._values, options.flags
            self.unused_keys += options.unused
            config = self._validate_config(name)
        for key in filter(self._values.__contains__, localai_keys.FLAG_BY_KEY):
            with self._report_errors_for(key):
                flags += localai_keys.convert_to_flags(key, self._values[key])
        if config.lora_scales and len(config.lora_scales) != len(config.lora_adapters):
            raise self._build_error("lora_scales", "takes one number for each of lora_adapters")
        if config.loras and config.split_mode == "tensor":
            raise self._build_error(
                "split_mode", "cannot be tensor, because llama.cpp cannot slice a LoRA. Set it to auto"
            )
        return replace(config, engine_args=(*flags, *config.engine_args))

    def _validate_config(self, name: str) -> ModelConfig:
        try:
            config = _CONFIG_ADAPTER.validate_python({**self._values, "name": name, "defaults": {}})
            return replace(config, defaults=request_defaults.parse_defaults(self._values))
        except ValidationError as error:
            raise self._build_error(*describe_first_error(error)) from None

    def _validate_alias(self, config: ModelConfig) -> ModelConfig:
        if not config.alias:
            raise self._build_error(
                "parameters.model", " ".join(["is missing.", *self.unknown_key_warnings[:1]]).rstrip(".")
            )
        if len(config.alias) > 1:
            raise self._build_error("alias", "takes the name of one model")
        for key in self._values:
            if key in KEYS and key not in _ALIAS_KEYS:
                advice = (
                    "Give parameters.model in place of alias. Names that differ only in sampling still share a copy"
                )
                raise self._build_error(key, f"cannot be set for an alias, which has its model's settings. {advice}")
        return config

    def _classify_extra_keys(self) -> None:
        for key, value in self._values.items():
            if key in KEYS or key in localai_keys.IGNORED_KEYS:
                continue
            if key in localai_keys.UNSUPPORTED_KEYS or key == "parameters.n":
                if localai_keys.is_set(value) and (key, value) != ("parameters.n", "1"):
                    raise self._build_error(
                        key, "would change the answers, and is not supported. Remove it to do without"
                    )
            elif key in localai_keys.UNUSED_KEYS or key.startswith("template."):
                self.unused_keys.append("template" if key.startswith("template.") else key)
            else:
                self.unknown_key_warnings.append(
                    f"On line {self._content.get_line_number(key)}, {key} {_explain_unknown_key(key)}"
                )

    def _build_error(self, key: str, problem: str) -> ClusterError:
        ending = "" if problem.endswith("?") else "."
        return ClusterError(f"{self._path}, line {self._content.get_line_number(key)}: {key} {problem}{ending}")

    @contextlib.contextmanager
    def _report_errors_for(self, key: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            raise self._build_error(key, describe_first_error(error)[1]) from None
        except ValueError as error:
            raise self._build_error(key, str(error).rstrip(".")) from None


def _explain_unknown_key(key: str) -> str:
    if intended_key := next((known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]), None):
        return f"is not read there, nor does LocalAI read it. Write it as {intended_key}."
    return f"is not a known key.{format_suggestion(key, KEYS)}"
