"""Prefix caching across conversations, and chunked prefill of long prompts."""

import contextlib
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from coordinator.serving import sse
from tests.support import tiny_models
from tests.support.client_helpers import count_snapshots
from tests.support.harness import wait_until
from tests.support.oracle import REFERENCE_FLAGS, compute_max_error, register_model
from tests.support.prompts import make_text

CHAT, COMPLETION, RESPONSES, MESSAGES = ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
MODELS = {
    "dense": {},
    "hybrid": {"shape": "mamba"},
    "sliding": {"shape": "sliding"},
    "slow": {"width": 256, "hidden": 4096},
}


@pytest.fixture(scope="module")
def server(shared_harness):
    """Return a coordinator whose models are each split over three nodes, with two parallel slots."""
    for name, options in MODELS.items():
        path = tiny_models.write_model(shared_harness.directory / f"{name}.gguf", **options)
        register_model(shared_harness, name, path, context_size=4096, parallel=2)
    register_model(shared_harness, "long", shared_harness.directory / "slow.gguf", context_size=8192, parallel=2)
    register_model(
        shared_harness, "small-context", shared_harness.directory / "dense.gguf", context_size=1024, parallel=2
    )
    server = shared_harness.start_coordinator("--tensor-split", "1,1,1")
    for name in "ab":
        shared_harness.start_worker(name)
    server.wait_live("main", "a", "b")
    return server


@contextlib.contextmanager
def start_reference_server(harness, name):
    reference = harness.start_llama_server(
        harness.directory / f"{name}.gguf", "-c", 8192, *REFERENCE_FLAGS, name=f"plain-{name}"
    )
    yield reference
    reference.send_signal(signal.SIGTERM)


def build_body(route, model, system, turns, max_tokens=4):
    body = {"model": model, "temperature": 0, "max_output_tokens" if route == RESPONSES else "max_tokens": max_tokens}
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    return body | {
        CHAT: {"messages": [{"role": "system", "content": system}, *messages], "logprobs": True, "top_logprobs": 10},
        COMPLETION: {"prompt": system + "".join(turns)},
        RESPONSES: {"instructions": system, "input": [{"type": "message", **message} for message in messages]},
        MESSAGES: {"system": system, "messages": messages},
    }[route]  # fmt: skip


def post_json(server, route, body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def get_prompt_counts(response):
    """Return the prompt token count and the cached token count."""
    usage = response["usage"]
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if "input_tokens_details" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


def get_output_text(response):
    if "choices" in response:
        return response["choices"][0].get("text") or response["choices"][0]["message"]["content"]
    return (response["output"][0] if "output" in response else response)["content"][0]["text"]


def get_first_logprobs(response):
    return [{top["id"]: top["logprob"] for top in response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}]


@contextlib.contextmanager
def run_background_stream(server, model):
    """Keep another request streaming for the duration of the block. Yield the arrival times of its tokens."""
    times, body = [], {"model": model, "prompt": "a", "max_tokens": 4000, "stream": True, "ignore_eos": True}

    def read_stream():
        with server.http.stream("POST", COMPLETION, json=body) as response:
            for _ in sse.iter_payloads(response.iter_bytes()):
                times.append(time.monotonic())
                if times[-1] > end:
                    return
        raise AssertionError("the stream ended too soon")

    end = float("inf")
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_stream)
        try:
            wait_until(lambda: len(times) > 8, 60)
            yield times
        finally:
            end = time.monotonic()
        reader.result()


