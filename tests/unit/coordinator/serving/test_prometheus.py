"""The manual's list of metrics matches the registry."""

import re

from coordinator.serving.prometheus import PrometheusMetrics
from tests.support.paths import ROOT


def test_metrics_are_documented():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    rows = re.findall(r"^\| `(localai_\w+)` \| (\w+) \| ([^|]*)\|", page, re.MULTILINE)
    documented = {name: (kind, re.findall(r"\w+", labels)) for name, kind, labels in rows}
    expected = {}
    for collector in PrometheusMetrics()._registry._collector_to_names:
        (family,) = collector.describe()
        expected[family.name + "_total" * (family.type == "counter")] = (family.type, list(collector._labelnames))
    assert documented == expected
