"""Resolution of each setting from its flag, else from the environment, else from the settings file."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError

from worker.common import yaml_file
from worker.common.errors import ClusterError
from worker.common.options import SettingOption, get_options
from worker.common.validation import build_text_validator, describe_first_error, format_suggestion, parse_integer


def read_settings[T](
    settings_class: type[T], flags: dict[SettingOption, Any], path: Path | None
) -> tuple[T, list[str]]:
    """Return the settings, and a warning for each variable without the LOCALAI_ prefix that was used or ignored.

    `flags` maps each option that the command takes to its value from Click. Other options keep their defaults. `path`
    is the settings file.
    """
    field_names = _list_field_names(settings_class)
    file_entries = _read_settings_file(path, field_names) if path else {}
    texts, warnings = collect_setting_texts(settings_class, flags, path)
    values = {option.name: _parse_value(option, *texts[option.name]) for option in flags if option.name in texts}
    option_names = {option.name for option in get_options(settings_class)}
    for name in set(field_names) - option_names:
        # A setting with no flag is a list. As in LocalAI, its variable may omit the prefix.
        prefixed, unprefixed = f"LOCALAI_{name.upper()}", name.upper()
        text = os.environ.get(prefixed) or os.environ.get(unprefixed, "")
        values[name] = tuple(_split_values(text) or (file_entries[name][1] if name in file_entries else ()))
        if text and not os.environ.get(prefixed) and len(flags) == len(option_names):
            warnings.append(_describe_unprefixed(unprefixed, f"`{name}`", prefixed))
    return settings_class(**values), warnings


def _list_field_names(settings_class: type[Any]) -> list[str]:
    return [field.name for field in dataclasses.fields(settings_class)]


def collect_setting_texts(
    settings_class: type[Any], flags: dict[SettingOption, Any], path: Path | None
) -> tuple[dict[str, tuple[str, str | list[str]]], list[str]]:
    """Return the source and the unparsed value of each of `flags` that is set anywhere, and the warnings."""
    file_entries = _read_settings_file(path, _list_field_names(settings_class)) if path else {}
    texts, warnings = dict[str, tuple[str, str | list[str]]](), []
    for option, flag_value in flags.items():
        variable = next(filter(os.environ.get, option.variables), None)
        if flag_value not in (None, False, ()):
            text = list(flag_value) if option.is_repeatable else "true" if flag_value is True else flag_value
            texts[option.name] = option.flag, text
        elif variable and not _is_foreign(option, variable):
            text = os.environ[variable]
            texts[option.name] = variable, _split_values(text) if option.is_repeatable else text
            if not variable.startswith("LOCALAI_"):
                warnings.append(_describe_unprefixed(variable, option.flag, option.variables[0]))
        elif option.name in file_entries:
            location, items = file_entries[option.name]
            texts[option.name] = location, items if option.is_repeatable else ",".join(items)
        elif variable:
            advice = f"If it is meant for this cluster, rename it to {option.variables[0]}."
            warnings.append(f"{variable} in the environment is ignored, as it may be another program's. {advice}")
    return texts, warnings


def _is_foreign(option: SettingOption, variable: str) -> bool:
    """Return whether `variable` is an alias of `option` whose value appears to belong to another program."""
    if option.accepts_alias is None or variable != option.aliases[-1]:
        return False
    return not option.accepts_alias(os.environ[variable])


def _describe_unprefixed(variable: str, setting: str, prefixed: str) -> str:
    advice = f"Unset it if it is another program's, and otherwise rename it to {prefixed}."
    return f"{variable} in the environment sets {setting}. {advice}"


def _parse_value(option: SettingOption, source: str, text: str | Sequence[str]) -> Any:
    """Parse and validate `text` as the value of `option`. An error message starts with `source`."""
    value_type: Any = get_args(option.type)[0] if option.is_repeatable else option.type
    validator = build_text_validator(parse_integer if value_type in (int, int | None) else option.parse)
    if option.parse is not str:  # pydantic would convert the parser's result to its base class
        value_type = Any
    adapter: TypeAdapter[Any] = TypeAdapter(Annotated[value_type, Field(ge=option.min, le=option.max), validator])
    try:
        if option.is_repeatable:
            return tuple(map(adapter.validate_python, _split_values(text)))
        return adapter.validate_python(text)
    except ValidationError as error:
        raise ClusterError(f"{source}: {describe_first_error(error)[1]}.") from None


def _split_values(text: str | Sequence[str]) -> list[str]:
    """Split `text` at commas. A single string, which comes from an environment variable, is split at spaces too."""
    items = text.split() if isinstance(text, str) else text
    return [word for item in items for word in item.split(",") if word.strip()]


def _read_settings_file(path: Path, field_names: list[str]) -> dict[str, tuple[str, list[str]]]:
    """Return the location and the list of values of each non-empty setting in the file at `path`."""
    content, entries = yaml_file.load_mapping(path), {}
    for key, value in content.items():
        location = f"{path}, line {content.get_line_number(key)}: {key}"
        items = value if isinstance(value, list) else [value]
        if key not in field_names:
            raise ClusterError(f"{location} is not a setting.{format_suggestion(key, field_names)}")
        if not all(isinstance(item, str) for item in items):
            raise ClusterError(f"{location} takes a value or a list of values.")
        if any(items):
            entries[key] = (location, [item.strip() for item in items])
    return entries
