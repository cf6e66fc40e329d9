"""The `bench` command: sizes and runs a prefill and a decode measurement at each level of concurrency."""

import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from coordinator.cli import bench_requests
from coordinator.cli.bench_report import BenchReport, Measurement
from coordinator.cli.bench_requests import RequestTiming, generate_prompt
from coordinator.cli.client import CoordinatorClient
from coordinator.cli.load_display import show_load_progress
from coordinator.cli.model_access import RemoteModelAccess
from coordinator.management.cluster_responses import DeploymentSummary
from rpc.load_meter import STEP_WINDOW_COUNT
from worker.common.errors import ClusterError
from worker.common.progress import show_progress

_DEFAULT_LEVELS = (1, 4, 16)
_MIN_PROMPT_TOKENS, _MAX_PROMPT_TOKENS = 128, 8192
_MIN_OUTPUT_TOKENS, _MAX_OUTPUT_TOKENS = 16, 1024
_PROBE_PROMPT_TOKENS = 256
_WARMUP_WORD_COUNT = 12
_CONTEXT_FRACTION = 0.5  # leaves room for the error of a prompt's estimated length, and for the admission margin
_REPORT_DELAY_SECONDS = 2.2  # a node's load report reaches the coordinator within 1.8 s
_ENGINE_START_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.5
_MAX_ATTEMPTS = 3
_MAX_OVERRUN_FACTOR = 6


class _DeploymentChangedError(ClusterError):
    """The model was reloaded or unloaded, so earlier measurements are of another plan."""


@dataclass(frozen=True)
class RequestSizer:
    """Chooses token counts for which a measurement takes about `seconds`, and all its requests fit in the KV cache."""

    context_size: int
    slot_count: int
    seconds: float

    def _get_token_limit(self, concurrency: int) -> int:
        return int(_CONTEXT_FRACTION * self.context_size * min(1, self.slot_count / concurrency))

    def get_prompt_tokens(self, concurrency: int, tokens_per_second: float) -> int:
        """`tokens_per_second` is the total rate of the previous prefill."""
        token_count = max(_MIN_PROMPT_TOKENS, int(tokens_per_second * self.seconds / concurrency))
        return min(token_count, _MAX_PROMPT_TOKENS, self._get_token_limit(concurrency))

    def get_output_tokens(
        self, concurrency: int, previous_concurrency: int, tokens_per_second: float, min_tokens: int
    ) -> int:
        """`tokens_per_second` is the total rate at `previous_concurrency`, and is assumed to grow with the root."""
        request_rate = tokens_per_second / math.sqrt(concurrency * previous_concurrency)
        token_count = min(max(min_tokens, int(request_rate * self.seconds)), _MAX_OUTPUT_TOKENS)
        return max(_MIN_OUTPUT_TOKENS, min(token_count, self._get_token_limit(concurrency)))

    def is_too_slow(self, concurrency: int, prefill_rate: float, decode_rate: float) -> bool:
        """Return whether even the smallest requests would take far longer than `seconds`, at these total rates."""
        request_seconds = max(_MIN_PROMPT_TOKENS / prefill_rate, _MIN_OUTPUT_TOKENS / decode_rate)
        return concurrency * request_seconds > _MAX_OVERRUN_FACTOR * self.seconds


def find_prefill_bottleneck(busy_fractions: Mapping[str, float], split_mode: str) -> str:
    """Return the busiest node, or `network` if for longer than that node's busy time no node can have computed."""
    busiest = max(busy_fractions, key=busy_fractions.__getitem__)
    compute_fraction = (max if split_mode == "tensor" else sum)(busy_fractions.values())
    return "network" if len(busy_fractions) > 1 and 1 - compute_fraction > busy_fractions[busiest] else busiest


def _round_rate(rate: float) -> float:
    return round(rate, 1 if rate >= 1 else 3)


def _sum_busy_seconds(deployments: Sequence[DeploymentSummary]) -> dict[str, float]:
    totals = Counter[str]()
    for deployment in deployments:
        totals.update({part.node: part.busy_seconds for part in deployment.parts})
    return dict(totals)


