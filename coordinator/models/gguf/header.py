"""Parser for a GGUF file's metadata and tensor table.

gguf.GGUFReader is not used, because it takes seconds to parse a vocabulary and holds the GIL throughout.
"""

import functools
import math
import mmap
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3
from gguf.constants import GGML_QUANT_SIZES

from worker.common.errors import ClusterError

_SCALAR_FORMATS = dict(
    zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), (struct.Struct(f"<{c}") for c in "BbHhIif?Qqd"), strict=True)
)
_U32, _STRING, _ARRAY, _U64 = 4, 8, 9, 10
_MAX_PARSED_ARRAY_LENGTH = 1024
_FIRST_COMPARED_TOKEN = 5  # llama.cpp lets the first tokens of a draft differ
_COPY_GRACE_SECONDS = 10
_QUANT_BLOCK_SIZES = {int(ggml_type): sizes for ggml_type, sizes in GGML_QUANT_SIZES.items()}
_STRING_ARRAY_CACHE: dict[tuple[int, bytes], tuple[int, bytes]] = {}
"""The (byte size, digest) of each long string array skipped so far, keyed by its length and first bytes."""


class _TruncatedFileError(ClusterError):
    def __init__(self, name: str, detail: str) -> None:
        super().__init__(f"{name} is truncated: {detail}. Copy or download it again.")
        self.detail = detail


class TruncatedHeaderError(_TruncatedFileError):
    """The data ends inside the GGUF header."""


