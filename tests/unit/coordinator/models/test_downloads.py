"""Downloads, the download cache and the models directory, against a fake Hugging Face Hub."""

import errno
import logging
import os
import shlex
import shutil
import threading
import time

import filelock
import gguf
import huggingface_hub as hf
import numpy as np
import pytest
import trio

from coordinator.models.catalog import catalog as catalog_module
from coordinator.models.catalog import downloads
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.catalog.pull import pull_model
from coordinator.models.hub import transfer
from coordinator.models.hub.client import fetch_model
from coordinator.models.hub.download_progress import DownloadContext
from coordinator.models.source import HubSource
from tests.support import tiny_models
from tests.support.fake_hub import COMMIT, open_hub, redirect_hub_client
from worker.common.errors import ClusterError

DATA = bytes(range(256)) * 400
REPO = HubSource("o/r")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(transfer, "_RETRY_DELAYS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(catalog_module, "_SCAN_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(downloads, "_INITIAL_BACKOFF_SECONDS", 0.02)
    with open_hub() as hub, redirect_hub_client(hub):
        yield hub


@pytest.fixture
def models_directory(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_models.write_model(tmp_path_factory.mktemp("small") / "m.gguf", layers=1).read_bytes()


def run_pull(text, models_directory, memory=None):
    (name,) = pull_model(text, models_directory, DownloadContext(get_cluster_memory=lambda: memory))
    return name


def scan_catalog(models_directory, *startup_sources):
    catalog = Catalog(startup_sources, models_directory)
    trio.run(catalog.refresh)
    return catalog


async def wait_until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.01)


def interrupt_download(hub, byte_count):
    hub.interrupt_after(byte_count)
    with pytest.raises(ClusterError, match="is gated"):
        fetch_model(REPO, refresh=True)
    hub.gated, hub.served = False, []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "heron-qat-UD-Q4_K_XL.gguf mmproj-BF16.gguf mtp-heron.gguf",
            dict.fromkeys(["", ":ud-q4_k_xl", ":heron-qat-UD-Q4_K_XL.gguf"], "heron-qat-UD-Q4_K_XL"),
        ),
        (
            "Wren-MIX-Lean.gguf Wren-MIX-I-Lean.gguf Wren-MIX-Rich.gguf Wren-MIX-I-Rich.gguf",
            {":I-Lean": "Wren-MIX-I-Lean", ":Lean": "Wren-MIX-Lean", ":Rich": "Wren-MIX-Rich"},
        ),
        ("Kite-Q4_K_M.gguf Kite-Q8_0.gguf mmproj-Kite-Q8_0.gguf mtp-Kite-Q4_0.gguf", {"": "Kite-Q4_K_M"}),
    ],
)
def test_pull_selects_file_by_tag(hub, models_directory, weights, names, expected):
    hub.files = dict.fromkeys(names.split(), weights)
    assert {tag: run_pull(f"o/r{tag}", models_directory) for tag in expected} == expected
    with pytest.raises(ClusterError, match="no Q4_0 model") as error:
        run_pull("o/r:Q4_0", models_directory)
    pulled = [run_pull(shlex.split(line)[0], models_directory) for line in str(error.value).splitlines()[1:]]
    models = sorted(name.removesuffix(".gguf") for name in hub.files if not name.startswith(("mtp-", "mmproj-")))
    assert sorted(pulled) == sorted(scan_catalog(models_directory).models) == models
    assert not [name for name, _ in hub.served if name.startswith("mtp-")]


def test_only_corrupt_segment_is_refetched(hub, models_directory, weights):
    hub.files = {"Ibis.Q8_0.gguf.part1of2": weights[:5000], "Ibis.Q8_0.gguf.part2of2": weights[5000:]}
    hub.transform_body = lambda body: body if len(body) == 5000 else body[::-1]
    with pytest.raises(ClusterError, match="wrong checksum"):
        run_pull("o/r:Q8_0", models_directory)
    hub.transform_body, hub.served = lambda body: body, []
    assert (
        run_pull("o/r:Q8_0", models_directory)
        == run_pull("o/r:Ibis.Q8_0.gguf.part2of2", models_directory)
        == "Ibis.Q8_0"
    )
    assert hub.served == [("Ibis.Q8_0.gguf.part2of2", 0)]
    assert (models_directory / "Ibis.Q8_0.gguf").read_bytes() == weights


