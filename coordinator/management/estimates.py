"""Pure functions that estimate from a model's GGUF header whether it fits and how fast it runs."""

from dataclasses import dataclass, replace

from coordinator.management.cluster_responses import ShardPlacement
from coordinator.management.responses import FitEstimate
from coordinator.models.effective_settings import EffectiveSettings, resolve_settings
from coordinator.models.gguf.size_profile import SizeProfile
from coordinator.models.model import Model
from coordinator.planner import node_selection
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.placement_estimate import estimate_placement
from coordinator.planner.plan import CandidatePlan, NoFitError, find_candidate
from coordinator.planner.refusal import build_no_fit_error
from coordinator.planning.header_estimator import HeaderEstimator, estimate_projector_compute
from coordinator.planning.model_planner import build_engine_options
from coordinator.settings import CoordinatorSettings
from worker.protocol.layout import EngineOptions


@dataclass(frozen=True)
class EstimateInputs:
    """Everything except the cluster that an estimate depends on. It is the key of cached estimates."""

    profile: SizeProfile
    max_context: int
    settings: EffectiveSettings
    engine_options: EngineOptions
    auxiliary_bytes: int = 0
    nodes: tuple[str, ...] = ()

    @classmethod
    def from_profile(
        cls, profile: SizeProfile, settings: CoordinatorSettings, projector_bytes: int = 0
    ) -> EstimateInputs:
        """Return the inputs for a model that has not been downloaded, and so has no YAML file."""
        effective = EffectiveSettings(
            settings.context_size, settings.parallel, settings.tensor_split, settings.split_mode
        )
        options = EngineOptions(use_ngrams=not settings.no_speculation)
        auxiliary_bytes = projector_bytes + estimate_projector_compute(projector_bytes)
        return cls(profile, profile.trained_context, effective, options, auxiliary_bytes)

    @classmethod
    def from_model(cls, model: Model, settings: CoordinatorSettings) -> EstimateInputs:
        if settings.no_speculation or not model.config.draft_model:
            model = model.without_draft()  # a load drops a discovered draft that would cost context or a fit
        file_bytes = sum(file.size for files in model.file_groups[1:] for file in files)
        auxiliary_bytes = file_bytes + estimate_projector_compute(model.file_groups[-1][0].size if model.mmproj else 0)
        effective, options = resolve_settings(model, settings), build_engine_options(model, settings)
        return cls(
            model.metadata.size_profile, model.max_context, effective, options, auxiliary_bytes, model.config.nodes
        )


def estimate_fit(inputs: EstimateInputs, resources: ClusterResources | None) -> FitEstimate:
    """Plan as a load does, but with header sizes and a bounded search. Without `resources`, return only the size."""
    estimator = HeaderEstimator(inputs.profile, inputs.engine_options, inputs.auxiliary_bytes)
    constraints = estimator.build_constraints(inputs.settings, inputs.max_context)
    min_bytes = estimator.get_requirements(constraints.get_minimal_config(constraints.attentions[0])).min_bytes
    if resources is None or not inputs.profile.layers:
        return FitEstimate(None, min_bytes)
    try:
        with node_selection.use_selected_nodes(resources, inputs.nodes, "the model") as selected:
            candidate = find_candidate(estimator.get_requirements, selected, constraints, estimate_placement)
            if candidate is None:
                raise build_no_fit_error("The model", estimator.get_requirements, selected, constraints)
    except NoFitError as error:
        return FitEstimate(False, min_bytes, reason=str(error))
    fit = build_fit(candidate, resources, constraints.is_generative)
    fit.needs_bytes, fit.basis, fit.shards = min_bytes, "header", []
    fit.load_seconds = fit.prompt_tokens_per_second = None  # these need the weights key and a graph profile
    return fit


def build_fit(candidate: CandidatePlan, resources: ClusterResources, is_generative: bool) -> FitEstimate:
    layout, names = candidate.layout, {id: node.name for id, node in resources.nodes.items()}
    shares = [share / sum(layout.shares) for share in layout.shares] or [1.0] * len(layout.stages)
    return FitEstimate(
        fits=True,
        basis="dry_run",
        context_size=candidate.context_config.context_size or None,
        tokens_per_second=round(1 / candidate.decode_seconds, 1) if is_generative else None,
        prompt_tokens_per_second=round(1 / candidate.prefill_seconds, 1) if candidate.prefill_seconds else None,
        load_seconds=round(candidate.load_seconds, 1),
        nodes=[names[node] for node in (layout.head, *layout.shards)],
        split_mode=layout.split_mode,
        shards=[
            ShardPlacement(
                names[stage.node],
                stage.device,
                stage.first_layer,
                stage.first_layer + stage.layer_count - 1,
                stage.experts_in_ram,
                share,
            )
            for stage, share in zip(layout.stages, shares, strict=True)
        ],
    )


def quantize_resources(resources: ClusterResources) -> ClusterResources:
    """Round available bytes down by up to 2%, so that fluctuating free memory does not invalidate cached estimates."""

    def round_down(size: int) -> int:
        dropped_bits = max(0, size.bit_length() - 7)
        return size >> dropped_bits << dropped_bits

    resources = resources.map_devices(lambda _, device: device.with_available_bytes(round_down(device.available_bytes)))
    nodes = {
        id: replace(node, cached_layers={}, disk_available_bytes=round_down(int(node.disk_available_bytes)))
        for id, node in resources.nodes.items()
    }
    return replace(resources, nodes=nodes, pools={pool: round_down(size) for pool, size in resources.pools.items()})
