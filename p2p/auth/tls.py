"""The direct transport for streams: mutual TLS 1.3 over TCP.

The certificate authority's key is derived from the token, so each node signs its own certificate and a completed
handshake proves that both ends hold the token.
"""

import contextlib
import datetime
import functools
import hashlib
import socket
import ssl
import sys
import tempfile
import weakref
from collections.abc import Callable

import trio
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from p2p import tcp_retransmission
from p2p.address import Address
from p2p.auth.admission import MAX_HANDSHAKE_MESSAGE_BYTES
from p2p.auth.tls_socket import TlsSocket
from p2p.auth.token import Token
from p2p.errors import P2pError
from p2p.sockets import FastSocketStream

_CA_NAME = "localai-cluster"
_HANDSHAKE_RECORD = 22
_HELLO_HEADER_BYTES = 9  # a record's type, version and length, then a handshake message's type and length


def _get_server_name(node_id: str) -> str:
    return f"{hashlib.sha256(node_id.encode()).hexdigest()[:40]}.invalid"


def _create_certificate(subject: str, key: Ed25519PrivateKey, ca_key: Ed25519PrivateKey) -> bytes:
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _CA_NAME)]),
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # The certificate must be valid even if a machine's clock is wrong.
        not_valid_before=datetime.datetime(1960, 1, 1),
        not_valid_after=datetime.datetime(9999, 1, 1),
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=key is ca_key, path_length=None), critical=True)
    server_name = x509.DNSName(_get_server_name(subject))
    builder = builder.add_extension(x509.SubjectAlternativeName([server_name]), critical=False)
    return builder.sign(ca_key, None).public_bytes(serialization.Encoding.PEM)


async def _check_client_hello(tcp_stream: trio.SocketStream) -> None:
    """Refuse an oversized ClientHello by its header, because OpenSSL allocates the declared length at once."""
    header = await tcp_stream.socket.recv(_HELLO_HEADER_BYTES, socket.MSG_PEEK)
    record_size, hello_size = int.from_bytes(header[3:5]), int.from_bytes(header[6:9])
    # Every node sends the message as one record, so its header cannot be split.
    if len(header) < _HELLO_HEADER_BYTES or header[0] != _HANDSHAKE_RECORD or record_size != hello_size + 4:
        raise P2pError(f"a connection began with {header!r}; expected a TLS ClientHello in one record")
    if hello_size > MAX_HANDSHAKE_MESSAGE_BYTES:
        raise P2pError(f"a ClientHello of {hello_size} bytes is over the limit of {MAX_HANDSHAKE_MESSAGE_BYTES}")


class TlsCredentials:
    """A node's client and server TLS contexts for one token."""

    def __init__(self, token: Token, node_id: str) -> None:
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._is_revoked = False
        ca_key = Ed25519PrivateKey.from_private_bytes(token.derive_key("lane authority"))
        key = Ed25519PrivateKey.generate()
        key_pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        self._client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server_context.num_tickets = 0
        with tempfile.NamedTemporaryFile() as file:  # the ssl module loads keys only from files
            file.write(key_pem + _create_certificate(node_id, key, ca_key))
            file.flush()
            for context in (self._client_context, self._server_context):
                context.sslsocket_class = TlsSocket
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_cert_chain(file.name)
                context.load_verify_locations(cadata=_create_certificate(_CA_NAME, ca_key, ca_key).decode())

    async def connect(self, address: Address, node_id: str) -> trio.abc.Stream:
        """Open a TLS connection to `address`. The handshake fails unless the server's certificate is for `node_id`."""
        wrap_socket = functools.partial(self._client_context.wrap_socket, server_hostname=_get_server_name(node_id))
        return await self._start_tls(await trio.open_tcp_stream(*address), wrap_socket)

    async def accept(self, tcp_stream: trio.SocketStream) -> trio.abc.Stream:
        try:
            await _check_client_hello(tcp_stream)
        except BaseException:
            await trio.aclose_forcefully(tcp_stream)
            raise
        return await self._start_tls(tcp_stream, functools.partial(self._server_context.wrap_socket, server_side=True))

    def revoke(self) -> None:
        """Shut down every connection that uses these credentials, including those still in their handshake."""
        self._is_revoked = True
        for sock in self._sockets:
            # An RPC proxy's thread may be using the socket, so only its owner may free the descriptor and TLS state.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    async def _start_tls(
        self, tcp_stream: trio.SocketStream, wrap_socket: Callable[..., ssl.SSLSocket]
    ) -> trio.abc.Stream:
        tcp_stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a NAT drops idle connections
        if sys.platform == "linux":
            tcp_stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 100)
        wrap_socket = functools.partial(wrap_socket, do_handshake_on_connect=False)
        stream = FastSocketStream.from_trio_stream(tcp_stream, wrap_socket)
        self._sockets.add(stream.socket)
        tcp_retransmission.limit_retransmission_timeout(stream.socket)
        try:
            if self._is_revoked:
                raise P2pError("the token has been changed")
            await stream.do_handshake()
        except BaseException:
            await trio.aclose_forcefully(stream)
            raise
        return stream
