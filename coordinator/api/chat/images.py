"""Replaces the images in a request with ones that the engine decodes correctly, within limits on their pixels."""

import base64
import threading
from collections import OrderedDict
from typing import NamedTuple

import trio
from blake3 import blake3

from coordinator.api.chat import content_parts
from coordinator.errors import ApiError, make_invalid_error
from coordinator.serving.engine_request import CHAT_ROUTES, Body, EngineRequest

MAX_REQUEST_PIXELS = 512_000_000
"""The engine holds all of a request's images at once, at 3 bytes a pixel."""
MAX_CONVERTED_BYTES = 96 << 20
"""The limit on a request's images in base64. The engine rejects a body of over 100 MiB."""
_CACHE_BYTES = 64 << 20
_CACHE_ENTRIES = 1024
_decode_limiter = trio.CapacityLimiter(2)


class _ConvertedImage(NamedTuple):
    pixel_count: int
    url: str
    """The converted image as a data URL, or an empty string if the original needs no conversion."""


class _ImageCache:
    """An LRU cache, because clients send a conversation's images again with every turn."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, _ConvertedImage] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get_image(self, key: bytes) -> _ConvertedImage | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def add_image(self, key: bytes, image: _ConvertedImage) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = image
                self._size += len(image.url)
            while self._size > _CACHE_BYTES or len(self._entries) > _CACHE_ENTRIES:
                self._size -= len(self._entries.popitem(last=False)[1].url)


_cache = _ImageCache()


async def convert_images(request: EngineRequest) -> int:
    """Convert the images in `request.body` in place, and return the number of bytes that this adds.

    Remote files must have been fetched. Raises ApiError for an unreadable image, unless a tool returned it.
    """
    if request.path not in CHAT_ROUTES or not request.model.mmproj:
        return 0
    pixel_count = original_size = converted_size = 0
    for message in request.body["messages"]:
        content: list[Body] = message["content"] if isinstance(message["content"], list) else []
        for index, part in enumerate(content):
            if part["type"] not in content_parts.MEDIA_PART_TYPES:
                continue
            file = part[part["type"]]
            try:
                image = await trio.to_thread.run_sync(_convert_file, file["url"], part["type"], limiter=_decode_limiter)
            except ApiError as error:
                if message["role"] != "tool":
                    raise
                content[index] = content_parts.make_omission_note(error)
                continue
            original_size += len(file["url"])
            file["url"] = image.url or file["url"]
            converted_size += len(file["url"])
            pixel_count += image.pixel_count
            if pixel_count > MAX_REQUEST_PIXELS or converted_size > MAX_CONVERTED_BYTES:
                limit = f"{MAX_REQUEST_PIXELS:,} pixels, or {MAX_CONVERTED_BYTES >> 20} MiB once converted"
                raise make_invalid_error(
                    f"The request's images are over the limit of {limit}.", "image_url", "invalid_image"
                )
    return max(0, converted_size - original_size)


def _convert_file(url: str, part_type: str) -> _ConvertedImage:
    from coordinator.api.chat import image_decoding

    key = blake3(url.encode()).digest()
    if cached := _cache.get_image(key):
        return cached
    is_image_part = part_type == "image_url"
    try:
        data = base64.b64decode(f"{url.partition(',')[2] if url.startswith('data:') else url}==", validate=False)
    except ValueError:
        raise make_invalid_error(f"The data of `{part_type}` is not valid base64.", part_type) from None
    # The engine detects a file's type from its bytes, so an image in a part of another type is limited too.
    if (pixel_count := image_decoding.count_pixels(data)) is None:
        if is_image_part:
            raise image_decoding.make_image_error("it is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file")
        return _ConvertedImage(0, "")
    converted = image_decoding.convert_image(data)
    new_url = f"data:image/*;base64,{base64.b64encode(converted or data).decode()}"
    is_unchanged = converted is None and url.startswith("data:image/") and url.endswith(new_url[12:])
    image = _ConvertedImage(pixel_count, "" if is_unchanged else new_url)
    _cache.add_image(key, image)
    return image
