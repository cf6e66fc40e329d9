"""A plan reserves what a projector needs for its largest image."""

import pytest

from coordinator.models.catalog.model_factory import load_model
from coordinator.planning.dry_run_estimator import DryRunEstimator
from tests.support import tiny_models
from tests.support.simulated_clusters import MIB
from tests.support.sparse_models import write_sparse_projector
from worker.common.errors import ClusterError
from worker.protocol.layout import ContextConfig, EngineOptions
from worker.runtime import build


async def create_estimator(model_path, *arguments):
    model = load_model(model_path, None)
    estimator = DryRunEstimator(build.ensure_runtime(), model, EngineOptions(arguments=arguments))
    await estimator.measure_samples("flash")
    return estimator


@pytest.mark.parametrize(
    ("projector", "arguments", "token_limit", "compute_mib", "host_mib"),
    [
        # llama-server warms this one up in 570 MiB, and takes 1,314 for a photo of about 4,000 tokens.
        ({}, (), None, 1350, 2240),
        ({}, (("--image-max-tokens", "1024"),), "1024", 241, 176),
        ({"window_pattern": 0, "max_pixels": 16384 * 28 * 28}, (), "4096", 838, 192),
    ],
)
async def test_largest_image_is_reserved(
    tiny_model, tmp_path, projector, arguments, token_limit, compute_mib, host_mib
):
    path = write_sparse_projector(tmp_path / "mmproj.gguf", tiny_models.WIDTH, **projector)
    estimators = [await create_estimator(model, *arguments) for model in (tiny_model, tiny_model.copy_into(tmp_path))]
    without, with_projector = (estimator.get_requirements(ContextConfig(4096)) for estimator in estimators)
    device_bytes = with_projector.output_extra_bytes - without.output_extra_bytes
    assert device_bytes - path.stat().st_size == pytest.approx(compute_mib * MIB, rel=0.01)
    assert with_projector.host_bytes - without.host_bytes == pytest.approx(host_mib * MIB, rel=0.01)
    assert dict(estimators[1].engine_options.arguments).get("--image-max-tokens") == token_limit


async def test_damaged_projector_is_reported(tiny_model, tmp_path):
    path = write_sparse_projector(tmp_path / "mmproj.gguf", tiny_models.WIDTH)
    with path.open("r+b") as file:
        file.seek(file.read(1 << 16).index(b"mm.2.weight"))
        file.write(b"xx")
    with pytest.raises(ClusterError, match=r"cannot load .*mmproj\.gguf: .*mm\.2\.weight"):
        await create_estimator(tiny_model.copy_into(tmp_path))
