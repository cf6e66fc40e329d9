"""Tests of the prebuilt runtime, with a local mirror. A small CMake project stands for the source build."""

import functools
import hashlib
import json
import platform
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_llama_source import FakeLlamaSource
from tests.support.media_models import fetch_llama_source
from tests.support.ports import allocate_address
from tests.support.release_server import ReleaseServer, pack_archive
from tests.support.vulkan import prepare_vulkan_env
from worker.common.errors import ClusterError
from worker.common.paths import get_cache_dir
from worker.runtime import build, download, installer, release

ARCHIVE = release.find_program_release().archives[0]
TOP = ARCHIVE.partition("-bin-")[0]


@pytest.fixture(scope="module")
def runtime_dir():
    return build.ensure_runtime()


@functools.cache
def pack_runtime(runtime_dir):
    return pack_archive(sorted(runtime_dir.iterdir()), [create_member(f"{TOP}/llama-cli")])


def create_member(name, data=b"", **attributes):
    info = tarfile.TarInfo(name)
    for key, value in {"mode": 0o755, **attributes}.items():
        setattr(info, key, value)
    return info, data


@pytest.fixture
def mirror(runtime_dir, tmp_path, monkeypatch):
    with ReleaseServer() as server:
        server.project = FakeLlamaSource(tmp_path / "project", runtime_dir)
        monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=OFF -DGGML_VULKAN=OFF")
        monkeypatch.delenv("LOCALAI_RUNTIME_DIR", raising=False)
        server.project.install_project()
        monkeypatch.setenv("LOCALAI_RUNTIME_URL", server.url)
        monkeypatch.setenv("LOCALAI_RUNTIME_SOURCE", "auto")
        yield server


def list_release_files():
    return sorted(path.name for path in (get_cache_dir() / "runtime").glob("llama-*") if path.suffix != ".lock")


def test_download_needs_no_compiler(mirror, runtime_dir, monkeypatch, capsys):
    mirror.add_archive(ARCHIVE, pack_runtime(runtime_dir))
    monkeypatch.setenv("CXX", "no-such-compiler")
    runtime = build.build_initial_runtime(head=False)
    assert runtime.can_head and list_release_files() == [runtime.directory.name]
    assert {path.name for path in runtime.directory.iterdir()} == {path.name for path in runtime_dir.iterdir()}
    assert f"Downloading {ARCHIVE}: 100%" in capsys.readouterr().err
    assert build.ensure_runtime() == runtime.directory and mirror.requests == ["SHA256SUMS", ARCHIVE]


def replace_file(name, data):
    return lambda runtime_dir: pack_archive(
        [path for path in runtime_dir.iterdir() if path.name != name],
        [create_member(f"{TOP}/{name}", data(runtime_dir))] if data else [],
    )


def add_member(name, **attributes):
    return lambda runtime_dir: pack_archive([runtime_dir / "llama-server"], [create_member(name, **attributes)])


def relabel_as_riscv(runtime_dir):
    program = (runtime_dir / "llama-server").read_bytes()
    return program[:18] + (243).to_bytes(2, "little") + program[20:]


def preload_wrong_arithmetic(runtime_dir):
    """Return a program that runs the real RPC server on a CPU module that computes nothing."""
    library = get_cache_dir() / "noop.so"
    source = "int ggml_graph_compute(void *graph, void *plan) { return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
    return f'#!/bin/sh\nLD_PRELOAD={library} exec {runtime_dir}/ggml-rpc-server "$@"'.encode()


def link_missing_library(_runtime_dir):
    stub, library = get_cache_dir() / "libabsent.so", get_cache_dir() / "dependent.so"
    for arguments in (["-o", stub], ["-o", library, f"-L{stub.parent}", "-Wl,--no-as-needed", "-labsent"]):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", *arguments], check=True)
    return library.read_bytes()


