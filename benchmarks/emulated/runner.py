"""Runs the selected rows on each selected side."""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from benchmarks.emulated import rows, sides
from benchmarks.emulated.hardware import EmulationConfig
from benchmarks.emulated.prefix_cache import measure_prefix_cache
from benchmarks.emulated.rows import Figure
from benchmarks.emulated.table import format_values
from benchmarks.runner import BenchmarkResult
from tests.support.harness import ServerProcess
from tests.support.network_lab import LINK_PROFILES, NetworkLab

_COMMON_ROWS: dict[str, Callable[[ServerProcess, EmulationConfig], Iterator[Figure]]] = {
    "1-client": functools.partial(rows.measure_clients, 1),
    "4-clients": functools.partial(rows.measure_clients, 4),
    "16-clients": functools.partial(rows.measure_clients, 16),
    "prefill": rows.measure_prefill,
    "agent": rows.measure_agent_session,
    "decode-beside-prefill": rows.measure_decode_beside_prefill,
}
ROW_NAMES = (*_COMMON_ROWS, "predictions", "prefix-cache")
SIDE_NAMES = ("whole", "tuned", "ours", "ours-single")


class EmulatedRunner:
    def __init__(self, config: EmulationConfig, row_names: Sequence[str], side_names: Sequence[str]) -> None:
        self._config = config
        self._row_names = [name for name in ROW_NAMES if name in row_names]
        self._common_row_names = [name for name in self._row_names if name in _COMMON_ROWS]
        self.side_names = [name for name in SIDE_NAMES if name in side_names]
        self._results: dict[str, dict[str, BenchmarkResult]] = {name: {} for name in self._row_names}
        self._start_time = time.perf_counter()

    @property
    def results(self) -> list[BenchmarkResult]:
        return [result for row_results in self._results.values() for result in row_results.values()]

    def _print_progress(self, side_name: str, message: str) -> None:
        print(f"[{time.perf_counter() - self._start_time:4.0f} s] {side_name}: {message}", file=sys.stderr, flush=True)

    def _record_figures(self, side_name: str, row_name: str, figures: Iterator[Figure]) -> None:
        for work, unit, values in figures:
            result = self._results[row_name].setdefault(work, BenchmarkResult(work, self._config.link, unit))
            result.values[side_name] = values
            self._print_progress(side_name, f"{work}: {format_values(values)} {unit}")

    def _run_cluster_side(self, name: str, lab: NetworkLab) -> sides.EngineSettings:
        with sides.open_cluster_side(name, lab, self._config) as side:
            self._print_progress(name, f"loaded with {side.describe()}")
            settings = side.get_engine_settings()
            rows.warm_up(side.server, name)
            for row_name in self._row_names if name in self.side_names else ():
                if row_name in _COMMON_ROWS:
                    self._record_figures(name, row_name, _COMMON_ROWS[row_name](side.server, self._config))
                elif row_name == "predictions":
                    self._record_figures(name, row_name, rows.measure_predictions(side.server, self._config))
                else:
                    self._record_figures(name, row_name, measure_prefix_cache(side, self._config))
            return settings

    def _run_baseline_side(self, name: str, lab: NetworkLab, settings: sides.EngineSettings) -> None:
        with sides.open_baseline_side(name, lab, self._config, settings) as side:
            # llama.cpp gets 8 slots for the agent session and 16 for the other rows, so its engine restarts once.
            for slot_count, is_agent in ((16, False), (8, True)):
                if row_names := [row for row in self._common_row_names if (row == "agent") == is_agent]:
                    with side.open_engine(slot_count) as server:
                        self._print_progress(name, f"loaded with {slot_count} slots")
                        rows.warm_up(server, name)
                        for row_name in row_names:
                            self._record_figures(name, row_name, _COMMON_ROWS[row_name](server, self._config))

    def run_sides(self) -> None:
        """Run each side. A baseline copies the settings of a cluster side, which is loaded even if not selected."""
        with NetworkLab(self._config.host_count, LINK_PROFILES[self._config.link]) as lab:
            for cluster_name, baseline_name in (("ours", "tuned"), ("ours-single", "whole")):
                needs_baseline = baseline_name in self.side_names and bool(self._common_row_names)
                if needs_baseline or cluster_name in self.side_names:
                    settings = self._run_cluster_side(cluster_name, lab)
                    if needs_baseline:
                        self._run_baseline_side(baseline_name, lab, settings)
