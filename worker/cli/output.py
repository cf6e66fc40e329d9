"""Output of `localai-worker status` and `localai-worker cache`."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from p2p.sanitization import escape_unprintable
from worker.common.errors import ClusterError
from worker.common.local_nodes import LocalNode, LocalNodeStatus, find_local_nodes, query_statuses
from worker.common.paths import require_data_dir
from worker.common.progress import show_progress
from worker.common.settings import get_snapshots_dir
from worker.common.units import format_size
from worker.snapshots.maintenance import clear_snapshots, scan_snapshot_files
from worker.storage import maintenance
from worker.storage.cache import CacheEntry, get_weights_dir

_PROGRESS_FILE_COUNT = 2000  # clearing more files than this may be slow enough to need a progress bar
_STATE_MESSAGES = {
    "paused": "Paused, so it takes no model. `localai-worker resume` lends it again.",
    "draining": "Stopping, once its requests have finished.",
    None: "It lends nothing, because it has --no-worker.",
}


def _format_status(status: LocalNodeStatus) -> Iterator[str]:
    yield f"{status.role.capitalize()} {status.name}, process {status.pid}, listening on {status.listen}"
    yield f"  ID {status.id}"
    yield f"  {status.version}"
    if coordinator := status.coordinator:
        suffix = ", which is silent now" * coordinator.is_silent
        yield f"  Joined over {coordinator.transport.upper()} to {coordinator.name} at {coordinator.address}{suffix}."
    elif status.role == "worker":
        yield "  Not joined. It is looking for its coordinator."
    if status.state in _STATE_MESSAGES:
        yield f"  {_STATE_MESSAGES[status.state]}"
    for memory in status.memory:
        free, limit = format_size(memory.available_bytes), format_size(memory.limit_bytes)
        yield f"  {memory.device}: {free} free of {limit} ({memory.description})"
    for model, device_bytes in status.holdings:
        sizes = " and ".join(f"{format_size(size)} of {name}" for name, size in device_bytes.items())
        yield f"  Holds {sizes} for {model}."
    if status.state and not status.holdings:
        yield "  It holds no model."
    for problem in status.problems:
        yield f"  ! {problem}"


def show_status(data_dir: Path, *, as_json: bool) -> None:
    if not (nodes := find_local_nodes(data_dir)):
        advice = "Start one with `localai-worker start`, or give its --data-dir."
        raise ClusterError(f"No node with the data directory {data_dir} is running. {advice}")
    started, starting = query_statuses(nodes), [node.role for node in nodes if node.is_starting]
    if as_json:
        report = [*started, *({"role": role, "state": "starting"} for role in starting)]
        return print(msgspec.json.format(msgspec.json.encode(report)).decode())
    blocks = ["\n".join(map(escape_unprintable, _format_status(status))) for status in started]
    blocks += [f"A {role} is starting. A first start builds llama.cpp, which takes minutes." for role in starting]
    print("\n\n".join(blocks))


def _format_total_size(entries: Iterable[CacheEntry]) -> str:
    return format_size(sum(entry.stored_bytes for entry in entries))


def _inspect_cache(data_dir: Path) -> tuple[Path, list[LocalNode], list[CacheEntry], set[str]]:
    """Return the cache directory, its nodes, its entries and the pinned names, which are queried last to be fresh."""
    directory, nodes = get_weights_dir(data_dir), [node for node in find_local_nodes(data_dir) if not node.is_starting]
    require_data_dir(data_dir)
    entries = maintenance.list_entries(directory)
    return directory, nodes, entries, {name for node in nodes for name in node.send_query("pinned", list[str])}


def show_cache(data_dir: Path) -> None:
    directory, nodes, entries, pinned = _inspect_cache(data_dir)
    print(escape_unprintable(f"{directory} holds {_format_total_size(entries)} of weights, in {len(entries):,} files."))
    if quotas := [status.cache_quota for status in query_statuses(nodes) if status.cache_quota is not None]:
        print(f"Its quota is {format_size(max(quotas))}.")
    if pinned:
        print(f"Loaded models use {_format_total_size(entry for entry in entries if entry.name in pinned)}.")
    if unused := [entry for entry in entries if entry.name not in pinned]:
        print(
            f"With --clear, this command frees {_format_total_size(unused)}. Models then load from the network again."
        )
    if snapshot_bytes := _sum_snapshot_bytes(data_dir):
        print(f"The prefix cache holds {format_size(snapshot_bytes)} of conversations, which --clear deletes.")


def _sum_snapshot_bytes(data_dir: Path) -> int:
    return sum(file.size for file in scan_snapshot_files(get_snapshots_dir(data_dir)))


def clear_cache(data_dir: Path) -> None:
    directory, nodes, entries, pinned = _inspect_cache(data_dir)
    if entries and not os.access(directory, os.W_OK):
        raise ClusterError(f"This account cannot write to {directory}.")
    with contextlib.ExitStack() as stack:
        stack.callback(_request_recount, nodes)  # also after Ctrl-C
        report = (
            stack.enter_context(show_progress("Clearing")) if len(entries) > _PROGRESS_FILE_COUNT else lambda _: None
        )
        retained = maintenance.clear_entries(directory, entries, pinned, report)
    print(f"Freed {_format_total_size(set(entries) - set(retained))}.")
    if retained:
        print(f"Kept {_format_total_size(retained)}, which loaded models use. Unload them to free that too.")
    snapshot_bytes = _sum_snapshot_bytes(data_dir)
    clear_snapshots(data_dir)
    if snapshot_bytes:
        print(f"Deleted {format_size(snapshot_bytes - _sum_snapshot_bytes(data_dir))} of conversations.")


def _request_recount(nodes: list[LocalNode]) -> None:
    for node in nodes:
        with contextlib.suppress(ClusterError):  # the node has stopped, or is slower than a command should wait for
            node.send_query("recount", bool)
