"""Model removal: which files are deleted or kept, and that only the models directory and the cache are modified."""

import os
import shutil
import tempfile
from pathlib import Path

import filelock
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.cli.model_access import LocalModelAccess
from coordinator.management import removal
from coordinator.management.model_entries import CatalogSnapshot
from coordinator.management.removal import ModelRemover
from coordinator.management.responses import ModelEntry
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.pull import pull_model
from coordinator.models.hub.client import fetch_model
from coordinator.models.source import HubSource
from coordinator.settings import CoordinatorSettings
from tests.support import tiny_models
from tests.unit.coordinator.models.test_downloads import hub, models_directory, weights  # noqa: F401
from worker.common.errors import ClusterError

# ruff: noqa: F811


@pytest.fixture
def models(hub, models_directory, tmp_path):
    return LocalModelAccess(CoordinatorSettings(data_dir=tmp_path / "data"), models_directory)


def remove_models(models, *targets, unused=False, dry_run=False):
    return models.remove_models(list(targets), unused=unused, dry_run=dry_run)


def list_names(models):
    return [entry.name for entry in models.list_models().models]


def list_files(models_directory):
    return sorted(path.name for path in models_directory.rglob("*") if path.is_symlink() or path.is_file())


def list_downloads(models_directory):
    return [name for name in list_files(models_directory.parent / "cache" / "models") if name not in ("lock", "links")]


@pytest.mark.parametrize("target", ["m-Q8_0", "o/r:q8_0"])
def test_remove_deletes_download_at_every_commit(hub, models, models_directory, weights, target):
    hub.files = {"m-Q8_0.gguf": weights, "mmproj-F16.gguf": b"sees"}
    pull_model("o/r:Q8_0", models_directory)
    hub.push_commit({"README.md": b"new"})
    pull_model("o/r:Q8_0", models_directory)
    before, preview = list_downloads(models_directory), remove_models(models, target, dry_run=True)
    assert list_downloads(models_directory) == before
    assert remove_models(models, target) == preview and preview.freed_bytes == len(weights) + 4
    assert not list_downloads(models_directory) and not list_files(models_directory) and not list_names(models)


def test_shared_file_stays_until_last_user_removed(hub, models, models_directory, weights):
    hub.files = {"m-Q8_0.gguf": weights, "m-F16.gguf": weights, "mmproj.gguf": b"sees"}
    pull_model("o/r:Q8_0", models_directory), pull_model("o/r:F16", models_directory)
    (models_directory / "chat.yaml").write_text("parameters:\n  model: o/r:Q8_0")
    (models_directory / "off.yaml").write_text("disabled: true\nparameters: {model: 'o/r:F16'} # later")
    assert [kept.reason for kept in remove_models(models, "m-Q8_0").kept][:1] == ["chat uses it"]
    assert remove_models(models, "m-F16").freed_bytes == 0
    assert remove_models(models, "chat").freed_bytes // len(weights) == 1
    assert "mmproj.gguf" in list_downloads(models_directory) and list_names(models) == ["off"]
    assert remove_models(models, "off").freed_bytes // len(weights) == 1 and not list_downloads(models_directory)


def test_disabled_speech_model_keeps_download(hub, models, models_directory):
    hub.files = {"config.json": b"{}", "model.safetensors": b"hears"}
    fetch_model(HubSource("o/r", is_directory=True))
    (models_directory / "ear.yaml").write_text("disabled: true\nbackend: whisper\nparameters: {model: o/r}")
    assert remove_models(models, unused=True).deleted == []
    assert remove_models(models, "ear").models == ["ear"] and not list_downloads(models_directory)


def test_draft_is_kept_with_speculation_off(hub, models_directory, weights):
    hub.files = {"small.gguf": weights}
    fetch_model(HubSource("o/r"))
    (models_directory / "m.gguf").write_bytes(weights)
    (models_directory / "chat.yaml").write_text("parameters: {model: m.gguf}\ndraft_model: o/r")
    trio.run((catalog := Catalog([], models_directory, speculation=False)).refresh)
    assert catalog.models["chat"].draft is None
    assert (
        ModelRemover(
            [],
            CatalogSnapshot.from_catalog(catalog).build_entries(),
            models_directory,
            models_directory.parent,
            unused=True,
        )
        .preview_removal()
        .deleted
        == []
    )


