"""The scenarios in which the cluster is compared with llama.cpp."""

import functools
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Final

from benchmarks import client
from benchmarks.contenders import BenchmarkConfig
from benchmarks.runner import BenchmarkResult, BenchmarkRunner, Sample, open_runner
from tests.support import prompts, random_model, tiny_models
from tests.support.harness import ServerProcess, fetch_smollm
from tests.support.network_lab import LINK_PROFILES

_SLOWDOWN = 4
_PROSE_BATCHES = [prompts.PROSE[start : start + 4] for start in (8, 4, 0)]
_SINGLE_MACHINE: Final = ("layer", range(1))


def _measure_prose(runner: BenchmarkRunner, count: int, max_tokens: int = 64) -> BenchmarkResult:
    result, plan = runner.measure_decode("prose", prompts.PROSE[:count], max_tokens), runner.cluster.get_deployment()
    result.note = (
        f"{plan['split_mode']} split on {len(plan['shards'])}; predicted {plan['predicted_tokens_per_second']}"
    )
    return result


def _measure_prefill(runner: BenchmarkRunner, work: str, count: int, character_count: int) -> BenchmarkResult:
    def time_prefill(server: ServerProcess, index: int) -> Sample:
        completion = client.time_chat(server, prompts.build_document(index, character_count), 1)
        return completion.prompt_token_count / completion.first_token_seconds, completion.text

    result = runner.compare_contenders(work, "tokens/s", range(count), time_prefill)
    result.note = f"predicted {runner.cluster.get_deployment()['predicted_prompt_tokens_per_second']}"
    return result


def _measure_four_clients(runner: BenchmarkRunner, batches: list[list[str]], max_tokens: int) -> BenchmarkResult:
    return runner.compare_contenders(
        "four clients at once", "tokens/s", batches, lambda s, job: client.time_concurrent_chats(s, job, max_tokens)
    )


def run_slow_machines() -> Iterator[BenchmarkResult]:
    """Compare on four slow machines. llama.cpp also runs on two, since with more ranks it reduces through its head."""
    config = BenchmarkConfig(fetch_smollm("1.7B"), thread_count=1)
    with open_runner("lan", config, "1.7B, 4 slow machines", _SLOWDOWN) as runner:
        runner.measure_first_load(_SINGLE_MACHINE, ("layer", range(4)), ("tensor", range(4)), ("tensor", range(2)))
        yield _measure_prose(runner, 2, 20)
        yield _measure_prefill(runner, "a prompt of 500 tokens", 1, 2100)
        yield _measure_four_clients(runner, _PROSE_BATCHES[:1], 20)


def run_slow_wifi() -> Iterator[BenchmarkResult]:
    """Compare the planner's layout, and then each split mode that a user could force.

    Each alternates with llama.cpp on one machine, so their ratios are comparable even if the machine's speed drifts.
    """
    config = BenchmarkConfig(fetch_smollm("1.7B"), thread_count=1)
    with open_runner("wifi", config, "1.7B, 4 slow machines", _SLOWDOWN) as runner:
        runner.measure_first_load(_SINGLE_MACHINE)
        yield _measure_prose(runner, 3, 16)
        for mode in ("tensor", "layer"):
            runner.cluster.unload_model()
            runner.cluster.configure_model(replace(config, tensor_split="1,1,1,1"), mode)
            runner.network_lab.set_link_profile(LINK_PROFILES["lan"])  # to fill the caches sooner
            runner.cluster.load_model()
            runner.cluster.wait_for_engines()
            runner.network_lab.set_link_profile(LINK_PROFILES["wifi"])
            yield replace(
                _measure_prose(runner, 3, 16), work=f"prose with a {mode} split forced, 1.7B, 4 slow machines"
            )


def run_slow_experts() -> Iterator[BenchmarkResult]:
    """Compare layer splits of eight layers like Qwen3-30B-A3B's, with half of its experts and random weights."""
    with tempfile.TemporaryDirectory() as directory:
        shape = random_model.ModelShape(expert_count=64, layer_count=8, vocab_size=20_000)
        config = BenchmarkConfig(random_model.write_model(Path(directory, "m.gguf"), shape), 4, 1, "1,1,1,1")
        with open_runner("lan", config, "a mixture of experts, 4 slow machines", _SLOWDOWN) as runner:
            runner.measure_first_load(("layer", range(4)))
            batch = [random_model.generate_words(random.Random(f"0 {index}"), 4) for index in range(4)]
            yield _measure_four_clients(runner, [batch], 32)


