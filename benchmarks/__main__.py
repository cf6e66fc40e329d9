"""`python -m benchmarks [SCENARIO...]`: runs the scenarios, and rewrites their results in docs/."""

import re
import sys
from pathlib import Path

import msgspec

from benchmarks import report
from benchmarks.runner import BenchmarkResult
from benchmarks.scenarios import SCENARIOS

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"


def main(names: list[str]) -> None:
    if unknown := set(names) - SCENARIOS.keys():
        sys.exit(f"No scenario {', '.join(unknown)}. There are: {', '.join(SCENARIOS)}")
    print(report.TABLE_HEADER)
    results_path, page_path = DOCS_DIRECTORY / "performance.json", DOCS_DIRECTORY / "performance.md"
    results = (
        msgspec.json.decode(results_path.read_bytes(), type=dict[str, list[BenchmarkResult]])
        if results_path.exists()
        else {}
    )
    for name in names or SCENARIOS:
        results[name] = []
        for row in SCENARIOS[name]():
            print(report.format_row(row), flush=True)
            results[name].append(row)
        results_path.write_bytes(msgspec.json.encode(results))
    rows = [row for name in SCENARIOS for row in results.get(name, ())]
    table = "\n".join([report.TABLE_HEADER, *map(report.format_row, rows)])
    page_path.write_text(re.sub(r"(?s)(<!-- bench -->\n).*(<!-- /bench -->)", rf"\1{table}\n\2", page_path.read_text()))
    (DOCS_DIRECTORY / "performance.svg").write_text(report.render_chart(rows))


main(sys.argv[1:])
