"""The `prefix-cache` row: the cost of reusing a long system prompt in a fork, and after a restart of every node."""

import contextlib
import signal
import time
from collections.abc import Iterator

import psutil

from benchmarks.client import TimedCompletion
from benchmarks.emulated.conversation import Conversation, build_system_message, require_cache_miss
from benchmarks.emulated.hardware import MODEL_SHAPES, EmulationConfig
from benchmarks.emulated.rows import Figure, scale_tokens
from benchmarks.emulated.sides import ClusterSide
from tests.support.harness import ManagedProcess, wait_until
from tests.support.memory import measure_memory_growth

_INPUT_TOKENS = 50  # few, because their activations count as traffic too
_EXIT_TIMEOUT_SECONDS = 120


class _RssTracker:
    """Records the largest growth of each node's own process above its RSS after a load."""

    def __init__(self, nodes: dict[str, ManagedProcess]) -> None:
        self._nodes = nodes
        self._initial_bytes: dict[str, int] = {}
        self.growth_bytes = dict.fromkeys(nodes, 0)

    @contextlib.contextmanager
    def track_peaks(self) -> Iterator[None]:
        self._initial_bytes = {name: node.process.memory_info().rss for name, node in self._nodes.items()}
        with contextlib.ExitStack() as stack:
            growths = {
                name: stack.enter_context(measure_memory_growth([node.process])) for name, node in self._nodes.items()
            }
            yield
        self.growth_bytes = {name: max(self.growth_bytes[name], growth.bytes) for name, growth in growths.items()}

    def record_sample(self) -> None:
        """Record the current growth. This is for a shutdown, after which the kernel no longer has the peak."""
        for name, node in self._nodes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                growth_bytes = node.process.memory_info().rss - self._initial_bytes[name]
                self.growth_bytes[name] = max(self.growth_bytes[name], growth_bytes)


def _stop_nodes(nodes: list[ManagedProcess], tracker: _RssTracker) -> None:
    """Send SIGTERM to `nodes`, and wait until they have exited with status 0."""

    def have_exited() -> bool:
        tracker.record_sample()
        return all(node.popen.poll() is not None for node in nodes)

    for node in nodes:
        node.send_signal(signal.SIGTERM)
    wait_until(have_exited, _EXIT_TIMEOUT_SECONDS)
    for node in nodes:
        node.popen.communicate()
        if node.popen.returncode:
            raise RuntimeError(f"a node exited with status {node.popen.returncode} on SIGTERM:\n{node.log[-2000:]}")


def _describe_request(name: str, completion: TimedCompletion) -> Iterator[Figure]:
    yield Figure(f"prefix cache, {name}: first token", "s", [completion.first_token_seconds])
    work = f"prefix cache, {name}: cached of {completion.prompt_token_count:,}"
    yield Figure(work, "tokens", [completion.cached_token_count])


def measure_prefix_cache(side: ClusterSide, config: EmulationConfig) -> Iterator[Figure]:
    system_tokens, output_tokens = scale_tokens(config, 20_000), scale_tokens(config, 100)
    state_bytes = system_tokens * MODEL_SHAPES[config.model].state_bytes_per_token
    system_message = build_system_message("prefix-cache", system_tokens)
    first, fork = (Conversation(f"prefix-cache/{name}", [system_message]) for name in ("first", "fork"))
    tracker, prompt_tokens = _RssTracker(side.nodes), system_tokens + _INPUT_TOKENS

    def describe_traffic(name: str, initial_bytes: int) -> Figure:
        percentage = 100 * (side.get_sent_bytes() - initial_bytes) / state_bytes
        return Figure(f"prefix cache, {name}: traffic", f"% of the state's {state_bytes / 1e6:,.0f} MB", [percentage])

    def measure_reuse(name: str, conversation: Conversation, prompt_token_count: int) -> Iterator[Figure]:
        initial_bytes = side.get_sent_bytes()
        completion = conversation.run_turn(side.server, prompt_token_count, 1)
        traffic = describe_traffic(name, initial_bytes)
        yield from _describe_request(name, completion)
        speedup = uncached.first_token_seconds / completion.first_token_seconds
        yield Figure(f"prefix cache, {name}: speedup over no cache", "times", [speedup])
        yield traffic

    with tracker.track_peaks():
        uncached = first.run_turn(side.server, prompt_tokens, output_tokens)
        require_cache_miss(uncached)
        yield from _describe_request("no cache", uncached)
        yield from measure_reuse("fork", fork, prompt_tokens)

    coordinator, *workers = side.nodes.values()
    initial_bytes, start_time = side.get_sent_bytes(), time.perf_counter()
    _stop_nodes([coordinator], tracker)
    _stop_nodes(workers, tracker)
    yield Figure("prefix cache, shutdown", "s", [time.perf_counter() - start_time])
    yield describe_traffic("shutdown", initial_bytes)

    side.start_stopped_nodes()
    with tracker.track_peaks():
        yield from measure_reuse("restore", first, prompt_tokens + output_tokens + _INPUT_TOKENS)
    growths = [growth_bytes / 2**20 for growth_bytes in tracker.growth_bytes.values()]
    yield Figure("prefix cache: peak RSS growth of each node, the coordinator first", "MiB", growths)
