"""Text formatting for the output of the model commands."""

import shlex
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from coordinator.management.cluster_responses import DeploymentSummary, ShardPlacement
from coordinator.management.responses import FitEstimate, ModelEntry, ModelListing, RemovalResult, RepoSummary
from p2p.sanitization import escape_unprintable
from worker.common.units import format_duration, format_size

_MIN_UNUSED_BYTES = 1 << 20
_NO_CLUSTER_NOTE = "A fit and a speed can be estimated only by a running coordinator."


def _format_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Align `rows` in columns. Unlike a rich table, this never wraps a name and is fast for hundreds of rows."""
    cells = [[escape_unprintable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return ["  ".join(row).rstrip() for row in padded]


def _join_blocks(*blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(map(escape_unprintable, block)) for block in blocks)))


def _format_optional_size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


def _format_rate(rate: float | None, prefix: str = "~") -> str | None:
    return None if rate is None else f"{prefix}{rate:.0f}" if rate >= 10 else f"{prefix}{rate:.1f}"


def _build_fit_cells(fit: FitEstimate | None) -> list[object]:
    """Return the cells for the required memory, whether the model fits, and the predicted decode rate."""
    if fit is None:
        return [None, None, None]
    fits = {None: None, False: "no", True: "yes" if len(fit.nodes) < 2 else f"yes, on {len(fit.nodes)} nodes"}[fit.fits]
    return [_format_optional_size(fit.needs_bytes), fits, _format_rate(fit.tokens_per_second)]


def _format_nodes(deployment: DeploymentSummary) -> str:
    return ", ".join(dict.fromkeys([deployment.head, *(shard.node for shard in deployment.shards)]))


def _format_speed(deployment: DeploymentSummary) -> str | None:
    return _format_rate(deployment.measured_tokens_per_second, "") or _format_rate(
        deployment.predicted_tokens_per_second
    )


def format_state(entry: ModelEntry) -> str:
    state = f"loading {entry.progress:.0%}" if entry.progress else entry.state
    location = f" on {' and on '.join(map(_format_nodes, entry.deployments))}" if entry.deployments else ""
    return state + location + ", pinned" * entry.pinned


def format_state_message(entry: ModelEntry) -> str:
    return escape_unprintable(f"{entry.name} is {format_state(entry)}.")


def _build_model_row(entry: ModelEntry) -> list[object]:
    required_memory, fits, speed = _build_fit_cells(entry.fit)
    context = (entry.fit and entry.fit.context_size) or entry.context_size or entry.trained_context
    for deployment in entry.deployments[:1]:
        context, fits, speed = deployment.context_size or None, "yes", _format_speed(deployment)
    return [
        entry.name,
        _format_optional_size(entry.size_bytes),
        entry.quantisation,
        context,
        required_memory,
        fits,
        speed,
        format_state(entry),
    ]


def format_listing(listing: ModelListing, *, is_running: bool) -> str:
    header = ["MODEL", "SIZE", "QUANT", "CONTEXT", "NEEDS", "FITS", "TOKENS/S", "STATE"]
    table = _format_columns([header, *map(_build_model_row, listing.models)]) if listing.models else []
    notes = [f"! {entry.name}: {' '.join(entry.problem.split())}" for entry in listing.models if entry.problem]
    notes += [
        f"{download.stage or 'Starting'} ({download.source}): {download.progress:.0%}" for download in listing.downloads
    ]
    if not listing.models:
        notes.append("There is no model yet. Get one with `localai-coordinator pull owner/repo`.")
    if listing.folder:
        notes.append(f"The models directory is {listing.folder}.")
    if listing.models and not is_running:
        notes.append(_NO_CLUSTER_NOTE)
    if listing.unused_bytes >= _MIN_UNUSED_BYTES:
        unused = f"The cache has {format_size(listing.unused_bytes)} of downloads that none of these models uses."
        notes.append(f"{unused} `localai-coordinator rm --unused` deletes them.")
    return _join_blocks(table, notes)


def _format_parameter_count(parameter_count: int) -> str:
    return f"{parameter_count / 1e9:.1f} billion" if parameter_count >= 1e9 else f"{parameter_count / 1e6:.1f} million"


def _format_shards(shards: Iterable[ShardPlacement], split_mode: str | None) -> list[str]:
    lines = []
    for shard in shards:
        part = f"layers {shard.first_layer}-{shard.last_layer}"
        part = f"{shard.share:.0%} of every layer" if split_mode == "tensor" else part
        experts = f", with the experts of {shard.experts_in_ram} in RAM" * bool(shard.experts_in_ram)
        lines.append(f"  {part} on {shard.node} ({shard.device}){experts}")
    return lines


def _format_performance(context_size: int | None, speed: str | None, prefill_rate: float | None) -> str:
    phrases = [context_size and f"a context of {context_size}", speed and f"{speed} tokens/s"]
    phrases.append(f"prompts at {_format_rate(prefill_rate)} tokens/s" if prefill_rate else None)
    return f", with {', '.join(known)}" if (known := [phrase for phrase in phrases if phrase]) else ""


def _format_deployment(deployment: DeploymentSummary) -> list[str]:
    performance = _format_performance(
        deployment.context_size, _format_speed(deployment), deployment.predicted_prompt_tokens_per_second
    )
    shard_lines = _format_shards(deployment.shards, deployment.split_mode)
    title = f"It is {deployment.state} on {_format_nodes(deployment)}{performance}{':' if shard_lines else '.'}"
    return [title, *shard_lines, *(f"  Note: {note}" for note in deployment.notes)]


def _format_estimate(fit: FitEstimate) -> list[str]:
    if fit.fits is None:
        return [_NO_CLUSTER_NOTE]
    if not fit.fits:
        return [f"It cannot run on the cluster as it is now. {' '.join(str(fit.reason).split())}"]
    performance = _format_performance(
        fit.context_size, _format_rate(fit.tokens_per_second), fit.prompt_tokens_per_second
    )
    load = f"It would load in about {format_duration(fit.load_seconds or 0)}"
    title = f"{load} on {', '.join(fit.nodes)}{performance}{':' if fit.shards else '.'}"
    return [title, *_format_shards(fit.shards, fit.split_mode)]


def format_entry(entry: ModelEntry) -> str:
    trained = entry.trained_context and f"trained for {entry.trained_context}"
    fields = [
        ("Model", entry.name),
        ("Alias of", entry.alias_of),
        ("State", format_state(entry)),
        ("Kind", entry.kind),
        ("Architecture", entry.architecture),
        ("Parameters", entry.parameters and _format_parameter_count(entry.parameters)),
        ("Quantisation", entry.quantisation),
        ("Size", _format_optional_size(entry.size_bytes)),
        ("Capabilities", ", ".join(entry.capabilities)),
        ("Context", f"{entry.context_size}, {trained}" if entry.context_size else trained),
        ("Needs", entry.fit and entry.fit.needs_bytes and f"about {format_size(entry.fit.needs_bytes)} of memory"),
        ("Defined by", None if entry.defined_by in entry.files else entry.defined_by),
        *(("" if index else "Files", file) for index, file in enumerate(entry.files)),
    ]
    estimate = _format_estimate(entry.fit) if entry.fit and not entry.deployments else []
    problem = entry.problem.splitlines() if entry.problem else []
    return _join_blocks(
        _format_columns(row for row in fields if row[1]), *map(_format_deployment, entry.deployments), estimate, problem
    )


def format_repo(repo: RepoSummary) -> str:
    rows: list[list[object]] = [["SOURCE", "SIZE", "CONTEXT", "NEEDS", "FITS", "TOKENS/S", ""]]
    for model in repo.models:
        labels = ["default"] * model.is_default + ["downloaded"] * model.is_downloaded
        labels += ["too large for the disk"] * (model.size_bytes > repo.disk_free_bytes and not model.is_downloaded)
        context = model.fit and model.fit.context_size
        rows.append(
            [
                shlex.quote(model.source),
                _format_optional_size(model.size_bytes),
                context,
                *_build_fit_cells(model.fit),
                ", ".join(labels),
            ]
        )
    no_cluster = [_NO_CLUSTER_NOTE] * any(model.fit and model.fit.fits is None for model in repo.models)
    return _join_blocks(
        _format_columns(rows), [*repo.notes, *no_cluster, "Get one with `localai-coordinator pull SOURCE`."]
    )


def format_removal(removal: RemovalResult, *, dry_run: bool) -> str:
    delete, keep, free = ("Would delete", "Would keep", "would free") if dry_run else ("Deleted", "Kept", "freed")
    lines = [f"{delete} {path}" for path in removal.deleted]
    lines += [f"{keep} {kept_file.path}, because {kept_file.reason}." for kept_file in removal.kept]
    return _join_blocks(
        [*lines, f"That {free} {format_size(removal.freed_bytes)}." if lines else "There is nothing to delete."]
    )