@dataclass(frozen=True)
class GgufTensor:
    name: str
    offset: int
    """The byte offset of the tensor's data from the start of the file."""
    size: int
    shape: tuple[int, ...]
    """Four dimensions, in llama.cpp's order."""

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    """The key-value pairs. A long array, such as the vocabulary, is replaced by its length."""
    tensors: list[GgufTensor]
    token_types: list[int]
    _token_bytes: bytes
    vocabulary_fingerprint: tuple[int, str]
    """The vocabulary size, and a digest that is equal for identical tokenizers."""

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        """The vocabulary's tokens. Parsed lazily, because that costs more than the rest of the header."""
        data, offset, tokens, unpack = self._token_bytes, 0, [], _SCALAR_FORMATS[_U64].unpack_from
        while offset < len(data):
            start = offset + 8
            offset = start + unpack(data, offset)[0]
            tokens.append(data[start:offset])
        return tokens

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def get_architecture_value(self, key: str) -> object:
        """Return the value of `<architecture>.<key>`, such as `llama.block_count`, or None."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def get_count(self, key: str, layer: int = -1) -> int:
        """Return `<architecture>.<key>` as a positive integer, or 0 if it is missing or invalid.

        Some models store one value per layer, in which case `layer` selects the element.
        """
        value = self.get_architecture_value(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) and value else 0
        return value if isinstance(value, int) and 0 < value < 1 << 31 else 0

    def has_token(self, text: str) -> bool:
        """Return whether `text` is a token. Searches the raw bytes, which is much faster than parsing `tokens`."""
        return _SCALAR_FORMATS[_U64].pack(len(text.encode())) + text.encode() in self._token_bytes


class _HeaderCursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.offset = 4
        self.token_bytes = b""
        self.vocabulary_fingerprint = (0, "")
        self.token_types: list[int] = []

    def read_scalar(self, value_type: int) -> Any:
        scalar_format = _SCALAR_FORMATS[value_type]
        self.offset += scalar_format.size
        return scalar_format.unpack_from(self.data, self.offset - scalar_format.size)[0]

    def read_string(self) -> str:
        size = self.read_scalar(_U64)
        self.offset += size
        return self._get_bytes_since(self.offset - size).decode(errors="replace")

    def _get_bytes_since(self, start: int) -> bytes:
        if self.offset > len(self.data):
            raise struct.error
        return self.data[start : self.offset]

    def _skip_array(self, value_type: int, count: int) -> None:
        if value_type == _STRING:
            self._skip_strings(count)
        else:
            self.offset += count * _SCALAR_FORMATS[value_type].size

    def _skip_strings(self, count: int) -> bytes:
        """Skip `count` strings and return their digest.

        Many models share a vocabulary, and hashing a known array is much faster than iterating over its strings.
        """
        unpack, data, start = _SCALAR_FORMATS[_U64].unpack_from, self.data, self.offset
        key = (count, data[start : start + 256])
        size, digest = _STRING_ARRAY_CACHE.get(key, (0, b""))
        self.offset += size
        if digest != blake3(data[start : self.offset]).digest():
            offset = start
            for _ in range(count):
                offset += 8 + unpack(data, offset)[0]
            self.offset = offset
            digest = blake3(self._get_bytes_since(start)).digest()
            if count > _MAX_PARSED_ARRAY_LENGTH:
                _STRING_ARRAY_CACHE[key] = offset - start, digest
        return digest

    def read_entry(self) -> tuple[str, Any]:
        key, value_type = self.read_string(), self.read_scalar(_U32)
        if value_type != _ARRAY or key not in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
            return key, self.read_value(value_type)
        value_type, count = self.read_scalar(_U32), self.read_scalar(_U64)
        start = self.offset
        if value_type == _STRING:
            # Fingerprint only the first half: fine-tunes and drafts rename reserved tokens, which are at the end.
            self._skip_strings(first := min(_FIRST_COMPARED_TOKEN, count // 2))
            self.vocabulary_fingerprint = count, self._skip_strings(count // 2 - first).hex()
            self._skip_strings(count - count // 2)
            self.token_bytes = self._get_bytes_since(start)
        else:
            self._skip_array(value_type, count)
            self.token_types = list(
                struct.unpack(f"<{count}{_SCALAR_FORMATS[value_type].format[1]}", self._get_bytes_since(start))
            )
        return key, count

    def read_value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self.read_string()
        if value_type != _ARRAY:
            return self.read_scalar(value_type)
        value_type, count = self.read_scalar(_U32), self.read_scalar(_U64)
        if value_type == _ARRAY:
            raise KeyError(value_type)
        if count <= _MAX_PARSED_ARRAY_LENGTH:
            return [self.read_value(value_type) for _ in range(count)]
        self._skip_array(value_type, count)
        return count


def _describe_non_gguf(prefix: bytes) -> str:
    if prefix.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return ", but a web page. Give the address of the model's page to `localai-coordinator pull`."
    if prefix.startswith(b"version https://git-lfs"):
        return ", but Git's pointer to one. Run `git lfs pull` where it was cloned."
    return ". Replace it with a GGUF of the model, or remove it."


def parse_header(data: mmap.mmap | bytes, name: str, file_size: int | None = None) -> GgufHeader:
    """Parse a GGUF header. If `file_size` is given, `data` may be a prefix of the file. `name` is for errors."""
    file_size = len(data) if file_size is None else file_size
    if not b"GGUF".startswith(data[:4]):
        raise ClusterError(f"{name} is not a GGUF file{_describe_non_gguf(data[:200])}")
    cursor = _HeaderCursor(data)
    try:
        if (version := cursor.read_scalar(_U32)) not in (2, 3):
            raise ClusterError(f"{name} has GGUF version {version}; llama.cpp reads versions 2 and 3.")
        tensor_count, key_count = cursor.read_scalar(_U64), cursor.read_scalar(_U64)
        metadata = dict(cursor.read_entry() for _ in range(key_count))
        table = []
        for _ in range(tensor_count):
            tensor_name, dimensions = cursor.read_string(), cursor.read_scalar(_U32)
            if dimensions > 4:
                raise KeyError(dimensions)
            shape = (*(cursor.read_scalar(_U64) for _ in range(dimensions)), *[1] * (4 - dimensions))
            table.append((tensor_name, shape, cursor.read_scalar(_U32), cursor.read_scalar(_U64)))
        data_offset = cursor.offset + -cursor.offset % int(metadata.get("general.alignment", 32))
    except struct.error, OverflowError:
        raise TruncatedHeaderError(name, "it ends inside its header") from None
    except KeyError, TypeError, ValueError, ZeroDivisionError:
        raise ClusterError(f"{name} is damaged: its header makes no sense. Download it again.") from None

    tensors, end = [], file_size
    for tensor_name, shape, ggml_type, offset in sorted(table, key=lambda entry: -entry[3]):
        element_count = math.prod(shape)
        # A tensor whose type the gguf package does not know is assumed to end where the next one begins.
        block = _QUANT_BLOCK_SIZES.get(ggml_type)
        size = element_count // block[0] * block[1] if block else max(1, end - data_offset - offset)
        end = data_offset + offset
        if end + size > file_size:
            raise _TruncatedFileError(name, f"it has {file_size:,} of {end + size:,} bytes")
        tensors.append(GgufTensor(tensor_name, end, size, shape))
    return GgufHeader(metadata, tensors[::-1], cursor.token_types, cursor.token_bytes, cursor.vocabulary_fingerprint)


def read_header(path: Path) -> GgufHeader:
    try:
        if not (stat := path.stat()).st_size:
            return parse_header(b"", str(path))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parse_header(data, str(path))
    except _TruncatedFileError as error:
        if 0 <= time.time() - stat.st_mtime < _COPY_GRACE_SECONDS:
            next_step = "It will be served when it is complete."
            raise ClusterError(f"{path} is still being copied in: {error.detail}. {next_step}") from None
        raise
    except OSError as error:
        raise ClusterError(f"Cannot read {path}: {error.strerror}.") from None