def check_fallback(mirror, capsys, message):
    runtime = build.build_initial_runtime(head=False)
    line = next(line for line in capsys.readouterr().err.splitlines() if "cannot be used" in line)
    assert message in line and line.endswith("Building it from source instead.")
    assert mirror.project.count_attempts("ggml-rpc-server") == 1 and (runtime.directory / "ggml-rpc-server").exists()
    assert not list_release_files()


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (replace_file("llama-server", relabel_as_riscv), "llama-server does not run on this machine"),
        (replace_file("llama-server", None), "the archive lacks llama-server"),
        (replace_file("libggml-cpu.so", None), "no module for this CPU"),
        (replace_file("libggml-cpu.so", link_missing_library), "this system lacks libabsent.so"),
        (replace_file("ggml-rpc-server", preload_wrong_arithmetic), "CPU fails the self-test: a matrix product"),
        (lambda runtime_dir: pack_runtime(runtime_dir)[:100_000], "is damaged"),
        (lambda _: b"<html>Sign in</html>", "is damaged"),
        (add_member("../../../libescaped.so"), "unsafe member '../../../libescaped.so'"),
        (add_member("/libescaped.so"), "unsafe member '/libescaped.so'"),
        (add_member(f"{TOP}/libx.so", type=tarfile.SYMTYPE, linkname="../x"), "unsafe member"),
        (add_member(f"{TOP}/libx.so", type=tarfile.LNKTYPE, linkname="/etc/passwd"), "unsafe member"),
        (add_member(f"{TOP}/libx.so", type=tarfile.LNKTYPE, linkname="absent"), "unsafe member"),
        (add_member(f"{TOP}/libx.so", type=tarfile.FIFOTYPE), "unsafe member"),
    ],
)
def test_unusable_archive_falls_back(mirror, runtime_dir, tmp_path, capsys, pack, message):
    mirror.add_archive(ARCHIVE, pack(runtime_dir))
    check_fallback(mirror, capsys, message)
    assert not list(tmp_path.rglob("libescaped.so"))


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-1000], lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:]]
)
def test_wrong_digest_falls_back(mirror, runtime_dir, capsys, corrupt):
    mirror.add_archive(ARCHIVE, pack_runtime(runtime_dir))
    mirror.files[ARCHIVE] = corrupt(mirror.files[ARCHIVE])
    check_fallback(mirror, capsys, "is truncated or altered")


@pytest.mark.parametrize(
    ("name", "faults", "message"),
    [
        ("SHA256SUMS", ["hang"], "SHA256SUMS has stalled for 2 s"),
        (ARCHIVE, ["hang"], "has stalled"),
        (ARCHIVE, ["stall"], "has stalled"),
        (ARCHIVE, ["trickle"], "has stalled"),
        (ARCHIVE, ["disconnect"] * 5, "cannot be fetched: peer closed connection"),
    ],
)
def test_faulty_server_falls_back(mirror, runtime_dir, monkeypatch, capsys, name, faults, message):
    monkeypatch.setattr(download, "STALL_TIMEOUT_SECONDS", 2)
    mirror.add_archive(ARCHIVE, pack_runtime(runtime_dir))
    mirror.faults[name] = faults
    check_fallback(mirror, capsys, message)


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (download, "MAX_ARCHIVE_BYTES", 1 << 20, "is over the limit of 1 MiB"),
        (installer, "MAX_UNPACKED_BYTES", 1 << 20, "unpacks to more than the limit of 1 MiB"),
        (platform, "libc_ver", lambda: ("glibc", "2.31"), "and this system has glibc 2.31"),
        (platform, "libc_ver", lambda: ("musl", "1.2.5"), "and this system has musl 1.2.5"),
    ],
)
def test_exceeded_limit_falls_back(mirror, runtime_dir, monkeypatch, capsys, module, name, value, message):
    mirror.add_archive(ARCHIVE, pack_runtime(runtime_dir))
    monkeypatch.setattr(module, name, value)
    check_fallback(mirror, capsys, message)


def test_closed_network_falls_back_once(mirror, runtime_dir, monkeypatch, capsys):
    address = allocate_address()
    monkeypatch.setenv("LOCALAI_RUNTIME_URL", f"http://user:open-sesame@{address}")
    check_fallback(mirror, capsys, f"http://{address}/SHA256SUMS cannot be fetched")
    directory = build.ensure_runtime()
    monkeypatch.setenv("LOCALAI_RUNTIME_URL", mirror.url)
    assert build.ensure_runtime() == directory and not mirror.requests


def test_download_only_never_builds(mirror, monkeypatch):
    monkeypatch.setenv("LOCALAI_RUNTIME_SOURCE", "download")
    with pytest.raises(ClusterError, match=r"status 404\. LOCALAI_RUNTIME_SOURCE=download forbids"):
        build.ensure_runtime()
    monkeypatch.setenv("LOCALAI_RUNTIME_URL", "mirror.example")
    with pytest.raises(ClusterError, match="LOCALAI_RUNTIME_URL must be an address"):
        build.ensure_runtime()
    monkeypatch.setenv("LOCALAI_RUNTIME_SOURCE", "prebuilt")
    with pytest.raises(ClusterError, match=r"'prebuilt'\. It must be auto, download or build"):
        build.ensure_runtime()
    assert not mirror.project.count_attempts("ggml-rpc-server")


