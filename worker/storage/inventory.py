"""Inventory of the layers that this node can load without the network. It is used for estimates, and may be stale."""

import contextlib
import functools
import itertools
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path

import msgspec

from p2p.auth.secrets import write_private_file
from worker.protocol.messages import HEAD_TENSORS
from worker.storage.fingerprint import compute_fingerprint, compute_weights_key

_MAX_MODELS = 32
_MAX_LAYERS = 4096
_PART_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)", re.IGNORECASE)
_LAYER_COUNT = re.compile(rb"\.block_count\x04\0\0\0(....)", re.DOTALL)
_LayerPaths = dict[str, dict[int, str]]


class LayerInventory:
    """A record of the file that holds the first chunk of each loaded layer. All methods block.

    The cache evicts the oldest chunk first, so a layer is assumed to be cached for as long as that file exists.
    """

    def __init__(self, path: Path, models_dir: Path | None) -> None:
        self._path = path
        self._models_dir = models_dir
        self._lock = threading.Lock()
        self.is_dirty = False

    def record_layers(self, key: str, layers: Mapping[int, Path | None]) -> None:
        """Record the file of each of `layers` for the model with `key`. None means that the layer was not cached."""
        with self._lock, contextlib.suppress(OSError):
            records = self._read_records()
            merged = records.pop(key, {}) | {
                layer: str(path.absolute()) if path else "" for layer, path in layers.items()
            }
            records[key] = {layer: path for layer, path in merged.items() if path}
            write_private_file(self._path, msgspec.json.encode(dict(list(records.items())[-_MAX_MODELS:])).decode())
            self.is_dirty = True

    def get_cached_layers(self) -> dict[str, tuple[int, ...]]:
        self.is_dirty = False
        exists = functools.cache(os.path.exists)
        cached = {
            key: sorted(layer for layer, path in layers.items() if exists(path))
            for key, layers in self._read_records().items()
        }
        return {key: tuple(layers) for key, layers in cached.items() if layers}

    def find_local_models(self) -> dict[str, tuple[int, ...]]:
        """Return the layers of each model in this node's own models directory, by weights key."""
        models = {}
        with contextlib.suppress(OSError):
            paths = sorted(self._models_dir.rglob("*.gguf")) if self._models_dir else []
            for _, parts in itertools.groupby(paths, key=lambda path: _PART_NUMBER.sub("", str(path))):
                with contextlib.suppress(OSError):
                    summaries = [
                        _identify_file(part, (stat := part.stat()).st_size, stat.st_mtime_ns) for part in parts
                    ]
                    if layer_count := summaries[0][1]:
                        models[compute_weights_key(digest for digest, _ in summaries)] = tuple(
                            range(HEAD_TENSORS, layer_count)
                        )
                if len(models) == _MAX_MODELS:
                    break
        return models

    def _read_records(self) -> _LayerPaths:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=_LayerPaths)
        return {}


@functools.lru_cache(maxsize=1024)
def _identify_file(path: Path, _size: int, _mtime_ns: int) -> tuple[bytes, int]:
    """Return a file's fingerprint, and its layer count or 0. Converters write that count before the vocabulary."""
    with path.open("rb") as file:
        match = _LAYER_COUNT.search(file.read(1 << 20))
        return compute_fingerprint(file), min(_MAX_LAYERS, int.from_bytes(match[1], "little")) if match else 0
