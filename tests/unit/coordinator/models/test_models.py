import contextlib

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.models.catalog.catalog import Catalog
from coordinator.models.config.schema import ModelConfig
from coordinator.models.config.yaml_loader import read_entries
from coordinator.models.gguf.header import parse_header, read_header
from coordinator.models.gguf.metadata import read_metadata
from tests.support import tiny_models
from worker.common.errors import ClusterError

LOCALAI_YAML = """\
name: hermes
backend: llama-cpp
context_size: 8192
gpu_layers: 99
low_vram: true
parameters:
  model: hermes.gguf
  temperature: 0.2
  top_k: 40
stopwords:
- <|im_end|>
- " no "
system_prompt: Be brief.
flash_attention: true
template:
  chat: |
    {{.Input}}
"""


def test_header_matches_gguf_package(tiny_model):
    header, reader = read_header(tiny_model), gguf.GGUFReader(tiny_model)
    assert [(t.name, t.offset, t.size) for t in header.tensors] == [
        (t.name, t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    assert header.metadata["llama.block_count"] == 6


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_truncated_file_error(tiny_model, fraction, in_header):
    data = tiny_model.read_bytes()
    with pytest.raises(ClusterError, match=r"^m\.gguf is (truncated|not a GGUF)"):
        parse_header(data[: int(fraction * (12_000 if in_header else len(data)))], "m.gguf")


@given(st.integers(4, 12_000), st.binary(min_size=1, max_size=9))
def test_fuzzed_header(tiny_model, offset, noise):
    data = tiny_model.read_bytes()
    try:
        header = parse_header(data[:offset] + noise + data[offset + len(noise) :], "m.gguf")
    except ClusterError as error:
        assert str(error).startswith("m.gguf ")
    else:
        assert all(tensor.offset + tensor.size <= len(data) for tensor in header.tensors)


@pytest.mark.parametrize(("pooling", "expected"), [(None, False), (0, False), (1, True), (4294967295, False)])
def test_embedding_model_needs_valid_pooling(tmp_path, pooling, expected):
    numbers = {} if pooling is None else {"pooling_type": pooling}
    assert (
        read_metadata(tiny_models.write_model(tmp_path / "m.gguf", layers=1, extra_keys=numbers)).is_embedding
        == expected
    )


def test_missing_part_error(tmp_path):
    first = tiny_models.write_model(tmp_path / "m.gguf", parts=3)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(ClusterError, match=r"m-00002-of-00003\.gguf: No such file"):
        read_metadata(first)


def parse_config(directory, content):
    (directory / "m.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    (entry, *_), warning = read_entries(directory / "m.yaml")
    if entry.problem:
        raise ClusterError(entry.problem)
    return entry.config, warning


def test_localai_yaml_reports_unused_keys(tmp_path):
    config, warning = parse_config(tmp_path, LOCALAI_YAML + "contex_size: 1\n")
    assert (config.name, config.model, config.context_size, config.flash_attention) == (
        "hermes",
        "hermes.gguf",
        8192,
        "on",
    )
    assert (config.defaults, config.stopwords) == ({"temperature": 0.2, "top_k": 40}, ("<|im_end|>", " no "))
    assert "On line 18, contex_size is not a known key. Did you mean context_size?" in warning
    assert warning.endswith("decide: gpu_layers, low_vram, template.") and "\n" not in warning


def test_field_types_are_parsed(tmp_path):
    config, warning = parse_config(
        tmp_path,
        "backend: CUDA12-llama-cpp\nparameters: {model: ' a ', seed: -1, repeat_penalty: 1.1}\ntensor_split: [2, 1]\n"
        "system_prompt: ' a '\nembeddings: ON\ncache_type_v: Q8_0\nmemory: 6GB\nflash_attention: Auto\nmmproj:\n"
        "tts: {voice: b}\ndiffusers: {cfg_scale: 7}\noptions: use_jinja\n",
    )
    expected = ModelConfig(
        "m",
        "a",
        defaults={"seed": -1, "repeat_penalty": 1.1},
        tensor_split=(2, 1),
        system_prompt=" a ",
        embeddings=True,
        cache_type_v="q8_0",
        memory=6 * 10**9,
        flash_attention="auto",
        voice="b",
        cfg_scale=7,
        options=("use_jinja",),
    )
    assert (config, hash(config), warning) == (expected, hash(expected), None)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + LOCALAI_YAML.replace("\n", "\r\n").encode(),
        LOCALAI_YAML.encode("utf-16"),
        LOCALAI_YAML.replace("context_size: 8192", 'Context-Size :  "8192"  ').replace("true", "Yes"),
    ],
)
def test_yaml_encodings_are_equivalent(tmp_path, content):
    assert parse_config(tmp_path, content) == parse_config(tmp_path, LOCALAI_YAML)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\nparameters:\n\tmodel: b", "line 3: .*tabs"),
        ("name: a\nname: b", "line 2: name is already set on line 1"),
        ("parameters:\n  model: m\n  temperature: 0,7", "line 3: parameters.temperature takes a number"),
        ("parameters:\n  model: m\n  top_p: nan", "line 3: parameters.top_p takes a number"),
        ("parameters:\n  model: m\n  seed: -2", "line 3: parameters.seed takes a number of -1 or more"),
        ("parameters: {model: m}\ncontext_size: 32.000", "line 2: context_size takes a whole number, not '32.000'"),
        ("parameters: {model: m}\nparallel: 0", "line 2: parallel takes a number of 1 or more"),
        ("parameters: {model: m}\nflash_attention: maybe", "line 2: flash_attention takes true or false"),
        ("parameters: {model: m}\ncache_type_k: q3", "line 2: cache_type_k takes one of 'f32', .* not 'q3'"),
        ("parameters: {model: m}\nmemory: 50%", "line 2: memory takes a size"),
        ("parameters: {model: m}\ntts:\n  voice: [a]", "line 3: tts.voice takes one value"),
        ("name: a\nparameters:\n  modle: m", "Did you mean parameters.model"),
        ("name:\N{NO-BREAK SPACE}a\nparameters:", "Line 1 has a no-break space"),
        ("a: &a [*a]", "nested more than"),
        (b"name: caf\xe9", "not UTF-8"),
    ],
)
def test_yaml_error_gives_line_number(tmp_path, content, message):
    with pytest.raises(ClusterError, match=rf"m\.yaml.*{message}"):
        parse_config(tmp_path, content)


@given(st.integers(0, len(LOCALAI_YAML)), st.text(":-[]{}&*!|>'\"#\n\t a1\0<", max_size=6))
def test_fuzzed_yaml(tmp_path, offset, noise):
    with contextlib.suppress(ClusterError):
        assert parse_config(tmp_path, LOCALAI_YAML[:offset] + noise + LOCALAI_YAML[offset:])[0].model


async def test_invalid_file_disables_only_itself(tmp_path, tiny_model):
    for name in ("bare.GGUF", "hermes.gguf", "mmproj-x.gguf"):
        (tmp_path / name).symlink_to(tiny_model)
    (tmp_path / "one.yml").write_text(LOCALAI_YAML)
    (tmp_path / "two.yaml").write_text("name: [")
    (tmp_path / "page.gguf").write_text("<html>")
    catalog = Catalog([], tmp_path)
    await catalog.refresh()
    assert sorted(catalog.models) == ["bare", "hermes"] and catalog.models["hermes"].config.context_size == 8192
    assert sorted(catalog.problems) == ["page", "two"] and "page.gguf is not a GGUF" in catalog.problems["page"]
