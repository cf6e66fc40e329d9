"""Resumable downloads with checksum verification. All functions block.

`hf_hub_download` deletes its partial file when interrupted, which can lose hours of transfer. This module therefore
sends range requests through huggingface_hub's session, which preserves the endpoint, token, proxy and offline settings.
"""

import contextlib
import hashlib
import logging
import math
import os
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hf
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]  # its __all__ is computed

from coordinator.models.hub.background_reader import POLL_SECONDS, read_in_background
from coordinator.models.hub.download_progress import ChecksumError
from coordinator.models.hub.repo_listing import READ_TIMEOUT_SECONDS, HubFile, RepoListing
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)

ByteProgressCallback = Callable[[int], None]
"""Receives the number of bytes processed since the previous call."""

# The hub's CDN refuses to send a very large file in one response. Each range also gets a freshly signed URL.
_RANGE_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 20
# Five minutes in total, for a router restart or a rate limit. Any progress resets the sequence.
_RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)


def summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def download_file(listing: RepoListing, name: str, partial: Path, on_progress: ByteProgressCallback) -> None:
    """Download the remaining bytes of file `name`, and append them to `partial`."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as target:
        start = 0
        for segment in listing.files[name]:
            _download_segment(listing, segment, target, start, on_progress)
            start += segment.size
        target.flush()
        os.fsync(target.fileno())


def read_range(listing: RepoListing, name: str, start: int, end: int) -> bytes:
    """Return bytes [`start`, `end`) of the file's first segment. Does not retry; propagates huggingface_hub errors."""
    segment, data = listing.files[name][0], bytearray()
    if start < (end := min(end, segment.size)):
        with contextlib.closing(_stream_range(listing, segment, start, end)) as blocks:
            while len(data) < end - start and (block := next(blocks, None)):
                data += block
    return bytes(data[: end - start])


def find_corrupt_offset(listing: RepoListing, name: str, path: Path, on_progress: ByteProgressCallback) -> int | None:
    """Return the offset of the first segment with a wrong checksum, or None if all are valid."""
    with path.open("rb") as content:
        for segment in listing.files[name]:
            start, digest = content.tell(), hashlib.sha256()
            while block := content.read(min(_BLOCK_BYTES, start + segment.size - content.tell())):
                digest.update(block)
                on_progress(len(block))
            if segment.sha256 not in (None, digest.hexdigest()):
                return start
    return None


def verify_checksums(listing: RepoListing, name: str, partial: Path, on_progress: ByteProgressCallback) -> None:
    """Truncate `partial` at its first corrupt segment, so that a retry refetches it, and raise ChecksumError if so."""
    if (start := find_corrupt_offset(listing, name, partial, on_progress)) is not None:
        os.truncate(partial, start)
        raise ChecksumError(f"{name} from {listing.repo} has the wrong checksum, and was discarded. Try again.")


def _download_segment(
    listing: RepoListing, segment: HubFile, target: BinaryIO, start: int, on_progress: ByteProgressCallback
) -> None:
    """Download the rest of `segment`, which begins at offset `start` in `target`. Retry transient errors.

    `on_progress` is also called while no data arrives, so that a cancelled download releases its repo's lock promptly.
    """
    delays = iter(_RETRY_DELAYS_SECONDS)
    while (offset := target.tell() - start) < segment.size:
        try:
            stream = _stream_range(listing, segment, offset, min(offset + _RANGE_BYTES, segment.size))
            with contextlib.closing(read_in_background(stream)) as blocks:
                for block in blocks:
                    if block:
                        target.write(block)
                        delays = iter(_RETRY_DELAYS_SECONDS)
                    else:
                        target.flush()
                    on_progress(len(block))
            if target.tell() - start == offset:
                raise httpx.ReadError("the hub sent nothing")
        except (httpx.TransportError, HfHubHTTPError) as error:
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if status is not None and status < 500 and status not in (408, 429):
                raise
            if (delay := next(delays, None)) is None:
                advice = "What has arrived is kept, and the next try resumes."
                raise ClusterError(
                    f"The download of {segment.name} failed: {summarize_error(error)}. {advice}"
                ) from error
            log.warning(
                "The download of %s stopped: %s. Resuming in %d s.", segment.name, summarize_error(error), delay
            )
            target.flush()
            for _ in range(math.ceil(delay / POLL_SECONDS)):
                time.sleep(POLL_SECONDS)
                on_progress(0)


def _stream_range(listing: RepoListing, segment: HubFile, start: int, end: int) -> Generator[bytes]:
    """Yield the bytes of `segment` from `start` to `end`, or to the segment's end if the server ignores the range."""
    range_headers = {"range": f"bytes={start}-{end - 1}", "accept-encoding": "identity"}
    headers = build_hf_headers(token=listing.token, headers=range_headers)
    with hf.get_session().stream(
        "GET", listing.get_url(segment), headers=headers, timeout=READ_TIMEOUT_SECONDS
    ) as response:
        hf.hf_raise_for_status(response)
        offset = start if response.status_code == 206 else 0  # a mirror may ignore the range and send the whole file
        for block in response.iter_bytes():
            if data := block[max(0, start - offset) : max(0, segment.size - offset)]:
                yield data
            offset += len(block)
