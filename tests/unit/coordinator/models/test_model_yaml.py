"""Model YAML settings, and compatibility with the files that LocalAI writes."""

import json
import re
import subprocess

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from coordinator.models.catalog.catalog import Catalog
from coordinator.models.config import yaml_loader
from coordinator.models.config.yaml_loader import read_entries
from coordinator.models.source import HubSource
from tests.support import tiny_models
from tests.support.paths import ROOT
from worker.engines.llama import arguments
from worker.runtime import build

BASE_YAML = "parameters: {model: base.gguf}\n"
GALLERY_YAML = """\
backend: llama-cpp
description: A model from the gallery.
download_files:
  - filename: llama-cpp/models/big.gguf
    sha256: 009aba717c09d4a35890c7d35eb59d54e1dba884c7c526e7197d9c13ab5911d9
    uri: huggingface://owner/Big-GGUF/big.gguf
f16: true
function:
  grammar: {disable: true}
known_usecases: [chat]
min_p: 0
mmap: true
name: installed
options: [use_jinja:true, parallel:2, fit:on, spec_n_max:6, reasoning_budget:64, --dry-base:2, -ngl:99]
parameters:
  model: llama-cpp/models/big.gguf
  top_k: 30
  max_tokens: 0
pii: {enabled: false}
presence_penalty: 1.5
temperature: 0.7
template:
  use_tokenizer_template: true
top_k: 20
trimsuffix: []
"""


