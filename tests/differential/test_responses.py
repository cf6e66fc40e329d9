"""The prefix cache never changes output: each response has the logprobs of a plain llama-server without a cache."""

import pytest

from tests.differential.cluster import DifferentialCluster
from tests.differential.comparison import TOLERANCE
from tests.differential.configurations import SPLIT_SETTINGS, list_configurations
from tests.differential.models import MODEL_KINDS

SHORT_REQUEST_COUNT, LONG_REQUEST_COUNT = 9, 15
QUICK_CASES = [("sliding", "layer"), ("hybrid-mtp", "layer"), ("experts", "tensor"), ("dense", "single")]
CI_CASES = [
    *(("sliding", "tensor"), ("sliding", "single"), ("hybrid", "tensor"), ("hybrid-sliding", "layer")),
    ("dense-eagle3", "layer"),
]
PLANNED_CASES = [
    pytest.param(
        *case, marks=() if case in QUICK_CASES else pytest.mark.full if case in CI_CASES else pytest.mark.exhaustive
    )
    for model_kind, kind in MODEL_KINDS.items()
    for case in ((model_kind, split) for split in SPLIT_SETTINGS if kind.can_split or split == "single")
]
ENGINE_CASES = ("experts-layer-rows-concurrent-spare-engines", "hybrid-mtp-layer-flash-concurrent-engines")
FORCED_CASES = [
    # The stride is coprime with the number of values of each option, so the sample has every value.
    pytest.param(
        configuration,
        index % 3,
        marks=pytest.mark.exhaustive if index % 53 and str(configuration) not in ENGINE_CASES else pytest.mark.full,
        id=str(configuration),
    )
    for index, configuration in enumerate(list_configurations())
]


@pytest.fixture(scope="module")
def cluster(shared_harness):
    return DifferentialCluster(shared_harness)


@pytest.fixture
def request_count(request):
    return LONG_REQUEST_COUNT if request.node.get_closest_marker("exhaustive") else SHORT_REQUEST_COUNT


def check_report(report, model_kind):
    print(f"{len(report.errors)} responses, with errors of at most {max(report.errors):.4f}")
    assert report.mismatches == [], "\n".join([f"the tolerance is {TOLERANCE}", *report.mismatches])
    assert report.cached_token_count > 0, "the workload never reused the cache"
    assert report.draft_token_count > 0 or not MODEL_KINDS[model_kind].draft_kind


@pytest.mark.parametrize(("model_kind", "split"), PLANNED_CASES)
def test_planned_options(cluster, request_count, model_kind, split):
    restart = "restart a" if split == "layer" and len(model_kind) % 2 else "restart main"
    events = ("unload",) if (model_kind, split) in QUICK_CASES else ("unload", restart)
    check_report(cluster.run_case(model_kind, split, 0, request_count, events=events), model_kind)


@pytest.mark.parametrize(("configuration", "seed"), FORCED_CASES)
def test_forced_options(cluster, request_count, configuration, seed):
    report = cluster.run_case(configuration.model_kind, configuration.split, seed, request_count, configuration)
    check_report(report, configuration.model_kind)
