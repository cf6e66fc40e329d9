"""pydantic helpers shared by settings and model YAML: parsing of text values, and readable error messages."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BeforeValidator, ValidationError

from p2p.errors import P2pError

_EXPECTED = {  # keyed by pydantic's error type
    "bool_parsing": "true or false",
    "finite_number": "a number",
    "float_parsing": "a number, with a point for decimals",
    "greater_than_equal": "a number of {ge:g} or more",
    "less_than_equal": "a number of {le:g} or less",
    "literal_error": "one of {expected}",
}


def require_scalar(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("takes one value, not a list or a section")
    return value


def parse_integer(text: str) -> int:
    """Parse a decimal integer. pydantic would read 32.000 as 32, although the point may be a thousands separator."""
    if not re.fullmatch(r"[-+]?[0-9]{1,10}", text):
        raise ValueError(f"takes a whole number, not {text!r}")
    return int(text)


def build_text_validator(parse: Callable[[str], Any] = str) -> BeforeValidator:
    """Return a validator that requires a single string, strips it, and passes it to `parse`."""

    def parse_value(value: object) -> Any:
        try:
            return parse(require_scalar(value).strip())
        except P2pError as error:
            raise ValueError(error) from None

    return BeforeValidator(parse_value)


def describe_first_error(error: ValidationError) -> tuple[str, str]:
    """Return the first invalid key in `error`, and a description such as "takes true or false, not 'maybe'"."""
    details = error.errors()[0]
    key, context = str(next(iter(details["loc"]), "")), details.get("ctx", {})
    if expected := _EXPECTED.get(details["type"]):
        return key, f"takes {expected.format(**context)}, not {details['input']!r}"
    return key, str(context.get("error", details["msg"])).rstrip(".")


def format_suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""
