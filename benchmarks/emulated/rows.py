"""The workloads that every side runs."""

import itertools
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from benchmarks import client
from benchmarks.client import TimedCompletion
from benchmarks.emulated.conversation import TEMPERATURE, Conversation, build_system_message, require_cache_miss
from benchmarks.emulated.hardware import EmulationConfig
from tests.support import random_model
from tests.support.harness import ServerProcess

SHORT_PROMPT_TOKENS = 32
_SUB_AGENT_COUNT, _SUB_AGENT_TURN_COUNT = 4, 3
_PREDICTED_PROMPT_TOKENS = 2048  # the length for which the cost model gives its rate
_MAX_STREAM_TOKENS = 8000  # more than a stream can generate during the prefill


class Figure(NamedTuple):
    """One line of the table, for one side."""

    work: str
    unit: str
    values: list[float]


def scale_tokens(config: EmulationConfig, token_count: int) -> int:
    return round(token_count * config.token_scale)


def warm_up(server: ServerProcess, seed: str) -> None:
    Conversation(f"warm-up/{seed}", []).run_turn(server, SHORT_PROMPT_TOKENS, 4)


def measure_clients(client_count: int, server: ServerProcess, config: EmulationConfig) -> Iterator[Figure]:
    """Yield the total output rate, from the first request to the last token."""
    max_tokens = scale_tokens(config, 128)
    conversations = [Conversation(f"clients/{client_count}/{index}", []) for index in range(client_count)]
    rate, _ = client.time_concurrently(lambda c: c.run_turn(server, SHORT_PROMPT_TOKENS, max_tokens), conversations)
    yield Figure(f"{client_count} client{'s' * (client_count > 1)}", "tokens/s", [rate])


def _time_prefill(server: ServerProcess, seed: str, token_count: int) -> float:
    completion = Conversation(seed, []).run_turn(server, token_count, 1)
    require_cache_miss(completion)
    return completion.first_token_seconds


def measure_prefill(server: ServerProcess, config: EmulationConfig) -> Iterator[Figure]:
    token_count = scale_tokens(config, 6000)
    seconds = _time_prefill(server, "prefill", token_count)
    yield Figure(f"prefill of {token_count:,} tokens", "tokens/s", [token_count / seconds])
    yield Figure(f"prefill of {token_count:,} tokens: first token", "s", [seconds])


def measure_agent_session(server: ServerProcess, config: EmulationConfig) -> Iterator[Figure]:
    """Time a turn of the main agent, three turns of each of four concurrent sub-agents, and another main turn."""
    system_tokens, input_tokens, output_tokens = (scale_tokens(config, count) for count in (8000, 400, 100))
    system_message = build_system_message("agent", system_tokens)

    def run_turn(conversation: Conversation, turn_index: int) -> TimedCompletion:
        prompt_tokens = system_tokens + turn_index * (input_tokens + output_tokens) + input_tokens
        return conversation.run_turn(server, prompt_tokens, output_tokens)

    def run_sub_agent(index: int) -> list[TimedCompletion]:
        conversation = Conversation(f"agent/sub/{index}", [system_message])
        return [run_turn(conversation, turn_index) for turn_index in range(_SUB_AGENT_TURN_COUNT)]

    main_agent, start_time = Conversation("agent/main", [system_message]), time.perf_counter()
    require_cache_miss(run_turn(main_agent, 0))
    with ThreadPoolExecutor(_SUB_AGENT_COUNT) as pool:
        sub_agent_turns = list(zip(*pool.map(run_sub_agent, range(_SUB_AGENT_COUNT)), strict=True))
    last_turn = run_turn(main_agent, 1)
    yield Figure("agent session", "s", [time.perf_counter() - start_time])
    turns = {f"sub-agents' turn {index + 1}": turn for index, turn in enumerate(sub_agent_turns)}
    for name, completions in (turns | {"main agent's last turn": (last_turn,)}).items():
        work = f"agent session: {name}, cached of {completions[0].prompt_token_count:,}"
        yield Figure(work, "tokens", [completion.cached_token_count for completion in completions])


def _iter_token_times(server: ServerProcess, conversation: Conversation) -> Generator[float]:
    """Yield the arrival time of each token of a long response."""
    with closing(client.stream_messages(server, conversation.messages, _MAX_STREAM_TOKENS, TEMPERATURE)) as chunks:
        for chunk in chunks:
            yield from [time.perf_counter()] * random_model.count_words(client.get_content(chunk))
    raise RuntimeError(f"the stream ended before the prefill, with max_tokens={_MAX_STREAM_TOKENS}")


def measure_decode_beside_prefill(server: ServerProcess, config: EmulationConfig) -> Iterator[Figure]:
    """Yield one stream's rate during another request's prefill, as a fraction of its rate before that request."""
    prefill_tokens, conversation = scale_tokens(config, 20_000), Conversation("beside/decode", [])
    conversation.add_user_message(SHORT_PROMPT_TOKENS)
    with ThreadPoolExecutor(1) as pool, closing(_iter_token_times(server, conversation)) as token_times:
        times_alone = list(itertools.islice(token_times, scale_tokens(config, 100)))
        start_time, prefill = time.perf_counter(), pool.submit(_time_prefill, server, "beside/prefill", prefill_tokens)
        times_beside = list(itertools.takewhile(lambda _: not prefill.done(), token_times))
    seconds = prefill.result()
    rate_alone = (len(times_alone) - 1) / (times_alone[-1] - times_alone[0])
    rate_beside = sum(arrival_time <= start_time + seconds for arrival_time in times_beside) / seconds
    work = f"decode beside a prefill of {prefill_tokens:,} tokens"
    yield Figure(work, "fraction of its rate alone", [rate_beside / rate_alone])
    yield Figure(f"{work}: the prefill's first token", "s", [seconds])


def measure_predictions(server: ServerProcess, config: EmulationConfig) -> Iterator[Figure]:
    """Yield the rates that the cluster predicts after the earlier rows, relative to those of two new requests."""
    (deployment,) = server.get_cluster_status()["deployments"]
    completion = Conversation("predictions/decode", []).run_turn(server, SHORT_PROMPT_TOKENS, scale_tokens(config, 128))
    unit = "times the measured rate"
    yield Figure("predicted decode", unit, [deployment["predicted_tokens_per_second"] / completion.tokens_per_second])
    prefill_rate = _PREDICTED_PROMPT_TOKENS / _time_prefill(server, "predictions/prefill", _PREDICTED_PROMPT_TOKENS)
    yield Figure("predicted prefill", unit, [deployment["predicted_prompt_tokens_per_second"] / prefill_rate])
