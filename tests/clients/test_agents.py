"""Tests the real Codex and Claude Code, configured as in docs/agents.md, on a host without internet access."""

import pytest

from tests.conftest import open_harness
from tests.support import scripted_model
from tests.support.agent_clients import API_KEY, CONTEXT_SIZE, MCP_TOOL, AgentClients, install_clients
from tests.support.network_lab import LINK_PROFILES, NetworkLab

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def program_directory():
    return install_clients()


@pytest.fixture(scope="module")
def harness(program_directory, tmp_path_factory):
    scripted_model.prefetch_sources()
    with (
        NetworkLab(1, LINK_PROFILES["lan"]) as lab,
        open_harness(tmp_path_factory.mktemp("agents") / "harness", lab) as harness,
    ):
        for family in scripted_model.TEMPLATES:
            segments = scripted_model.build_call_segments(family, MCP_TOOL)
            scripted_model.add_model(harness, family, family, segments, context=CONTEXT_SIZE)
        scripted_model.add_model(harness, "cramped", "qwen3.5", context=2048)
        scripted_model.add_model(harness, "talker", "qwen3.5", context=CONTEXT_SIZE)
        harness.start_coordinator("--no-speculation", "--parallel", 1, LOCALAI_API_KEY=API_KEY).wait_ready()
        yield harness


@pytest.fixture
def clients(program_directory, harness, tmp_path):
    return AgentClients(program_directory, harness.lab, harness.processes["main"].url, tmp_path)


@pytest.mark.parametrize("family", scripted_model.TEMPLATES)
def test_codex_mcp_tool_round_trip(clients, family):
    events = clients.run_codex(family, "Switch on the hall lamp.")
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    call = items["mcp_tool_call"]
    assert (call["server"], call["tool"], call["arguments"]) == ("house", "lamp_on", {"room": "hall"})
    assert items["agent_message"]["text"] == scripted_model.TRIGGERED_TEXT and events[-1]["type"] == "turn.completed"


@pytest.mark.parametrize("family", scripted_model.TEMPLATES)
def test_claude_code_mcp_tool_round_trip(clients, family):
    events = clients.run_claude(family, "Switch on the hall lamp.")
    blocks = [block for event in events if event["type"] == "assistant" for block in event["message"]["content"]]
    tool_calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    assert tool_calls == [(MCP_TOOL, {"room": "hall"})]
    outcome = events[-1]
    assert (outcome["result"], outcome["is_error"]) == (scripted_model.TRIGGERED_TEXT, False)
    assert {name: usage["contextWindow"] for name, usage in outcome["modelUsage"].items()} == {family: CONTEXT_SIZE}


def test_agents_recognize_context_overflow(clients):
    """Each agent reports an overflow with its own message only on the code path that leads to compaction."""
    assert "ran out of room" in clients.run_codex("cramped", "Hello.")[-1]["error"]["message"]
    assert clients.run_claude("cramped", "Hello.")[-1]["terminal_reason"] == "prompt_too_long"


def test_agents_compact_history(clients):
    clients.run_codex("talker", scripted_model.TRIGGER)
    events = clients.run_codex("talker", "-c", "model_auto_compact_token_limit=99", "resume", "--last", "Go")
    assert events[-1]["type"] == "turn.completed"
    assert any('"type":"compacted"' in file.read_text() for file in clients.home.glob(".codex/sessions/**/*.jsonl"))
    assert clients.run_claude("talker", f"Say {scripted_model.TRIGGER}")[-1]["result"] == scripted_model.TRIGGERED_TEXT
    events = clients.run_claude("talker", "--continue", "/compact")
    assert "compact_boundary" in [event.get("subtype") for event in events]
