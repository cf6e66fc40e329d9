"""The latency of every endpoint on a small and a large input, compared with a direct call to its engine."""

import base64
import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import grpc
import yaml

from coordinator.models.hub import client
from coordinator.models.source import HubSource, parse_source
from tests.support import prompts, scripted_model
from tests.support.harness import ClusterHarness, ManagedProcess, ServerProcess, fetch_smollm
from tests.support.media_models import PIPER, WHISPER, convert_to_gguf, write_tiny_pipeline
from worker.engines.media import protocol

_ROUND_COUNT = 5


def _compare_latency(label: str, call_cluster: Callable[[], object], call_engine: Callable[[], object]) -> str:
    times: list[list[float]] = [[], []]
    for round_index in range(_ROUND_COUNT + 1):
        for side in (round_index % 2, 1 - round_index % 2):
            start_time = time.perf_counter()
            (call_cluster, call_engine)[side]()
            times[side].append((time.perf_counter() - start_time) * 1000)
    cluster_ms, engine_ms = (median(samples[1:]) for samples in times)
    return f"| {label} | {engine_ms:.0f} | {cluster_ms:.0f} | {cluster_ms - engine_ms:+.0f} |"


def _write_model_yaml(harness: ClusterHarness, name: str, model: object, **settings: object) -> None:
    (harness.directory / "models" / f"{name}.yaml").write_text(
        yaml.safe_dump({"parameters": {"model": str(model)}, **settings})
    )


def _measure_language_routes(harness: ClusterHarness, server: ServerProcess) -> Iterator[str]:
    chat, embed = fetch_smollm("135M"), convert_to_gguf("sentence-transformers/all-MiniLM-L6-v2")
    rank = convert_to_gguf("cross-encoder/ms-marco-MiniLM-L6-v2")
    for name, path, options in (
        ("chat", chat, ()),
        ("embed", embed, ("--embeddings",)),
        ("rank", rank, ("--reranking",)),
    ):
        _write_model_yaml(harness, name, path, reranking=name == "rank")
        engine = harness.start_llama_server(
            path, "-c", 16384 if name == "chat" else 2048, "-np", 4, "-kvu", *options, name=name
        )
        for size, count in (("small", 1), ("large", 64)):
            text, texts = prompts.build_document(3, 100 * count), (prompts.PROSE * 6)[:count]
            turn = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "temperature": 0}
            bodies: dict[str, Any] = {
                "chat": {
                    "chat/completions": turn,
                    "completions": {"prompt": text, "max_tokens": 8, "temperature": 0},
                    "responses": {"input": text, "max_output_tokens": 8, "temperature": 0},
                    "messages": turn,
                },
                "embed": {"embeddings": {"input": texts}},
                "rank": {"rerank": {"query": "Bees?", "documents": texts}},
            }
            for route, body in bodies[name].items():

                def make_request(
                    target: ServerProcess, route: str = route, body: Any = body | {"model": name}
                ) -> Callable[[], object]:
                    return lambda: target.http.post(f"/v1/{route}", json=body).raise_for_status()

                yield _compare_latency(f"{route}, {size}", make_request(server), make_request(engine))
        engine.kill()