@pytest.mark.parametrize("faults", [["disconnect", "disconnect"], ["disconnect", "ignore range"]])
async def test_interrupted_download_resumes(mirror, tmp_path, faults):
    mirror.add_archive(ARCHIVE, data := bytes(range(251)) * 4000)
    mirror.faults[ARCHIVE] = list(faults)
    await download.download_archive(ARCHIVE, tmp_path / "archive", lambda _: None)
    assert (tmp_path / "archive").read_bytes() == data


async def test_plain_http_mirror_cannot_supply_digests(mirror, tmp_path, monkeypatch):
    mirror.add_archive(ARCHIVE, b"another program")
    monkeypatch.setattr(download, "_LOOPBACK_HOSTS", ())
    monkeypatch.setenv("NO_PROXY", "*")
    pinned = download.parse_digests(download.DIGESTS_PATH.read_text())[ARCHIVE]
    with pytest.raises(ClusterError, match=f"altered.*not {pinned}"):
        await download.download_archive(ARCHIVE, tmp_path / "archive", lambda _: None)
    assert mirror.requests == [ARCHIVE]


async def test_unpinned_digest_comes_from_release_listing(mirror, tmp_path, monkeypatch):
    monkeypatch.delenv("LOCALAI_RUNTIME_URL")
    monkeypatch.setattr(download, "RELEASE_URL", mirror.url)
    monkeypatch.setattr(download, "LISTING_URL", f"{mirror.url}/listing")
    digest = f"sha256:{hashlib.sha256(b'data').hexdigest()}"
    assets = [{"name": name, "digest": digest, "size": 4} for name in ("other", ARCHIVE)] + [{"name": "old"}]
    mirror.files |= {"other": b"data", ARCHIVE: b"data", "listing": json.dumps({"assets": assets}).encode()}
    await download.download_archive("other", tmp_path / "archive", lambda _: None)
    assert (tmp_path / "archive").read_bytes() == b"data"
    for name, message in ((ARCHIVE, "altered"), ("old", "no digest of old")):
        with pytest.raises(ClusterError, match=message):
            await download.download_archive(name, tmp_path / "archive", lambda _: None)


@given(
    digests=st.dictionaries(st.text("ab-_.1é", max_size=20).map("x{}".format), st.binary(min_size=32, max_size=32)),
    line_format=st.sampled_from(["{}  {}\n", "{} *{}\r\n", " {}\t./{} \n\n"]),
    change_case=st.sampled_from([str.lower, str.upper]),
)
def test_digest_list_formats(digests, line_format, change_case):
    text = "# comment\n" + "".join(line_format.format(change_case(data.hex()), name) for name, data in digests.items())
    assert download.parse_digests(text) == {name: data.hex() for name, data in digests.items()}


def test_release_url_matches_workflow():
    workflow = (fetch_llama_source() / ".github/workflows/release-publish.yml").read_text()
    url = httpx.URL(f"{download.RELEASE_URL}/").join(ARCHIVE)
    assert f"({url})" in workflow.replace("${{ steps.tag.outputs.name }}", TOP.removeprefix("llama-"))


@pytest.fixture(scope="module")
def vulkan_module():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in prepare_vulkan_env().items():
            patch.setenv(name, value)
        return build.find_built_module()


@pytest.mark.full
@pytest.mark.parametrize("has_gpu", [True, False])
def test_module_download(vulkan_module, mirror, runtime_dir, monkeypatch, capsys, has_gpu):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_VULKAN=ON")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0" if has_gpu else "")
    mirror.project.install_project()
    mirror.add_archive(ARCHIVE, pack_runtime(runtime_dir))
    module_archive = release.find_vulkan_release().archives[0]
    mirror.add_archive(module_archive, pack_archive([vulkan_module, runtime_dir / "llama-server"]))
    assert build.build_initial_runtime(head=False).gpu_pending and module_archive not in mirror.requests
    build.ensure_runtime()
    runtime = build.get_current_runtime()
    if has_gpu:
        module_dir = Path(runtime.env["GGML_BACKEND_PATH"]).parent
        assert not runtime.problems and [path.name for path in module_dir.iterdir()] == ["libggml-vulkan.so"]
    else:
        assert "it finds no GPU. Trying another Vulkan module." in capsys.readouterr().err
    assert mirror.project.count_attempts("ggml-vulkan") == (not has_gpu)
