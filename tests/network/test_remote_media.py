"""Image fetching by URL. The web server has a public address inside a network namespace with no external route."""

import base64
import contextlib
import datetime
import http.server
import socket
import ssl
import threading
from types import SimpleNamespace

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from coordinator.api.chat import remote_media
from coordinator.errors import ApiError
from coordinator.serving.engine_request import CHAT, EngineRequest
from tests.support.network_lab import LINK_PROFILES, NetworkLab

PUBLIC_ADDRESS, IMAGE_DATA = "11.0.0.1", b"a picture"
DNS_RECORDS = {"pictures.test": [PUBLIC_ADDRESS], "other.test": [PUBLIC_ADDRESS], "inside.test": ["127.0.0.1"]}
DNS_RECORDS["both.test"] = [PUBLIC_ADDRESS, "127.0.0.1"]


class FakeResolver:
    """A resolver for `DNS_RECORDS`. `rebinding.test` resolves to a public address only on the first lookup."""

    def __init__(self):
        self.rebinding_addresses = iter([PUBLIC_ADDRESS])

    async def getaddrinfo(self, host, port, *_):
        addresses = (
            [next(self.rebinding_addresses, "127.0.0.1")] if host == b"rebinding.test" else DNS_RECORDS[host.decode()]
        )
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port or 0)) for address in addresses]


class ImageRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.local_addresses.append(self.connection.getsockname()[0])
        path, _, target = self.path.partition("?")
        self.send_response({"/away": 302, "/loop": 302, "/missing": 404}.get(path, 200))
        self.send_header("location", target or self.path)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(IMAGE_DATA)
            while path in ("/endless", "/slow"):
                self.wfile.write(b"x" * (1 << 20 if path == "/endless" else 1))
                threading.Event().wait(0.05 * (path == "/slow"))


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=pictures.test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("pictures.test")]), critical=False)
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + key_pem)


@pytest.fixture(scope="module")
def web_server(tmp_path_factory):
    """Yield the network lab, and the local address of each connection that its HTTP servers have accepted."""
    write_certificate(certificate := tmp_path_factory.mktemp("web_server") / "certificate.pem")
    tls, local_addresses = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(certificate)
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(NetworkLab(1, LINK_PROFILES["lan"]))
        lab.run_command(0, "ip", "address", "add", f"{PUBLIC_ADDRESS}/32", "dev", "lo")
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SSL_CERT_FILE", str(certificate))
        stack.callback(remote_media._get_tls_context.cache_clear)
        for port in (80, 443):
            with lab.enter_host(0):
                server = stack.enter_context(http.server.ThreadingHTTPServer(("0.0.0.0", port), ImageRequestHandler))
            server.local_addresses = local_addresses
            if port == 443:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            stack.callback(server.shutdown)
        yield lab, local_addresses
    assert set(local_addresses) == {PUBLIC_ADDRESS}


def fetch_image(web_server, url):
    file = {"url": url}
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": file}]}]}

    async def main():
        trio.socket.set_custom_hostname_resolver(FakeResolver())
        await remote_media.inline_remote_media(EngineRequest(SimpleNamespace(mmproj=True), CHAT, body))

    with web_server[0].enter_host(0):
        trio.run(main)
    return base64.b64decode(file["url"].removeprefix("data:image/*;base64,"))


@pytest.mark.full
@pytest.mark.parametrize(
    "url", ["https://pictures.test/a", "HTTP://other.test/away?https://pictures.test/a", "http://rebinding.test/a"]
)
def test_fetch_uses_validated_address(web_server, url):
    assert fetch_image(web_server, url) == IMAGE_DATA and web_server[1][-1] == PUBLIC_ADDRESS


@pytest.mark.full
@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("http://127.0.0.1/a", "not a public address"),
        ("http://[::ffff:127.0.0.1]/a", "not a public address"),
        ("https://inside.test/a", "not a public address"),
        ("http://both.test/a", "not a public address"),
        ("https://pictures.test/away?http://inside.test/a", "not a public address"),
        ("https://pictures.test/away?file:///a.png", "only a valid http"),
        ("https://other.test/a", "CERTIFICATE_VERIFY_FAILED"),
        ("https://pictures.test/missing", "status 404"),
        ("https://pictures.test/loop", "redirects more than"),
        ("http://pictures.test/endless", "over the limit"),
        ("http://pictures.test/slow", "did not arrive"),
        ("http://pictures.test:99999/a", "only a valid http"),
    ],
)
def test_unsafe_url_is_refused(web_server, monkeypatch, url, expected_message):
    if url.endswith("slow"):
        monkeypatch.setattr(remote_media, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(ApiError, match=expected_message):
        fetch_image(web_server, url)
    assert "127.0.0.1" not in web_server[1]


def test_is_public_handles_every_notation():
    """The addresses are only classified. No connection is made."""
    private_addresses = [
        "0.0.0.0",
        "10.0.0.1",
        "100.64.0.1",
        "169.254.0.1",
        "172.16.0.1",
        "192.0.0.9",
        "198.18.0.1",
        "224.0.0.1",
    ]
    wrapped = [f"{prefix}{address}" for prefix in ("", "::", "::ffff:", "64:ff9b::") for address in private_addresses]
    others = ["::1", "fe80::1%eth0", "fec0::1", "fd00::1", "ff0e::1", "2002:a00:1::", "2001::1", "64:ff9b:1::1"]
    assert [address for address in (*wrapped, *others) if remote_media.is_public_address(address)] == []
    assert all(map(remote_media.is_public_address, (PUBLIC_ADDRESS, f"64:ff9b::{PUBLIC_ADDRESS}", "2600::1")))
