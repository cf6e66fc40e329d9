"""The `--version` flag of both commands."""

import pytest

from tests.support.client_helpers import run_cli
from worker.protocol.messages import VERSION


@pytest.mark.parametrize("command", ["coordinator", "worker"])
def test_version_flag(command):
    result = run_cli(command, "--version")
    assert result.returncode == 0 and result.stdout.startswith("localai-cluster ") and VERSION in result.stdout