def test_download_linked_elsewhere_is_kept(hub, models, models_directory, weights, tmp_path):
    hub.files = {"m.gguf": weights}
    pull_model("o/r", models_directory), pull_model("o/r", tmp_path / "other")
    assert remove_models(models, "m").freed_bytes == remove_models(models, unused=True).freed_bytes == 0
    assert (tmp_path / "other" / "m.gguf").read_bytes() == weights
    (tmp_path / "other" / "m.gguf").unlink()
    assert remove_models(models, unused=True).freed_bytes == len(weights) and not list_downloads(models_directory)


def test_remove_yaml_deletes_all_parts(models, models_directory, weights):
    (models_directory / "sub").mkdir()
    first = tiny_models.write_model(models_directory / "sub" / "big.gguf", parts=2, layers=2)
    (models_directory / "small.gguf").write_bytes(weights)
    (models_directory / "notes.txt").write_text("mine")
    (models_directory / "chat.yaml").write_text(
        f"alias: gpt\nparameters:\n  model: sub/{first.name}\ndraft_model: small.gguf"
    )
    assert remove_models(models, "chat").models == ["chat", "gpt"]
    assert sorted(os.listdir(models_directory)) == ["notes.txt", "small.gguf"]


@pytest.mark.parametrize(
    ("yaml", "target", "reason"),
    [
        ("name: b\nalias: m", "m", "b uses it"),
        ("name: b\ncontext_size: many\nparameters: {model: m.gguf}", "m", "b uses it"),
        ("parameters:\n  model: m.gguf\n unparsable: [", "m", "other uses it"),
        ("- {name: a, parameters: {model: m.gguf}}\n- {name: b, parameters: {model: m.gguf}}", "a", "also defines b"),
        ("name: b\nalias: m", "M", "Did you mean m"),
        ("name: b\nalias: m", "../models/m.gguf", "There is no model"),
    ],
)
def test_refused_removal_deletes_nothing(models, models_directory, weights, yaml, target, reason):
    (models_directory / "m.gguf").write_bytes(weights)
    (models_directory / "other.yaml").write_text(yaml)
    with pytest.raises(ClusterError, match=reason):
        remove_models(models, target)
    assert list_files(models_directory) == ["m.gguf", "other.yaml"]
    remove_models(models, *list_names(models))
    assert not list_files(models_directory)


def test_external_files_are_never_deleted(hub, models, models_directory, weights, tmp_path):
    outside = tmp_path / "outside"
    (outside / "deep").mkdir(parents=True)
    for name in ("linked", "named", "deep/inner"):
        (outside / f"{name}.gguf").write_bytes(weights)
    (outside / "described.yaml").write_text(f"parameters:\n  model: {outside}/named.gguf")
    (
        pull_model(str(outside / "linked.gguf"), models_directory),
        pull_model(str(outside / "described.yaml"), models_directory),
    )
    (models_directory / "up.yaml").write_text("parameters:\n  model: ../outside/named.gguf")
    (models_directory / "disk").symlink_to(outside / "deep")
    hub.files = {"theirs.gguf": weights}
    hub_cache_file = tmp_path / "hf" / "models--o--r" / "snapshots" / hub.commit / "theirs.gguf"
    hub_cache_file.parent.mkdir(parents=True)
    hub_cache_file.write_bytes(weights)
    pull_model("o/r", models_directory)
    before = list_files(outside)
    with pytest.raises(ClusterError, match="not in the models directory"):
        remove_models(models, "inner")
    result = remove_models(models, "linked", "described", "up", "theirs", unused=True)
    assert result.freed_bytes < 100 and {kept.reason for kept in result.kept} == {
        "it is outside the models directory and the cache"
    }
    assert (
        list_files(outside) == before
        and hub_cache_file.exists()
        and list_names(models) == ["inner"]
        and not list_downloads(models_directory)
    )


PATHS = [
    f"{where}/{name}" for where in ("models", "models/sub", "cache/models/o--r/c", "cache", "out") for name in "ab"
]


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(PATHS), st.none() | st.sampled_from([*PATHS, "out", "models"])), st.data())
def test_random_symlinks_preserve_needed_files(web, data):
    with tempfile.TemporaryDirectory() as temporary_directory, pytest.MonkeyPatch.context() as patch:
        root = Path(temporary_directory).resolve()
        patch.setenv("LOCALAI_CACHE_DIR", str(root / "cache"))
        for path in PATHS:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
        for path, target in web.items():
            (root / path).symlink_to(root / target) if target else (root / path).write_text("x")
        path_lists = st.lists(st.sampled_from([*PATHS, *(f"{path}/a" for path in PATHS)]), max_size=4)
        entries = []
        for name in ("leaving", "staying"):
            (root / "models" / f"{name}.yaml").touch()
            files = [str(root / relative_path) for relative_path in data.draw(path_lists)]
            entries.append(ModelEntry(name, defined_by=str(root / "models" / f"{name}.yaml"), files=files))
        needed = [file for file in entries[1].files if os.path.isfile(file)]
        ModelRemover(["leaving"], entries, root / "models", root, unused=True).delete_files()
        assert all(os.path.lexists(root / path) for path in web if not path.startswith(("models/", "cache/models/")))
        assert all(map(os.path.isfile, needed)) and not (root / "models" / "leaving.yaml").exists()