@pytest.mark.full
@pytest.mark.parametrize("model", ["dense", "hybrid", "sliding"])
def test_chats_keep_isolated_prefix_caches(shared_harness, server, model):
    system, chats = make_text(0, 400), [[] for _ in range(8)]
    previous_counts, total_count, recomputed, errors, distributions = [0] * 8, 0, 0, [], []
    with start_reference_server(shared_harness, model) as reference:
        for turn, (number, chat) in itertools.product(range(3), enumerate(chats)):
            chat.append(make_text(f"{number} {turn}", 40))
            body = build_body(CHAT, model, system, chat)
            response = post_json(server, CHAT, body)
            tokens, cached = get_prompt_counts(response)
            if turn:
                total_count, recomputed = total_count + tokens, recomputed + max(0, previous_counts[number] - cached)
            if turn == 2:
                distributions.append(get_first_logprobs(response))
                errors.append(
                    compute_max_error(distributions[-1], get_first_logprobs(post_json(reference, CHAT, body)))
                )
            previous_counts[number] = tokens
            chat.append(get_output_text(response))
    print(f"{recomputed} of {total_count} tokens were recomputed; the logprobs differ by at most {max(errors):.5f}")
    assert recomputed < 0.1 * total_count
    min_distance = min(compute_max_error(one, other) for one, other in itertools.combinations(distributions, 2))
    assert max(errors) < min(0.05, min_distance / 5), "a chat may have used another chat's cache"


@pytest.mark.parametrize("route", ROUTES)
def test_more_chats_cached_than_parallel_slots(server, route):
    system, chats = make_text(route, 100), [[make_text(f"{route} {number}", 100)] for number in range(3)]
    responses = [post_json(server, route, build_body(route, "dense", system, chat)) for chat in chats]
    for chat, first in zip(chats, responses, strict=True):
        second = post_json(server, route, build_body(route, "dense", system, [*chat, get_output_text(first), "more"]))
        assert get_prompt_counts(second)[1] >= get_prompt_counts(first)[0]


def test_prefix_reuse_for_new_chat_edit_retry(server):
    def send_prompt(*turns):
        return get_prompt_counts(post_json(server, CHAT, build_body(CHAT, "dense", make_text("opening", 2500), turns)))

    send_prompt("one")
    assert send_prompt("two")[1] > 2500
    history = "two", "yes", make_text(1, 300), "no"
    token_count, _ = send_prompt(*history, make_text(2, 200))
    assert send_prompt(*history, make_text(2, 200))[1] == token_count - 1
    assert send_prompt(*history, make_text(3, 200))[1] > token_count - 260


def test_prompt_batch_keeps_choice_order(server):
    prompts = [make_text(f"several {number}", 20) for number in range(5)]
    body = {"model": "dense", "prompt": prompts, "max_tokens": 3, "temperature": 0}
    singles = [post_json(server, COMPLETION, body | {"prompt": prompt}) for prompt in prompts]
    batch = post_json(server, COMPLETION, body)
    assert [(choice["index"], choice["text"]) for choice in batch["choices"]] == list(
        enumerate(map(get_output_text, singles))
    )
    assert batch["usage"]["prompt_tokens"] == sum(get_prompt_counts(response)[0] for response in singles)
    chunks = list(sse.iter_payloads([server.http.post(COMPLETION, json=body | {"stream": True, "n": 2}).content]))
    texts = [""] * 10
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert (
        texts == [get_output_text(response) for response in singles for _ in range(2)]
        and len({c["id"] for c in chunks}) == 1
    )


@pytest.mark.full
def test_full_kv_pool_evicts_lru_chat(server):
    def send_prompt(seed, tokens=4, length=600, **options):
        body = {"model": "small-context", "prompt": make_text(seed, length), "max_tokens": tokens, "ignore_eos": True}
        return post_json(server, COMPLETION, body | options)

    for seed in "a", "b", "c", "a", "d":  # the KV cache holds three prompts
        send_prompt(seed)
    restore_counts = [count_snapshots(server, "small-context", "restore")]
    for seed in "acdb":
        assert get_prompt_counts(send_prompt(seed))[1] > 590
        restore_counts.append(count_snapshots(server, "small-context", "restore"))
    assert restore_counts == [0, 0, 0, 0, 1], "only the evicted chat comes from a snapshot"
    with ThreadPoolExecutor(5) as pool:  # each request fills its context, and one takes two slots
        jobs = [pool.submit(send_prompt, seed, 500, 950, n=1 + (seed == 2)) for seed in range(5)]
    assert [len(job.result()["choices"]) for job in jobs] == [1, 1, 2, 1, 1]
    rejection = server.http.post(COMPLETION, json={"model": "small-context", "prompt": "a", "n": 3})
    assert (rejection.status_code, rejection.json()["error"]["param"]) == (400, "n")


