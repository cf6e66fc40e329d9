"""Scans of the models directory: model names, errors for invalid files, and the header cache."""

import os
import subprocess
import time

import pytest
import trio

from coordinator.models import file_digests
from coordinator.models.catalog import file_discovery, file_readers
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.gguf import header
from coordinator.models.gguf.metadata import read_metadata
from coordinator.planning import dry_run
from tests.support import tiny_models
from tests.support.tiny_projector import write_projector
from worker.common.errors import ClusterError
from worker.engines.llama import flags
from worker.protocol.layout import ContextConfig, EngineOptions
from worker.runtime import build


def write_model(root, name, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return tiny_models.write_model(root / name, **{"layers": 1, "width": 32, "hidden": 32} | options)


def scan_catalog(root):
    trio.run((catalog := Catalog([], root)).refresh)
    return catalog


def test_subdirectory_model_names(tmp_path):
    nested_path = write_model(tmp_path, "owner/Repo-GGUF/Q8_0/m.gguf")
    for name in ("a/twin.gguf", "b/twin.gguf", "top.gguf", "a/top.gguf", ".trash/old.gguf", "a/mmproj-F16.gguf"):
        write_model(tmp_path, name)
    write_model(tmp_path, "b/parts.gguf", parts=2)
    (tmp_path / "linked.gguf").symlink_to(write_model(tmp_path, "a/real.gguf"))
    write_model(tmp_path, "c/weights.gguf")
    (tmp_path / "c/chat.yaml").write_text("parameters: {model: weights.gguf}")
    (tmp_path / "c/training.yaml").write_text("epochs: 3\nstep: all")
    catalog = scan_catalog(tmp_path)
    assert catalog.models.keys() == {"m", "a/twin", "b/twin", "top", "a/top", "parts", "linked", "chat"}
    assert (catalog.problems, catalog.origins["m"]) == ({}, nested_path)


def test_directory_search_is_bounded(tmp_path, monkeypatch):
    root = tmp_path / "models"
    write_model(root, "1/2/3/4/5/6/near.gguf")
    write_model(root, "1/2/3/4/5/6/7/far.gguf")
    write_model(tmp_path, "disk/outside.gguf")
    for link, target in (("1/up", root), ("1/2/here", "."), ("self", "self"), ("disk", tmp_path / "disk")):
        (root / link).symlink_to(target)
    assert scan_catalog(root).models.keys() == {"near", "outside"}
    monkeypatch.setattr(file_discovery, "MAX_DIRECTORIES", 3)
    (problem,) = scan_catalog(root).problems.values()
    assert "has over 3 directories" in problem


def test_segments_suggest_join_command(tmp_path):
    data = write_model(tmp_path, ".whole.gguf").read_bytes()
    size = len(data) // 10 + 1
    for number in range(1, 11):
        assert number == 1 or f"Only {number - 1} of them" in scan_catalog(tmp_path).problems["my m"]
        (tmp_path / f"my m.gguf.part{number}of10").write_bytes(data[(number - 1) * size :][:size])
    subprocess.run(
        scan_catalog(tmp_path).problems["my m"].partition("directory: ")[2], shell=True, cwd=tmp_path, check=True
    )
    catalog = scan_catalog(tmp_path)
    assert (list(catalog.models), catalog.problems) == (["my m"], {})


@pytest.mark.parametrize("byte_count", [0, 2, 100, -100])
def test_growing_file_is_not_reported_truncated(tmp_path, byte_count):
    data = (path := write_model(tmp_path, "m.gguf")).read_bytes()
    path.write_bytes(data[:byte_count])
    assert "is still being copied in" in scan_catalog(tmp_path).problems["m"]
    os.utime(path, (0, 0))
    assert "is truncated" in scan_catalog(tmp_path).problems["m"]
    path.write_bytes(data)
    assert list(scan_catalog(tmp_path).models) == ["m"]


def test_non_gguf_files_are_identified(tmp_path):
    (tmp_path / "page.gguf").write_text("\n<!DOCTYPE html><html>")
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    write_model(tmp_path, "half.gguf", parts=2).unlink()
    problems = scan_catalog(tmp_path).problems
    assert "but a web page" in problems["page"] and "git lfs pull" in problems["pointer"]
    assert "once all of its 2 parts are there" in problems["half"]


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("llama99", "its architecture, llama99, is unknown to llama.cpp b12651, which this release runs. Upgrade"),
        ("gemma3", "m.gguf: tensor 'blk.0.post_attention_norm.weight' not found. The file may be damaged"),
    ],
)
async def test_llama_cpp_rejection_message(tmp_path, architecture, message):
    metadata = read_metadata(write_model(tmp_path, "m.gguf", architecture=architecture))
    with pytest.raises(ClusterError) as error:
        await dry_run.profile_model(
            build.ensure_runtime(), metadata, [flags.build_dry_run_context(ContextConfig(256), EngineOptions())]
        )
    assert message in str(error.value) and "llama_model" not in str(error.value)


