"""Rendering of the results as a Markdown table."""

from collections.abc import Sequence

from benchmarks.report import compute_speedup
from benchmarks.runner import BenchmarkResult

_BASELINES = {"whole": ("tuned",), "ours": ("tuned",), "ours-single": ("tuned", "whole")}
_SPEED_UNITS = ("s", "tokens/s")


def format_values(values: Sequence[float]) -> str:
    return " / ".join(f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" for value in values)


def _format_cell(result: BenchmarkResult, side: str) -> str:
    if side not in result.values:
        return ""
    ratios = [
        f"{compute_speedup(result, baseline, side):.2f}x {baseline}"
        for baseline in _BASELINES.get(side, ())
        if baseline in result.values and result.unit in _SPEED_UNITS
    ]
    return format_values(result.values[side]) + f" ({', '.join(ratios)})" * bool(ratios)


def render_table(title: str, sides: Sequence[str], results: Sequence[BenchmarkResult]) -> str:
    """Return a table with a column for each of `sides`. A ratio above 1 means that the side is faster."""
    lines = [["work (emulated)", "unit", *sides], ["---"] * (2 + len(sides))]
    lines += [[result.work, result.unit, *(_format_cell(result, side) for side in sides)] for result in results]
    return "\n".join([f"{title}.", "", *(f"| {' | '.join(cells)} |" for cells in lines)])
