"""Tests that the docs, the examples and the deployment files match the code."""

import re

import click
import pytest
from click.testing import CliRunner

from coordinator.models.config import yaml_loader
from coordinator.settings import CoordinatorSettings
from tests.support.paths import ROOT
from worker.common import command, options
from worker.common.settings import WorkerSettings

SETTINGS = ROOT / "docs" / "settings.md"
TABLES = re.compile(r"(?s)(?<=<!-- settings -->\n).*(?=<!-- /settings -->)")


def render_settings_tables():
    shared = options.get_options(WorkerSettings)
    text = ""
    for title, is_shared in (("Both commands", True), ("The coordinator", False)):
        text += f"\n## {title}\n\n| flag | meaning | also read from |\n| --- | --- | --- |\n"
        for option in options.get_options(CoordinatorSettings):
            if (option in shared) == is_shared:
                flag = " ".join(filter(None, (option.flag, option.metavar)))
                aliases = ", ".join(f"`{name}`" for name in option.aliases)
                text += f"| `{flag}` | {option.help} | {aliases} |\n"
    return text + "\n"


def test_settings_reference_is_current():
    assert TABLES.search(SETTINGS.read_text())[0] == render_settings_tables()


def test_model_yaml_keys_are_documented():
    page = (ROOT / "docs" / "model-yaml.md").read_text()
    assert [key for key in yaml_loader.KEYS if f"{key.split('.')[-1]}`" not in page] == []


def test_link_targets_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/models/*")), ids=lambda path: path.name)
def test_example_model_uses_every_key(path):
    entries, notes = yaml_loader.read_entries(path)
    assert all(entry.config for entry in entries) and not notes


@pytest.mark.parametrize(
    ("name", "settings_class", "expected"),
    [
        ("worker", WorkerSettings, {"name": "attic", "peer": (("coordinator.example", 9470),)}),
        ("coordinator", CoordinatorSettings, {"watchdog_idle": True, "watchdog_idle_timeout": 1800}),
    ],
)
def test_example_settings_file_loads(name, settings_class, expected):
    received = []
    app = click.command()(command.with_settings(settings_class)(lambda settings: received.append(settings)))
    assert CliRunner().invoke(app, ["--config", str(ROOT / "configs" / f"{name}.yaml")]).exit_code == 0
    assert {key: getattr(received[0], key) for key in expected} == expected


def test_deployment_files_use_known_settings():
    known = {name for option in options.get_options(CoordinatorSettings) for name in option.variables}
    used = {
        name
        for path in ROOT.glob("deploy/**/*")
        if path.is_file()
        for name in re.findall(r"LOCALAI_\w+", path.read_text())
    }
    assert used - known == {"LOCALAI_CACHE_DIR", "LOCALAI_RUNTIME_DIR"}


if __name__ == "__main__":
    SETTINGS.write_text(TABLES.sub(lambda _: render_settings_tables(), SETTINGS.read_text()))