@pytest.fixture
def scan_yaml(tmp_path, tiny_model):
    """Return a function that writes YAML files beside `base.gguf`, one per keyword, and scans the directory."""
    (tmp_path / "base.gguf").symlink_to(tiny_model)

    def scan_yaml(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.yaml").write_text(text)
        trio.run((catalog := Catalog([], tmp_path)).refresh)
        return catalog

    return scan_yaml


def test_gallery_file_loads_with_one_warning(tmp_path, tiny_model, scan_yaml, caplog):
    (tmp_path / "llama-cpp/models").mkdir(parents=True)
    tiny_models.write_model(tmp_path / "llama-cpp/models/big.gguf", layers=1)
    (tmp_path / "._gallery_installed.yaml").write_text("config_file: x")
    catalog = scan_yaml(installed=GALLERY_YAML)
    assert (sorted(catalog.models), catalog.problems) == (["base", "installed"], {})
    config = catalog.models["installed"].config
    assert config.defaults == {"temperature": 0.7, "top_k": 30, "min_p": 0, "presence_penalty": 1.5}
    assert (config.parallel, config.n_draft) == (2, 6)
    assert config.engine_args == (("--reasoning-budget", "64"), ("--dry-base", "2"))
    (warning,) = caplog.messages
    assert warning.endswith("decide: f16, function, mmap, fit, -ngl.")


def test_missing_file_uses_download_files(scan_yaml, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCALAI_CACHE_DIR", str(tmp_path / ".cache"))
    non_hub_yaml = GALLERY_YAML.replace("huggingface://", "https://example.com/").replace(
        "name: installed", "name: far"
    )
    catalog = scan_yaml(installed=GALLERY_YAML, far=non_hub_yaml)
    assert catalog._missing_sources == {HubSource("owner/Big-GGUF", "big.gguf")}
    assert "has yet to be downloaded" in catalog.problems["installed"]
    assert "Fetch https://example.com/owner/Big-GGUF/big.gguf to there" in catalog.problems["far"]


def test_keys_in_wrong_section(scan_yaml, caplog):
    config = (
        scan_yaml(m="temperature: 0.2\ntop_k: 12\nparameters:\n  model: base.gguf\n  context_size: 1024")
        .models["m"]
        .config
    )
    assert (config.defaults, config.context_size) == ({"temperature": 0.2, "top_k": 12}, None)
    (warning,) = caplog.messages
    assert "line 5, parameters.context_size is not read there" in warning and warning.endswith(
        "Write it as context_size."
    )


def test_aliases_share_engine_key(scan_yaml, tmp_path):
    catalog = scan_yaml(
        pair="- name: calm\n  parameters: {model: base.gguf, temperature: 0.1}\n"
        "- name: wild\n  alias: gpt-4o, sonnet\n  parameters: {model: base.gguf, temperature: 1.3}\n"
        "- name: bad\n  parallel: many\n",
        mini="name: gpt-4o-mini\nalias: calm",
        second="alias: gpt-4o-mini\npinned: true",
    )
    temperatures = {model.name: model.config.defaults["temperature"] for model in catalog.models.values()}
    assert temperatures == {"calm": 0.1, "gpt-4o-mini": 0.1, "second": 0.1, "wild": 1.3, "gpt-4o": 1.3, "sonnet": 1.3}
    assert len({model.engine_key for model in catalog.models.values()}) == 1
    assert [name for name, model in catalog.models.items() if model.config.pinned] == ["second"]
    assert "pair.yaml, line 7: parallel takes a whole number" in catalog.problems["bad"]
    assert catalog.origins.keys() == {*catalog.models, "bad"}
    assert catalog.origins["bad"] == catalog.origins["sonnet"] == tmp_path / "pair.yaml"


def test_disabled_model_is_not_served(scan_yaml, caplog):
    catalog = scan_yaml(retired=f"disabled: true\ncutstrings: [x]\n{BASE_YAML}")
    assert (catalog.models, catalog.problems, catalog.disabled, caplog.messages) == ({}, {}, {"retired"}, [])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("alias: nobody", "an alias of nobody, which is not the name of a model"),
        ("alias: m", "leads round in a circle"),
        ("alias: base\nsystem_prompt: x", "line 2: system_prompt cannot be set for an alias"),
        (f"{BASE_YAML}context_size: 8193", "context_size is 8193, but the model's longest context is 8192"),
        (f"{BASE_YAML}chat_template: /nowhere/x.jinja", "there is no file '/nowhere/x.jinja'"),
        (f"{BASE_YAML}chat_template: llama3", "chat_template is not Jinja"),
        (f"{BASE_YAML}chat_template: m.yaml", "which is not a Jinja template"),
        (f"{BASE_YAML}lora_adapter: gone.gguf", "gone.gguf: No such file"),
        (f"{BASE_YAML}lora_adapter: base.gguf", "base.gguf is not a LoRA adapter"),
        (f"{BASE_YAML}lora_adapter: a.gguf\nsplit_mode: tensor", "line 3: split_mode cannot be tensor"),
        (f"{BASE_YAML}lora_adapters: [a, b]\nlora_scales: [1]", "line 3: lora_scales takes one number for each"),
        (f"{BASE_YAML}backend: diffusers\nlora_adapter: a", "line 3: lora_adapter is only for the backend llama-cpp"),
        (f"{BASE_YAML}rope_scaling: ntk", "line 2: rope_scaling gives --rope-scaling 'ntk', but it takes one of"),
        (f"{BASE_YAML}reasoning: maybe", "line 2: reasoning takes one of"),
        (f"{BASE_YAML}cutstrings: ['<.*>']", "line 2: cutstrings would change the answers"),
        (f"{BASE_YAML}overrides: ['llama.expert_used_count=int:9']", "line 2: overrides .* only the tokenizer's keys"),
        (f"{BASE_YAML}options: [--lora:x]", "line 2: options cannot have --lora. Use the key lora_adapter"),
        (f"{BASE_YAML}options: [parallel:x]", "line 2: parallel takes a whole number"),
        (f"{BASE_YAML}engine_args: --port 80", "line 2: engine_args cannot have '--port'"),
        (f"{BASE_YAML}engine_args: [--temp, 1, --log-file=x]", "cannot have '--log-file'"),
        (f"{BASE_YAML}engine_args: {{ctx_size: 1}}", "Use the key context_size"),
        (f"{BASE_YAML}engine_args: --temp --rpc", "gives --temp '--rpc', but it takes a number"),
        (f"{BASE_YAML}engine_args: --temp", "gives --temp nothing"),
        (f"{BASE_YAML}engine_args: --dry-multipler 1", r"Did you mean --dry-multiplier\?$"),
    ],
)
def test_invalid_setting_disables_only_its_model(scan_yaml, text, reason):
    catalog = scan_yaml(m=text)
    assert list(catalog.models) == ["base"] and re.search(reason, catalog.problems["m"])


@pytest.mark.parametrize(
    ("model_options", "reason"),
    [
        ({"width": 64}, "has another size"),
        ({"layers": 7}, "the model has no blk.6"),
        ({"shape": "sliding"}, "its architecture is gemma3, and the model's is llama"),
    ],
)
def test_mismatched_lora_is_rejected(scan_yaml, tmp_path, model_options, reason):
    tiny_models.write_lora(tmp_path / "a.gguf", tiny_models.write_model(tmp_path / ".other.gguf", **model_options))
    catalog = scan_yaml(m=f"{BASE_YAML}lora_adapter: a.gguf")
    assert list(catalog.models) == ["base"] and reason in catalog.problems["m"]


def test_engine_key_covers_only_engine_settings(scan_yaml, tmp_path, tiny_model):
    tiny_models.write_lora(tmp_path / "a.gguf", tiny_model)
    tiny_models.write_lora(tmp_path / "b.gguf", tiny_model, seed=1)
    distinct = ["", "lora_adapter: a.gguf", "lora_adapter: b.gguf", "lora_adapter: a.gguf\nlora_scale: 0.5", "nodes: a"]
    distinct += ["rope_scaling: yarn", "yarn_beta_fast: 8", "engine_args: --special", "options: [pooling:cls]"]
    equivalent = ["pinned: true", "reasoning: off", "mirostat: 2", "yarn_ext_factor: 0", "alias: x"]
    catalog = scan_yaml(**{f"m{index}": BASE_YAML + text for index, text in enumerate(distinct + equivalent)})
    keys = [catalog.models[f"m{index}"].engine_key for index in range(len(distinct + equivalent))]
    assert len(set(keys)) == len(distinct) and set(keys[len(distinct) :]) == {keys[0]}


