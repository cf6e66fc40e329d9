"""Tests of the API over HTTPS, with self-signed certificates."""

import datetime
import socket
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from coordinator.api.http.tls import ServerCertificate
from coordinator.certificates import create_pinned_context
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, build_chat_request, complete_reference_chat, run_cli
from tests.support.harness import wait_until
from worker.common.errors import ClusterError


def write_certificate(directory, encryption=None):
    """Write a certificate for cluster.example and its key, and return their paths."""
    directory.mkdir(exist_ok=True)
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=cluster.example")
    validity = (now - datetime.timedelta(days=1), now + datetime.timedelta(days=1))
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    certificate = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("cluster.example")]), False)
    paths, pem = (directory / "cert.pem", directory / "key.pem"), serialization.Encoding.PEM
    paths[0].write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    key_format = serialization.PrivateFormat.PKCS8
    paths[1].write_bytes(key.private_bytes(pem, key_format, encryption or serialization.NoEncryption()))
    return paths


def test_https_serves_clients_and_commands(harness, tiny_model, tmp_path):
    certificate, key = write_certificate(tmp_path / "tls")
    server = harness.start_coordinator(tiny_model, *SMALL_CONTEXT_FLAGS, "--tls-cert", certificate, "--tls-key", key)
    address, url = server.url.removeprefix("http://"), server.url.replace("http:", "https:")

    def connect():
        return httpx.Client(base_url=url, verify=create_pinned_context(certificate), timeout=60, trust_env=False)

    with connect() as client:
        wait_until(lambda: client.get("/readyz").status_code == 200, 180)
        response = client.post("/v1/chat/completions", json=build_chat_request(), headers={"origin": url})
    assert response.json()["choices"][0]["message"]["content"] == complete_reference_chat(harness, tiny_model)
    with socket.create_connection(address.split(":"), 60) as plain:
        plain.sendall(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b"HTTP" not in plain.recv(1000)

    local, remote = ("--data-dir", harness.directory / "main"), ("--data-dir", tmp_path / "other")
    assert "tiny" in run_cli("coordinator", "requests", *local).stdout
    assert "admin" in run_cli("coordinator", "keys", "list", *local, "--address", address).stdout
    assert "tiny" in run_cli("coordinator", "status", *remote, "--address", url, "--tls-cert", certificate).stdout
    assert "is not trusted" in run_cli("coordinator", "status", *remote, "--address", url).stderr
    assert "https://" in run_cli("coordinator", "status", *remote, "--address", address).stderr

    write_certificate(tmp_path / "tls")
    with connect() as client:
        assert client.get("/healthz").status_code == 200
    key.write_text("half written")
    assert "tiny" in run_cli("coordinator", "status", *local).stdout
    assert "The previous certificate stays in use" in server.log


def test_saved_file_variants_load(tmp_path):
    paths = write_certificate(tmp_path)
    for path in paths:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert isinstance(ServerCertificate(*paths, tmp_path / "pin").get_context(), ssl.SSLContext)
    assert create_pinned_context(tmp_path / "pin").cert_store_stats()["x509"] == 1


def test_unusable_files_are_named(tmp_path):
    (certificate, key), (_, other_key) = write_certificate(tmp_path / "a"), write_certificate(tmp_path / "b")
    encrypted = write_certificate(tmp_path / "c", serialization.BestAvailableEncryption(b"passphrase"))
    for paths, message in (
        ((key, certificate), "has no certificate in PEM format"),
        ((certificate, other_key), "is not the PEM key of"),
        ((certificate, tmp_path / "absent"), "absent for HTTPS: No such file"),
        (encrypted, "is encrypted"),
    ):
        with pytest.raises(ClusterError, match=message):
            ServerCertificate(*paths, tmp_path / "pin")
    options = ("--data-dir", tmp_path / "data", "--address", "127.0.0.1:0", "--listen", "127.0.0.1:0")
    assert "needs both" in run_cli("coordinator", "serve", *options, "--tls-cert", certificate).stderr