def test_large_file_uses_range_requests(hub, monkeypatch):
    hub.files, hub.sizes = {"m.gguf": DATA}, {"m.gguf": 400 * 10**9}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**12))
    monkeypatch.setattr(transfer, "_RANGE_BYTES", 40_000)
    with pytest.raises(ClusterError, match=r"the hub sent nothing.*next try resumes"):
        fetch_model(REPO)
    assert [offset for _, offset in hub.served[:4]] == [0, 40_000, 80_000, len(DATA)]


def test_progress_resets_retry_limit(hub):
    hub.files = {"m.gguf": DATA}

    def inject_faults(body):
        hub.statuses = [503, 429]
        return body[:10_000]

    hub.transform_body = inject_faults
    assert fetch_model(REPO).read_bytes() == DATA
    assert len(hub.served) == 11


def test_resume_without_range_support(hub):
    hub.files = {"m.gguf": DATA}
    interrupt_download(hub, 30_001)
    hub.ignores_ranges = True
    assert fetch_model(REPO).read_bytes() == DATA


@pytest.mark.parametrize("is_squashed", [False, True], ids=["history kept", "history squashed"])
def test_new_commit_fetches_only_changed_files(hub, is_squashed):
    hub.files = {"m.gguf": DATA}
    interrupt_download(hub, 30_000)
    for changes, served in [({"README.md": b"a"}, [30_000]), ({"README.md": b"b"}, []), ({"m.gguf": DATA[::-1]}, [0])]:
        hub.push_commit(changes)
        hub.history = dict.fromkeys(hub.history) if is_squashed else hub.history
        hub.served = []
        assert fetch_model(REPO, refresh=True).read_bytes() == hub.files["m.gguf"]
        assert [offset for _, offset in hub.served] == served


def test_stale_partial_file_is_not_resumed(hub):
    hub.files = {"m.gguf": DATA}
    interrupt_download(hub, 30_000)
    hub.push_commit({"m.gguf": DATA[::-1]})
    assert fetch_model(REPO).read_bytes() == DATA[::-1]


def test_cached_copies_are_reused(hub, tmp_path):
    hub.files = {"m.gguf": DATA}
    copy = tmp_path / "hf" / "models--o--r" / "snapshots" / COMMIT / "m.gguf"
    copy.parent.mkdir(parents=True)
    copy.write_bytes(DATA)
    assert fetch_model(REPO).samefile(copy) and fetch_model(HubSource("O/R"), refresh=True).samefile(copy)
    assert not hub.served


def test_deleted_download_is_refetched(hub):
    hub.files = {"m.gguf": DATA}
    fetch_model(REPO).unlink()
    assert fetch_model(REPO).read_bytes() == DATA


def test_repo_lock_blocks_only_new_downloads(hub, tmp_path):
    hub.files = {"m-Q8_0.gguf": DATA, "m-F16.gguf": DATA}
    path = fetch_model(REPO)
    other = threading.Thread(target=fetch_model, args=(HubSource("o/r", quant="F16"),))
    with filelock.FileLock(tmp_path / "cache" / "models" / "o--r" / "lock"):
        assert fetch_model(REPO) == path
        other.start()
        time.sleep(1.2)
        assert len(hub.served) == 1
    other.join()
    assert len(hub.served) == 2


def test_large_download_checks_capacity(hub, models_directory, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "coordinator")
    hub.sizes = {"m-00001-of-00002.gguf": 45 << 30, "m-00002-of-00002.gguf": 45 << 30, "mmproj.gguf": 1 << 30}
    hub.files = dict.fromkeys(hub.sizes, DATA)
    partial = models_directory.parent / "cache" / "models" / "o--r" / COMMIT / "m-00001-of-00002.gguf.part"
    partial.parent.mkdir(parents=True)
    partial.touch()
    os.truncate(partial, 2 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 60 << 30))
    for memory, warns in [(64 << 30, True), (128 << 30, False)]:
        caplog.clear()
        with pytest.raises(ClusterError, match=r"m needs 89\.0 GiB of disk, but .* has 60\.0 GiB free.*CACHE_DIR"):
            run_pull("o/r", models_directory, memory)
        assert "m is 91.0 GiB, of which 89.0 GiB are left" in caplog.text
        assert ("the running cluster has 64.0 GiB" in caplog.text) == warns
    assert not hub.served


