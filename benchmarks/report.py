"""Rendering of benchmark results as the table and the chart of docs/performance.md."""

import math
from collections.abc import Sequence
from html import escape
from statistics import median

from benchmarks.runner import BenchmarkResult

TABLE_HEADER = (
    "| work | link | tuned llama.cpp | ours | ratio | MB sent: tuned, ours | same texts | note |\n"
    "| --- | --- | --- | --- | --- | --- | --- | --- |"
)


def find_best_baseline(result: BenchmarkResult) -> str:
    """Return the name of the llama.cpp layout with the best median."""
    baselines = [name for name in result.values if name != "ours"]
    return (min if result.unit == "s" else max)(baselines, key=lambda name: median(result.values[name]))


def compute_speedup(result: BenchmarkResult, baseline: str, contender: str = "ours") -> float:
    """Return the ratio of the medians, which is above 1 if `contender` is faster than `baseline`."""
    ratio = median(result.values[contender]) / median(result.values[baseline])
    return 1 / ratio if result.unit == "s" else ratio


def _format_values(values: list[float]) -> str:
    spread = f" ({min(values):.3g}-{max(values):.3g})" if len(values) > 1 else ""
    return f"{median(values):.3g}{spread}"


def format_row(result: BenchmarkResult) -> str:
    best = find_best_baseline(result)
    others = [
        f"{compute_speedup(result, name):.2f}x its {name}" for name in result.values if name not in ("ours", best)
    ]
    sent = ", ".join(f"{result.megabytes[name]:.{0 if result.megabytes[name] > 20 else 1}f}" for name in (best, "ours"))
    medians = [_format_values(result.values[best]) + f", {best}" * bool(others), _format_values(result.values["ours"])]
    cells = [
        f"{result.work}, {result.unit}",
        result.link,
        *medians,
        f"{compute_speedup(result, best):.2f}x",
        sent,
        result.texts,
    ]
    return "| " + " | ".join([*cells, "; ".join(filter(None, [result.note, *others]))]) + " |"


def render_chart(results: Sequence[BenchmarkResult]) -> str:
    """Return an SVG bar chart of the speedups, on a logarithmic scale that starts at 1x."""
    zero, doubling, height = 540, 60, 60 + 22 * len(results)
    parts = [f'<rect width="900" height="{height}" fill="#fff"/>']
    parts.append(f'<text x="{zero}" y="16">Speed against tuned llama.cpp</text>')
    for power in range(6):
        x = zero + power * doubling
        parts.append(f'<path d="M{x} 44V{height - 8}" stroke="{"#ddd" if power else "#333"}"/>')
        parts.append(f'<text x="{x}" y="38" text-anchor="middle">{2**power}x</text>')
    for index, result in enumerate(results):
        y, ratio = 50 + 22 * index, compute_speedup(result, find_best_baseline(result))
        width = math.log2(ratio) * doubling
        parts.append(
            f'<text x="{zero - 30}" y="{y + 11}" text-anchor="end">{escape(result.work)} ({result.link})</text>'
        )
        parts.append(
            f'<rect x="{zero + min(0, width):.0f}" y="{y}" width="{abs(width):.0f}" height="14" fill="#2a78d6"/>'
        )
        parts.append(f'<text x="{zero + max(0, width) + 4:.0f}" y="{y + 11}">{ratio:.2f}</text>')
    svg_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([svg_tag, *parts, "</svg>\n"])