def _build_agent_request(turn_count: int) -> dict[str, Any]:
    """Return a Responses request with `turn_count` tool calls, a late system message and a list of tools."""
    items: list[Any] = [{"role": "user", "content": "Go."}, {"role": "developer", "content": "Be brief."}]
    for index in range(turn_count):
        call = {"type": "function_call", "call_id": str(index), "name": "f0", "arguments": '{"path": "a"}'}
        items += [call, {"type": "function_call_output", "call_id": str(index), "output": prompts.PROSE[0]}]
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "name": f"f{n}", "parameters": schema} for n in range(1 + turn_count // 10)]
    return {"input": items, "tools": tools, "max_output_tokens": 8}


def _measure_adapted_routes(harness: ClusterHarness, server: ServerProcess) -> Iterator[str]:
    """Compare each route that the engine lacks with its closest native one. A trivial model exposes the overhead."""
    infill_tokens = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    path = scripted_model.add_model(harness, "quick", "qwen3.5", context=32768, control=infill_tokens)
    (template := harness.directory / "template.jinja").write_text(scripted_model.read_template("qwen3.5"))
    engine = harness.start_llama_server(path, "-c", 32768, "--chat-template-file", template, name="quick")
    embed = convert_to_gguf("sentence-transformers/all-MiniLM-L6-v2")
    _write_model_yaml(harness, "embed", embed)
    embedder = harness.start_llama_server(embed, "-c", 2048, "-np", 4, "-kvu", "--embeddings", name="embedder")

    def make_request(
        target: ServerProcess, route: str, body: dict[str, Any], model: str = "quick"
    ) -> Callable[[], object]:
        return lambda: target.http.post(route, json=body | {"model": model}).raise_for_status()

    for size, count in (("small", 1), ("large", 300)):
        text, texts = prompts.build_document(3, 100 * count), {"input": (prompts.PROSE * 30)[: min(count, 64)]}
        chat = {"messages": [{"role": "user", "content": text}], "stream": True}
        infill_body = {"input_prefix": text, "input_suffix": "a"}
        infill_prompt = {"prompt": f"{infill_tokens[0]}{text}{infill_tokens[1]}a{infill_tokens[2]}"}
        agent = _build_agent_request(count)
        flat = agent | {"input": agent["input"][:1] + agent["input"][2:]}
        namespaced = agent | {"tools": [{"type": "namespace", "name": "mcp", "tools": agent["tools"]}]}
        for label, route, body, engine_route, engine_body in (
            ("api/chat", "/api/chat", chat, "/v1/chat/completions", chat),
            ("api/generate", "/api/generate", {"prompt": text}, "/v1/chat/completions", chat),
            ("infill", "/infill", infill_body, "/completion", infill_prompt),
            (
                "completions with a suffix",
                "/v1/completions",
                {"prompt": text, "suffix": "a"},
                "/v1/completions",
                infill_prompt,
            ),
            ("responses for an agent", "/v1/responses", namespaced, "/v1/responses", flat),
        ):
            yield _compare_latency(
                f"{label}, {size}", make_request(server, route, body), make_request(engine, engine_route, engine_body)
            )
        call_cluster = make_request(server, "/api/embed", texts, "embed")
        yield _compare_latency(f"api/embed, {size}", call_cluster, make_request(embedder, "/v1/embeddings", texts))
    for size, count in (("few models", 0), ("300 models", 300)):
        for index in range(count):
            _write_model_yaml(harness, f"name{index}", path, chat_template=template.read_text())
        # This rescans the models directory.
        make_request(server, "/api/show", {}, f"name{count - 1}" if count else "quick")()
        call_engine = functools.partial(engine.http.get, "/v1/models")
        for route in ("/v1/models", "/api/tags", "/api/ps"):
            yield _compare_latency(f"{route[1:]}, {size}", functools.partial(server.http.get, route), call_engine)
        yield _compare_latency(
            f"api/show, {size}", make_request(server, "/api/show", {}), functools.partial(engine.http.get, "/props")
        )
    engine.kill()
    embedder.kill()


def _start_backend(harness: ClusterHarness, name: str, model: object) -> Callable[..., Any]:
    address = f"unix:{harness.directory / name}.sock"
    harness.spawn(
        ManagedProcess, name, [sys.executable, "-m", "worker.engines.media.backends", name, "--addr", address]
    )
    channel = harness.enter_context(grpc.insecure_channel(address))

    def call_backend(method: str, **fields: object) -> Any:
        request, response = protocol.METHODS[method]
        stub = channel.unary_unary(f"/{protocol.SERVICE}/{method}", request.SerializeToString, response.FromString)
        return stub(request(**fields), wait_for_ready=True, timeout=300)

    call_backend("LoadModel", ModelFile=str(model), Threads=2)
    _write_model_yaml(harness, name, model, backend=name)
    return call_backend


def _measure_media_routes(harness: ClusterHarness, server: ServerProcess) -> Iterator[str]:
    audio_path, image_path = str(harness.directory / "out.wav"), str(harness.directory / "out.png")
    voice = parse_source(PIPER, Path())
    assert isinstance(voice, HubSource)
    piper = _start_backend(harness, "piper", client.fetch_model(voice))
    whisper = _start_backend(harness, "whisper", client.fetch_model(HubSource(WHISPER, is_directory=True)))
    diffusers = _start_backend(harness, "diffusers", write_tiny_pipeline(harness.directory / "pipeline"))

    def post_request(route: str, **request: Any) -> Any:
        return server.http.post(f"/v1/{route}", **request).raise_for_status()

    def measure_size(size: str, text: str, side: int) -> Iterator[str]:
        for audio_format in ("wav", "mp3"):
            speech = {"model": "piper", "input": text, "response_format": audio_format}
            yield _compare_latency(
                f"audio/speech as {audio_format}, {size}",
                lambda: post_request("audio/speech", json=speech),  # noqa: B023
                lambda: piper("TTS", text=text, dst=audio_path),
            )
        yield _compare_latency(
            f"audio/transcriptions, {size}",
            lambda: post_request(
                "audio/transcriptions", data={"model": "whisper"}, files={"file": Path(audio_path).read_bytes()}
            ),
            lambda: whisper("AudioTranscription", dst=audio_path),
        )
        image = {"model": "diffusers", "prompt": "a", "step": 2, "size": f"{side}x{side}"}
        yield _compare_latency(
            f"images/generations, {size}",
            lambda: base64.b64decode(post_request("images/generations", json=image).json()["data"][0]["b64_json"]),
            lambda: diffusers("GenerateImage", positive_prompt="a", step=2, width=side, height=side, dst=image_path),
        )

    yield from measure_size("small", "Good morning.", 32)
    yield from measure_size("large", " ".join(prompts.PROSE[:5]), 128)


def measure_endpoints() -> Iterator[str]:
    yield "| endpoint, input | engine, ms | ours, ms | gap |\n| --- | --- | --- | --- |"
    with tempfile.TemporaryDirectory() as directory, ClusterHarness(Path(directory)) as harness:
        (harness.directory / "models").mkdir()
        server = harness.start_coordinator("--context-size", 4096).wait_ready()
        yield from _measure_language_routes(harness, server)
        yield from _measure_media_routes(harness, server)
        yield from _measure_adapted_routes(harness, server)
