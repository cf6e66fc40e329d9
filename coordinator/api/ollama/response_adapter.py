"""Translates the engine's responses into Ollama's formats. Streams are newline-delimited JSON."""

import datetime
import time

import msgspec

from coordinator.api.openai import embeddings_adapter
from coordinator.serving import sse
from coordinator.serving.engine_request import Body, EngineRequest, ResponseRewriter


def encode_line(content: Body) -> bytes:
    return msgspec.json.encode(content) + b"\n"


def _to_nanoseconds(seconds: float) -> int:
    return max(0, int(seconds * 1e9))


class GenerationRewriter(ResponseRewriter):
    """Rewrites a chat or text completion as a response of /api/chat or /api/generate."""

    def __init__(self, request: EngineRequest, *, is_chat: bool, top_logprobs: int) -> None:
        self._name = request.model_name
        self._start_time = request.start_time
        self._is_chat = is_chat
        self._top_logprobs = top_logprobs
        self._tool_calls: dict[int, Body] = {}
        self._done_reason = "stop"
        self._usage_response: Body = {}

    def make_chunk(self, text: str = "", **extra_fields: object) -> Body:
        """Return a non-final response object. `extra_fields` may have `thinking` and `tool_calls`."""
        fields = {name: value for name, value in extra_fields.items() if value}
        fields = (
            {"message": {"role": "assistant", "content": text, **fields}}
            if self._is_chat
            else {"response": text, **fields}
        )
        return {"model": self._name, "created_at": datetime.datetime.now(datetime.UTC), **fields, "done": False}

    def rewrite_response(self, response: Body) -> Body:
        return (self._convert_response(response, is_complete=True) or self.make_chunk()) | self._build_final_fields()

    def rewrite_event(self, event: sse.ServerSentEvent) -> bytes:
        chunk = self._convert_response(event.data, is_complete=False)
        return encode_line(chunk) if chunk else b""

    def finish_stream(self) -> bytes:
        """Return the tool calls and the final chunk. Ollama has no tool call deltas, so calls wait for the end."""
        tool_calls = self._assemble_tool_calls()
        calls_line = encode_line(self.make_chunk(tool_calls=tool_calls)) if tool_calls else b""
        return calls_line + encode_line(self.make_chunk() | self._build_final_fields())

    def _convert_response(self, response: Body, *, is_complete: bool) -> Body | None:
        if "usage" in response:
            self._usage_response = response
        if not response["choices"]:
            return None
        choice = response["choices"][0]
        message = choice.get("delta") or choice.get("message") or {}
        if choice["finish_reason"] == "length":
            self._done_reason = "length"
        for index, delta in enumerate(message.get("tool_calls", ())):
            tool_call = self._tool_calls.setdefault(
                delta.get("index", index), {"id": delta.get("id"), "name": [], "text": []}
            )
            tool_call["name"].append(delta.get("function", {}).get("name", ""))
            tool_call["text"].append(delta.get("function", {}).get("arguments", ""))
        text, thinking = message.get("content") or choice.get("text") or "", message.get("reasoning_content")
        if not (text or thinking or is_complete or choice.get("logprobs")):
            return None
        chunk = self.make_chunk(text, thinking=thinking, tool_calls=is_complete and self._assemble_tool_calls())
        if logprobs := choice.get("logprobs"):
            top_count = self._top_logprobs
            chunk["logprobs"] = [
                entry | {"top_logprobs": entry["top_logprobs"][:top_count]} for entry in logprobs["content"]
            ]
        return chunk

    def _assemble_tool_calls(self) -> list[Body]:
        """Return the complete tool calls. Ollama cannot represent a truncated call; `done_reason` is then `length`."""
        tool_calls = []
        for index, tool_call in self._tool_calls.items():
            try:
                arguments = msgspec.json.decode("".join(tool_call["text"]), type=dict)
            except msgspec.DecodeError:
                continue
            function = {"index": index, "name": "".join(tool_call["name"]), "arguments": arguments}
            tool_calls.append({"id": tool_call["id"], "function": function})
        return tool_calls

    def _build_final_fields(self) -> Body:
        usage, timings = self._usage_response.get("usage", {}), self._usage_response.get("timings", {})
        total_seconds = time.monotonic() - self._start_time
        prefill_seconds, decode_seconds = timings.get("prompt_ms", 0) / 1000, timings.get("predicted_ms", 0) / 1000
        return {
            "done": True,
            "done_reason": self._done_reason,
            "total_duration": _to_nanoseconds(total_seconds),
            "load_duration": _to_nanoseconds(total_seconds - prefill_seconds - decode_seconds),
            "prompt_eval_count": usage.get("prompt_tokens", 0),
            "prompt_eval_duration": _to_nanoseconds(prefill_seconds),
            "eval_count": usage.get("completion_tokens", 0),
            "eval_duration": _to_nanoseconds(decode_seconds),
        }


class EmbedRewriter(ResponseRewriter):
    def __init__(self, request: EngineRequest, dimensions: int | None, *, is_legacy: bool) -> None:
        self._name = request.model_name
        self._start_time = request.start_time
        self._dimensions = dimensions
        self._is_legacy = is_legacy

    def rewrite_response(self, response: Body) -> Body:
        """Return the response of /api/embed or /api/embeddings. `response` is empty if the request had no input."""
        vectors = embeddings_adapter.decode_vectors(response, self._dimensions).tolist() if response else []
        if self._is_legacy:
            return {"embedding": vectors[0] if vectors else []}
        return {
            "model": self._name,
            "embeddings": vectors,
            "total_duration": _to_nanoseconds(time.monotonic() - self._start_time),
            "prompt_eval_count": response.get("usage", {}).get("prompt_tokens", 0),
        }
