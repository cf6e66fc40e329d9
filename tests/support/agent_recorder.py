"""A mock model server on loopback that makes Codex or Claude Code run sub-agents, and records their requests.

The main agent calls the MCP tool, starts all the sub-agents in one turn, and answers. Each sub-agent calls the MCP tool
twice, and answers. The clients' prompts are not ours to distribute, so tests record them each time.
"""

import contextlib
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from coordinator.serving.engine_request import MESSAGES
from coordinator.serving.sse import ServerSentEvent
from tests.support.agent_clients import MCP_TOOL

MAIN_AGENT = "main"
SUB_AGENTS = tuple(f"subagent{index}" for index in range(4))
_TASK_PATTERN = re.compile(r"This is the task of (subagent\d)")
_AGENT_ID_PATTERN = re.compile(r'"agent_id":\s*"([^"]+)"')


class ToolCall(NamedTuple):
    name: str
    arguments: dict
    namespace: str | None = None


class AgentRecorder(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = defaultdict(list)
        """The request bodies of each agent, in order."""

    def pop_requests(self):
        """Return the recorded requests, and restart the script for a new session."""
        requests, self.requests = dict(self.requests), defaultdict(list)
        return requests


def _get_tool_calls(path, body, agent, turn_index):
    """Return the tool calls of a turn. A turn with none is an answer."""
    is_claude = path == MESSAGES
    if turn_index < (1 if agent == MAIN_AGENT else 2):
        arguments = {"room": f"room {turn_index} of {agent}"}
        return [ToolCall(MCP_TOOL, arguments) if is_claude else ToolCall("lamp_on", arguments, "mcp__house")]
    if agent != MAIN_AGENT:
        return []
    if turn_index == 1:
        tasks = {name: f"This is the task of {name}: switch on two lamps." for name in SUB_AGENTS}
        return [
            ToolCall("Agent", {"description": name, "prompt": task})
            if is_claude
            else ToolCall("spawn_agent", {"message": task}, "multi_agent_v1")
            for name, task in tasks.items()
        ]
    if turn_index == 2 and not is_claude:  # `codex exec` would exit while its sub-agents still run
        outputs = "".join(str(item.get("output")) for item in body["input"])
        return [
            ToolCall("wait_agent", {"targets": [agent_id], "timeout_ms": 120_000}, "multi_agent_v1")
            for agent_id in _AGENT_ID_PATTERN.findall(outputs)
        ]
    return []


@contextlib.contextmanager
def start_recorder():
    """Yield a recorder that serves in the calling thread's network namespace."""
    with AgentRecorder() as recorder:
        threading.Thread(target=recorder.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield recorder
        finally:
            recorder.shutdown()


def _identify_agent(items):
    """Return the agent that sent `items`. Only a sub-agent has its task in a user message."""
    match = _TASK_PATTERN.search(json.dumps([_get_texts(item) for item in items if item.get("role") == "user"]))
    return match[1] if match else MAIN_AGENT


def _get_texts(message):
    content = message["content"]
    return [content] if isinstance(content, str) else [block.get("text") for block in content]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        path, body = self.path.partition("?")[0], json.loads(self.rfile.read(int(self.headers["content-length"])))
        agent = _identify_agent(body["messages" if path == MESSAGES else "input"])
        turn_index = len(self.server.requests[agent])
        self.server.requests[agent].append(body)
        calls = _get_tool_calls(path, body, agent, turn_index)
        generate_events = _generate_messages_events if path == MESSAGES else _generate_responses_events
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for name, data in generate_events(f"{agent}turn{turn_index}", calls):
            self.wfile.write(ServerSentEvent(name.encode(), {"type": name, **data}).encode())


def _generate_messages_events(turn_id, calls):
    usage = {"input_tokens": 1000, "output_tokens": 10}
    message = {"id": f"msg_{turn_id}", "type": "message", "role": "assistant", "model": "mock", "content": []}
    yield "message_start", {"message": message | {"usage": usage}}
    blocks = [({"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": f"Plan {turn_id}."})]
    for index, call in enumerate(calls):
        block = {"type": "tool_use", "id": f"{turn_id}call{index}", "name": call.name, "input": {}}
        blocks.append((block, {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}))
    if not calls:
        blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": f"Finished {turn_id}."}))
    for index, (block, delta) in enumerate(blocks):
        yield "content_block_start", {"index": index, "content_block": block}
        yield "content_block_delta", {"index": index, "delta": delta}
        if block["type"] == "thinking":
            yield "content_block_delta", {"index": index, "delta": {"type": "signature_delta", "signature": ""}}
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": usage}
    yield "message_stop", {}


def _generate_responses_events(turn_id, calls):
    reasoning = {"type": "reasoning", "id": f"rs_{turn_id}", "summary": [], "encrypted_content": ""}
    items = [reasoning | {"content": [{"type": "reasoning_text", "text": f"Plan {turn_id}."}]}]
    for index, call in enumerate(calls):
        item = {"type": "function_call", "call_id": f"call_{turn_id}call{index}", **call._asdict()}
        items.append(item | {"arguments": json.dumps(call.arguments)})
    if not calls:
        content = [{"type": "output_text", "text": f"Finished {turn_id}."}]
        items.append({"type": "message", "id": f"msg_{turn_id}", "role": "assistant", "content": content})
    yield "response.created", {"response": {"id": f"resp_{turn_id}"}}
    for index, item in enumerate(items):
        yield "response.output_item.done", {"output_index": index, "item": item}
    usage = {"input_tokens": 1000, "output_tokens": 10, "total_tokens": 1010}
    yield "response.completed", {"response": {"id": f"resp_{turn_id}", "output": items, "usage": usage}}