def test_header_cache_survives_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path / ".cache"))
    write_model(tmp_path, "a/one.gguf"), write_model(tmp_path, "two.gguf")
    (tmp_path / "chat.yaml").write_text("parameters: {model: two.gguf, top_p: 0.5}\nengine_args: --temp 1")
    time.sleep(0.1)  # just-written files are not cached

    def scan_after_restart():
        for cached in (file_readers.load_metadata, file_readers.load_auxiliary_kind, file_readers._load_yaml_entries):
            cached.cache_clear()
        models = scan_catalog(tmp_path).models
        return {
            name: (m.config, m.file_keys, m.metadata.parts, m.metadata.tensor_locations, m.metadata.speculative)
            for name, m in models.items()
        }

    first = scan_after_restart()
    with monkeypatch.context() as patch:
        patch.delattr(header, "parse_header")
        patch.delattr(file_digests, "compute_fingerprint")
        patch.delattr(file_readers, "read_entries")
        assert scan_after_restart() == first
    for entry in (tmp_path / ".cache/headers").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert scan_after_restart() == first
    write_model(tmp_path, "two.gguf", layers=2)
    assert scan_after_restart()["chat"][4].layer_count == 2


@pytest.mark.parametrize("backend", ["whisper", "external"])
def test_unreadable_media_path_is_isolated(tmp_path, backend):
    write_model(tmp_path, "m.gguf")
    (tmp_path / "ear.yaml").write_text(f"backend: {backend}\nparameters: {{model: {'x' * 300}}}")
    catalog = scan_catalog(tmp_path)
    assert list(catalog.models) == ["m"] and catalog.problems["ear"].startswith("Cannot read")


@pytest.mark.parametrize(
    ("model_files", "projector_file", "projector_width", "expected_models"),
    [
        ("Owl-Q4_K_M", "mmproj-F16", 64, "Owl-Q4_K_M"),
        ("Owl-Q4_K_M Owl-Q8_0", "mmproj-model-f16", 64, "Owl-Q4_K_M Owl-Q8_0"),
        ("Q8_0/Owl-Q8_0", "mmproj-F16", 64, "Owl-Q8_0"),
        ("Owl-Q4_K_M Kite-Q4_K_M", "mmproj-Owl-F16", 64, "Owl-Q4_K_M"),
        ("Owl-Q4_K_M Kite-Q4_K_M", "mmproj-F16", 64, ""),
        ("Kite-Q4_K_M", "mmproj-Owl-F16", 64, ""),
        ("Kite", "Owl.mmproj", 64, ""),
        ("Owl-Q4_K_M", "mmproj-F16", 96, ""),
    ],
)
def test_projector_discovery(tmp_path, model_files, projector_file, projector_width, expected_models):
    for name in model_files.split():
        write_model(tmp_path, f"{name}.gguf", width=64)
    projector = write_projector(tmp_path / f"{projector_file}.gguf", projector_width)
    projectors = {name: model.mmproj for name, model in scan_catalog(tmp_path).models.items() if model.mmproj}
    assert projectors == dict.fromkeys(expected_models.split(), projector)


def test_yaml_disables_projector_discovery(tmp_path):
    write_model(tmp_path, "Owl.gguf")
    write_projector(tmp_path / "mmproj-F16.gguf", 32)
    (tmp_path / "text.yaml").write_text("parameters: {model: Owl.gguf}\nmmproj: none")
    (tmp_path / "vision.yaml").write_text("parameters: {model: Owl.gguf}")
    assert [name for name, model in scan_catalog(tmp_path).models.items() if model.mmproj] == ["vision"]
