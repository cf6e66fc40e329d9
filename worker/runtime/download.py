"""Verified downloads of llama.cpp's release archives, from GitHub or from the mirror that LOCALAI_RUNTIME_URL names."""

import hashlib
import io
import os
import re
from pathlib import Path
from typing import BinaryIO

import httpx
import msgspec
import trio

from worker.common.errors import ClusterError
from worker.common.progress import ProgressCallback
from worker.protocol.messages import LLAMA_BUILD

RELEASE_URL = f"https://github.com/ggml-org/llama.cpp/releases/download/{LLAMA_BUILD}"
LISTING_URL = f"https://api.github.com/repos/ggml-org/llama.cpp/releases/tags/{LLAMA_BUILD}"
DIGESTS_PATH = Path(__file__).with_name("SHA256SUMS")
STALL_TIMEOUT_SECONDS = 10.0
MAX_ARCHIVE_BYTES = 4 << 30  # the largest, which has CUDA 12's libraries, is 600 MB
_MAX_LISTING_BYTES = 4 << 20
_MIN_BYTES_PER_SECOND = 16 << 10
_MAX_ATTEMPTS = 5
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class _Asset(msgspec.Struct):
    name: str
    digest: str | None = None


class _Listing(msgspec.Struct):
    assets: list[_Asset]


class _NotFoundError(ClusterError):
    pass


class _InterruptedError(ClusterError):
    """A failure after part of the body has arrived, which a range request can resume."""


def parse_digests(text: str) -> dict[str, str]:
    """Return the digests by file name, from text in the format of `sha256sum`."""
    matches = re.finditer(r"(?m)^[ \t]*([0-9a-fA-F]{64})[ \t]+\*?(?:\./)?(\S+)", text)
    return {match[2]: match[1].lower() for match in matches}


def _get_mirror_url() -> httpx.URL | None:
    if not (text := os.environ.get("LOCALAI_RUNTIME_URL", "").strip().rstrip("/")):
        return None
    try:
        if (url := httpx.URL(f"{text}/")).scheme in ("http", "https") and url.host:
            return url
    except httpx.InvalidURL:
        pass
    raise ClusterError("LOCALAI_RUNTIME_URL must be an address that starts with https:// or http://")


async def download_archive(name: str, path: Path, report: ProgressCallback) -> None:
    """Write the archive `name` to `path`. Raise ClusterError if the transfer fails or its SHA-256 digest is wrong."""
    mirror = _get_mirror_url()
    url = (mirror or httpx.URL(f"{RELEASE_URL}/")).join(name)
    # A proxy is for other hosts. `_fetch_url` has the time limit.
    async with httpx.AsyncClient(follow_redirects=True, timeout=None, trust_env=not _is_loopback(url)) as client:
        expected = await _find_digest(client, mirror, name)
        with path.open("w+b") as file:
            for attempt in range(1, _MAX_ATTEMPTS + 1):
                try:
                    await _fetch_url(client, url, file, MAX_ARCHIVE_BYTES, report)
                    break
                except _InterruptedError:
                    if attempt == _MAX_ATTEMPTS:
                        raise
            file.seek(0)
            actual = hashlib.file_digest(file, "sha256").hexdigest()
    if actual != expected:
        raise ClusterError(f"{name} is truncated or altered: its SHA-256 digest is {actual}, not {expected}")


def _is_loopback(url: httpx.URL) -> bool:
    return url.host in _LOOPBACK_HOSTS


async def _find_digest(client: httpx.AsyncClient, mirror: httpx.URL | None, name: str) -> str:
    """Return the digest of `name`. A mirror's own list is used only if nobody on the network can have changed it."""
    digests = parse_digests(DIGESTS_PATH.read_text())
    if mirror and (mirror.scheme == "https" or _is_loopback(mirror)):
        try:
            body = await _fetch_listing(client, mirror.join(DIGESTS_PATH.name))
            digests |= parse_digests(body.decode("utf-8-sig", "replace"))
        except _NotFoundError:
            pass
    elif not mirror and name not in digests:
        try:
            listing = msgspec.json.decode(await _fetch_listing(client, httpx.URL(LISTING_URL)), type=_Listing)
        except msgspec.DecodeError as error:
            raise ClusterError(f"{LISTING_URL} is not a release listing: {error}") from None
        digests = {asset.name: asset.digest.removeprefix("sha256:") for asset in listing.assets if asset.digest}
    if name not in digests:
        advice = ". List it in SHA256SUMS on a mirror with HTTPS" if mirror else ""
        raise ClusterError(f"no digest of {name} is known{advice}")
    return digests[name]


async def _fetch_listing(client: httpx.AsyncClient, url: httpx.URL) -> bytes:
    await _fetch_url(client, url, body := io.BytesIO(), _MAX_LISTING_BYTES, lambda _: None)
    return body.getvalue()


async def _fetch_url(
    client: httpx.AsyncClient, url: httpx.URL, file: BinaryIO, max_bytes: int, report: ProgressCallback
) -> None:
    """Write the body of `url` to `file`, resuming after the bytes that it already has."""
    label, offset, start_time = url.copy_with(username=None, password=None), file.tell(), trio.current_time()
    headers = {"accept-encoding": "identity", **({"range": f"bytes={offset}-"} if offset else {})}
    try:
        with trio.fail_after(STALL_TIMEOUT_SECONDS) as scope:
            async with client.stream("GET", url, headers=headers) as response:
                if not response.is_success:
                    error_class = _NotFoundError if response.status_code in (403, 404) else ClusterError
                    raise error_class(f"{label} answers with status {response.status_code}")
                if response.status_code != 206:  # the server has ignored the range
                    offset = file.truncate(file.seek(0))
                total_bytes = offset + int(response.headers.get("content-length", 0))
                async for block in response.aiter_raw():
                    if max(total_bytes, file.tell() + len(block)) > max_bytes:
                        raise ClusterError(f"{label} is over the limit of {max_bytes >> 20} MiB")
                    file.write(block)
                    report(file.tell() / total_bytes if total_bytes > offset else 0)
                    slowest_time = start_time + (file.tell() - offset) / _MIN_BYTES_PER_SECOND
                    scope.deadline = min(trio.current_time(), slowest_time) + STALL_TIMEOUT_SECONDS
    except trio.TooSlowError:
        raise ClusterError(f"{label} has stalled for {STALL_TIMEOUT_SECONDS:g} s") from None
    except httpx.HTTPError as error:
        error_class = _InterruptedError if file.tell() > offset else ClusterError
        raise error_class(f"{label} cannot be fetched: {str(error).rstrip('.') or type(error).__name__}") from None
