"""The precedence of a model's YAML, the coordinator's settings and the defaults."""

import pytest

from coordinator.models.catalog.model_factory import load_model
from coordinator.models.effective_settings import EffectiveSettings, resolve_settings
from coordinator.settings import CoordinatorSettings

FLAGS = {"context_size": 1024, "parallel": 2, "tensor_split": (1, 1), "split_mode": "layer"}


@pytest.mark.parametrize(
    ("yaml", "flags", "expected"),
    [
        ("", {}, EffectiveSettings(None, None, (), "auto")),
        ("", FLAGS, EffectiveSettings(**FLAGS)),
        ("context_size: 0", FLAGS, EffectiveSettings(**FLAGS)),
        (
            "context_size: 512\nparallel: 3\ntensor_split: 2,1\nsplit_mode: auto",
            FLAGS,
            EffectiveSettings(512, 3, (2, 1), "auto"),
        ),
        ("embeddings: true", {}, EffectiveSettings(2048, None, (), "auto")),
        ("embeddings: true", FLAGS, EffectiveSettings(**FLAGS)),
    ],
)
def test_settings_precedence(tmp_path, tiny_model, yaml, flags, expected):
    (path := tmp_path / "m.yaml").write_text(f"parameters: {{model: {tiny_model}}}\n{yaml}")
    assert resolve_settings(load_model(path, None), CoordinatorSettings(**flags)) == expected
