"""Tests of reading settings from flags, environment variables and the settings file."""

import os
from pathlib import Path

import click
import pytest

from coordinator.settings import CoordinatorSettings
from worker.common.command import create_app, with_settings
from worker.common.errors import ClusterError
from worker.common.options import get_options
from worker.common.units import ByteSize

OPTIONS = get_options(CoordinatorSettings)
EXAMPLES = {  # metavar -> (input text, expected value)
    "SIZE": ("80%", ByteSize(0.8, is_fraction=True)),
    "N": ("7", 7),
    "DIR": ("/a b", Path("/a b")),
    "FILE": ("/a b", Path("/a b")),
    "HOST[:PORT]": ("a:1", ("a", 1)),
    "HOST:PORT": ("a:1", ("a", 1)),
    "BACKEND": ("Tts:/run.sh", ("tts", "/run.sh")),
    "TIME": ("1h30m", 5400),
    "MODE": ("Tensor", "tensor"),
    "1,1,1": ("2,1", (2, 1)),
}


@pytest.fixture
def read_settings(tmp_path, monkeypatch):
    def run_command(*flags, file=None, only=(), **env):
        received = []
        app = click.command()(with_settings(CoordinatorSettings, only)(lambda settings: received.append(settings)))
        if file is not None:
            (tmp_path / "s.yaml").write_text(file)
            env["LOCALAI_CONFIG"] = str(tmp_path / "s.yaml")
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            app(list(flags), standalone_mode=False)
        return received[0]

    return run_command


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_sources_parse_identically(read_settings, option):
    text, value = ("true", True) if option.type is bool else EXAMPLES.get(option.metavar, ("0123", "0123"))
    expected = CoordinatorSettings(**{option.name: (value,) if option.is_repeatable else value})
    only = (option.name,)
    assert read_settings(option.flag, *[text] * (option.type is not bool), only=only) == expected
    assert read_settings(file=f"{option.name}: {text}", only=only) == expected
    for variable in option.variables[: -1 if option.accepts_alias else None]:
        assert read_settings(only=only, **{variable: text}) == expected


def test_empty_or_foreign_values_are_ignored(read_settings):
    others = {"NAME": "x", "MEMORY": "x", "token": "x", "address": "x y", "peer": "x"}
    assert read_settings(file="name:\npeer: []", LOCALAI_PEER="", THREADS="", **others) == CoordinatorSettings()


def test_precedence_is_per_setting(read_settings):
    file = "api_key: [f]\ncors: yes\nno_dht: yes\nthreads: 1"
    settings = read_settings("--threads", "0", file=file, API_KEY="e", LOCALAI_NO_DHT="false", THREADS="2")
    assert settings == CoordinatorSettings(api_key=("e",), cors=True, threads=0)
    assert read_settings(TOKEN="theirs", LOCALAI_TOKEN="ours").token == "ours"
    assert read_settings(TOKEN="lac1_theirs", LOCALAI_TOKEN="").token == "lac1_theirs"


def test_list_value_syntax(read_settings):
    assert read_settings("--api-key", "a, b", "--api-key", "c d").api_key == ("a", "b", "c d")
    assert read_settings(API_KEY="a, b c").api_key == ("a", "b", "c")
    settings = read_settings(file="api_key: ['a,b', c d]\ntensor_split: [2, 1]\nmodels: a,b c.gguf")
    assert (settings.api_key, settings.tensor_split, settings.models) == (("a", "b", "c d"), (2, 1), ("a,b c.gguf",))


def test_unused_settings_are_ignored(read_settings):
    assert read_settings(file="memory: lots", only=("data_dir",), THREADS="many") == CoordinatorSettings()


@pytest.mark.parametrize(
    ("flags", "sources", "message"),
    [
        (["--parallel", "300"], {"LOCALAI_PARALLEL": "1"}, "^--parallel: takes a number of 256 or less"),
        (["--name", ""], {}, "^--name: a name has 1 to 64"),
        ([], {"CONTEXT_SIZE": "32.000"}, "^CONTEXT_SIZE: takes a whole number, not '32.000'"),
        ([], {"LOCALAI_PEER": "a,b:c", "file": "peer: a"}, "^LOCALAI_PEER: 'b:c' is not an address"),
        ([], {"file": "name: a\ncors: maybe"}, r"s\.yaml, line 2: cors: takes true or false, not 'maybe'"),
        ([], {"file": "name: a\nmemory: 8"}, r"s\.yaml, line 2: memory: '8' is not a size"),
        ([], {"file": "peer: {a: b}"}, r"s\.yaml, line 1: peer takes a value or a list"),
    ],
)
def test_invalid_value_error_names_source(read_settings, flags, sources, message):
    with pytest.raises(ClusterError, match=message):
        read_settings(*flags, **sources)


def test_localai_variable_compatibility(read_settings):
    assert read_settings(LOCALAI_MODELS="a.yaml,b.yaml", MODELS="c").models == ("a.yaml", "b.yaml")
    assert read_settings(LOCALAI_MODELS="a.yaml b.yaml").models == ("a.yaml", "b.yaml")
    assert read_settings(MODELS="a.yaml", file="models: [b c]").models == ("a.yaml",)
    assert read_settings(file="models: [b c]").models == ("b c",)
    assert [read_settings(LOCALAI_LOG_LEVEL=level).log_level for level in ("warn", "TRACE")] == ["warning", "debug"]
    assert read_settings(LOCALAI_CONTEXT_SIZE="-1").context_size == -1


def test_flag_value_may_start_with_dash(read_settings):
    assert read_settings("--context-size", "-1").context_size == -1


def test_interrupt_exits_with_status_130(capsys):
    app = create_app("", str)

    @app.command("wait")
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(SystemExit) as exit_info:
        app(["wait"])
    assert (exit_info.value.code, capsys.readouterr().err) == (130, "")
