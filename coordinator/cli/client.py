"""HTTP client with which commands call a running coordinator."""

import contextlib
import json
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import httpx
import msgspec

from coordinator import certificates
from coordinator.serving import sse
from coordinator.settings import DEFAULT_ADDRESS, CoordinatorSettings, build_url
from p2p.address import Address
from worker.common.errors import ClusterError

_READ_TIMEOUT_SECONDS = 30  # a slow response does not hit this, because the coordinator sends keep-alives


class NoCoordinatorError(ClusterError):
    """Nothing listens at the address, or another program does. Not raised for an unresponsive coordinator."""


class CoordinatorClient:
    def __init__(self, url: str, key: str | None = None, certificate: Path | None = None) -> None:
        """Over HTTPS, trust only `certificate` if it is given, and otherwise the system's authorities."""
        self.url = url
        headers = {"authorization": f"Bearer {key}"} if key else {}
        if url.startswith("https:"):
            tls_context = (
                certificates.create_pinned_context(certificate) if certificate else ssl.create_default_context()
            )
        else:  # loading the authorities would dominate the run time of a short command
            tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._http = httpx.Client(
            base_url=url, headers=headers, timeout=_READ_TIMEOUT_SECONDS, trust_env=False, verify=tls_context
        )
        self.is_local = Address(self._http.base_url.host, 0).is_loopback
        self.is_foreign = not self.is_local
        """Whether `url` is known to differ from the address of the coordinator that owns the data directory."""

    @classmethod
    def from_settings(cls, settings: CoordinatorSettings) -> Self:
        """Create a client for --address, or by default for the coordinator that last used the data directory.

        The stored admin key is sent only to that coordinator, never to another address.
        """

        def read_stored_value(name: str) -> str | None:
            with contextlib.suppress(OSError):
                return (settings.data_dir / name).read_text().strip()
            return None

        stored_url = read_stored_value("address")
        url = build_url(settings.address, has_tls=bool(settings.tls_cert))
        if stored_url and (settings.address == DEFAULT_ADDRESS or stored_url == url.replace("http:", "https:", 1)):
            url = stored_url
        keys = (settings.admin_key, read_stored_value("admin-key") if url == stored_url else None, *settings.api_key)
        certificate = certificates.get_pin_path(settings.data_dir) if url == stored_url else settings.tls_cert
        client = cls(url, next(filter(None, keys), None), certificate)
        if stored_url is not None:
            client.is_foreign = url != stored_url
        return client

    def build_wrong_server_error(self) -> NoCoordinatorError:
        return NoCoordinatorError(f"What answers at {self.url} is not a coordinator. Give its --address.")

    @contextlib.contextmanager
    def _open_request(self, path: str, body: object = None, accept: str = "*/*") -> Iterator[httpx.Response]:
        method = "GET" if body is None else "POST"
        try:
            with self._http.stream(method, path, json=body, headers={"accept": accept}) as response:
                if response.is_error:
                    error_body = json.loads(response.read())
                    # LocalAI and llama-server use the same default port, and their errors lack only the `type` field.
                    raise ClusterError(error_body["error"]["message"]) if error_body["type"] == "error" else KeyError
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "Give a copy of its certificate with --tls-cert."
                raise ClusterError(f"The certificate of {self.url} is not trusted ({error}). {advice}") from None
            hint = "Start one with `localai-coordinator serve`, or give its --address."
            raise NoCoordinatorError(f"No coordinator answers at {self.url} ({error}). {hint}") from None
        except httpx.TransportError as error:
            raise ClusterError(
                f"The coordinator at {self.url} stopped answering ({error}).{self._get_scheme_hint()}"
            ) from None
        except json.JSONDecodeError, UnicodeDecodeError, msgspec.DecodeError, KeyError, TypeError:
            raise self.build_wrong_server_error() from None

    def _get_scheme_hint(self) -> str:
        return " If it serves HTTPS, start --address with https://." if self.url.startswith("http:") else ""

    def get(self, path: str) -> Any:
        with self._open_request(path) as response:
            return json.loads(response.read())

    def post(self, path: str, body: object) -> Any:
        with self._open_request(path, body) as response:
            return json.loads(response.read())

    def wait_for_result(self, path: str, body: object = None) -> Any:
        """Return the result of a request that may take hours. The request times out only if keep-alives stop."""
        for result in self._stream_events(path, body):
            return result
        raise ClusterError(f"The coordinator at {self.url} ended its reply early.")

    def stream_chat(self, model: str, messages: list[dict[str, str]], **options: object) -> Iterator[dict[str, Any]]:
        return self._stream_events(
            "/v1/chat/completions", {"model": model, "messages": messages, "stream": True, **options}
        )

    def stream_text_completion(self, model: str, prompt: str, **options: object) -> Iterator[dict[str, Any]]:
        return self._stream_events("/v1/completions", {"model": model, "prompt": prompt, "stream": True, **options})

    def _stream_events(self, path: str, body: object) -> Iterator[dict[str, Any]]:
        with self._open_request(path, body, "text/event-stream") as response:
            for chunk in sse.iter_payloads(response.iter_bytes()):
                if "error" in chunk:
                    raise ClusterError(chunk["error"]["message"])
                yield chunk
