"""Tests which prefixes the real Codex's and Claude Code's prompts share, and that the prefix cache reuses them.

The requests are recorded from the clients on a host without internet access. With `-s`, the tests print the figures of
docs/agents.md.
"""

import contextlib
import copy
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import trio

from coordinator.api.anthropic.adapter import translate_messages
from coordinator.api.chat.templates import probing, rules
from coordinator.api.openai.responses_adapter import translate_responses
from coordinator.models.catalog.model_factory import load_model
from coordinator.serving.engine_request import MESSAGES, RESPONSES, EngineRequest
from tests.support import scripted_model
from tests.support.agent_clients import CONTEXT_SIZE, AgentClients, install_clients
from tests.support.agent_recorder import MAIN_AGENT, SUB_AGENTS, start_recorder
from tests.support.media_models import fetch_llama_source
from tests.support.network_lab import LINK_PROFILES, NetworkLab

pytestmark = pytest.mark.full

ADAPTERS = {MESSAGES: translate_messages, RESPONSES: translate_responses}
TEMPLATES = {"qwen3-coder": "Qwen3-Coder", "glm": "GLM-4.7-Flash", "gpt-oss": "openai-gpt-oss-120b"}
CACHE_TEMPLATE = "qwen3-coder"
START_MODES = ("after-main", "with-main")
MAIN_TURNS_BEFORE_SUB_AGENTS = 2


class Recording(NamedTuple):
    """One client's sessions. Each maps an agent to its request bodies."""

    route: str
    first_session: dict
    """The main agent's last request is from resuming this session."""
    same_directory_session: dict
    other_directory_session: dict


def create_repository(directory):
    directory.mkdir()
    for name in ("AGENTS.md", "CLAUDE.md"):
        (directory / name).write_text(f"# {directory.name}\n" + "Run the tests before each commit.\n" * 40)
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    return directory


@pytest.fixture(scope="module", params=["claude", "codex"])
def recording(request, tmp_path_factory):
    program_directory, home = install_clients(), tmp_path_factory.mktemp(request.param)
    repository, other_repository = create_repository(home / "first"), create_repository(home / "second")
    with NetworkLab(1, LINK_PROFILES["lan"]) as lab, lab.enter_host(0), start_recorder() as recorder:
        clients = AgentClients(program_directory, lab, recorder.url, home)
        route, run_client, resume_arguments = {
            "claude": (MESSAGES, clients.run_claude, ["--continue"]),
            "codex": (RESPONSES, clients.run_codex, ["resume", "--last"]),
        }[request.param]
        run_client("mock", "Switch on the lamps.", cwd=repository)
        (repository / "notes.txt").touch()  # changes the git status
        run_client("mock", *resume_arguments, "Continue.", cwd=repository)
        sessions = [recorder.pop_requests()]
        for directory in (repository, other_repository):
            run_client("mock", "Count the lamps.", cwd=directory)
            sessions.append(recorder.pop_requests())
    for session in sessions:
        assert [len(session.get(agent, ())) for agent in SUB_AGENTS] == [3] * len(SUB_AGENTS)
    return Recording(route, *sessions)


def get_template_path(name):
    return fetch_llama_source() / "models" / "templates" / f"{TEMPLATES[name]}.jinja"


class PromptTokenizer:
    """Tokenizes a client's request with the product's adapters and a plain llama-server that has `template`."""

    def __init__(self, harness, template):
        path = scripted_model.write_model(harness.directory / f"{template}.gguf", ["segment one"], ["segment two"])
        options = ("--chat-template-file", get_template_path(template))
        self._http = harness.start_llama_server(path, *options, name=template).http
        model = load_model(path, None)
        config = copy.replace(model.config, chat_template=get_template_path(template).read_text())
        self._model = copy.replace(model, config=config)
        self._rules = trio.run(lambda: probing.get_required_rules(self, has_tools=True))

    @contextlib.asynccontextmanager
    async def post_request(self, path, body, engine=None):
        """Implement `Deployment.post_request` for the template probes."""
        response = self._http.post(path, content=body)

        async def read_body():
            return response.content

        yield SimpleNamespace(status=response.status_code, read_body=read_body)

    def tokenize_request(self, route, body):
        ADAPTERS[route](request := EngineRequest(self._model, route, copy.deepcopy(body)))
        rendered = self._http.post("/apply-template", json=rules.normalize_chat(request.body, self._rules))
        content = {"content": rendered.raise_for_status().json()["prompt"], "add_special": True}
        return self._http.post("/tokenize", json=content).raise_for_status().json()["tokens"]


