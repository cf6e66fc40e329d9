"""The results of `bench`, and their tables. Field names are public JSON."""

from collections.abc import Sequence

from msgspec import Struct
from rich.console import Console
from rich.table import Table

from coordinator.cli.status import build_table
from coordinator.management.cluster_responses import TokenTime
from p2p.sanitization import strip_control_characters


class Measurement(Struct):
    """The result of one kind of work at one level of concurrency."""

    concurrency: int
    tokens_per_request: int
    """The mean number of prompt tokens in a prefill, or of output tokens in a decode."""
    tokens_per_second: float
    """The total of all requests."""
    tokens_per_second_per_request: float
    first_token_seconds: float
    """The median time to first token."""
    busy_fractions: dict[str, float]
    """The fraction of the measurement's duration in which each node computed, by name."""


class BenchReport(Struct):
    model: str
    split_mode: str
    engines: int
    context_size: int
    prefill: list[Measurement]
    decode: list[Measurement]
    prefill_bottleneck: str
    """A node's name, or `network`. This and `token_time` come from the lowest level of concurrency."""
    token_time: TokenTime
    notes: list[str]


def _build_rate_table(kind: str, measurements: Sequence[Measurement]) -> Table:
    rows = [
        (
            measurement.concurrency,
            measurement.tokens_per_request,
            measurement.tokens_per_second,
            measurement.tokens_per_second_per_request,
            f"{measurement.first_token_seconds:.2f} s",
        )
        for measurement in measurements
    ]
    return build_table(f"{kind} requests,Tokens each,Tokens/s,Per request,First token", rows)


def _build_busy_table(report: BenchReport) -> Table:
    """Return a row for each node, since a cluster can have more nodes than a terminal has room for columns."""
    measurements = [*report.prefill, *report.decode]
    columns = [f"{kind} {item.concurrency}" for kind in ("Prefill", "Decode") for item in report.decode]
    rows = [
        (node, *(f"{measurement.busy_fractions.get(node, 0):.0%}" for measurement in measurements))
        for node in measurements[0].busy_fractions
    ]
    return build_table(",".join(["Busy", *columns]), rows)


def _describe_bottlenecks(report: BenchReport) -> list[str]:
    token_time = report.token_time
    times = ", ".join(f"{part.part} {'' if part.measured else '~'}{part.ms:.1f} ms" for part in token_time.parts)
    basis = "" if token_time.parts[0].measured else " (predicted)"
    return [
        f"Prefill bottleneck: {report.prefill_bottleneck}",
        f"Decode bottleneck{basis}: {token_time.bottleneck} (per step: {times})",
    ]


def print_report(report: BenchReport) -> None:
    console = Console(highlight=False, markup=False)
    node_count = len(report.decode[0].busy_fractions)
    placement = f"a {report.split_mode} split over {node_count} nodes" if node_count > 1 else "one node"
    engines = f", {report.engines} engines" * (report.engines > 1)
    title = f"{report.model}: {placement}{engines}, a context of {report.context_size}"
    console.print(strip_control_characters(title), end="\n\n", soft_wrap=True)
    console.print(_build_rate_table("Prefill", report.prefill), "")
    console.print(_build_rate_table("Decode", report.decode), "")
    console.print(_build_busy_table(report), "")
    for line in (*_describe_bottlenecks(report), *(f"Note: {note}" for note in report.notes)):
        console.print(strip_control_characters(line), soft_wrap=True)
