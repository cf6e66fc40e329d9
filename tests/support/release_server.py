"""A mirror of llama.cpp's release archives on loopback, packed from local builds as the release workflow packs them."""

import contextlib
import hashlib
import io
import re
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from worker.protocol.messages import LLAMA_BUILD


def pack_archive(paths, members=()):
    """Return an archive of the files `paths` under the release's directory, followed by (TarInfo, bytes) `members`."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=1) as tar:
        for path in paths:
            info = tar.gettarinfo(path, f"llama-{LLAMA_BUILD}/{path.name}")
            tar.addfile(info, io.BytesIO(path.read_bytes()) if info.isfile() else None)
        for info, data in members:
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        server.requests.append(name)
        if name not in server.files:
            return self.send_error(404)
        fault = server.faults[name].pop(0) if server.faults.get(name) else None
        if fault == "hang":
            return server.stop_event.wait()
        offset = int(match[1]) if (match := re.match(r"bytes=(\d+)-", self.headers.get("range", ""))) else 0
        offset *= fault != "ignore range"
        body = server.files[name][offset:]
        self.send_response(206 if offset else 200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            if fault == "trickle":
                while not server.stop_event.wait(0.05):
                    self.wfile.write(b"\0")
            self.wfile.write(body[: len(body) // 2] if fault in ("disconnect", "stall") else body)
        if fault == "stall":
            server.stop_event.wait()


class ReleaseServer(ThreadingHTTPServer):
    """Serves `files` by name. `faults` has a list for each name, from which each request takes one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mirror"
        self.files, self.faults, self.requests, self.stop_event = {}, {}, [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def add_archive(self, name, data):
        self.files[name] = data
        line = f"{hashlib.sha256(data).hexdigest()}  {name}\n"
        self.files["SHA256SUMS"] = self.files.get("SHA256SUMS", b"") + line.encode()

    def __exit__(self, *_):
        self.stop_event.set()
        self.shutdown()
        self.server_close()
