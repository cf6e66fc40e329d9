"""A sliding-window model's KV cache reuses the cells behind each window, also those of idle conversations."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import prompts, tiny_models
from tests.support.client_helpers import start_split_cluster
from tests.support.oracle import REFERENCE_FLAGS, compute_max_error, fetch_logprobs

FORCED_TOKEN = 270
TOLERANCE = 0.02
WINDOW_SIZE = 16  # small, so that one missing token changes the logprobs clearly
document_indexes = itertools.count(100)


@pytest.fixture(scope="module")
def servers(shared_harness):
    """Return a two-node cluster, and a plain llama-server with no prefix cache."""
    numbers = {"attention.sliding_window": WINDOW_SIZE}
    model_path = tiny_models.write_model(shared_harness.directory / "sliding.gguf", "sliding", extra_keys=numbers)
    reference = shared_harness.start_llama_server(
        model_path, "-c", 8192, "-t", 1, "--no-cache-prompt", *REFERENCE_FLAGS
    )
    return start_split_cluster(shared_harness, model_path, "1,1", workers="a"), reference


def measure_error(servers, prompt):
    return compute_max_error(*(fetch_logprobs(server, prompt, forced_token=FORCED_TOKEN) for server in servers))


def measure_error_after_eviction(servers, prompt):
    """First send another prompt, which overwrites the cells behind every window."""
    fetch_logprobs(servers[0], prompts.build_document(next(document_indexes), 900), token_count=1)
    return measure_error(servers, prompt)


def test_retry_after_another_conversation(servers):
    first, second = prompts.build_document(1, 150), prompts.build_document(2, 150)
    next_turn = first + prompts.build_document(3, 150)
    assert max(measure_error(servers, prompt) for prompt in (first, second, next_turn, second)) < TOLERANCE


def test_repeated_retries(servers):
    prompt = prompts.build_document(4, 200)
    errors = [measure_error(servers, prompt) for _ in range(2)]
    errors += [measure_error_after_eviction(servers, prompt) for _ in range(4)]
    assert max(errors) < TOLERANCE, errors


def test_repeated_edits(servers):
    """Each edit restores the checkpoint that the previous edit saved."""
    prefix = prompts.build_document(5, 1200)
    errors = [measure_error(servers, prefix)]
    errors += [measure_error_after_eviction(servers, prefix + letter * 12) for letter in "abcdefgh"]
    assert max(errors) < TOLERANCE, errors


@pytest.mark.parametrize("prompt_length", [700, 740, 1200])
def test_several_choices_beside_prefills(servers, prompt_length):
    """Choices that share the cells of one prompt would keep the engine from reusing them for other prompts."""
    prompt = prompts.build_document(prompt_length, prompt_length)
    body = {"prompt": prompt, "n": 2, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with servers[0].http.stream("POST", "/v1/completions", json=body) as response, ThreadPoolExecutor() as pool:
        lines = filter(None, response.iter_lines())
        next(lines)
        other_prompts = [prompts.build_document(next(document_indexes), 450) for _ in range(2)]
        errors = list(pool.map(measure_error, [servers] * 2, other_prompts))
        assert list(lines)[-1] == "data: [DONE]"
    assert max(errors) < TOLERANCE, errors


@pytest.mark.parametrize("seed", range(2))
def test_random_edits(servers, seed):
    generator = random.Random(seed)
    prompt, errors = prompts.build_document(20 + seed, 1200), []
    for _ in range(16):
        suffix = "".join(generator.choices("abcdef", k=generator.choice([0, 1, 3, 12])))
        prompt = prompt[: len(prompt) - generator.choice([0, 0, 1, 2, 5, 9])] + suffix
        errors.append(generator.choice([measure_error, measure_error_after_eviction])(servers, prompt))
    assert max(errors) < TOLERANCE, errors