@pytest.fixture(scope="module")
def tokenizers(shared_harness):
    return {template: PromptTokenizer(shared_harness, template) for template in TEMPLATES}


def count_shared_tokens(*prompts):
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns))


@pytest.mark.parametrize("template", TEMPLATES)
def test_first_prompts_share_prefixes(recording, tokenizers, template):
    def get_shared_fraction(*bodies):
        prompts = [tokenizers[template].tokenize_request(recording.route, body) for body in bodies]
        return count_shared_tokens(*prompts) / len(prompts[-1])

    main_body, sub_agent_body = (recording.first_session[agent][0] for agent in (MAIN_AGENT, SUB_AGENTS[0]))
    fractions = {
        "sub-agents": get_shared_fraction(*(recording.first_session[agent][0] for agent in SUB_AGENTS)),
        "main agent and sub-agent": get_shared_fraction(main_body, sub_agent_body),
        "same directory": get_shared_fraction(main_body, recording.same_directory_session[MAIN_AGENT][0]),
        "other directory": get_shared_fraction(main_body, recording.other_directory_session[MAIN_AGENT][0]),
    }
    print(f"\nShared on {recording.route}, {template}:", {name: f"{value:.1%}" for name, value in fractions.items()})
    assert fractions["sub-agents"] > 0.99
    assert fractions["same directory"] > 0.95


@pytest.mark.parametrize("template", ["qwen3-coder", "glm"])  # gpt-oss's drops the reasoning of finished turns
def test_each_prompt_extends_previous_prompt(recording, tokenizers, template):
    for agent in (MAIN_AGENT, SUB_AGENTS[0]):
        bodies = recording.first_session[agent]
        prompts = [tokenizers[template].tokenize_request(recording.route, body) for body in bodies]
        for previous_prompt, prompt in itertools.pairwise(prompts):
            # The last token may merge with the text that follows it.
            assert count_shared_tokens(previous_prompt, prompt) >= len(previous_prompt) - 1


@pytest.fixture(scope="module")
def coordinator(shared_harness):
    """Serve one model for each start mode. Their files differ, so that they share no cache."""
    template = get_template_path(CACHE_TEMPLATE).read_text()
    for name in START_MODES:
        scripted_model.add_model(
            shared_harness, name, "qwen2.5", context=CONTEXT_SIZE, control=[f"<|{name}|>"], chat_template=template
        )
    return shared_harness.start_coordinator("--no-speculation", "--parallel", 4).wait_ready()


def replay_request(coordinator, model, route, body):
    """Send a recorded request, and return the counts of its prompt tokens and its cached tokens."""
    response = coordinator.http.post(route, json=body | {"model": model, "stream": False})
    assert response.status_code == 200, response.text
    usage = response.json()["usage"]
    if route == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("start_mode", START_MODES)
def test_sub_agents_reuse_shared_prefix(recording, tokenizers, coordinator, start_mode):
    bodies = recording.first_session
    prompts = {
        agent: [tokenizers[CACHE_TEMPLATE].tokenize_request(recording.route, body) for body in agent_bodies]
        for agent, agent_bodies in bodies.items()
    }
    cached_counts = {agent: [] for agent in bodies}

    def replay_turns(agent, end_index=None):
        """Replay the turns of `agent` that remain before `end_index`."""
        for index in range(len(cached_counts[agent]), end_index or len(bodies[agent])):
            prompt_count, cached_count = replay_request(coordinator, start_mode, recording.route, bodies[agent][index])
            assert prompt_count == len(prompts[agent][index])
            cached_counts[agent].append(cached_count)

    with ThreadPoolExecutor(1 + len(SUB_AGENTS)) as pool:
        main_future = pool.submit(replay_turns, MAIN_AGENT, MAIN_TURNS_BEFORE_SUB_AGENTS)
        if start_mode == "after-main":
            main_future.result()
        list(pool.map(replay_turns, SUB_AGENTS))
        main_future.result()
    replay_turns(MAIN_AGENT)

    shared_count = count_shared_tokens(*(prompts[agent][0] for agent in SUB_AGENTS))
    print(f"\nCached on {recording.route}, of {shared_count} shared tokens:", cached_counts)
    first_turn_counts = sorted(cached_counts[agent][0] for agent in SUB_AGENTS)
    assert first_turn_counts[0] < 0.95 * shared_count < first_turn_counts[1]
    for agent, agent_prompts in prompts.items():
        for index, (previous_prompt, prompt) in enumerate(itertools.pairwise(agent_prompts), 1):
            expected_count = count_shared_tokens(previous_prompt, prompt)
            assert cached_counts[agent][index] >= expected_count, f"turn {index} of {agent}"
