"""Conversations share prefixes through snapshots, survive evictions and unloads, and stay private."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator.serving import sse
from tests.differential.checked_chats import CheckedChats, list_snapshot_files
from tests.differential.comparison import build_body
from tests.support import tiny_models
from tests.support.client_helpers import count_snapshots, read_metric, run_cli
from tests.support.harness import wait_until
from tests.support.oracle import register_model, unload_model
from tests.support.prompts import make_text

KEYS = ("first key", "second key")
NODES = ("main", "a", "b")
MODELS = {
    "dense": {"layers": 3},
    "hybrid": {"shape": "delta", "state": 4, "layers": 4},
    "sliding": {"shape": "sliding"},
    "removed": {"layers": 3, "seed": 1},
}


@pytest.fixture(scope="module")
def model_paths(shared_harness):
    directory = shared_harness.directory
    return {
        name: tiny_models.write_model(directory / f"{name}.gguf", context=16384, **options)
        for name, options in MODELS.items()
    }


@pytest.fixture(scope="module")
def server(shared_harness, model_paths):
    for name, path in model_paths.items():
        register_model(shared_harness, name, path, context_size=12288, parallel=5)
    register_model(shared_harness, "one-slot", model_paths["dense"], context_size=1024, parallel=1)
    server = shared_harness.start_coordinator("--tensor-split", "1,1,1", *(f"--api-key={key}" for key in KEYS))
    server.http.headers["x-api-key"] = KEYS[0]
    for name in "ab":
        shared_harness.start_worker(name)
    server.wait_live(*NODES)
    return server


@pytest.fixture(scope="module")
def chats(shared_harness, server, model_paths):
    return CheckedChats(shared_harness, server, model_paths | {"one-slot": model_paths["dense"]})


@pytest.mark.parametrize("starts_with_main", [False, True], ids=["after-main", "with-main"])
@pytest.mark.parametrize(
    ("model", "length"),
    [("dense", 2000), *(pytest.param(model, 8000, marks=pytest.mark.full) for model in ("dense", "hybrid", "sliding"))],
)
def test_sub_agents_compute_shared_prompt_once(chats, model, length, starts_with_main):
    system = ("system", make_text(f"{length} {starts_with_main}", length))
    main, *agents = ((system, ("user", make_text(index, 40))) for index in range(5))
    responses = [] if starts_with_main else [chats.send_unchecked(model, main)]
    with ThreadPoolExecutor(5) as pool:
        responses += pool.map(lambda messages: chats.send_unchecked(model, messages), [main, *agents][len(responses) :])
    cached_counts = [response["timings"]["cache_n"] for response in responses]
    assert sorted(cached_counts)[1] > 0.95 * length > sorted(cached_counts)[0], cached_counts
    next_turn = (*main, ("assistant", responses[0]["choices"][0]["message"]["content"]), ("user", "go on"))
    assert chats.send_unchecked(model, next_turn)["timings"]["cache_n"] >= responses[0]["usage"]["prompt_tokens"] - 4
    chats.check_response(model, agents[-1], responses[-1])


@pytest.mark.full
@pytest.mark.parametrize("model", ["hybrid", "sliding"])
def test_prompts_that_diverge_within_a_message_share_it(chats, model):
    """Claude Code's sub-agents also share the start of their first user message, where no checkpoint is."""
    system, reminder = ("system", make_text("tools", 1500)), make_text("reminder", 1500)
    agents = [(system, ("user", reminder + make_text(index, 700))) for index in range(4)]
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda messages: chats.send_unchecked(model, messages), agents))
    assert sorted(response["timings"]["cache_n"] for response in responses)[1] > 2950
    for messages, response in zip(agents, responses, strict=True):
        chats.check_response(model, messages, response)


