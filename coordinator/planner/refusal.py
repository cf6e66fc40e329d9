"""Explains why a model fits no layout, and finds the settings with which it would."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from coordinator.planner.inputs import ClusterResources, ModelRequirements
from coordinator.planner.packing import MAX_DEVICES
from coordinator.planner.placement_estimate import estimate_placement
from coordinator.planner.plan import NoFitError, PlanConstraints, find_candidate
from worker.common.units import format_size
from worker.protocol.layout import CPU, ContextConfig

_MIN_ADVISED_CONTEXT = 512
_MAX_LISTED_NODES = 8


def build_no_fit_error(
    name: str,
    get_requirements: Callable[[ContextConfig], ModelRequirements],
    resources: ClusterResources,
    constraints: PlanConstraints,
) -> NoFitError:
    """Return an error that explains, with sizes, why `find_candidate` found no layout for the model `name`."""
    node_count, config = len(resources.nodes), constraints.get_minimal_config(constraints.attentions[0])
    live_nodes = "1 live node has" if node_count == 1 else f"{node_count} live nodes have"
    if (share_count := len(constraints.shares)) > node_count:
        return NoFitError(f"{name} needs {share_count} nodes, one for each share; {live_nodes} joined.")
    if constraints.split_mode == "tensor" and node_count < 2:
        return NoFitError(f"{name} needs a second node for a tensor split; {live_nodes} joined.")
    if node_count and not any(node.can_be_head for node in resources.nodes.values()):
        return NoFitError(f"{name} cannot be loaded until a node has finished building llama.cpp.")
    requirements = get_requirements(config)
    notes = constraints.device_constraints.describe_restrictions(resources, config)
    layer_constraints = dataclasses.replace(constraints, split_mode="layer")
    slicing = requirements.slicing if constraints.split_mode == "tensor" else None
    if slicing and find_candidate(get_requirements, resources, layer_constraints):
        text = f"{name} fits in a layer split, but not in a tensor split. There each node gives only one device, and "
        if constraints.shares:
            text += f"from 2 to {MAX_DEVICES} nodes must each hold their share of every layer."
        else:
            text += f"this model's layers divide among at most {min(MAX_DEVICES, slicing.max_ranks)} nodes."
        return NoFitError(" ".join([text, *notes, "Set split_mode to auto."]))
    slots = f"{config.slot_count} slots and " * (config.slot_count > 1)
    text = f"{name} needs {format_size(requirements.min_bytes)} with {slots}a context of {config.context_size}"
    if not node_count:
        return NoFitError(f"{text}, and no node is live. Add a worker, or resume a paused one.")
    usable = constraints.device_constraints.restrict_resources(resources, config)
    text += f"; {live_nodes} {format_size(usable.available_bytes)} free"
    if usable.available_bytes >= requirements.min_bytes:
        text += _describe_packing_failure(requirements, usable, has_shares=bool(constraints.shares))
        notes += [
            f"As the head, {node.name} could keep only {format_size(node.disk_available_bytes)} on its disk."
            for node in usable.nodes.values()
            if node.id != usable.local_node_id and node.disk_available_bytes < requirements.min_bytes
        ]
    if (weight_bytes := sum(requirements.weight_bytes) + requirements.output_bytes) > usable.available_bytes:
        notes.insert(0, f"Its weights alone take {format_size(weight_bytes)}.")
    advice = list(_generate_fitting_settings(get_requirements, resources, constraints)) or [
        "use a smaller quantisation"
    ]
    return NoFitError(" ".join([f"{text}.", *notes, f"Add a worker, or {', or '.join(advice)}."]))


def _describe_packing_failure(requirements: ModelRequirements, resources: ClusterResources, *, has_shares: bool) -> str:
    """Return the clause that explains why the model does not fit `resources`, although their total is large enough."""
    devices = [device for node in resources.nodes.values() for device in node.devices if device.available_bytes]
    if len(devices) == 1:
        if devices[0].name != CPU:
            return f", but the head needs {format_size(requirements.host_bytes)} of that in its RAM"
        if requirements.min_bytes + devices[0].overhead_bytes > resources.available_bytes:
            return f", but the engine's process needs {format_size(devices[0].overhead_bytes)} more"
        return ", but the memory that llama.cpp measures for it, or its files, do not fit"
    sizes = ", ".join(
        f"{node.name} {format_size(resources.sum_available_bytes([node.id]))}"
        for node in itertools.islice(resources.nodes.values(), _MAX_LISTED_NODES)
    )
    return (
        f" ({sizes}), but {'those shares do' if has_shares else 'it does'} not fit them: layers do not divide, each "
        f"device needs buffers of its own, and the head must hold {format_size(requirements.head_bytes)} of it"
    )


def _generate_fitting_settings(
    get_requirements: Callable[[ContextConfig], ModelRequirements],
    resources: ClusterResources,
    constraints: PlanConstraints,
) -> Iterator[str]:
    """Halve each setting until the model fits, and yield that value as advice."""
    config = constraints.get_minimal_config(constraints.attentions[0])
    settings = [("context_size", "context_size", _MIN_ADVISED_CONTEXT), ("parallel", "slot_count", 1)]
    for setting, field_name, minimum in settings:
        value = getattr(config, field_name)
        while (value := value // 2) >= minimum:
            smaller = replace(config, **{field_name: value})
            usable = constraints.device_constraints.restrict_resources(resources, smaller)
            if estimate_placement(get_requirements(smaller), usable, constraints.split_mode, constraints.shares):
                yield f"set {setting} to {value}"
                break