@pytest.mark.full
def test_stream_decodes_between_prefill_chunks(shared_harness, server):
    """Without chunked prefill, the stream would get one token per 512 prompt tokens: at most 5."""
    body = build_body(CHAT, "slow", "be brief", [make_text("long", 2420)])
    with run_background_stream(server, "slow") as times:
        start_time = time.monotonic()
        response = post_json(server, CHAT, body)
        end_time = time.monotonic()
    quarter = (end_time - start_time) / 4
    token_count = sum(start_time + quarter < arrival < end_time - quarter for arrival in times)
    print(f"the stream got {token_count} tokens in the middle half of the prefill")
    assert token_count > 8
    assert get_prompt_counts(response)[0] >= 2500 and get_prompt_counts(response)[1] < 20, "chunks counted as cached"
    with start_reference_server(shared_harness, "slow") as reference:
        assert (
            compute_max_error(get_first_logprobs(response), get_first_logprobs(post_json(reference, CHAT, body))) < 0.05
        )


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
def test_short_request_preempts_long_prefill(shared_harness, server, stream):
    """The engine takes up to a second to detect a cancellation, so the prefill must last several seconds.

    Progress is measured in the shards' CPU time, which does not depend on the machine's other load.
    """

    def get_cpu_seconds():
        return sum(sum(shard.cpu_times()[:2]) for shard in shards)

    post_json(server, COMPLETION, {"model": "long", "prompt": "a", "max_tokens": 1})
    shards = [shard for name in "ab" for shard in shared_harness.processes[name].list_children("rpc")]
    body = {"model": "long", "prompt": make_text(f"alone {stream}", 8000), "max_tokens": 2, "stream": stream}
    with ThreadPoolExecutor(1) as pool:
        start = get_cpu_seconds()
        long_request = pool.submit(server.http.post, COMPLETION, json=body)
        wait_until(lambda: get_cpu_seconds() > start + 0.1)
        post_json(server, COMPLETION, {"model": "long", "prompt": f"{stream} hi", "max_tokens": 4})
        short_seconds = get_cpu_seconds() - start
        response = long_request.result()
    total_seconds = get_cpu_seconds() - start
    print(f"the short request ended after {short_seconds:.2f} s of the shards' {total_seconds:.2f} s")
    assert short_seconds < 0.6 * total_seconds
    payloads = list(sse.iter_payloads([response.content])) if stream else [response.json()]
    assert len("".join(choice["text"] for payload in payloads for choice in payload["choices"])) == 2
    assert payloads[-1]["timings"]["prompt_n"] > 7990


@pytest.mark.full
def test_prefill_batches_overlap_across_shards(shared_harness, server):
    post_json(server, COMPLETION, {"model": "slow", "prompt": "a", "max_tokens": 1})
    shards, busy = [shared_harness.processes[name].list_children("rpc") for name in "ab"], []
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            post_json, server, COMPLETION, {"model": "slow", "prompt": make_text("lone", 3000), "max_tokens": 1}
        )
        while not job.done():
            busy.append(sum(any(process.status() == psutil.STATUS_RUNNING for process in shard) for shard in shards))
            time.sleep(0.02)
    print(f"both shards were running in {busy.count(2)} of {len(busy)} samples")
    assert get_prompt_counts(job.result())[0] > 3000 and busy.count(2) > len(busy) / 6


@pytest.mark.parametrize(("route", "model"), [(RESPONSES, "dense"), (MESSAGES, "hybrid"), (COMPLETION, "sliding")])
def test_chunked_prefill_matches_reference(shared_harness, server, route, model):
    system, turns = make_text(f"pieces {route}", 300), [make_text(4, 700)]
    with run_background_stream(server, model):
        first = post_json(server, route, build_body(route, model, system, turns))
        body = build_body(route, model, system, [*turns, get_output_text(first), make_text(5, 700)])
        second = post_json(server, route, body)
    assert get_prompt_counts(first)[1] < 30 and 0 <= get_prompt_counts(second)[1] - get_prompt_counts(first)[0] < 10
    with start_reference_server(shared_harness, model) as reference:
        assert get_output_text(second) == get_output_text(post_json(reference, route, body))
