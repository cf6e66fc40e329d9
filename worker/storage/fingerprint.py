"""File fingerprints from a few evenly spaced samples. They are fast at any size, but do not prove equality."""

import os
from collections.abc import Iterable
from typing import BinaryIO

from blake3 import blake3

FULL_READ_BYTES = 8 << 20
"""Files up to this size are hashed in full."""
_SAMPLE_COUNT = 64
_SAMPLE_BYTES = 16 << 10


def compute_fingerprint(file: BinaryIO) -> bytes:
    """Return a digest of the file's size and of evenly spaced samples from its start to its end. This blocks."""
    size = os.fstat(file.fileno()).st_size
    if size <= FULL_READ_BYTES:
        return blake3(os.pread(file.fileno(), size, 0)).digest()
    hasher = blake3(str(size).encode())
    for index in range(_SAMPLE_COUNT):
        hasher.update(os.pread(file.fileno(), _SAMPLE_BYTES, (size - _SAMPLE_BYTES) * index // (_SAMPLE_COUNT - 1)))
    return hasher.digest()


def compute_weights_key(fingerprints: Iterable[bytes]) -> str:
    """Return the key by which a worker status identifies the model whose files have these `fingerprints`."""
    return blake3(b"".join(fingerprints)).hexdigest(8)
