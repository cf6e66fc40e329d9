"""Fetches the remote images and audio of a request, from public IP addresses only.

The engine has no TLS, and its node may have no internet access, so the coordinator sends it the bytes.
"""

import base64
import functools
import ipaddress
import socket
import ssl

import httpx
import trio

from coordinator.api.chat.content_parts import MEDIA_PART_TYPES
from coordinator.errors import ApiError, make_invalid_error
from coordinator.serving.engine_request import CHAT_ROUTES, Body, EngineRequest

MAX_BYTES = 32 << 20
"""The limit on the total size of a request's remote files."""
TIMEOUT_SECONDS = 30
_MAX_REDIRECTS = 5
_CONNECT_TIMEOUT_SECONDS = 5
_HEADERS = {"user-agent": "localai-cluster", "accept-encoding": "identity"}
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST_NETWORK = ipaddress.ip_network("2000::/3")
_fetch_limiter = trio.CapacityLimiter(4)


def is_public_address(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64_NETWORK else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public_address(str(inner))
        return address in _GLOBAL_UNICAST_NETWORK and address.is_global
    return address.is_global and not address.is_multicast and address.packed[:3] != b"\xc0\0\0"


async def inline_remote_media(request: EngineRequest) -> int:
    """Replace each remote URL in `request.body` with a data URL, and return the number of bytes that this adds."""
    if request.path not in CHAT_ROUTES or not request.model.mmproj:
        return 0
    contents = (message["content"] for message in request.body["messages"] if isinstance(message["content"], list))
    files: list[Body] = [
        part[part["type"]] for content in contents for part in content if part["type"] in MEDIA_PART_TYPES
    ]
    # The engine interprets a value without a URL scheme as base64 or as a local file.
    remote = [file for file in files if not file["url"].startswith("data:") and ":" in file["url"][:16]]
    if not remote:
        return 0
    size = 0
    with trio.move_on_after(TIMEOUT_SECONDS):
        async with _fetch_limiter:
            for file in remote:
                data = await fetch_url(file["url"], MAX_BYTES - size)
                size += len(data)
                file["url"] = f"data:image/*;base64,{base64.b64encode(data).decode()}"
            return size * 4 // 3
    raise _make_fetch_error(f"the request's files did not arrive within {TIMEOUT_SECONDS} s")


async def fetch_url(url_text: str, max_bytes: int) -> bytes:
    """Download at most `max_bytes`, following redirects. The caller must apply a timeout."""
    try:
        url = httpx.URL(url_text)
        for _ in range(1 + _MAX_REDIRECTS):
            if isinstance(result := await _fetch_once(url, max_bytes), bytes):
                return result
            url = result
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        raise _make_fetch_error(_get_error_message(error)) from None
    raise _make_fetch_error(f"it redirects more than {_MAX_REDIRECTS} times")


async def _fetch_once(url: httpx.URL, max_bytes: int) -> bytes | httpx.URL:
    """Return the body or the redirect URL. Connect only to the checked addresses, to prevent DNS rebinding."""
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise _make_fetch_error("only a valid http:, https: or data: URL can be read")
    address_infos = await trio.socket.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(address_info[4][0]) for address_info in address_infos))
    if not all(map(is_public_address, addresses)):
        raise _make_fetch_error(f"{url.host[:200]} is not a public address")
    for address in addresses[:-1]:
        try:
            return await _fetch_from_address(address, url, max_bytes)
        except httpx.ConnectError, httpx.ConnectTimeout:
            continue
    return await _fetch_from_address(addresses[-1], url, max_bytes)


async def _fetch_from_address(address: str, url: httpx.URL, max_bytes: int) -> bytes | httpx.URL:
    headers = _HEADERS | {"host": url.netloc.decode()}
    timeouts = httpx.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS)
    options = {"sni_hostname": url.raw_host.decode()}
    async with (
        httpx.AsyncClient(
            verify=await trio.to_thread.run_sync(_get_tls_context), trust_env=False, timeout=timeouts
        ) as client,
        client.stream("GET", url.copy_with(host=address), headers=headers, extensions=options) as response,
    ):
        if response.has_redirect_location:
            return url.join(response.headers["location"])
        if not response.is_success:
            raise _make_fetch_error(f"{url.host[:200]} answered with status {response.status_code}")
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > max_bytes:
                raise _make_fetch_error(f"the request's files are over the limit of {MAX_BYTES >> 20} MiB")
        return bytes(data)


def _get_error_message(error: BaseException) -> str:
    """Return the first non-empty message in the exception chain. A TLS error is wrapped in several empty exceptions."""
    while not str(error) and (cause := error.__cause__ or error.__context__):
        error = cause
    return str(error)[:200] or type(error).__name__


@functools.cache
def _get_tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _make_fetch_error(cause: str) -> ApiError:
    return make_invalid_error(f"A file cannot be fetched from its URL: {cause}.", "image_url", "invalid_image_url")
