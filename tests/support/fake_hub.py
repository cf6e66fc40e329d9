"""A fake Hugging Face Hub server on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub as hf
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory

COMMIT = "a" * 40


class FakeHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"content_length": len(body) if length is None else length, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if match is None:
            return self.send_body(404)
        repo, commit = match[1].lower(), hub.commit if match[2] in (None, "main") else match[2]
        if repo not in hub.repos:
            return self.send_body(404, x_error_code="RepoNotFound")
        files = hub.repos[repo] if commit == hub.commit else hub.history.get(commit)
        if files is None:
            return self.send_body(404, x_error_code="RevisionNotFound")
        if listing:
            siblings = []
            for name, data in sorted(files.items()):
                size = hub.sizes.get(name, len(data))
                lfs = {"size": size, "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
                siblings.append({"rfilename": name, "size": size, "lfs": lfs})
            return self.send_body(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if hub.gated and self.headers["authorization"] != "Bearer hf_key":
            return self.send_body(401, x_error_code="GatedRepo")
        if hub.statuses:
            return self.send_body(hub.statuses.pop(0))
        # Reject a request without a bounded range, as the real hub does for very large files.
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"] or "")):
            return self.send_body(400)
        name, data = match[3], files[match[3]]
        first, last = (0, len(data)) if hub.ignores_ranges else map(int, span.groups())
        hub.served.append((name, first))
        body = data[first : last + 1]
        return self.send_body(200 if hub.ignores_ranges else 206, hub.transform_body(body), len(body))


class FakeHub(ThreadingHTTPServer):
    """The fake hub. `files` holds the repo o/r, and `sizes` overrides the file sizes in the listing."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.sizes, self.commit, self.history = {"o/r": {}}, {}, COMMIT, {}
        self.gated, self.ignores_ranges, self.statuses, self.transform_body = False, False, [], lambda body: body
        self.requests, self.served = [], []

    @property
    def files(self):
        return self.repos["o/r"]

    @files.setter
    def files(self, files):
        self.repos["o/r"] = files

    def push_commit(self, changes):
        """Add a commit to o/r that applies `changes`."""
        self.history[self.commit] = self.files
        self.commit, self.files = f"{len(self.history):040}", self.files | changes

    def interrupt_after(self, byte_count):
        """Truncate the next response to `byte_count` bytes and gate the repo, so that the download cannot resume."""

        def truncate_body(body):
            self.gated, self.transform_body = True, lambda body: body
            return body[:byte_count]

        self.transform_body = truncate_body


@contextlib.contextmanager
def open_hub():
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def redirect_hub_client(hub):
    """Redirect huggingface_hub's requests to `hub`. The library reads HF_ENDPOINT only at import time."""

    def redirect_request(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=hub.server_port)

    hf.set_client_factory(lambda: httpx.Client(event_hooks={"request": [redirect_request]}, trust_env=False))
    try:
        yield
    finally:
        hf.set_client_factory(default_client_factory)
