"""Persistent secrets, stored in files that only their owner can read."""

import itertools
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from p2p.errors import P2pError


def write_private_file(path: Path, text: str) -> None:
    """Replace the file at `path` atomically, with mode 0600."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete_on_close=False) as file:
        file.write(text + "\n")
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)


def load_or_create_secret(path: Path, create_secret: Callable[[], str]) -> str:
    """Return the secret stored at `path`. If the file does not exist, write the result of `create_secret` first."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with filelock.FileLock(path.with_name(".secrets.lock"), timeout=30):
        try:
            path.stat()  # `exists` is also false for an inaccessible file, which must not be overwritten
        except FileNotFoundError:
            write_private_file(path, create_secret())
    return path.read_text(encoding="utf-8-sig", errors="replace").strip()


@contextmanager
def acquire_identity(directory: Path, role: str) -> Iterator[bytes]:
    """Lock a key file and yield its seed. Nodes that run with the same `directory` get different files."""
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    with ExitStack() as stack:
        for index in itertools.count(1):
            path = directory / (f"{role}.key" if index == 1 else f"{role}-{index}.key")
            try:
                stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0))
                break
            except filelock.Timeout:
                continue
        text = load_or_create_secret(path, lambda: secrets.token_hex(32))
        if len(text) != 64 or text.strip("0123456789abcdef"):
            raise P2pError(f"{path} is damaged. Delete it, and this node gets a new identity.")
        yield bytes.fromhex(text)
