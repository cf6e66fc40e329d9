"""Interactive chat for the `chat` command."""

import itertools
import sys

from coordinator.cli.client import CoordinatorClient
from coordinator.cli.load_display import show_load_progress
from p2p.sanitization import strip_control_characters
from worker.common.errors import ClusterError


def stream_completion(client: CoordinatorClient, model: str, messages: list[dict[str, str]], **options: object) -> str:
    completion, token_rate = "", None
    chunks = client.stream_chat(model, messages, **options)
    with show_load_progress(client, model):
        first_chunks = list(itertools.islice(chunks, 1))
    try:
        for chunk in itertools.chain(first_chunks, chunks):
            token_rate = chunk.get("timings", {}).get("predicted_per_second", token_rate)
            for choice in chunk["choices"]:
                print(
                    strip_control_characters(choice["delta"].get("reasoning_content") or ""),
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
                completion += (delta_text := choice["delta"].get("content") or "")
                print(strip_control_characters(delta_text), end="", flush=True)
    finally:
        print(flush=True)
    if token_rate and sys.stderr.isatty():
        print(f"[{token_rate:.1f} tokens/s]", file=sys.stderr)
    return completion


def _get_default_model(client: CoordinatorClient) -> str:
    models = [model for model in client.get("/api/cluster")["models"] if model["kind"] == "text"]
    candidates = [model["name"] for model in models if model["state"] == "ready"] or [model["name"] for model in models]
    if len(candidates) != 1:
        advice = (
            f"Choose one with --model: {', '.join(candidates)}"
            if candidates
            else "Get one with `localai-coordinator pull`"
        )
        raise ClusterError(f"The cluster has {len(candidates)} models to chat with. {advice}.")
    return str(candidates[0])


def run_chat(client: CoordinatorClient, model: str | None, prompt: str | None) -> None:
    model = model or _get_default_model(client)
    if prompt is not None or not sys.stdin.isatty():
        stream_completion(client, model, [{"role": "user", "content": prompt or sys.stdin.read()}])
        return
    import readline  # noqa: F401 (gives `input` line editing)

    print(f"Chatting with {strip_control_characters(model)}. Ctrl-C stops an answer, and Ctrl-D ends.")
    history: list[dict[str, str]] = []
    while True:
        try:
            user_message = {"role": "user", "content": input("> ").strip()}
        except EOFError:
            return print()
        try:
            if user_message["content"]:
                history += [
                    user_message,
                    {"role": "assistant", "content": stream_completion(client, model, [*history, user_message])},
                ]
        except KeyboardInterrupt:
            continue
        except ClusterError as error:
            print(f"error: {strip_control_characters(str(error))}", file=sys.stderr)
