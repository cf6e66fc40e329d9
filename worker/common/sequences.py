"""Operations on sequences of tokens or bytes."""

from typing import Any


def count_common_prefix(first: Any, second: Any) -> int:
    """Return the length of the common prefix of two sequences. Bisection leaves the element comparisons to C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