@pytest.mark.parametrize(
    ("parameters", "extra", "expected"),
    [
        ("", "", 8192),
        ("rope_freq_scale: 0.5", "", 16384),
        ("rope_freq_scale: 0.25", "rope_scaling: YaRN", 32768),
        ("rope_freq_scale: 0.25", "rope_scaling: none", 8192),
        ("", "engine_args: --rope-scaling yarn --rope-scale 3 --yarn-orig-ctx 4096", 12288),
    ],
)
def test_negative_context_size_selects_maximum(scan_yaml, parameters, extra, expected):
    model = scan_yaml(m=f"context_size: -1\nparameters:\n  model: base.gguf\n  {parameters}\n{extra}").models["m"]
    assert model.config.context_size == model.max_context == expected


def test_template_file_is_reloaded(scan_yaml, tmp_path):
    for text in ("{{ a }}\n", "{{ messages }}\n"):
        (tmp_path / "t.jinja").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        assert scan_yaml(m=f"{BASE_YAML}chat_template: t.jinja").models["m"].config.chat_template == text


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("reasoning: off", {"enable_thinking": False}),
        ("reasoning: False", {"enable_thinking": False}),
        ("reasoning: {disable: true}\nreasoning_effort: high", {"enable_thinking": False}),
        ("reasoning_effort: none", {"enable_thinking": False}),
        ("options: [enable_reasoning:0]", {"enable_thinking": False}),
        ("reasoning: low", {"enable_thinking": True, "reasoning_effort": "low"}),
        ("reasoning: on\nchat_template_kwargs: {Keep: true, n: 2}", {"enable_thinking": True, "Keep": True, "n": 2}),
    ],
)
def test_reasoning_sets_template_kwargs(scan_yaml, text, variables):
    assert scan_yaml(m=BASE_YAML + text).models["m"].config.defaults == {"chat_template_kwargs": variables}


@pytest.mark.parametrize(
    "value",
    [
        """--temperature 0.5 -sp --chat-template-kwargs '{"a":1}'""",
        """[--temp, 0.5, --special, --chat-template-kwargs, '{"a": 1}']""",
        """\n- --temp=0.5\n- --special\n- --chat_template_kwargs '{"a":1}'""",
        "{temp: 0.5, --special: true, no_warmup: false, chat_template_kwargs: {a: 1}}",
    ],
)
def test_engine_args_syntaxes(scan_yaml, value):
    parsed = scan_yaml(m=f"{BASE_YAML}engine_args: {value}").models["m"].config.engine_args
    assert parsed[:2] == (("--temp", "0.5"), ("--special",))
    assert [(flag, json.loads(text)) for flag, text in parsed[2:]] == [("--chat-template-kwargs", {"a": 1})]


def test_allowed_flags_match_engine():
    page = (ROOT / "docs" / "model-yaml.md").read_text()
    assert [flag for flag in arguments.ALLOWED_FLAGS if f"`{flag}`" not in page] == []
    values = ("1", "yarn", "auto", "mean", "{}", "1+1", "tokenizer.ggml.add_bos_token=bool:false")
    words = []
    for flag, kind in arguments.ALLOWED_FLAGS.items():
        words += [flag, next(filter(kind.is_valid, values))] if kind else [flag]
    # The engine parses flags in order, so it reaches `--version` only if it accepts all the others.
    result = subprocess.run(
        [build.ensure_runtime() / "llama-server", *words, "--version"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


_VALUES = st.recursive(
    st.sampled_from(["0", "-1", "0.5", "1e99", "true", "off", "x", "--temp", "--temp 1", "-t:1", "parallel:2", "'\"'"]),
    lambda inner: st.builds("[{}, {}]".format, inner, inner) | st.builds("{{temp: {}}}".format, inner),
    max_leaves=3,
)


@pytest.mark.parametrize("prefix", ["", "parameters: {model: m}\n"])
@given(settings=st.dictionaries(st.sampled_from(yaml_loader.KEYS), _VALUES, max_size=3))
def test_fuzzed_values_yield_only_allowed_flags(tmp_path, prefix, settings):
    (path := tmp_path / "m.yaml").write_text(prefix + "".join(f"{key}: {value}\n" for key, value in settings.items()))
    ((entry,), _) = read_entries(path)
    if entry.problem:
        assert entry.problem.startswith(f"{path}, line ")
    elif entry.config:
        assert all(arguments.validate_argument(*argument) == argument for argument in entry.config.engine_args)
