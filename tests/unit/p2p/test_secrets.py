"""Identity keys and other stored secrets."""

import stat

import pytest

from p2p.auth import secrets


def test_identity_key_files(tmp_path):
    with secrets.acquire_identity(tmp_path, "worker") as first, secrets.acquire_identity(tmp_path, "worker") as second:
        assert first != second
    with secrets.acquire_identity(tmp_path, "worker") as again:
        assert again == first
    assert stat.S_IMODE((tmp_path / "worker.key").stat().st_mode) == 0o600


def test_unreadable_secret_is_not_replaced(tmp_path):
    (tmp_path / "token").symlink_to("x" * 300)
    with pytest.raises(OSError, match="too long"):
        secrets.load_or_create_secret(tmp_path / "token", lambda: "new")
    assert (tmp_path / "token").is_symlink()
