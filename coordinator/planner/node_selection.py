"""Restricts a model to the nodes in its `nodes` setting. An empty setting allows every node."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from coordinator import node_names
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import NoFitError


def _find_nodes(name: str, resources: ClusterResources) -> list[str]:
    return node_names.find_matching_ids(name, {id: node.name for id, node in resources.nodes.items()})


def select_nodes(resources: ClusterResources, names: Sequence[str]) -> ClusterResources:
    if not names:
        return resources
    selected = {id for name in names for id in _find_nodes(name, resources)}
    return replace(resources, nodes={id: node for id, node in resources.nodes.items() if id in selected})


@contextlib.contextmanager
def use_selected_nodes(
    resources: ClusterResources, names: Sequence[str], model_name: str
) -> Iterator[ClusterResources]:
    """Yield the resources of the nodes in `names`. Add the missing names to any NoFitError raised in the block."""
    selected = select_nodes(resources, names)
    try:
        yield selected
    except NoFitError as error:
        if not names:
            raise
        missing = [name for name in names if not _find_nodes(name, resources)]
        cause = f"{error} " if selected.nodes else ""
        missing_note = f", and no live node is called {' or '.join(missing)}" if missing else ""
        raise NoFitError(f"{cause}The `nodes` of {model_name} allow only {', '.join(names)}{missing_note}.") from None
