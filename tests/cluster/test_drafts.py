"""Each kind of speculative decoding is enabled by default, is lossless, and drafts only on the head."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import prompts, tiny_drafts
from tests.support.client_helpers import build_chat_request, get_client, get_shard_nodes
from tests.support.gpu import build_gpu_env, wait_for_gpu
from tests.support.harness import wait_until
from tests.support.oracle import REFERENCE_FLAGS, register_model, unload_model

MAX_TOKENS = 64
PROMPTS = ["a", prompts.build_document(1, 700)]
OWN_MTP = functools.partial(tiny_drafts.write_hybrid, mtp=True)
DRAFT_KINDS = {  # the model, its draft model, and the equivalent settings for the reference llama-server
    "own-mtp": (OWN_MTP, None, ("draft-mtp", 3, 0.4)),
    "mtp": (
        tiny_drafts.write_hybrid,
        functools.partial(tiny_drafts.write_hybrid, mtp=True, trunk=False),
        ("draft-mtp", 3, 0.4),
    ),
    "eagle3": (tiny_drafts.write_hybrid, tiny_drafts.write_eagle3, ("draft-eagle3", 3, 0.4)),
    "eagle3-dense": (tiny_drafts.write_dense, tiny_drafts.write_eagle3, ("ngram-simple,draft-eagle3", 3, 0.4)),
    "dflash": (tiny_drafts.write_hybrid, tiny_drafts.write_dflash, ("draft-dflash", 4, 0.4)),
    "dspark": (
        tiny_drafts.write_hybrid,
        functools.partial(tiny_drafts.write_dflash, dspark=True),
        ("draft-dspark", 4, 0),
    ),
}


def complete_chat(server, prompt, model=""):
    """Return the generated text, the number of draft tokens and the number of accepted draft tokens."""
    response = get_client(server).chat.completions.create(
        **build_chat_request(prompt, MAX_TOKENS, model, extra_body={"cache_prompt": False})
    )
    return (
        response.choices[0].message.content,
        response.timings.get("draft_n", 0),
        response.timings.get("draft_n_accepted", 0),
    )


def get_reference_outputs(harness, path, *options):
    reference = harness.start_llama_server(path, "-c", 8192, "-b", 512, *REFERENCE_FLAGS, *options)
    try:
        return [complete_chat(reference, prompt) for prompt in PROMPTS]
    finally:
        reference.kill()


def get_texts(outputs):
    return [text for text, _, _ in outputs]


def get_deployment(server, name):
    (match,) = (deployment for deployment in server.get_cluster_status()["deployments"] if deployment["model"] == name)
    return match


def start_cluster(harness, *options, **env):
    server = harness.start_coordinator("--context-size", 2048, *options, **env)
    for name in "ab":
        harness.start_worker(name)
    server.wait_live("a", "b")
    return server


def add_model_with_draft(harness, name, write_model, write_draft, **settings):
    """Add a model with a draft model that is associated only by its file name and directory."""
    directory = harness.directory / name
    directory.mkdir()
    path = write_model(directory / "Owl-7B-Q8_0.gguf")
    draft = write_draft(directory / f"{name.split('-')[0]}-Owl-7B-F32.gguf") if write_draft else None
    register_model(harness, name, path, **{"tensor_split": "0,1,1"} | settings)
    return path, draft


def assert_shards_only_verify(server, name):
    """Assert that each shard ran one step per verification pass. Drafting or rollback on a shard would add steps."""

    def get_step_counts():
        return [part["steps"] for part in get_deployment(server, name)["parts"][1:]]

    _, draft_count, accepted = complete_chat(server, "a", name)
    pass_count = MAX_TOKENS - accepted
    assert draft_count > pass_count
    wait_until(lambda: min(get_step_counts()) >= pass_count - 1)
    assert max(get_step_counts()) <= pass_count + 6, "the rest are the warm-up and the prompt"


@pytest.fixture(scope="module")
def three_nodes(shared_harness):
    return start_cluster(shared_harness)


@pytest.mark.parametrize(
    "name", ["own-mtp", *(pytest.param(name, marks=pytest.mark.full) for name in list(DRAFT_KINDS)[1:])]
)
def test_speculative_decoding_matches_reference(shared_harness, three_nodes, name):
    write_model, write_draft, (kind, tokens, min_probability) = DRAFT_KINDS[name]
    path, draft = add_model_with_draft(shared_harness, name, write_model, write_draft)
    expected = get_texts(get_reference_outputs(shared_harness, path))
    options = ["--spec-type", kind, "--spec-draft-n-max", tokens, "--spec-draft-p-min", min_probability]
    speculative_outputs = get_reference_outputs(shared_harness, path, *options, *(["-md", draft] if draft else []))
    assert len(set(expected)) == len(PROMPTS)
    if "mtp" in name:  # the other drafts are right only by chance
        assert all(accepted for _, _, accepted in speculative_outputs), "a partial rollback occurs"

    assert_shards_only_verify(three_nodes, name)
    assert get_shard_nodes(three_nodes) == [["a", "b"]] and get_deployment(three_nodes, name)["notes"] == []
    actual = [complete_chat(three_nodes, prompt, name) for prompt in PROMPTS]
    assert get_texts(actual) == expected
    assert actual == speculative_outputs, "the draft read the same hidden states"
    with ThreadPoolExecutor(4) as pool:
        assert get_texts(pool.map(lambda prompt: complete_chat(three_nodes, prompt, name), PROMPTS * 2)) == expected * 2
    unload_model(three_nodes, name)


@pytest.mark.full
def test_speculative_hybrid_limits_concurrency(shared_harness, three_nodes):
    path, _ = add_model_with_draft(shared_harness, "crowded", functools.partial(OWN_MTP, layers=4), None)
    register_model(shared_harness, "wide", path, tensor_split="0,1,1", parallel=4)
    test_prompts = [*PROMPTS, "bb c", "hello there", prompts.build_document(2, 60)]
    sequential = get_texts(complete_chat(three_nodes, prompt, "crowded") for prompt in test_prompts)
    with ThreadPoolExecutor(3) as pool:
        assert (
            get_texts(pool.map(lambda prompt: complete_chat(three_nodes, prompt, "crowded"), test_prompts * 4))
            == sequential * 4
        )
    assert (
        get_deployment(three_nodes, "crowded")["slots"] == 2 and get_deployment(three_nodes, "crowded")["notes"] == []
    )
    unload_model(three_nodes, "crowded")

    assert complete_chat(three_nodes, "a", "wide") == (sequential[0], 0, 0)
    wide = get_deployment(three_nodes, "wide")
    assert wide["slots"] == 4 and "only 2 requests at once, and `parallel` is 4" in wide["notes"][0]
    unload_model(three_nodes, "wide")


@pytest.mark.full
def test_shared_cache_draft_needs_single_node(shared_harness, three_nodes):
    path, _ = add_model_with_draft(
        shared_harness, "mtp-gemma", tiny_drafts.write_gemma, functools.partial(tiny_drafts.write_gemma, assistant=True)
    )
    register_model(shared_harness, "whole", path, tensor_split="1")
    expected = get_reference_outputs(shared_harness, path)[0][0]
    assert complete_chat(three_nodes, "a", "mtp-gemma")[0] == expected
    assert "last layers, which are not on the head" in get_deployment(three_nodes, "mtp-gemma")["notes"][0]
    text, draft_count, accepted = complete_chat(three_nodes, "a", "whole")
    assert text == expected and draft_count - accepted > 20 and get_deployment(three_nodes, "whole")["notes"] == []
    for name in ("mtp-gemma", "whole"):
        unload_model(three_nodes, name)


@pytest.mark.full
def test_crashing_draft_is_disabled(shared_harness, three_nodes):
    path, _ = add_model_with_draft(
        shared_harness,
        "eagle3-bad",
        tiny_drafts.write_hybrid,
        functools.partial(tiny_drafts.write_eagle3, damaged=True),
    )
    assert complete_chat(three_nodes, "a", "eagle3-bad") == get_reference_outputs(shared_harness, path)[0]
    (note,) = get_deployment(three_nodes, "eagle3-bad")["notes"]
    assert note.startswith("the draft eagle3-Owl-7B-F32.gguf is not used, because the model failed with it")
    unload_model(three_nodes, "eagle3-bad")


@pytest.mark.full
def test_remote_head_fetches_mtp_layer(harness):
    server = start_cluster(harness, "--no-worker")
    path, _ = add_model_with_draft(harness, "m", OWN_MTP, None, tensor_split="1,1")
    assert_shards_only_verify(server, "m")
    speculative_outputs = get_reference_outputs(harness, path, "--spec-type", "draft-mtp", "--spec-draft-p-min", 0.4)
    assert [complete_chat(server, prompt, "m") for prompt in PROMPTS] == speculative_outputs


@pytest.mark.full
@pytest.mark.parametrize("name", ["own-mtp", pytest.param("dflash", marks=pytest.mark.exhaustive)])
def test_draft_runs_on_head_gpu(harness, name):
    server = start_cluster(harness, **build_gpu_env(harness))
    wait_for_gpu(server)
    path, _ = add_model_with_draft(harness, name, *DRAFT_KINDS[name][:2], tensor_split="1,1,1")
    assert_shards_only_verify(server, name)
    assert get_deployment(server, name)["shards"][0]["device"] == "Vulkan0"
    assert [child.cmdline()[-1] for child in server.list_children("ggml-rpc-server")] == ["Vulkan0"] * (
        name == "own-mtp"
    )
    assert complete_chat(server, "a", name)[0] == get_reference_outputs(harness, path)[0][0]


@pytest.mark.full
def test_no_speculation_disables_all_drafts(harness):
    server = start_cluster(harness, "--no-speculation")
    add_model_with_draft(harness, "own", OWN_MTP, None)
    path, draft = add_model_with_draft(harness, "eagle3", tiny_drafts.write_dense, tiny_drafts.write_eagle3)
    register_model(harness, "named", path, draft_model=str(draft), tensor_split="1,1")
    assert [complete_chat(server, "a", name)[1] for name in ("own", "eagle3", "named")] == [0, 0, 0]


@pytest.mark.full
@pytest.mark.parametrize("name", ["own-mtp", pytest.param("mtp", marks=pytest.mark.exhaustive), "eagle3-dense"])
def test_speculative_decoding_in_tensor_split(shared_harness, three_nodes, name):
    write_model, write_draft, _ = DRAFT_KINDS[name]
    if "mtp" in name:
        write_model = functools.partial(write_model, state=64)
        write_draft = write_draft and functools.partial(write_draft, state=64)
    path, _ = add_model_with_draft(
        shared_harness, name := f"{name}-sliced", write_model, write_draft, split_mode="tensor"
    )
    ((expected, _, _), _), (text, draft_count, _) = (
        get_reference_outputs(shared_harness, path),
        complete_chat(three_nodes, "a", name),
    )
    assert text == expected and draft_count > 0
    assert (
        get_deployment(three_nodes, name)["split_mode"] == "tensor" and get_deployment(three_nodes, name)["notes"] == []
    )
    unload_model(three_nodes, name)
