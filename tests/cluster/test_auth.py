"""Tests authentication, the Host and Origin checks, and the rejection of invalid requests."""

import stat

import httpx
import openai
import pytest

from coordinator.api.http import request_body
from p2p.auth.token import Token
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    build_chat_request,
    complete_reference_chat,
    get_client,
    list_child_processes,
)
from tests.support.harness import TOKEN

KEY = "the-key-for-this-test"


@pytest.fixture(scope="module")
def server(shared_harness, tiny_model):
    return shared_harness.start_coordinator(tiny_model, *SMALL_CONTEXT_FLAGS).wait_ready()


def parse_error(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["code"]


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"host": "rebound.example"}, "forbidden_host"),
        ({"origin": "https://page.example"}, "forbidden_origin"),
        ({"origin": "http://127.0.0.1:1"}, "forbidden_origin"),
        ({"origin": "null"}, "forbidden_origin"),
        ({"sec-fetch-site": "cross-site"}, "forbidden_origin"),
    ],
)
def test_cross_origin_request_is_forbidden(server, headers, code):
    for method, path in (("GET", "/api/cluster"), ("POST", "/v1/chat/completions"), ("OPTIONS", "/v1/models")):
        response = server.http.request(method, path, headers=headers, json=build_chat_request())
        assert parse_error(response) == (403, code)
        assert "access-control-allow-origin" not in response.headers


def test_same_origin_request_gets_no_token(server):
    response_body = server.http.get("/api/join", headers={"origin": server.url}).json()
    assert response_body == {"command": "localai-worker start --token TOKEN", "complete": False}


@pytest.mark.parametrize("name", ["../../etc/passwd", "/etc/passwd", "owner/repo", "hf://o/r/f.gguf", "{model}"])
def test_model_name_cannot_be_path_or_repo(server, model, name):
    response = server.http.post("/v1/chat/completions", json=build_chat_request(model=name.format(model=model)))
    assert parse_error(response) == (404, "model_not_found") and "The models are: tiny." in response.text


@pytest.mark.parametrize("path", ["/slots", "/props", "/tools", "/tokenize", "/lora-adapters"])
def test_engine_routes_are_not_exposed(server, path):
    assert parse_error(server.http.get(path)) == parse_error(server.http.post(path, json={})) == (404, "no_such_route")


@pytest.mark.parametrize(
    ("content", "outcome"),
    [
        (b"{", (400, "invalid_json")),
        (b"[]", (400, "invalid_json")),
        (b'{"a": "\xff"}', (400, "invalid_json")),
        (b'{"a":' * 65 + b"1" + b"}" * 65, (400, "invalid_json")),
        (b"[" * 1_000_000, (400, "invalid_json")),
        (b'{"messages": []}', (400, "invalid_value")),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": "hot"}', (400, "invalid_value")),
        (b" " * (request_body.MAX_BODY_BYTES + 1), (413, "request_too_large")),
    ],
    ids=range(8),
)
def test_invalid_body_is_rejected(server, content, outcome):
    assert parse_error(server.http.post("/v1/chat/completions", content=content)) == outcome


def test_json_parsing_is_lenient(server):
    content = b'\xef\xbb\xbf{"max_tokens": 1, "messages": [{"role": "user", "content": "\\"' + b"[{" * 99 + b'"}]}'
    headers = {"content-type": "application/x-www-form-urlencoded"}
    assert server.http.post("/v1/chat/completions", content=content, headers=headers).json()["model"] == "tiny"


