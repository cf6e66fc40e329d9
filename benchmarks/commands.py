"""`python -m benchmarks.commands`. Times each command and its route, on a small input and on a large one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf

from coordinator.models.gguf import header
from tests.support import tiny_models
from tests.support.fake_hub import open_hub
from tests.support.harness import ClusterHarness, ServerProcess, fetch_smollm, wait_until

_RUN_COUNT = 3
_QUANTS = ("Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_LARGE_DOWNLOAD_BYTES = 256 << 20
CommandTiming = tuple[str, float]


def measure_median_seconds(
    function: Callable[[], object], setup: Callable[[], object] = lambda: None, run_count: int = _RUN_COUNT
) -> float:
    """Return the median duration of `function`. `setup` runs before each call, and is not timed."""
    seconds = []
    for _ in range(run_count):
        setup()
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds)


def _write_sparse_copy(model: Path, header_bytes: bytes, path: Path) -> None:
    """Write a sparse copy of `model` with its real header and vocabulary. Random final bytes make each copy unique."""
    with path.open("wb") as file:
        file.write(header_bytes)
        file.seek(model.stat().st_size - gguf.GGUF_DEFAULT_ALIGNMENT)
        file.write(os.urandom(gguf.GGUF_DEFAULT_ALIGNMENT))


class _CommandTimer:
    def __init__(self, harness: ClusterHarness, hub_url: str) -> None:
        self.env = {"LOCALAI_CACHE_DIR": str(harness.directory / "cache"), "LOCALAI_RUNTIME_DIR": str(harness.runtime)}
        self.env |= {"HF_ENDPOINT": hub_url, "HF_HOME": str(harness.directory / "hf"), "no_proxy": "127.0.0.1"}
        self.env["PYTHONDONTWRITEBYTECODE"] = ""  # an installed program has its bytecode
        self._harness = harness

    def run_command(self, *arguments: str) -> None:
        argv = [
            sys.executable,
            "-m",
            "coordinator.cli",
            *arguments,
            "--data-dir",
            str(self._harness.directory / "main"),
        ]
        subprocess.run(argv, env=self._harness.env | self.env, check=True, capture_output=True, timeout=600)

    def time_commands(self, label: str) -> Iterator[CommandTiming]:
        yield f"`list`, {label}", measure_median_seconds(lambda: self.run_command("list"))
        yield f"`show MODEL`, {label}", measure_median_seconds(lambda: self.run_command("show", "real"))
        yield f"`show owner/repo`, {label}", measure_median_seconds(lambda: self.run_command("show", "o/r"))
        yield f"`pull`, {label}", measure_median_seconds(lambda: self.run_command("pull", "o/r"), run_count=1)
        yield f"`rm`, {label}", measure_median_seconds(lambda: self.run_command("rm", "o/r"), run_count=1)

    def time_routes(self, server: ServerProcess) -> Iterator[CommandTiming]:
        def make_request(path: str, body: object = None) -> Callable[[], object]:
            return lambda: server.admin.request("POST" if body else "GET", path, json=body).raise_for_status()

        yield "`GET /api/models`, the first time", measure_median_seconds(make_request("/api/models"), run_count=1)
        yield "`GET /api/models`", measure_median_seconds(make_request("/api/models"))
        yield "`GET /api/models/NAME`", measure_median_seconds(make_request("/api/models/real"))
        yield "`POST /api/admin/repo`", measure_median_seconds(make_request("/api/admin/repo", {"source": "o/r"}))
        yield "`GET /api/admin/downloads`", measure_median_seconds(make_request("/api/admin/downloads"))
        preview = make_request("/api/admin/models/remove", {"models": ["real"], "dry_run": True})
        yield "`POST /api/admin/models/remove`, as a dry run", measure_median_seconds(preview)
        yield "`load`", measure_median_seconds(lambda: self.run_command("load", "real"), run_count=1)
        yield "`unload`", measure_median_seconds(lambda: self.run_command("unload", "real"), run_count=1)


def time_model_commands(directory: Path, *, large: bool) -> Iterator[CommandTiming]:
    """Yield the timings of the model commands and routes.

    The small input is 1 model, and a repository with one file of 4 MiB. The large input is 300 models, and a repository
    with 30 files, of which one has 256 MiB.
    """
    model = fetch_smollm("135M")
    with model.open("rb") as file:
        header_bytes = file.read(header.read_header(model).tensors[0].offset)
    with ClusterHarness(directory) as harness, open_hub() as hub:
        (models := directory / "models").mkdir()
        (models / "real.gguf").symlink_to(model)
        for index in range(299 * large):
            _write_sparse_copy(model, header_bytes, models / f"copy{index}-Q8_0.gguf")
            if index % 3 == 0:
                (models / f"chat{index}.yaml").write_text(f"parameters:\n  model: copy{index}-Q8_0.gguf")
        weights = tiny_models.write_model(directory / "tiny.gguf").read_bytes()
        hub.files = {f"m-{kind}-{quant}.gguf": weights for kind in "abc" for quant in _QUANTS if large}
        hub.files["m-a-Q4_K_M.gguf"] = weights.ljust(_LARGE_DOWNLOAD_BYTES * large, b"\0")
        timer = _CommandTimer(harness, hub.url)
        server = harness.start_coordinator(**timer.env).wait_ready()
        server.wait_live("main")
        wait_until((directory / "main" / "models.json").exists)
        yield from timer.time_routes(server)
        yield from timer.time_commands("with a coordinator")
        server.kill()
        yield (
            "`list`, with none, after the directory has changed",
            measure_median_seconds(lambda: timer.run_command("list"), models.touch),
        )
        yield from timer.time_commands("with none")


SUITES: list[Callable[..., Iterator[CommandTiming]]] = [time_model_commands]
"""Each suite takes an empty directory and `large`, and yields the same row labels for both sizes."""


def main() -> None:
    print("| command or route | small | large |\n| --- | --- | --- |")
    for suite in SUITES:
        with tempfile.TemporaryDirectory(prefix="localai-commands-") as directory:
            small, large = (list(suite(Path(directory, str(large)), large=large)) for large in (False, True))
        for (name, small_seconds), (_, large_seconds) in zip(small, large, strict=True):
            print(f"| {name} | {small_seconds * 1000:,.0f} ms | {large_seconds * 1000:,.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
