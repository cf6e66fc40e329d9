"""Parsing of model sources, and selection of files from a repo."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.models.hub.file_selection import select_file, select_projector
from coordinator.models.source import HubSource, parse_source
from worker.common.errors import ClusterError

BASE_DIRECTORY = Path("/base")


@pytest.mark.parametrize(
    ("text", "source", "name"),
    [
        ("owner/Repo-1.5B", HubSource("owner/Repo-1.5B"), "Repo-1.5B"),
        (" owner/repo:q8_0 ", HubSource("owner/repo", quant="q8_0"), "repo"),
        ("o/r:UD-Q4_K_XL", HubSource("o/r", quant="UD-Q4_K_XL"), "r"),
        ("hf.co/o/r : UD-Q4_K_XL@v2", HubSource("o/r", quant="UD-Q4_K_XL", revision="v2"), "r"),
        ("o/r:Q8_0/my model@2.GGUF", HubSource("o/r", "Q8_0/my model@2.GGUF"), "my model@2"),
        ("o/r:f.gguf.part1of2", HubSource("o/r", "f.gguf.part1of2"), "f"),
        ("huggingface://o/r/sub/f-00001-of-00002.gguf", HubSource("o/r", "sub/f-00001-of-00002.gguf"), "f"),
        ("hf://o/r/f.gguf@v2", HubSource("o/r", "f.gguf", revision="v2"), "f"),
        ("hf://o/r/f.onnx@v1.0", HubSource("o/r", "f.onnx", revision="v1.0"), "f.onnx"),
        ("https://huggingface.co/o/r/resolve/main/f.gguf?download=true", HubSource("o/r", "f.gguf", None, "main"), "f"),
        ("huggingface.co/o/r/blob/main/a%2Bb.gguf", HubSource("o/r", "a+b.gguf", None, "main"), "a+b"),
        ("https://huggingface.co/o/r/tree/main", HubSource("o/r", revision="main"), "r"),
        ("folder/file.gguf", Path("/base/folder/file.gguf"), "file.gguf"),
    ],
)
def test_parse_source(text, source, name):
    assert parse_source(text, BASE_DIRECTORY) == source
    assert source.name == name


def test_existing_file_shadows_repo(tmp_path):
    (tmp_path / "o").mkdir()
    (tmp_path / "o" / "r:m.gguf").touch()
    assert parse_source("o/r:m.gguf", tmp_path) == tmp_path / "o" / "r:m.gguf"


def build_listing(names):
    return dict.fromkeys(sorted(names.split()), 1)


def select_for_source(files, text):
    return select_file(files, parse_source(text, BASE_DIRECTORY))


def get_suggestions(files, text):
    """Return the sources that the selection error suggests, after shell unquoting."""
    with pytest.raises(ClusterError) as error:
        select_for_source(files, text)
    return [shlex.split(line)[0] for line in str(error.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("names", "tag", "expected"),
    [
        ("m-IQ4_K_M.gguf m-Q8_0.gguf mmproj-Q4_K_M.gguf x-Q4_K_M.gguf", "", "x-Q4_K_M.gguf"),
        ("m-Q4_K_M.gguf m-Q8_0.gguf", ":q8_0", "m-Q8_0.gguf"),
        ("m-Q4_K_M.gguf m-BF16.gguf", ":latest", "m-Q4_K_M.gguf"),
        ("m-BF16.gguf m-Q8_0.gguf m-UD-Q4_K_XL.gguf", "", "m-UD-Q4_K_XL.gguf"),
        ("m-Q8_0.gguf m-MXFP4_MOE.gguf", "", "m-MXFP4_MOE.gguf"),
        ("m-BF16.gguf m-Q8_0.gguf", "", "m-Q8_0.gguf"),
        ("m-IQ3_S.gguf m-Q6_K.gguf", "", "m-IQ3_S.gguf"),
        ("m-BF16.gguf m-F16.gguf", ":F16", "m-F16.gguf"),
        ("m_q4_k_m.gguf m_f16.gguf", "", "m_q4_k_m.gguf"),
        ("eagle3-owl-Q8_0.gguf owl-MXFP4.gguf", "", "owl-MXFP4.gguf"),
        ("dflash-owl-Q4_K_M.gguf dspark-owl-Q4_K_M.gguf mtp-owl-Q4_K_M.gguf owl-F16.gguf", "", "owl-F16.gguf"),
        ("MTP/owl-MTP-Q8_0.gguf Owl-DFlash2-Q8_0.gguf a-draft-Q8_0.gguf owl-Q8_0.gguf", ":Q8_0", "owl-Q8_0.gguf"),
        ("owl-MTP-Q4_K_M.gguf", "", "owl-MTP-Q4_K_M.gguf"),
        ("owl-DRAFT-0.5B-Q4_0.gguf", "", "owl-DRAFT-0.5B-Q4_0.gguf"),
        ("imatrix_owl.gguf owl-Q8_0.imatrix.gguf owl-IQ2_M.gguf", "", "owl-IQ2_M.gguf"),
        ("owl-Fine.gguf owl-A-Fine.gguf", ":fine", "owl-Fine.gguf"),
        ("owl-Fine.gguf owl-A-Fine.gguf", ":A-Fine", "owl-A-Fine.gguf"),
        ("q/m-00001-of-00002.gguf q/m-00002-of-00002.gguf", ":M-00002-of-00002.gguf", "q/m-00001-of-00002.gguf"),
        ("mtp-owl.gguf owl.gguf", ":mtp-owl.gguf", "mtp-owl.gguf"),
        ("config.json model.safetensors", "", None),
    ],
)
def test_select_file_by_tag(names, tag, expected):
    assert select_for_source(build_listing(names), f"o/r{tag}") == expected


def test_imatrix_model_is_detected_by_size():
    files = {"owl-Q4_K_M.imatrix.gguf": 900 << 20, "owl-Q4_K_M-imatrix.gguf": 400 << 30}
    assert select_for_source(files, "o/r") == "owl-Q4_K_M-imatrix.gguf"


@pytest.mark.parametrize(
    ("names", "tag", "message", "suggestions"),
    [
        ("m-Q8_0.gguf m-UD-Q2_K_XL.gguf", ":Q2_K", "no Q2_K model", ["o/r:Q8_0", "o/r:UD-Q2_K_XL"]),
        ("m-Q8_0.gguf mtp-m-Q4_0.gguf", ":Q4_0@v2", "mtp-m-Q4_0.gguf is not a whole model", ["o/r:Q8_0@v2"]),
        ("m-Q8_0.gguf m-00001-of-00002.gguf", ":m-00001-of-00002.gguf", "lacks m-00002", ["o/r:m-Q8_0.gguf"]),
        ("mtp-m-Q4_0.gguf imatrix.gguf", "", "has no model", []),
    ],
)
def test_selection_error_suggests_sources(names, tag, message, suggestions):
    with pytest.raises(ClusterError, match=message):
        select_for_source(build_listing(names), f"o/r{tag}")
    assert get_suggestions(build_listing(names), f"o/r{tag}") == suggestions


def test_mistyped_voice_suggests_closest():
    assert get_suggestions(build_listing("en/amy.onnx README.md"), "hf://o/r/en/ami.onnx") == ["hf://o/r/en/amy.onnx"]


FILE_NAME_PARTS = st.tuples(
    st.sampled_from(["", "Q8_0/", "UD-Q4_K_XL/", "old files/"]),
    st.sampled_from(["", "", "", "mtp-", "eagle3-", "dflash-", "dspark-", "mmproj-", "imatrix_"]),
    st.sampled_from(["Owl-7B", "owl-7b", "Owl-7B-MTP", "Owl (v2)", "owl's@home", "Сова+"]),
    st.sampled_from(["", "-Q4_K_M", ".q4_k_m", "_Q8_0", "-UD-Q4_K_XL", "-Q4_K_XL", "-Fine", "-A-Fine", "-latest"]),
    st.sampled_from([[".gguf"], [".GGUF"], ["-00001-of-00002.gguf", "-00002-of-00002.gguf"]]),
)


@given(st.lists(FILE_NAME_PARTS, min_size=1, max_size=8), st.sampled_from([":Q9", ":absent.gguf", ":Q9@v1.2"]))
def test_suggestions_cover_all_models(entries, invalid_tag):
    entries = [*entries, ("", "", "Owl-7B", "-Q6_K", [".gguf"])]
    files = dict.fromkeys(sorted("".join(words) + end for *words, ends in entries for end in ends), 1)
    models = {"".join(words) + ends[0] for *words, ends in entries if not words[1]}
    suggestions = get_suggestions(files, f"o/r{invalid_tag}")
    assert sorted(select_for_source(files, text) for text in suggestions) == sorted(models)
    assert {parse_source(text, BASE_DIRECTORY).revision for text in suggestions} == {
        invalid_tag.partition("@")[2] or None
    }
    assert select_for_source(files, "o/r") in models


@given(st.text("or/:@. -_Q4gufh%\0", max_size=12), st.sampled_from(["", "o/r", "o/r:", "hf://o/r/", "hf.co/"]))
def test_source_round_trip(noise, start):
    source = parse_source(start + noise, BASE_DIRECTORY)
    assert isinstance(source, Path) or parse_source(str(source), BASE_DIRECTORY) == source


@pytest.mark.parametrize(
    ("names", "model", "expected"),
    [
        ("mmproj-F16.gguf mmproj-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"),
        ("mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf", "Q8/m-Q8_0.gguf", "mmproj-BF16.gguf"),
        ("mmproj-Q8_0.gguf a/m.mmproj-f32.gguf b/mmproj-Q8_0.gguf", "a/m-Q8_0.gguf", "a/m.mmproj-f32.gguf"),
        ("extras/mmproj-F16.gguf", "m-Q8_0.gguf", "extras/mmproj-F16.gguf"),
        ("b/mmproj-F16.gguf b/other-Q8_0.gguf", "a/m-Q8_0.gguf", None),
        ("mmproj-F16.gguf mmproj-F32.gguf", "mmproj-F16.gguf", None),
    ],
)
def test_select_projector(names, model, expected):
    assert select_projector(build_listing(f"{names} {model}"), model) == expected