def test_secrets_are_not_leaked(harness, tiny_model):
    origin = "https://page.example"
    env = {"LOCALAI_API_KEY": KEY, "CORS": "true", "CORS_ALLOW_ORIGINS": origin, "LOCALAI_TOKEN": TOKEN}
    server = harness.start_coordinator(
        tiny_model, *SMALL_CONTEXT_FLAGS, "--tensor-split", "1,1", "--log-level", "debug", **env
    )
    server.wait_ready("/healthz")
    assert server.http.get("/readyz").json()["error"]["message"] == "A model is not ready."
    harness.start_worker("a", "--log-level", "debug", LOCALAI_TOKEN=TOKEN)
    server.wait_ready()

    for path in ("/v1/models", "/api/cluster", "/api/join", "/api/p2p", "/metrics"):
        assert parse_error(server.http.get(path)) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        get_client(server, KEY + "x").models.list()
    (choice,) = get_client(server, KEY).chat.completions.create(**build_chat_request()).choices
    assert choice.message.content == complete_reference_chat(harness, tiny_model)

    trusted = httpx.Client(base_url=server.url, headers={"x-api-key": KEY})
    assert Token.parse(server.admin.get("/api/join").json()["command"].split()[-1]).secret == TOKEN
    assert trusted.get("/v1/models", headers={"origin": origin}).headers["access-control-allow-origin"] == origin
    assert (
        "access-control-allow-origin" not in trusted.get("/v1/models", headers={"origin": "https://b.example"}).headers
    )
    assert [node["Name"] for node in trusted.get("/api/p2p").json()["llama_cpp_nodes"]] == ["main", "a"]
    assert 'localai_requests_total{model="tiny",outcome="ok"} 1.0' in trusted.get("/metrics").text

    exposed = [process.log for process in harness.processes.values()] + [trusted.get("/api/cluster").text]
    exposed += [f"{child.cmdline()} {child.environ()}" for child in list_child_processes(harness)]
    assert not any(secret in text for text in exposed for secret in (KEY, TOKEN, server.admin.headers["x-api-key"]))
    assert {stat.S_IMODE(path.stat().st_mode) for path in harness.directory.glob("*/*key")} == {0o600}


@pytest.fixture(scope="module")
def keyed_server(shared_harness):
    options = ("--api-key", KEY, "--no-worker", "--listen", "127.0.0.1:0")
    return shared_harness.start_coordinator(*options, name="keyed").wait_ready()


@pytest.mark.parametrize("origin", ["vscode-file://vscode-app", "null", "http://127.0.0.1:1"])
def test_valid_key_is_accepted_from_any_origin(keyed_server, origin):
    preflight = {
        "origin": origin,
        "access-control-request-method": "GET",
        "access-control-request-headers": "x-api-key",
    }
    assert keyed_server.http.options("/v1/models", headers=preflight).status_code == 200
    response = keyed_server.http.get("/v1/models", headers={"origin": origin, "x-api-key": KEY})
    assert response.status_code == 200 and response.headers["access-control-allow-origin"] == "*"
    assert parse_error(keyed_server.http.get("/v1/models", headers={"origin": origin})) == (401, "invalid_api_key")


def test_admin_routes_require_admin_key(server, keyed_server):
    paths = keyed_server.http.get("/openapi.json").json()["paths"]
    admin = [(method, path) for path, methods in paths.items() for method in methods if path.startswith("/api/admin/")]
    for method, path in [*admin, ("get", "/api/admin"), ("get", "/api/%61dmin/x")]:
        assert parse_error(keyed_server.http.request(method, path, headers={"x-api-key": KEY})) == (
            403,
            "admin_key_required",
        )
        assert parse_error(server.http.request(method, path)) == (403, "admin_key_required")
        assert keyed_server.admin.request(method, path).status_code not in (401, 403)
    token = keyed_server.admin.get("/api/join").json()["command"].split()[-1]
    for path in (path for path, methods in paths.items() if "get" in methods):
        response_body = keyed_server.http.get(path, headers={"x-api-key": KEY}).text
        assert not any(secret in response_body for secret in (token, TOKEN, keyed_server.admin.headers["x-api-key"]))


@pytest.mark.parametrize(("host", "expected"), [("rebound.example", "close"), ("localhost", None)])
def test_unread_body_announces_close(server, host, expected):
    """The server drops a connection whose request it has not read, so the client must not reuse it."""
    response = server.http.post("/v1/chat/completions", headers={"host": host}, json=build_chat_request(tokens=1))
    assert response.headers.get("connection") == expected
