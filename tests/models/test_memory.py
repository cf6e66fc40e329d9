"""Each node's reservation matches the memory that its processes use."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import prompts, tiny_models
from tests.support.client_helpers import get_client
from tests.support.memory import clear_referenced_pages, measure_used_bytes, parse_memory_bytes
from tests.support.oracle import REFERENCE_FLAGS, compute_max_error, fetch_logprobs

pytestmark = pytest.mark.full

VARIATION_BYTES = 14 << 20  # a process's usage varies by this much between runs; its reservation covers the maximum
SLIDING_CHECKPOINT_BYTES = 5 * 256 * 2 * 512 * 2  # layers, window, keys and values, width, bytes
MODELS = {
    "q4_k": {"shape": "experts", "width": 512, "hidden": 512, "experts": 160, "q4_k": True},
    "sliding": {"shape": "sliding", "width": 512, "hidden": 3072, "extra_keys": {"attention.sliding_window": 256}},
    "hybrid": {"shape": "mamba", "width": 512, "hidden": 512, "experts": 48, "state": 256},
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        ("q4_k", "1,1,1"),
        ("sliding", "1,1,1"),
        pytest.param("hybrid", "1,1,1", marks=pytest.mark.exhaustive),
        pytest.param("sliding", "1", marks=pytest.mark.exhaustive),
    ],
)
def test_reservation_matches_peak_usage(harness, kind, shares):
    path = tiny_models.write_model(harness.directory / "m.gguf", **MODELS[kind])
    server = harness.start_coordinator(path, "--tensor-split", shares, "--context-size", 2048, "--parallel", 4)
    for name in "ab"[: shares.count(",")]:
        harness.start_worker(name)
    server.wait_ready()
    processes = {name: process.list_children()[0] for name, process in harness.processes.items()}
    for process in processes.values():
        clear_referenced_pages(process)
    chats, peaks = [[] for _ in range(4)], dict.fromkeys(processes, 0)

    def update_peaks():
        """Add a shard's checkpoints, which its daemon holds, to the memory of its llama.cpp process."""
        checkpoint_bytes = {
            part["node"]: part["checkpoint_bytes"] for part in server.get_cluster_status()["deployments"][0]["parts"]
        }
        peaks.update(
            {
                name: max(peaks[name], measure_used_bytes(process) + checkpoint_bytes[name])
                for name, process in processes.items()
            }
        )

    def send_turn(number, chat):
        text = f"{chr(97 + number) * 30} {prompts.build_document(10 * number + len(chat), 90 if chat else 560)}"
        chat.append({"role": "user", "content": text[-60:] if len(chat) else text})
        response = get_client(server).chat.completions.create(model="m", messages=chat, max_tokens=4, temperature=0)
        chat.append({"role": "assistant", "content": response.choices[0].message.content})
        return response.usage.total_tokens

    def send_short_turn(number, chat):
        chat.append({"role": "user", "content": prompts.build_document(100 + 10 * number + len(chat), 90)[-40:]})
        response = get_client(server).chat.completions.create(model="m", messages=chat, max_tokens=1, temperature=0)
        chat.append({"role": "assistant", "content": response.choices[0].message.content})

    arguments = processes["main"].cmdline()
    slot_count = int(arguments[arguments.index("-np") + 1])
    assert slot_count > 4
    with ThreadPoolExecutor(4) as pool:
        short_chats = [
            [{"role": "system", "content": chr(97 + number) * (200 if kind == "sliding" else 8)}]
            for number in range(slot_count)
        ]
        for _ in range(4):  # each idle slot has its own checkpoints, of a full window
            list(pool.map(send_short_turn, range(slot_count), short_chats))
            update_peaks()
        for _ in range(10):
            lengths = list(pool.map(send_turn, range(4), chats))
            update_peaks()
    assert min(lengths) > 1700, "the slots are nearly full"
    reservations = {
        node["name"]: node["devices"][0]["claims"][0]["bytes"] for node in server.get_cluster_status()["nodes"]
    }
    print(kind, {name: f"uses {peaks[name] >> 20} of {reservations[name] >> 20} MiB" for name in reservations})
    assert all(peaks[name] <= reservations[name] for name in reservations)
    if kind == "sliding" and "," in shares:
        # The head reserves 8 checkpoints for each slot. The engine drops those that are close together, so
        # these short chats hold about 6, and the difference is a large part of a head that has few layers.
        reservations["main"] -= 2 * slot_count * SLIDING_CHECKPOINT_BYTES
    assert all(reservations[name] <= 1.15 * peaks[name] + VARIATION_BYTES for name in reservations)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("token_count", [10_000, pytest.param(30_000, marks=pytest.mark.exhaustive)])
def test_long_prefill_bounds_proxy_memory(harness, token_count):
    harness.fork_server = None  # a forked node's RSS also grows with each library page that it first touches
    path = tiny_models.write_model(harness.directory / "m.gguf", layers=3, width=64, hidden=64, context=32768)
    server = harness.start_coordinator(path, "--tensor-split", "1,1,1", "--context-size", 32768, "--parallel", 4)
    daemons = [server, harness.start_worker("a"), harness.start_worker("b")]
    server.wait_ready()

    def read_peak_bytes():
        return [
            parse_memory_bytes(Path(f"/proc/{daemon.process.pid}/status").read_text(), "VmHWM") for daemon in daemons
        ]

    fetch_logprobs(server, "a")
    prompt, before = [260 + (n * n + n // 7) % 26 for n in range(token_count)], read_peak_bytes()
    actual = fetch_logprobs(server, prompt, forced_token=270)
    growth = [(after - first) >> 20 for after, first in zip(read_peak_bytes(), before, strict=True)]
    error = compute_max_error(
        actual,
        fetch_logprobs(harness.start_llama_server(path, "-c", 32768, *REFERENCE_FLAGS), prompt, forced_token=270),
    )
    print(f"the logprobs differ by at most {error:.5f}; the proxies grew by {growth} MiB")
    assert error < 0.01 and max(growth) < 64
