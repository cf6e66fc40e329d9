"""Declaration of settings.

Each setting is one field of a standard dataclass, so that `--help` does not import pydantic. `command.py` adds its
flag, and `settings_sources.py` reads and validates its value once a command runs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, get_origin


@dataclasses.dataclass(frozen=True)
class SettingOption:
    """The flag, environment variables and parser of one setting."""

    name: str
    type: Any
    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] = str
    """Parses one value. Integers and booleans need no parser."""
    aliases: tuple[str, ...] = ()
    """Environment variables besides LOCALAI_<NAME>, for compatibility with LocalAI."""
    accepts_alias: Callable[[str], bool] | None = None
    """If set, the last alias is read only if this accepts its value, because other programs use that variable."""
    min: int | None = None
    max: int | None = None
    multiple: bool = True
    """False for a tuple that `parse` parses as a whole, so that its flag cannot be repeated."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variables(self) -> list[str]:
        return [f"LOCALAI_{self.name.upper()}", *self.aliases]

    @property
    def is_repeatable(self) -> bool:
        return self.multiple and get_origin(self.type) is tuple


def declare_option[T](default: T, help: str, **details: Any) -> T:
    """Return a field for a settings dataclass. `details` are fields of `SettingOption`."""
    return dataclasses.field(default=default, metadata={"help": help, **details})


def get_options(settings_class: type[Any]) -> list[SettingOption]:
    return [
        SettingOption(field.name, field.type, **field.metadata)
        for field in dataclasses.fields(settings_class)
        if field.metadata
    ]
