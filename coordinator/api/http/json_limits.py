"""Checks the size of JSON before parsing, because the parser holds the GIL and allocates 60 bytes for each `[],`."""

import numpy as np

from coordinator.errors import make_invalid_error

MAX_DEPTH = 64
MAX_VALUES = 2_100_000
"""Enough for two million token IDs."""
MAX_CONTAINERS = 300_000
"""The limit on objects and lists. This many messages would take over a million tokens."""
_BLOCK_BYTES = 1 << 16
_IS_DELIMITER = np.isin(np.arange(256), list(b'"[]{},'))
_DEPTH_DELTA = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_CLOSING_BRACKETS = bytes.maketrans(b"[{", b"]}")


def truncate_to_limits(data: bytes | bytearray) -> bytes | None:
    """Return None if `data` is within the limits, or else a prefix of it with the open brackets closed.

    Raises ApiError if the nesting exceeds `MAX_DEPTH`. Other syntax errors are left to the parser.
    """
    depth = value_count = container_count = 0
    in_string = escaped = False
    open_brackets = np.zeros(MAX_DEPTH + 1, np.uint8)  # the last bracket that was opened at each depth
    for start in range(0, len(data), _BLOCK_BYTES):
        block = b"_" * escaped + data[start + escaped : start + _BLOCK_BYTES]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = block.endswith(b"\\")
        if in_string and b'"' not in block:
            continue
        characters = np.frombuffer(block, np.uint8)
        offsets = np.flatnonzero(_IS_DELIMITER.take(characters))
        is_quote = characters[offsets] == ord('"')
        offsets = offsets[~is_quote & (np.logical_xor.accumulate(is_quote) == in_string)]
        in_string ^= bool(np.count_nonzero(is_quote) % 2)
        delimiters = characters[offsets]
        deltas = _DEPTH_DELTA[delimiters]
        depths = depth + np.cumsum(deltas)
        if depths.max(initial=0) > MAX_DEPTH:
            raise make_invalid_error(f"The JSON is nested more than {MAX_DEPTH} deep.", code="invalid_json")
        if depths.min(initial=0) < 0:
            return None  # the parser also fails at this unmatched bracket
        commas, openers = np.flatnonzero(deltas == 0), np.flatnonzero(deltas > 0)
        value_count, container_count = value_count + len(commas), container_count + len(openers)
        if len(commas) and (value_count > MAX_VALUES or container_count > MAX_CONTAINERS):
            openers = openers[openers < commas[-1]]
            open_brackets[depths[openers]] = delimiters[openers]
            closers = open_brackets[depths[commas[-1]] : 0 : -1].tobytes().translate(_CLOSING_BRACKETS)
            return b"".join((memoryview(data)[: start + offsets[commas[-1]]], closers))
        open_brackets[depths[openers]] = delimiters[openers]
        depth += int(deltas.sum())
    return None
