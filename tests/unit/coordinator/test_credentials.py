"""Tests of the keys and the address that a coordinator stores in its data directory."""

import pytest

from coordinator import credentials
from coordinator.cli.client import CoordinatorClient
from coordinator.settings import CoordinatorSettings
from p2p.address import Address
from worker.common.errors import ClusterError


@pytest.mark.parametrize(
    ("name", "read"), [("api-key", credentials.get_api_keys), ("admin-key", credentials.get_admin_keys)]
)
def test_empty_key_file_is_rejected(tmp_path, name, read):
    settings = CoordinatorSettings(data_dir=tmp_path, address=Address("192.0.2.1", 8080))
    (tmp_path / name).write_text("\n")
    with pytest.raises(ClusterError, match=f"{name} is empty"):
        read(settings)
    (tmp_path / name).unlink()
    assert read(settings) == ((tmp_path / name).read_text().strip(),)


@pytest.mark.parametrize(
    ("stored_host", "configured_host", "is_foreign"),
    [
        (None, None, False),
        (None, "192.0.2.1", True),
        ("192.0.2.1", None, False),
        ("192.0.2.1", "192.0.2.1", False),
        ("192.0.2.1", "192.0.2.2", True),
        ("127.0.0.1", "127.0.0.2", True),
    ],
)
def test_foreign_address_detection(tmp_path, stored_host, configured_host, is_foreign):
    if stored_host:
        (tmp_path / "address").write_text(f"http://{stored_host}:8080\n")
    settings = CoordinatorSettings(data_dir=tmp_path, address=Address(configured_host or "127.0.0.1", 8080))
    assert CoordinatorClient.from_settings(settings).is_foreign == is_foreign