def test_remove_unused_skips_locked_repo(hub, models, models_directory, weights, monkeypatch):
    monkeypatch.setattr(removal, "_LOCK_TIMEOUT_SECONDS", 0)
    hub.files = dict.fromkeys(["m-Q8_0.gguf", "m-F16.gguf", "m-Q4_0.gguf"], weights)
    pull_model("o/r:Q8_0", models_directory), pull_model("o/r:F16", models_directory)
    (models_directory / "m-F16.gguf").unlink()
    hub.interrupt_after(1000)
    with pytest.raises(ClusterError, match="gated"):
        fetch_model(HubSource("o/r", quant="Q4_0"))
    assert models.list_models().unused_bytes == len(weights) + 1000
    with filelock.FileLock(models_directory.parent / "cache" / "models" / "o--r" / "lock"):
        assert remove_models(models, unused=True).freed_bytes == 0
        with pytest.raises(ClusterError, match="A download from o/r is running"):
            remove_models(models, "m-Q8_0")
    assert remove_models(models, unused=True).freed_bytes == len(weights) + 1000
    assert list_names(models) == ["m-Q8_0"] and list_downloads(models_directory) == ["Q8_0@main.link", "m-Q8_0.gguf"]


@pytest.mark.parametrize("target", ["o/r:f16", "o/r:m-F16-00001-of-00002.gguf"])
def test_remove_partial_download_keeps_others(models, models_directory, target):
    commit = models_directory.parent / "cache" / "models" / "o--r" / "commit"
    (commit / "F16").mkdir(parents=True)
    for name in ("m-BF16.gguf", "F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"):
        (commit / f"{name}.part").write_bytes(b"hours of work")
    with pytest.raises(ClusterError, match="There is no model"):
        remove_models(models, "o/r:Q8_0")
    remove_models(models, target)
    assert list_downloads(models_directory) == ["m-BF16.gguf.part"]


def test_stored_listing_tracks_changes(models, models_directory, weights, tmp_path):
    def get_sizes():
        return {entry.name: entry.size_bytes for entry in models.list_models().models}

    (models_directory / "chat.yaml").write_text(f"parameters:\n  model: {tmp_path}/far/m.gguf")
    (models_directory / "sub").mkdir()
    assert get_sizes() == {"chat": None}
    (tmp_path / "far").mkdir()
    (tmp_path / "far" / "m.gguf").write_bytes(weights)
    assert get_sizes() == {"chat": len(weights)}
    shutil.copy(tmp_path / "far" / "m.gguf", models_directory / "sub" / "new.gguf")
    (tmp_path / "far" / "m.gguf").write_bytes(weights + bytes(32))
    assert get_sizes() == {"chat": len(weights) + 32, "new": len(weights)}
    (tmp_path / "data" / "models.json").write_text("{")
    assert get_sizes().keys() == {"chat", "new"}


def test_pull_local_file_reports_conflicts(models, models_directory, weights, tmp_path):
    for name in ("sha256-blob", "taken.gguf", "beside.gguf"):
        (tmp_path / name).write_bytes(weights)
    assert pull_model(str(tmp_path / "sha256-blob"), models_directory) == ["sha256-blob"]
    (models_directory / "other.yaml").write_text("name: taken\nalias: sha256-blob")
    with pytest.raises(ClusterError, match=r"not served.*other\.yaml already has the name taken"):
        pull_model(str(tmp_path / "taken.gguf"), models_directory)
    (tmp_path / "near.yaml").write_text("parameters:\n  model: beside.gguf")
    with pytest.raises(ClusterError, match="names files that lie beside it"):
        pull_model(str(tmp_path / "near.yaml"), models_directory)
    assert list_names(models) == ["sha256-blob", "taken"]