def test_fork_does_not_wait_for_long_response(server, chats):
    system = ("system", make_text("busy", 3000))
    body = build_body(
        (system, ("user", "hi")),
        model="dense",
        stream=True,
        max_tokens=9000,
        ignore_eos=True,
        logprobs=False,
        top_logprobs=None,
    )
    with server.http.stream("POST", "/v1/chat/completions", json=body) as stream:
        next(events := sse.iter_payloads(stream.iter_bytes()))
        completed_count = read_metric(server, "localai_requests_total")
        response = chats.send_unchecked("dense", messages := (system, ("user", "other")))
        assert read_metric(server, "localai_requests_total") == completed_count + 1
        next(events)
    assert chats.check_response("dense", messages, response) > 0.95


def test_conversation_survives_eviction(server, chats):
    conversations = [(("user", make_text(f"evicted {index}", 700)),) for index in range(2)]
    assert [chats.send_chat("one-slot", messages) > 0.99 for messages in conversations * 2] == [
        False,
        False,
        True,
        True,
    ]
    assert count_snapshots(server, "one-slot", "restore") == 2
    hits, queries = (
        read_metric(server, f"localai_prefix_cache_{name}_total", model="one-slot") for name in ("hits", "queries")
    )
    assert hits / queries == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("model", ["dense", "one-slot"])
def test_api_keys_share_nothing(server, chats, model):
    messages = (("system", make_text(f"secret {model}", 600)), ("user", "hi"))
    chats.send_chat(model, messages, KEYS[0])
    assert chats.send_chat(model, messages, KEYS[1]) < 0.02, "a live slot was shared"
    chats.send_chat(model, other := (("system", make_text(f"stored {model}", 600)), ("user", "hi")), KEYS[0])
    unload_model(server, model)
    assert chats.send_chat(model, other, KEYS[1]) < 0.02, "a snapshot was shared"
    assert chats.send_chat(model, other, KEYS[0]) > 0.99


def test_idle_conversation_is_saved_once_and_encrypted(shared_harness, server, chats):
    unload_model(server, "dense")
    before = {node: set(list_snapshot_files(shared_harness, node)) for node in NODES}
    system, saved_count = ("system", "a" * 1000), count_snapshots(server, "dense", "save")
    chats.send_chat("dense", (system, ("user", "one")))
    wait_until(lambda: count_snapshots(server, "dense", "save") > saved_count)
    chats.send_chat("dense", (system, ("user", "two")))
    unload_model(server, "dense")
    for node in NODES:
        new_files = set(list_snapshot_files(shared_harness, node)) - before[node]
        assert len(new_files) == 4 + 2, "expected four shared blocks, and an end for each conversation"
        assert all(
            len(set(zip(data := path.read_bytes()[:4000], data[1:], strict=False))) > len(data) * 0.9
            for path in new_files
        )


@pytest.mark.parametrize("command", ["rm", "cache"])
def test_commands_delete_conversations_on_every_node(shared_harness, server, chats, model_paths, command):
    data_dir, messages = shared_harness.directory / "main", (("user", make_text(command, 600)),)
    register_model(shared_harness, "removed", model_paths["removed"])
    before = {path for node in NODES for path in list_snapshot_files(shared_harness, node)}
    chats.send_chat("removed", messages)
    unload_model(server, "removed")
    paths = {path for node in NODES for path in list_snapshot_files(shared_harness, node)} - before
    assert len(paths) == 3 * len(NODES)
    arguments = ("coordinator", "rm", "removed") if command == "rm" else ("worker", "cache", "--clear")
    result = run_cli(*arguments, "--data-dir", data_dir, env=shared_harness.env | {"LOCALAI_API_KEY": KEYS[0]})
    assert result.returncode == 0, result.stderr
    wait_until(lambda: not any(path.exists() for path in paths))
    assert all(path.exists() for path in before) == (command == "rm" or not before)
    register_model(shared_harness, "removed", model_paths["removed"])
    assert chats.send_chat("removed", messages) == 0
    unload_model(server, "removed")  # or the next case would save this conversation with its own