def test_full_disk_error(hub, monkeypatch):
    def raise_enospc(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.files = {"m.gguf": DATA}
    monkeypatch.setattr(os, "fsync", raise_enospc)
    with pytest.raises(ClusterError, match=r"filled up.*LOCALAI_CACHE_DIR"):
        fetch_model(REPO)


def test_invalid_listing_is_rejected(hub):
    hub.files = {"../../m.gguf": DATA}
    with pytest.raises(ClusterError, match="unsafe name"):
        fetch_model(REPO)
    with pytest.raises(ClusterError, match="no branch, tag or commit v9"):
        fetch_model(HubSource("o/r", revision="v9"))


def test_model_gets_projector_from_its_repo(hub, models_directory, weights):
    hub.repos = {f"o/{name}": {f"Q8_0/{name}.gguf": weights, "mmproj-F16.gguf": name.encode()} for name in "abc"}
    run_pull("o/a", models_directory), run_pull("o/b", models_directory)
    (models_directory / "mine.bin").write_bytes(b"mine")
    for name, extra in {"yaml": "", "blind": "mmproj: None", "own": "mmproj: mine.bin"}.items():
        (models_directory / f"{name}.yaml").write_text(f"parameters:\n  model: o/c\n{extra}")
    catalog = scan_catalog(models_directory, "o/c")
    projectors = {name: model.mmproj and model.mmproj.read_bytes() for name, model in catalog.models.items()}
    assert projectors == {"a": b"a", "b": b"b", "c": b"c", "yaml": b"c", "blind": None, "own": b"mine"}
    assert not catalog.problems


def test_replaced_model_drops_old_projector(hub, models_directory, weights):
    hub.repos = {"o/sees": {"m.gguf": weights, "mmproj.gguf": b"x"}, "o/blind": {"m.gguf": weights}}
    run_pull("o/sees", models_directory), run_pull("o/blind", models_directory)
    assert scan_catalog(models_directory).models["m"].mmproj is None


def test_pull_links_without_overwriting(hub, models_directory, weights, tmp_path):
    for path in (tmp_path / "new.gguf", tmp_path / "old.gguf", models_directory / "old.gguf"):
        path.write_bytes(weights)
    assert (
        run_pull(str(tmp_path / "new.gguf"), models_directory) == "new"
        and run_pull(str(models_directory / "old.gguf"), models_directory) == "old"
    )
    with pytest.raises(ClusterError, match="already exists"):
        run_pull(str(tmp_path / "old.gguf"), models_directory)
    assert (
        sorted(scan_catalog(models_directory).models) == ["new", "old"]
        and not (models_directory / "old.gguf").is_symlink()
    )


def write_gguf(path, architecture, layer, kind="model"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_block_count(8)
    writer.add_nextn_predict_layers(1)
    writer.add_tensor(f"blk.{layer}.attn_norm.weight", np.ones(8, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def test_auxiliary_files_are_not_models(hub, models_directory, weights):
    for name in ("mtp-a", "Eagle3-a", "dflash-a", "dspark-a", "imatrix_a", "whole-Q4_K_M-imatrix", "whole-mtp-Q8_0"):
        (models_directory / f"{name}.gguf").write_bytes(weights)
    write_gguf(models_directory / "a-MTP.gguf", "qwen35", 7)
    write_gguf(models_directory / "whole-MTP.gguf", "qwen35", 0)
    write_gguf(models_directory / "fast.gguf", "dflash", 0)
    write_gguf(models_directory / "vision.gguf", "clip", 0)
    write_gguf(models_directory / "a.imatrix.gguf", "", 0, "imatrix")
    catalog = scan_catalog(models_directory)
    assert sorted(catalog.models) == ["whole-MTP", "whole-Q4_K_M-imatrix", "whole-mtp-Q8_0"] and not catalog.problems
    hub.files = {"a-MTP.gguf": (models_directory / "a-MTP.gguf").read_bytes()}
    for attempt in (lambda: run_pull("o/r", models_directory), lambda: Catalog(["o/r"], models_directory)):
        with pytest.raises(ClusterError, match=r"a-MTP\.gguf is a draft for speculation, not a model"):
            attempt()


def test_duplicate_names_fail_before_download(hub, models_directory):
    with pytest.raises(ClusterError, match="same name"):
        Catalog(["o/r:Q8_0", "o/r:F16"], models_directory)
    assert not hub.requests


async def test_background_download_retries(hub, models_directory, weights, nursery):
    hub.files, hub.gated = {"m.gguf": weights, "mmproj.gguf": b"x"}, True
    (models_directory / "chat.yaml").write_text("parameters:\n  model: o/r")
    catalog = Catalog([], models_directory)
    nursery.start_soon(catalog.run)
    await wait_until(lambda: "is gated" in catalog.problems.get("chat", ""))
    hub.gated = False
    await wait_until(lambda: "chat" in catalog.models)
    assert catalog.models["chat"].mmproj.read_bytes() == b"x" and not catalog.problems


async def test_checksum_failures_stop_retries(hub, models_directory, weights, nursery):
    hub.files, hub.transform_body = {"m.gguf": weights}, lambda body: body[::-1]
    (models_directory / "chat.yaml").write_text("parameters:\n  model: o/r")
    catalog = Catalog([], models_directory)
    nursery.start_soon(catalog.run)
    await wait_until(lambda: "`localai-coordinator pull o/r`" in catalog.problems.get("chat", ""))
    await trio.sleep(0.2)
    assert len(hub.served) == 2
    hub.transform_body = lambda body: body
    await trio.to_thread.run_sync(run_pull, "o/r", models_directory)
    await wait_until(lambda: "chat" in catalog.models)


async def test_background_download_lifecycle(hub, models_directory, weights, nursery, caplog):
    def throttle_body(body):
        time.sleep(0.01)
        return body if body == weights else b"x"

    hub.repos |= {"o/large": {"large.gguf": DATA}, "o/small": {"small.gguf": weights}}
    hub.sizes, hub.transform_body = {"large.gguf": 1 << 30}, throttle_body
    catalog = Catalog([], models_directory)
    catalog.get_cluster_memory = lambda: 1 << 29
    nursery.start_soon(catalog.run)
    (models_directory / "large.yaml").write_text("parameters:\n  model: o/large")
    await wait_until(lambda: catalog.problems.get("large") == "Downloading large: 0%.")
    assert "the running cluster has 512 MiB" in caplog.text
    (models_directory / "small.yaml").write_text("parameters:\n  model: o/small")
    await wait_until(lambda: "small" in catalog.models)
    (models_directory / "large.yaml").unlink()
    lock = filelock.FileLock(models_directory.parent / "cache" / "models" / "o--large" / "lock", thread_local=False)
    await trio.to_thread.run_sync(lambda: lock.acquire(timeout=30))
    lock.release()
    assert "large" not in catalog.problems


def test_release_0_1_cache_opens_offline(hub, models_directory, weights, tmp_path):
    repo = tmp_path / "cache" / "models" / "O--R"
    (repo / COMMIT / "sub").mkdir(parents=True)
    records = {"DEFAULT@main": "m-Q4_K_S.gguf", "Q8_0@main": "m-Q8_0-imatrix.gguf", "sub%2Ff.gguf@v2": "sub/f.gguf"}
    for record, name in records.items():
        (repo / COMMIT / name).write_bytes(weights)
        (repo / f"{record}.link").symlink_to(repo / COMMIT / name)
    (repo / "folder@main.link").symlink_to(repo / COMMIT)
    (models_directory / "m-Q8_0-imatrix.gguf").symlink_to(repo / COMMIT / "m-Q8_0-imatrix.gguf")
    (models_directory / "chat.yaml").write_text("parameters:\n  model: O/R")
    (repo / COMMIT / "m-F16.gguf.part").write_bytes(DATA[:777])

    def read_mtimes():
        return {path: path.lstat().st_mtime_ns for root in (models_directory, repo.parent) for path in root.rglob("*")}

    before = read_mtimes()

    models = scan_catalog(models_directory, "O/R:q8_0", "hf://O/R/sub/f.gguf@v2").models
    assert {name: model.metadata.parts[0].name for name, model in models.items()} == {
        "R": "m-Q8_0-imatrix.gguf",
        "f": "f.gguf",
        "chat": "m-Q4_K_S.gguf",
        "m-Q8_0-imatrix": "m-Q8_0-imatrix.gguf",
    }
    assert fetch_model(HubSource("O/R", is_directory=True)) == repo / COMMIT
    assert not hub.requests and before == read_mtimes()

    hub.files = {"m-F16.gguf": DATA}
    assert fetch_model(HubSource("O/R", quant="F16")).read_bytes() == DATA and hub.served == [("m-F16.gguf", 777)]


def test_draft_recorded_as_model_is_replaced(hub, tmp_path):
    hub.files = {"eagle3-m-Q8_0.gguf": DATA, "m-MXFP4.gguf": DATA}
    draft = fetch_model(HubSource("o/r", "eagle3-m-Q8_0.gguf"))
    (tmp_path / "cache" / "models" / "o--r" / "DEFAULT@main.link").symlink_to(draft)
    assert fetch_model(REPO).name == "m-MXFP4.gguf"
