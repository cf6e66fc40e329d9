"""The `token` command without a running coordinator."""

import pytest

from tests.support.client_helpers import run_cli


@pytest.mark.parametrize("command", [["token"], ["token", "--new"]])
def test_token_refuses_unused_data_directory(tmp_path, command):
    result = run_cli("coordinator", *command, "--data-dir", tmp_path)
    assert (result.returncode, result.stdout) == (1, "") and "--data-dir" in result.stderr
    assert not list(tmp_path.iterdir())
