"""The secrets from which snapshot keys derive. Only the coordinator stores them, one for each model file.

Deleting a secret makes that model's snapshots unreadable on every node, even one that is offline.
"""

import contextlib
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3

from p2p.auth.secrets import load_or_create_secret
from worker.common.settings import get_snapshot_secrets_dir, get_snapshots_dir
from worker.snapshots.maintenance import list_secret_files


def get_secret_path(data_dir: Path, model_path: Path) -> Path:
    """Return the secret's file for the model whose first file is `model_path`. This resolves symlinks, so it blocks."""
    return get_snapshot_secrets_dir(data_dir) / blake3(bytes(model_path.resolve())).hexdigest(16)


def get_namespace(secret: str) -> str:
    return blake3(secret.encode(), derive_key_context="localai-cluster snapshot namespace, version 1").hexdigest(16)


def load_secret(path: Path) -> str:
    """Return the secret at `path`, which is created if it is missing or empty."""
    if not (secret := load_or_create_secret(path, lambda: secrets.token_hex(32))):
        path.unlink()
    return secret or load_or_create_secret(path, lambda: secrets.token_hex(32))


def read_secrets(data_dir: Path) -> dict[Path, str]:
    stored = {}
    for path in list_secret_files(data_dir):
        with contextlib.suppress(FileNotFoundError):
            stored[path] = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    return stored


def delete_secrets(data_dir: Path, model_paths: Iterable[Path]) -> None:
    """Delete models' secrets, and their snapshots on this node. Other nodes delete theirs once the coordinator asks."""
    stored = read_secrets(data_dir)
    for path in stored.keys() & {get_secret_path(data_dir, model_path) for model_path in model_paths}:
        path.unlink(missing_ok=True)
        shutil.rmtree(get_snapshots_dir(data_dir) / get_namespace(stored[path]), ignore_errors=True)
