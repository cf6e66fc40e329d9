"""Default request parameters from a model's YAML, in llama-server's request format."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from coordinator.models.config.field_types import Boolean, Integer, JsonObject, LogitBias, Number, RawText
from worker.common.validation import build_text_validator

_TOP_LEVEL_KEYS = {"mirostat", "mirostat_eta", "mirostat_tau", "grammar", "chat_template_kwargs", "reasoning"}
_TOP_LEVEL_KEYS |= {"reasoning_effort"}
_ZERO_IS_UNSET = ("max_tokens", "repeat_penalty", "repeat_last_n")  # as it is in LocalAI
_REASONING_ALIASES = {"true": "on", "yes": "on", "false": "off", "no": "off", "none": "off"}
_ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _get_yaml_key(name: str) -> str:
    return "reasoning.disable" if name == "disable" else name if name in _TOP_LEVEL_KEYS else f"parameters.{name}"


def _normalize_reasoning(text: str) -> str:
    return _REASONING_ALIASES.get(text.lower(), text.lower())


class _RequestDefaultsSchema(BaseModel, alias_generator=_get_yaml_key):
    temperature: Number | None = Field(None, ge=0)
    top_p: Number | None = Field(None, ge=0)
    min_p: Number | None = Field(None, ge=0)
    typical_p: Number | None = Field(None, ge=0)
    repeat_penalty: Number | None = Field(None, ge=-2)
    repeat_last_n: Integer | None = Field(None, ge=-1)
    presence_penalty: Number | None = Field(None, ge=-2)
    frequency_penalty: Number | None = Field(None, ge=-2)
    top_k: Integer | None = Field(None, ge=-1)
    max_tokens: Integer | None = Field(None, ge=-1)
    seed: Integer | None = Field(None, ge=-1)
    ignore_eos: Boolean | None = None
    logit_bias: LogitBias | None = None
    mirostat: Integer | None = Field(None, ge=0, le=2)
    mirostat_eta: Number | None = Field(None, ge=0)
    mirostat_tau: Number | None = Field(None, ge=0)
    grammar: RawText | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning: (
        Annotated[Literal["on", "off", "auto", _ReasoningEffort], build_text_validator(_normalize_reasoning)] | None
    ) = None
    reasoning_effort: Annotated[_ReasoningEffort, build_text_validator(str.lower)] | None = None
    disable: Boolean | None = None


KEYS = [_get_yaml_key(name) for name in _RequestDefaultsSchema.model_fields]


def parse_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request defaults in `values`, whose keys have the form `section.key`. Raises ValidationError."""
    defaults = _RequestDefaultsSchema(**values).model_dump(exclude_unset=True)
    reasoning, effort = defaults.pop("reasoning", "auto"), defaults.pop("reasoning_effort", None)
    if "disable" in defaults:
        reasoning = "off" if defaults.pop("disable") else "on"
    template_kwargs: dict[str, Any] = {}
    if reasoning == "off" or effort == "none":
        template_kwargs["enable_thinking"] = False
    elif effort := effort if reasoning in ("on", "auto") else reasoning:
        template_kwargs = {"enable_thinking": True, "reasoning_effort": effort}
    elif reasoning == "on":
        template_kwargs["enable_thinking"] = True
    if template_kwargs:
        defaults["chat_template_kwargs"] = defaults.get("chat_template_kwargs", {}) | template_kwargs
    return {name: value for name, value in defaults.items() if value or name not in _ZERO_IS_UNSET}
