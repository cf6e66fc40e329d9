from types import SimpleNamespace
from unittest.mock import AsyncMock, call

import trio

from coordinator import snapshot_secrets
from coordinator.serving import snapshot_keys


async def test_secret_deleted_before_next_refresh_is_purged(tmp_path, nursery, monkeypatch):
    monkeypatch.setattr(snapshot_keys, "_REFRESH_SECONDS", 0.01)
    keyring = snapshot_keys.SnapshotKeyring(tmp_path, SimpleNamespace(nodes=["worker"]))
    keyring._send_namespaces = send = AsyncMock()
    nursery.start_soon(keyring.run)
    with trio.fail_after(10):
        while not send.called:
            await trio.sleep(0.01)
        await keyring._load_secret(tmp_path / "model.gguf")
        snapshot_secrets.delete_secrets(tmp_path, [tmp_path / "model.gguf"])
        while send.call_count < 2:
            await trio.sleep(0.01)
    assert send.call_args_list == [call("worker", ())] * 2
