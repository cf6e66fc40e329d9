"""The flags, defaults, environment variables and YAML keys of the recorded release still work."""

import pytest

from tests.golden.checkout import Checkout, read_golden
from tests.golden.command_line import observe_command_line
from tests.golden.comparison import find_differences, find_missing_lines
from tests.support.paths import ROOT

EXPECTED = read_golden("command_line")


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return observe_command_line(Checkout(ROOT, tmp_path_factory.mktemp("golden")))


def test_flags(observed):
    assert not find_differences(EXPECTED["commands"], observed["commands"])


@pytest.mark.parametrize("program", EXPECTED["settings"])
def test_settings_from_each_source(observed, program):
    assert observed["settings"][program] == EXPECTED["settings"][program]


def test_model_yaml_keys(observed):
    assert not find_missing_lines(EXPECTED["model_keys"], observed["model_keys"])
