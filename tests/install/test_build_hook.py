"""The build hook's checks of its downloads, and its choice of package index."""

import hashlib
import logging
import subprocess
import sys
import zipfile

import pytest
from localai_vendor.libp2p.host import basic_host

from wheel_build import hook


def test_download_verifies_hash(tmp_path, capfd):
    wheel_path, requirements_path = tmp_path / "sample-1-py3-none-any.whl", tmp_path / "requirements.txt"
    with zipfile.ZipFile(wheel_path, "w") as wheel:
        wheel.writestr("sample-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1\n")
        wheel.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    digest = hashlib.sha256(wheel_path.read_bytes()).hexdigest()
    requirements_path.write_text(f"--no-index\n--find-links {tmp_path}\nsample==1 --hash=sha256:{digest}\n")
    assert [path.name for path in hook.download_wheels(requirements_path, tmp_path / "first")] == [wheel_path.name]

    with zipfile.ZipFile(wheel_path, "a") as wheel:
        wheel.writestr("sample.py", "")
    with pytest.raises(hook.VendoringError, match="status 1"):
        hook.download_wheels(requirements_path, tmp_path / "second")
    assert "DO NOT MATCH THE HASHES" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("env", "expected_url"),
    [
        ({}, None),
        ({"UV_INDEX_URL": "http://localhost/uv"}, "http://localhost/uv"),
        ({"UV_DEFAULT_INDEX": "mirror=http://localhost/uv?a=b"}, "http://localhost/uv?a=b"),
        ({"UV_DEFAULT_INDEX": "http://localhost/uv", "PIP_INDEX_URL": "http://localhost/pip"}, "http://localhost/pip"),
    ],
)
def test_pip_inherits_uv_index(env, expected_url):
    assert hook.build_pip_env(env).get("PIP_INDEX_URL") == expected_url


@pytest.mark.parametrize("match_count", [0, 2])
def test_patch_requires_one_match(tmp_path, match_count):
    (path := tmp_path / "module.py").write_text("import sample\n" * match_count)
    with pytest.raises(hook.VendoringError, match=f"^{match_count} lines"):
        hook.replace_line(path, "import sample")


def test_vendored_loggers_stay_silenced():
    """py-libp2p logs a traceback for each failed handshake, and disables propagation by its original name."""
    assert basic_host.logger.name.startswith("libp2p.") and not logging.getLogger("libp2p").propagate


def test_vendored_import_prints_nothing():
    """py-libp2p logs a warning on import if it finds no metadata of its own distribution."""
    result = subprocess.run([sys.executable, "-c", "import localai_vendor.libp2p"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
