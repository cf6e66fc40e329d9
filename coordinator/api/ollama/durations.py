"""Parses `keep_alive`, which is a number of seconds or a duration in Go's syntax."""

import math
import re

from coordinator.errors import make_invalid_error

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_UNIT = "ns|us|µs|ms|s|m|h"
_DURATION = re.compile(rf"[-+]?(?:{_NUMBER}|(?:{_NUMBER}(?:{_UNIT}))+)")
CENTURY_SECONDS = 100 * 365 * 86400


def parse_duration(value: float | str | None) -> float | None:
    """Return `value` in seconds, or infinity if it is negative or at least a century."""
    if isinstance(value, str):
        text = value.strip().lower()
        if len(text) > 100 or not _DURATION.fullmatch(text):
            raise make_invalid_error(
                "`keep_alive` must be a number of seconds, or a duration such as 5m or 1h30m.", "keep_alive"
            )
        terms = re.findall(rf"({_NUMBER})({_UNIT}|)", text)
        value = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms) * (-1 if text[0] == "-" else 1)
    if value is None:
        return None
    return value if 0 <= value < CENTURY_SECONDS else math.inf
