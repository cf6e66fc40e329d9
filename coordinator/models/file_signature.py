"""File change detection, and an on-disk cache of parsed results keyed by file signature. All functions block.

Parsing one real GGUF header takes tens of milliseconds, so listing a large directory is fast only if each header is
parsed once. Results are stored in the cache directory, so later processes reuse them.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3

from worker.common.errors import ClusterError
from worker.common.paths import get_cache_dir

FileSignature = tuple[tuple[int, int, int, int], ...]
"""The (inode, size, mtime_ns, ctime_ns) of each file."""

MAX_CACHED_FILES = 8192
"""The capacity of the in-memory LRU caches. A scan of a directory with more files would miss on every lookup."""
_MIN_FILE_AGE_SECONDS = 0.05  # a second write within one clock tick would not change the timestamps
_CACHE_TTL_SECONDS = 90 * 24 * 3600
_PARSER_SOURCE_GLOBS = ("coordinator/models/**/*.py", "worker/common/**/*.py", "worker/engines/llama/arguments.py")


def read_signature(paths: Sequence[Path]) -> FileSignature:
    """Return the signature of `paths`. It changes on every write, and also on metadata-only changes."""
    try:
        return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths))
    except OSError as error:
        hint = f" The model is served once all of its {len(paths)} parts are there." * (len(paths) > 1)
        raise ClusterError(f"Cannot read {error.filename}: {error.strerror}.{hint}") from None
    except ValueError:
        raise ClusterError(f"{str(paths[0])!r} cannot be the name of a file.") from None


def read_cached[T](
    key: str,
    signature: FileSignature,
    value_type: Any,
    read: Callable[[], T],
    is_cacheable: Callable[[T], bool] = lambda _: True,
) -> T:
    """Return the cached `value_type` result for `key` and `signature`, calling `read` on a cache miss.

    `is_cacheable` must return False for any value that a transient error could have caused.
    """
    directory = get_cache_dir() / "headers"
    entry_path = os.path.join(directory, blake3(_hash_parser_source() + ascii((key, signature)).encode()).hexdigest(16))
    with contextlib.suppress(OSError, msgspec.DecodeError), open(entry_path, "rb") as file:
        cached: T = _get_decoder(value_type).decode(file.read())
        return cached
    is_stable = all(abs(time.time() - ctime_ns / 1e9) > _MIN_FILE_AGE_SECONDS for *_, ctime_ns in signature)
    value = read()
    if is_stable and is_cacheable(value):
        with contextlib.suppress(OSError, UnicodeError, OverflowError):
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)  # a model's settings may be private
            _prune_cache_once(directory)
            Path(entry_path).write_bytes(msgspec.msgpack.encode(value, enc_hook=os.fspath))
    return value


@functools.cache
def _get_decoder(value_type: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(value_type, dec_hook=lambda _, text: Path(text))


@functools.cache
def _hash_parser_source() -> bytes:
    """Return a digest of the parsers' source code, so that no release reads another release's cache entries."""
    root = Path(__file__).parents[2]
    paths = [path for pattern in _PARSER_SOURCE_GLOBS for path in sorted(root.glob(pattern))]
    return blake3(b"".join(path.read_bytes() for path in paths)).digest()


@functools.cache
def _prune_cache_once(directory: Path) -> None:
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _CACHE_TTL_SECONDS:
                os.unlink(entry)