def run_small_model() -> Iterator[BenchmarkResult]:
    config = BenchmarkConfig(fetch_smollm("360M"), thread_count=1)
    with open_runner("lan", config, "360M, 4 slow machines", _SLOWDOWN) as runner:
        runner.measure_first_load(_SINGLE_MACHINE, ("tensor", range(2)))
        yield _measure_prose(runner, 3, 48)


def run_two_cores() -> Iterator[BenchmarkResult]:
    config = BenchmarkConfig(fetch_smollm("1.7B"), host_count=2, thread_count=1)
    with open_runner("lan", config, "1.7B, 2 nodes with a core each") as runner:
        runner.measure_first_load(_SINGLE_MACHINE, ("tensor", range(2)))
        yield _measure_prose(runner, 6, 48)


def _run_layer_split(link: str) -> Iterator[BenchmarkResult]:
    config = BenchmarkConfig(fetch_smollm("360M"), tensor_split="0,1,1,1")
    with open_runner(link, config, "360M, layer split") as runner:
        yield runner.measure_first_load(("layer", range(1, 4)))
        yield _measure_prose(runner, {"lan": 12, "wifi": 5, "wan": 3}[link])
        if link == "wifi":
            yield _measure_four_clients(runner, _PROSE_BATCHES, 48)
        if link == "wan":
            yield runner.measure_decode("rewriting a file", prompts.REWRITES, 160)
            runner.cluster.configure_model(replace(config, draft=fetch_smollm("135M")))
            runner.network_lab.set_link_profile(LINK_PROFILES["lan"])  # to load sooner
            for contender in runner.contenders:
                contender.unload_model()
                contender.load_model()
            runner.network_lab.set_link_profile(LINK_PROFILES[link])
            yield runner.measure_decode("prose with a draft model", prompts.PROSE[:3], 64)


def run_long_prompt() -> Iterator[BenchmarkResult]:
    config = BenchmarkConfig(
        fetch_smollm("360M"), host_count=3, thread_count=1, tensor_split="0,1,1", context_size=4096
    )
    with open_runner("wifi", config, "360M, layer split on two nodes with a core each") as runner:
        runner.measure_first_load(("layer", range(1, 3)))
        yield _measure_prefill(runner, "a prompt of 2,000 tokens", 3, 8200)


def run_large() -> Iterator[BenchmarkResult]:
    config = BenchmarkConfig(fetch_smollm("1.7B"), tensor_split="0,1,1,1")
    with open_runner("wifi", config, "1.7B, layer split") as runner:
        yield runner.measure_first_load(("layer", range(1, 4)))
        yield _measure_prose(runner, 3)
        yield runner.measure_reload()


def run_hybrid() -> Iterator[BenchmarkResult]:
    """Compare follow-up turns on Qwen3.5's architecture, with random weights and 24 recurrent states of 4 MiB."""

    def time_follow_up(server: ServerProcess, index: int) -> Sample:
        history = [prompts.PROSE[0], *(text for n in range(index) for text in ("yes", f"and {n}?"))]
        completion = client.time_chat(server, history, 2)
        return completion.first_token_seconds, completion.text

    with tempfile.TemporaryDirectory() as directory:
        model = tiny_models.write_model(Path(directory, "m.gguf"), "delta", layers=32, state=64)
        config = BenchmarkConfig(model, host_count=3, tensor_split="0,1,1")
        with open_runner("wifi", config, "a hybrid with 100 MB of state") as runner:
            runner.measure_first_load(("layer", range(1, 3)))
            for contender in runner.contenders:
                time_follow_up(contender.server, 0)
            yield runner.compare_contenders("first token of a follow-up turn", "s", range(1, 4), time_follow_up)


def run_alone() -> Iterator[BenchmarkResult]:
    """Compare on one machine, with a worker across a slow link that the planner must not use."""

    def time_first_token(server: ServerProcess, prompt: str) -> Sample:
        completion = client.time_chat(server, prompt, 4)
        return completion.first_token_seconds, completion.text

    config = BenchmarkConfig(fetch_smollm("360M"), host_count=2)
    with open_runner("wan", config, "360M, one machine and an unneeded worker") as runner:
        runner.measure_first_load(_SINGLE_MACHINE)
        yield _measure_prose(runner, 6)
        yield runner.compare_contenders("first token", "s", prompts.PROSE[6:], time_first_token)


SCENARIOS: dict[str, Callable[[], Iterator[BenchmarkResult]]] = {
    "slow_machines": run_slow_machines,
    "slow_wifi": run_slow_wifi,
    "slow_experts": run_slow_experts,
    "small_model": run_small_model,
    "two_cores": run_two_cores,
    "hybrid": run_hybrid,
    **{link: functools.partial(_run_layer_split, link) for link in LINK_PROFILES},
    "long_prompt": run_long_prompt,
    "large": run_large,
    "alone": run_alone,
}
