"""Runs a checkout's coordinator and worker on loopback, and observes their public output and stored files."""

import contextlib
import json
import re
import signal

import httpx
import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.golden.comparison import describe_operations, describe_structure
from tests.golden.handshake import run_handshake
from tests.support import tiny_models
from tests.support.fake_hub import open_hub
from tests.support.harness import wait_until
from tests.support.ports import allocate_address

_CONFIGS = {
    "layer": "parameters: {model: tiny.gguf}\ntensor_split: 1,1\ncontext_size: 512",
    "tensor": "parameters: {model: tiny.gguf}\ntensor_split: 1,1\nsplit_mode: tensor\ncontext_size: 512",
    "three-nodes": "parameters: {model: tiny.gguf}\ntensor_split: 1,1,1",
    "nickname": "alias: layer",
    "broken": "parameters: {model: missing.gguf}",
}
_GET_ROUTES = """
/healthz /readyz /api/cluster /api/join /api/p2p /api/models /api/models/layer /api/admin/token /api/admin/downloads
/api/admin/nodes/logs?node=attic /v1/models /v1/models/layer /api/tags /api/ps /api/version /no-such-route
"""
_JSON_COMMANDS = ("status", "list", "show layer", "show o/r", "logs attic -n 1")
_UNREAD_FILES = re.compile(r"\.lock$|/weights/|^cache/(headers|models)/|\.log$|^models/")


