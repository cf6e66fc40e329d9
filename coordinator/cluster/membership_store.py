"""Persists the member list, so that after a power failure the first node to rejoin is not assigned every model."""

import contextlib
from pathlib import Path

import msgspec
import trio

from coordinator.cluster.nodes import Cluster
from coordinator.cluster.resources import NodeView
from p2p.auth.secrets import write_private_file

REJOIN_TIMEOUT_SECONDS = 30
_SAVE_INTERVAL_SECONDS = 0.5


class _MembersFile(msgspec.Struct):
    nodes: list[NodeView]
    format: int = 1


class MembershipStore:
    def __init__(self, path: Path, cluster: Cluster) -> None:
        self._path = path
        self._cluster = cluster
        self._rejoin_deadline = trio.current_time() + REJOIN_TIMEOUT_SECONDS
        with contextlib.suppress(OSError, msgspec.DecodeError):  # the file is only a hint
            cluster.set_expected_nodes(msgspec.json.decode(path.read_bytes(), type=_MembersFile).nodes)

    def list_expected_nodes(self) -> list[NodeView]:
        """Return the members from the previous run that have not rejoined yet."""
        return list(self._cluster.expected.values())

    async def run(self) -> None:
        """Save the member list whenever it changes, and stop expecting old members after the rejoin timeout."""
        saved_ids: set[str] = set()
        while True:
            await trio.sleep(_SAVE_INTERVAL_SECONDS)
            if self._cluster.expected and trio.current_time() > self._rejoin_deadline:
                self._cluster.set_expected_nodes([])
            views = [*self._cluster.nodes.values(), *self.list_expected_nodes()]
            live_views = [view for view in views if view.state == "live" and view.id != self._cluster.node.id]
            if (ids := {view.id for view in live_views}) != saved_ids:
                saved_ids = ids
                nodes = [
                    NodeView(view.peer_info, view.state, msgspec.structs.replace(view.worker_status, reservations=()))
                    for view in live_views
                ]
                with contextlib.suppress(OSError):
                    text = msgspec.json.encode(_MembersFile(nodes)).decode()
                    await trio.to_thread.run_sync(write_private_file, self._path, text, abandon_on_cancel=True)
