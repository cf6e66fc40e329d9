"""Parsing and formatting of sizes and durations."""

import re
from dataclasses import dataclass

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*"
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class ByteSize:
    """A number of bytes, or a fraction of a total."""

    amount: float
    is_fraction: bool = False

    def to_bytes(self, total_bytes: int) -> int:
        return int(self.amount * total_bytes if self.is_fraction else self.amount)


def parse_size(text: str) -> ByteSize:
    """Parse a size such as 8GB, 512MiB, 8G (GiB, as in Docker) or 80%."""
    match = re.fullmatch(_NUMBER + r"(%|b|([kmgt])(ib|i|b|))", str(text).strip().lower())
    if match is None or float(match[1]) == 0 or (match[2] == "%" and float(match[1]) > 100):
        raise ValueError(f"{text!r} is not a size. Write it like 8GB, 512MiB or 80%")
    if match[2] == "%":
        return ByteSize(float(match[1]) / 100, is_fraction=True)
    power = "bkmgt".index(match[3] or "b")
    return ByteSize(float(match[1]) * (1000 if match[4] == "b" else 1024) ** power)


def parse_quota(text: str) -> ByteSize:
    """Parse a size as `parse_size` does, or zero with or without a unit."""
    is_zero = re.fullmatch(r"0+(\.0+)?\s*(%|b|[kmgt](ib|i|b|))?", str(text).strip().lower())
    return ByteSize(0) if is_zero else parse_size(text)


def parse_duration(text: str | float) -> float:
    """Parse a number of seconds, or a Go duration such as 15m or 1h30m, into seconds."""
    normalized = str(text).strip().lower()
    if re.fullmatch(_NUMBER, normalized):
        return float(normalized)
    term_pattern = _NUMBER + r"(ms|s|m|h)\s*"
    if not re.fullmatch(f"(?:{term_pattern})+", normalized):
        raise ValueError(f"{text!r} is not a duration. Write it like 10s, 15m or 1h30m")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(term_pattern, normalized))


def format_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
