"""Tests of named keys, their file and the redaction of paths."""

import codecs
import stat

import pytest
import trio

from coordinator import key_store
from coordinator.api.http.redaction import redact_paths
from coordinator.errors import ApiError
from coordinator.key_store import KeyStore
from worker.common.errors import ClusterError
from worker.common.logs import redact_secrets


def open_store(directory, *api_keys):
    return KeyStore(directory, api_keys, ["the-admin-key"])


async def test_keys_and_usage_survive_restart(tmp_path):
    store = open_store(tmp_path, "configured")
    _, secret = await store.add_key(" Zoe\u0301 ")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.run)
        for key in (secret, secret, "configured"):
            store.find_caller(key.encode()).usage.add_request(100, 60, 7)
        await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    path = tmp_path / "keys.json"
    assert secret not in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert redact_secrets(f"a {secret}") == "a [secret]"

    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    store = open_store(tmp_path, "configured")
    usage = {entry.name: (entry.usage.requests, entry.usage.cached_tokens) for entry in store.list_keys()}
    assert usage == {"admin": (0, 0), "settings-1": (1, 60), "Zo\u00e9": (2, 120)}
    assert store.find_caller(secret.encode()).is_restricted and not store.find_caller(b"the-admin-key").is_restricted
    assert await store.revoke_key("ZO\u00c9") == "Zo\u00e9" and not open_store(tmp_path).find_caller(secret.encode())


async def test_last_revocation_keeps_api_closed(tmp_path):
    store = open_store(tmp_path)
    assert not store.requires_key
    await store.add_key("ada")
    await store.revoke_key("ada")
    assert store.requires_key and open_store(tmp_path).requires_key


@pytest.mark.parametrize(
    ("name", "code"),
    [
        *((name, "invalid_value") for name in ("", "a b", "a\nb", "<b>", "-a", "a" * 65)),
        *((name, "key_exists") for name in ("ADA", "admin", "Local", "settings-7")),
        ("bob", "too_many_keys"),
    ],
)
async def test_bad_name_is_rejected(tmp_path, monkeypatch, name, code):
    monkeypatch.setattr(key_store, "MAX_KEYS", 1)
    await (store := open_store(tmp_path)).add_key("ada")
    with pytest.raises(ApiError) as error:
        await store.add_key(name)
    assert error.value.code == code


async def test_unwritable_file_fails_closed(tmp_path):
    store = open_store(tmp_path)
    _, secret = await store.add_key("ada")
    (path := tmp_path / "keys.json").unlink()
    path.mkdir()
    with pytest.raises(ApiError, match="No key was added"):
        await store.add_key("bob")
    with pytest.raises(ApiError, match="ada is revoked, but a restart may bring it back"):
        await store.revoke_key("ada")
    assert not store.find_caller(secret.encode()) and [entry.name for entry in store.list_keys()] == ["admin"]


@pytest.mark.parametrize("text", ["", "{", '{"format": 2}', '{"keys": [{"name": "a", "sha256": "", "created_at": 0}]}'])
def test_damaged_file_stops_start(tmp_path, text):
    (tmp_path / "keys.json").write_text(text)
    with pytest.raises(ClusterError, match=r"keys\.json is damaged"):
        open_store(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /home/ada/models/m.gguf: denied.", "Cannot read …/m.gguf: denied."),
        ("/Users/Ada King/Library/Application Support/x/m.yaml, line 3: bad", "…/m.yaml, line 3: bad"),
        ("open '/srv/a/b.gguf' failed, and /srv/c/d too", "open '…/b.gguf' failed, and …/d too"),
        ("the disk that holds /home/ada is full", "the disk that holds … is full"),
        ("/srv/m.gguf has 3/4 of its bytes", "…/m.gguf has 3/4 of its bytes"),
        *((text, text) for text in ("Use /v1/chat/completions or /api/models/load.", "owner/repo", "#/$defs/a/b")),
        ("https://host.example/a/b", "https://host.example/a/b"),
    ],
)
def test_redact_paths(text, expected):
    assert redact_paths(text) == expected
