"""Client-side timing of streamed chat completions."""

import itertools
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from coordinator.serving import sse
from tests.support.harness import ServerProcess

Message = dict[str, str]

OUTPUT_SEPARATOR = "\0"


@dataclass(frozen=True)
class TimedCompletion:
    text: str
    prompt_token_count: int
    cached_token_count: int
    token_count: int
    first_token_seconds: float
    last_token_seconds: float

    @property
    def tokens_per_second(self) -> float:
        return (self.token_count - 1) / (self.last_token_seconds - self.first_token_seconds)


def stream_messages(
    server: ServerProcess, messages: Sequence[Message], max_tokens: int, temperature: float
) -> Generator[dict[str, Any]]:
    """Yield the chunks of one completion. Closing the generator cancels the request."""
    body = {"model": "m", "messages": messages, "max_tokens": max_tokens, "temperature": temperature}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        if response.is_error:
            raise RuntimeError(f"the request failed with status {response.status_code}: {response.read()!r}")
        for chunk in sse.iter_payloads(response.iter_bytes()):
            if "error" in chunk:
                raise RuntimeError(f"the stream failed: {chunk['error']}")
            yield chunk


def get_content(chunk: dict[str, Any]) -> str:
    return (chunk["choices"][0]["delta"].get("content") or "") if chunk["choices"] else ""


def time_messages(
    server: ServerProcess, messages: Sequence[Message], max_tokens: int, temperature: float = 0
) -> TimedCompletion:
    usage: dict[str, Any] = {}
    start_time, times, text = time.perf_counter(), [], ""
    for chunk in stream_messages(server, messages, max_tokens, temperature):
        usage = chunk.get("usage") or usage
        if content := get_content(chunk):
            times.append(time.perf_counter() - start_time)
            text += content
    times = times or [time.perf_counter() - start_time]
    cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return TimedCompletion(text, usage["prompt_tokens"], cached_tokens, usage["completion_tokens"], times[0], times[-1])


def time_chat(server: ServerProcess, prompt: str | list[str], max_tokens: int) -> TimedCompletion:
    """Stream and time one greedy completion. A list `prompt` holds alternating turns, starting with the user's."""
    turns = zip(itertools.cycle(("user", "assistant")), [prompt] if isinstance(prompt, str) else prompt)
    return time_messages(server, [{"role": role, "content": text} for role, text in turns], max_tokens)


def time_concurrently[T](run_job: Callable[[T], TimedCompletion], jobs: Sequence[T]) -> tuple[float, str]:
    """Return the total tokens per second, from the first request to the last token, and the joined outputs."""
    start_time = time.perf_counter()
    with ThreadPoolExecutor(len(jobs)) as pool:
        completions = list(pool.map(run_job, jobs))
    rate = sum(completion.token_count for completion in completions) / (time.perf_counter() - start_time)
    return rate, OUTPUT_SEPARATOR.join(completion.text for completion in completions)


def time_concurrent_chats(server: ServerProcess, prompts: list[str], max_tokens: int) -> tuple[float, str]:
    return time_concurrently(lambda prompt: time_chat(server, prompt, max_tokens), prompts)