class _Benchmark:
    """One run on the deployments that a model has at its start. Any API key may use the routes that it calls."""

    def __init__(self, client: CoordinatorClient, model: str, seconds: float) -> None:
        """Load the model with a request, and wait for all of its engines."""
        self._client, self._model, self._seconds = client, model, seconds
        self._notes: dict[str, None] = {}
        with show_load_progress(client, model):
            warmup = bench_requests.send_request(client, model, generate_prompt(_WARMUP_WORD_COUNT), 1, [])
        self._tokens_per_word = warmup.prompt_tokens / _WARMUP_WORD_COUNT  # too high, until a longer prompt corrects it
        self._deployments = self._fetch_deployments()
        deadline = time.monotonic() + _ENGINE_START_TIMEOUT_SECONDS
        while any(deployment.ready_engines < deployment.engines for deployment in self._deployments):
            if time.monotonic() > deadline:
                self._notes["Some of the model's engines had not started."] = None
                break
            time.sleep(_POLL_SECONDS)
            self._deployments = self._fetch_deployments()

    def _fetch_deployments(self) -> list[DeploymentSummary]:
        entries = RemoteModelAccess(self._client).list_models(self._model).models
        if not entries:
            raise ClusterError(f"No model is listed as {self._model}. Give its name as `list` shows it.")
        if not (deployments := [deployment for deployment in entries[0].deployments if deployment.state == "ready"]):
            raise _DeploymentChangedError(f"{self._model} was unloaded during the benchmark.")
        return sorted(deployments, key=lambda deployment: deployment.id)

    def _refresh_deployments(self) -> None:
        """Wait until the nodes have reported the requests that have ended, and fetch their figures."""
        time.sleep(_REPORT_DELAY_SECONDS)
        previous_ids, self._deployments = [deployment.id for deployment in self._deployments], self._fetch_deployments()
        if [deployment.id for deployment in self._deployments] != previous_ids:
            raise _DeploymentChangedError(f"{self._model} was loaded with another plan during the benchmark.")
        if any(deployment.active_requests for deployment in self._deployments):
            self._notes["Other requests were running, which lowers the rates and raises the busy fractions."] = None

    def _generate_prompts(self, concurrency: int, token_count: int) -> tuple[list[str], int]:
        """Return prompts of about `token_count` tokens, and the number of words in each."""
        word_count = max(1, int(token_count / self._tokens_per_word))
        return [generate_prompt(word_count) for _ in range(concurrency)], word_count

    def _send_prefills(
        self, concurrency: int, token_count: int, report_progress: Callable[[float], None]
    ) -> list[RequestTiming]:
        prompts, word_count = self._generate_prompts(concurrency, token_count)
        timings = bench_requests.send_concurrently(self._client, self._model, prompts, 1, report_progress)
        self._tokens_per_word = min(self._tokens_per_word, timings[0].prompt_tokens / word_count)
        return timings

    def _send_decodes(
        self, concurrency: int, token_count: int, report_progress: Callable[[float], None]
    ) -> list[RequestTiming]:
        prompts = [generate_prompt() for _ in range(concurrency)]
        timings = bench_requests.send_concurrently(self._client, self._model, prompts, token_count, report_progress)
        if any(timing.accepted_draft_tokens for timing in timings):
            self._notes["The decode rates include speculative decoding, whose gain depends on the text."] = None
        return timings

    def _build_measurement(self, timings: Sequence[RequestTiming], *, is_prefill: bool) -> Measurement:
        previous_seconds = _sum_busy_seconds(self._deployments)
        self._refresh_deployments()
        elapsed_seconds = bench_requests.compute_elapsed_seconds(timings)
        if is_prefill:
            token_counts = [timing.prompt_tokens for timing in timings]
            request_rates = [timing.prompt_tokens / timing.first_token_seconds for timing in timings]
            total_rate = bench_requests.compute_prefill_throughput(timings)
        else:
            token_counts = [timing.output_tokens for timing in timings]
            request_rates = [timing.decode_rate for timing in timings]
            total_rate = bench_requests.compute_decode_throughput(timings)
        return Measurement(
            concurrency=len(timings),
            tokens_per_request=round(statistics.fmean(token_counts)),
            tokens_per_second=_round_rate(total_rate),
            tokens_per_second_per_request=_round_rate(statistics.median(request_rates) if timings[1:] else total_rate),
            first_token_seconds=round(statistics.median(timing.first_token_seconds for timing in timings), 3),
            busy_fractions={
                node: round(min(1, (seconds - previous_seconds.get(node, 0)) / elapsed_seconds), 3)
                for node, seconds in _sum_busy_seconds(self._deployments).items()
            },
        )

    def _select_levels(self, requested_levels: Sequence[int] | None) -> list[int]:
        max_requests = sum(deployment.max_requests for deployment in self._deployments)
        levels = sorted(requested_levels or {min(level, max_requests) for level in _DEFAULT_LEVELS})
        if levels[-1] > max_requests:
            self._notes[f"Requests beyond {max_requests} at once were queued."] = None
        if len(self._deployments) > 1:
            self._notes[f"The model has {len(self._deployments)} replicas, which shared the requests."] = None
        return levels

    def run(self, requested_levels: Sequence[int] | None) -> BenchReport:
        levels, first = self._select_levels(requested_levels), self._deployments[0]
        sizer = RequestSizer(first.context_size, first.slots, self._seconds)
        with show_progress(f"Benchmarking {self._model}") as report_progress:

            def create_reporter(phase_index: int) -> Callable[[float], None]:
                return lambda fraction: report_progress((phase_index + fraction) / (2 * len(levels)))

            report_progress(0)
            probe_tokens = min(_PROBE_PROMPT_TOKENS, sizer.get_prompt_tokens(1, _PROBE_PROMPT_TOKENS))
            prefill_rate = bench_requests.compute_prefill_throughput(
                self._send_prefills(1, probe_tokens, lambda _: None)
            )
            decode_rate = self._send_decodes(1, _MIN_OUTPUT_TOKENS, lambda _: None)[0].decode_rate
            self._refresh_deployments()
            prefills, decodes, token_times, previous_level = [], [], [], 1
            for index, level in enumerate(levels):
                if index and not requested_levels and sizer.is_too_slow(level, prefill_rate, decode_rate):
                    note = f"{level} requests at once would take too long. `--concurrency {level}` measures them."
                    self._notes[note] = None
                    break
                token_count = sizer.get_prompt_tokens(level, prefill_rate)
                timings = self._send_prefills(level, token_count, create_reporter(2 * index))
                prefills.append(self._build_measurement(timings, is_prefill=True))
                # The first decode must fill the nodes' step windows, so that the bottleneck is that of this run.
                min_tokens = _MIN_OUTPUT_TOKENS if index else STEP_WINDOW_COUNT
                token_count = sizer.get_output_tokens(level, previous_level, decode_rate, min_tokens)
                previous_deployments = self._deployments
                timings = self._send_decodes(level, token_count, create_reporter(2 * index + 1))
                decodes.append(self._build_measurement(timings, is_prefill=False))
                token_times.append(_find_busiest_deployment(previous_deployments, self._deployments).token_time)
                prefill_rate, decode_rate = prefills[-1].tokens_per_second, decodes[-1].tokens_per_second
                previous_level = level
        return BenchReport(
            model=self._model,
            split_mode=first.split_mode,
            engines=first.engines,
            context_size=first.context_size,
            prefill=prefills,
            decode=decodes,
            prefill_bottleneck=find_prefill_bottleneck(prefills[0].busy_fractions, first.split_mode),
            token_time=token_times[0],
            notes=list(self._notes),
        )


def _find_busiest_deployment(
    before: Sequence[DeploymentSummary], after: Sequence[DeploymentSummary]
) -> DeploymentSummary:
    """Return the replica in `after` whose head has computed longest since `before`."""
    pairs = zip(before, after, strict=True)
    return max(pairs, key=lambda pair: pair[1].parts[0].busy_seconds - pair[0].parts[0].busy_seconds)[1]


def run_benchmark(client: CoordinatorClient, model: str, levels: Sequence[int] | None, seconds: float) -> BenchReport:
    """Start again if the plan changes. The benchmark's own requests calibrate the planner, which may move the model."""
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return _Benchmark(client, model, seconds).run(levels)
        except _DeploymentChangedError as error:
            print(f"{error} Starting again.", file=sys.stderr)
    return _Benchmark(client, model, seconds).run(levels)