class GoldenCluster(contextlib.ExitStack):
    """The coordinator `main` and the worker `attic`. Each has the data directory of its name in the checkout's home."""

    def __init__(self, checkout):
        super().__init__()
        self.checkout, self.directory = checkout, checkout.directory
        self.listen_addresses = {"main": allocate_address(), "attic": allocate_address()}
        self.api_url = f"http://{allocate_address()}"
        self.responses = {}
        """The structure of each JSON document that has been observed, by its request or command."""
        (self.directory / "models").mkdir(exist_ok=True)
        self.model_path = tiny_models.write_model(self.directory / "models" / "tiny.gguf", layers=2, hidden=512)

    def read_file(self, name):
        return (self.directory / name).read_text()

    def run_command(self, command):
        """Run a command of `localai-coordinator`, given as one string, and return its standard output."""
        return self.checkout.run("coordinator", *command.split(), "--data-dir", "main")

    def _start_node(self, program, command, name, *options):
        options += ("--name", name, "--data-dir", name, "--listen", self.listen_addresses[name], "--no-mdns")
        options += ("--external-grpc-backends", "unused:/bin/false")  # lists a backend even with no extra installed
        return self.enter_context(self.checkout.start_daemon(program, command, "--threads", 1, *options))

    def start_coordinator(self):
        for name, config in _CONFIGS.items():
            (self.directory / "models" / f"{name}.yaml").write_text(config)
        hub = self.enter_context(open_hub())
        hub.files = {"pulled-Q4_K_M.gguf": self.model_path.read_bytes()}
        self.checkout.env["HF_ENDPOINT"] = hub.url
        options = ("--address", self.api_url, "--models-path", "models", "--announce", "localhost")
        process = self._start_node("coordinator", "serve", "main", *options)
        self.http = self.enter_context(httpx.Client(base_url=self.api_url, timeout=120, trust_env=False))

        def is_ready():
            assert process.poll() is None, self.read_file("coordinator.log")
            return (self.directory / "main" / "admin-key").exists() and self.http.get("/readyz").is_success

        wait_until(is_ready)
        self.http.headers["x-api-key"] = self.read_file("main/admin-key").strip()

    def start_worker(self):
        options = ("--token", self.read_file("main/token").strip(), "--peer", self.listen_addresses["main"])
        self.worker = self._start_node("worker", "start", "attic", *options)

    def get_status(self):
        return self.http.get("/api/cluster").json()

    def wait_for_worker_state(self, state):
        wait_until(lambda: ("attic", state) in {(node["name"], node["state"]) for node in self.get_status()["nodes"]})

    def dial_node(self, name, *, secret=None, introduction=None):
        """Run the handshake with a node, under the other node's identity. Return the payloads that the node sends."""
        keys = [self.read_file("attic/worker.key"), self.read_file("main/coordinator.key")]
        own_key, remote_key = keys if name == "main" else reversed(keys)
        secret = secret or self.read_file("main/token")
        return trio.run(run_handshake, self.listen_addresses[name], own_key, remote_key, secret, introduction)

    def read_stored_files(self):
        """Return the text of each state file by its relative path, with $HOME for the checkout's home."""
        names = sorted(str(path.relative_to(self.directory)) for path in self.directory.rglob("*") if path.is_file())
        names = [name for name in names if not _UNREAD_FILES.search(name)]
        return {name: self.read_file(name).replace(str(self.directory), "$HOME") for name in names}

    def _observe_request(self, request, body=None, label=None):
        response = self.http.request(*request.split(), json=body)
        self.responses[label or request] = [f"HTTP {response.status_code}", *describe_structure(response.json())]
        return response.json()

    def _observe_downloads(self):
        self._observe_request("POST /api/admin/repo", {"source": "o/r"})
        route = "/api/admin/downloads"
        download_id = self._observe_request(f"POST {route}", {"source": "o/r"})["id"]
        wait_until(lambda: self.http.get(f"{route}/{download_id}").json()["state"] != "running")
        download = self._observe_request(f"GET {route}/{download_id}", label=f"GET {route}/ID")
        assert download["state"] == "done", download["error"]
        self._observe_request(f"POST {route}/{download_id}/cancel", label=f"POST {route}/ID/cancel")
        self._observe_request("POST /api/admin/models/remove", {"models": ["three-nodes"], "dry_run": True})

    def _observe_metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sorted({
            f"{family.type} {sample.name} {sorted(sample.labels)} {sample.labels.get('le', '')}".strip()
            for family in families
            for sample in family.samples
        })  # fmt: skip

    def observe_serving(self):
        """Load a model in both split modes, and return what the cluster then shows and stores."""
        self.wait_for_worker_state("live")
        self._observe_request("POST /api/models/load", {"model": "layer", "wait": False}, "POST /api/models/load, 202")
        for name in ("layer", "tensor"):
            self._observe_request("POST /api/models/load", {"model": name})
        self.http.post("/v1/completions", json={"model": "layer", "prompt": "a", "max_tokens": 16}).raise_for_status()
        self._observe_downloads()
        wait_until(lambda: self.get_status()["links"])
        wait_until(lambda: any(sample["first_token_seconds"] is not None for sample in self.get_status()["history"]))
        for route in _GET_ROUTES.split():
            self._observe_request(f"GET {route}")
        self._observe_request("POST /api/show", {"model": "layer"})
        deployment_id = next(entry["id"] for entry in self.get_status()["deployments"] if entry["model"] == "layer")
        self._observe_request(f"GET /api/deployments/{deployment_id}/gains", label="GET /api/deployments/ID/gains")
        for command in _JSON_COMMANDS:
            self.responses[command] = describe_structure(json.loads(self.run_command(f"{command} --json")))
        worker_status = self.checkout.run("worker", "status", "--json", "--data-dir", "attic")
        self.responses["localai-worker status"] = describe_structure(json.loads(worker_status))
        return {
            "metrics": self._observe_metrics(),
            "operations": describe_operations(self.http.get("/openapi.json").json()),
            "files": self.read_stored_files(),
            "weights": sorted(path.name for path in (self.directory / "attic" / "weights").glob("[!.]*")),
        }

    def observe_shutdown(self):
        """Observe the requests that unload models, remove the worker and change the token."""
        self._observe_request("POST /api/models/unload", {"model": "layer"})
        self._observe_request("POST /backend/shutdown", {"model": "tensor"})
        self._observe_request("POST /api/models/unload", {"model": "layer", "wait": False}, "POST unload, 202")
        self.worker.send_signal(signal.SIGTERM)
        self.wait_for_worker_state("left")
        self._observe_request("GET /api/cluster", label="GET /api/cluster, after the worker has left")
        self._observe_request("POST /api/admin/nodes/forget", {"node": "attic"})
        self._observe_request("POST /api/admin/token")
