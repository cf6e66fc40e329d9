"""Pydantic field types for model YAML. Each parses the strings, lists and mappings that `yaml_file` returns."""

import json
import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from worker.common.validation import build_text_validator, parse_integer, require_scalar
from worker.common.yaml_file import YamlMapping


def parse_list(value: object) -> list[str]:
    """Return `value` as a list of non-empty strings. A scalar is treated as a list of one item."""
    return [require_scalar(item) for item in (value if isinstance(value, list) else [value]) if item != ""]


def _parse_comma_list(value: object) -> list[str]:
    return [word.strip() for item in parse_list(value) for word in item.split(",") if word.strip()]


def _validate_name(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text) or not 0 < len(text) <= 200:
        raise ValueError("takes one line of up to 200 characters")
    return text


def to_json_value(value: object) -> Any:
    """Convert YAML strings that look like numbers or booleans to those types, which templates distinguish."""
    if isinstance(value, YamlMapping):
        return {value.spellings.get(key, key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(to_json_value, value))
    text = str(value)
    if re.fullmatch(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?", text.lower()):
        return json.loads(text.lower())
    return text


def _parse_section(value: object) -> Any:
    if not isinstance(value, YamlMapping):
        raise ValueError("takes lines of the form `name: value`")
    return to_json_value(value)


def _parse_logit_bias(value: object) -> Any:
    biases = _parse_section(value)
    if not all(isinstance(bias, int | float) and math.isfinite(bias) for bias in biases.values()):
        raise ValueError("takes a number for each token")
    return biases


StrippedText = Annotated[str, build_text_validator()]
ModelName = Annotated[str, build_text_validator(_validate_name)]
RawText = Annotated[str, BeforeValidator(require_scalar)]  # preserves leading and trailing whitespace
TextList = Annotated[tuple[str, ...], BeforeValidator(parse_list)]
NameList = Annotated[tuple[ModelName, ...], BeforeValidator(_parse_comma_list)]
Boolean = Annotated[bool, build_text_validator()]
Integer = Annotated[int, build_text_validator(parse_integer)]
Count = Annotated[Integer, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False), build_text_validator()]
NumberList = Annotated[tuple[Number, ...], BeforeValidator(parse_list)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_section)]
LogitBias = Annotated[dict[str, Any], BeforeValidator(_parse_logit_bias)]
