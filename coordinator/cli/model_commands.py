"""Subcommands that manage models. Each imports its dependencies when it runs, so that `--help` stays fast."""

import re
import sys

import click

from coordinator.settings import CLIENT_SETTINGS, CoordinatorSettings
from p2p.sanitization import strip_control_characters
from worker.common import logs
from worker.common.command import CommandGroup, json_option, with_settings
from worker.common.errors import ClusterError

MODEL_HELP = "A .gguf path, a YAML file, owner/repo[:quant], or huggingface://owner/repo/file.gguf."
_MAX_CONCURRENCY = 64
group = CommandGroup()
_model_argument = click.argument("model", help="Its name, as `list` shows it.")
_with_directory_settings = with_settings(CoordinatorSettings, only=("models_path", *CLIENT_SETTINGS))
_with_client_settings = with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)


def _print_json(response: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(response)).decode())


@group.command("list")
@json_option
@_with_directory_settings
def list_models(settings: CoordinatorSettings, as_json: bool) -> None:
    """List the models, with their sizes, where they are loaded, and whether they would fit."""
    from coordinator.cli.model_access import RemoteModelAccess, get_model_access
    from coordinator.cli.model_output import format_listing

    access = get_model_access(settings)
    listing, is_running = access.list_models(), isinstance(access, RemoteModelAccess)
    _print_json(listing) if as_json else print(format_listing(listing, is_running=is_running))


@group.command("show")
@click.argument("model", help="A model's name, or owner/repo.")
@json_option
@_with_directory_settings
def show_model(settings: CoordinatorSettings, model: str, as_json: bool) -> None:
    """Show a model and how it would be split, or the quantisations in a repo on Hugging Face."""
    from coordinator.cli.model_access import get_model_access
    from coordinator.cli.model_output import format_entry, format_repo

    access, model = get_model_access(settings), model.strip()
    if re.search(r"\w/\w", model) and not access.list_models(model_name=model).models:
        repo = get_model_access(settings, downloads=True).get_repo(model)
        _print_json(repo) if as_json else print(format_repo(repo))
    else:
        entry = access.get_model(model)
        _print_json(entry) if as_json else print(format_entry(entry))


@group.command("load")
@_model_argument
@_with_client_settings
def load_model(settings: CoordinatorSettings, model: str) -> None:
    """Load a model, and wait until it is ready."""
    from coordinator.cli.client import CoordinatorClient
    from coordinator.cli.load_display import show_load_progress
    from coordinator.cli.model_access import RemoteModelAccess
    from coordinator.cli.model_output import format_state_message

    client, model = CoordinatorClient.from_settings(settings), model.strip()
    try:
        with show_load_progress(client, model):
            name = client.wait_for_result("/api/models/load", {"model": model})["model"]
    except KeyboardInterrupt:
        print("A load that has begun goes on. `localai-coordinator unload` ends it.", file=sys.stderr)
        raise
    for entry in RemoteModelAccess(client).list_models(model_name=name).models:
        print(format_state_message(entry))


@group.command("unload")
@_model_argument
@_with_client_settings
def unload_model(settings: CoordinatorSettings, model: str) -> None:
    """Unload a model once its requests have ended, or stop its load."""
    from coordinator.cli.model_access import RemoteModelAccess, get_model_access
    from coordinator.cli.model_output import format_state_message

    access, model = get_model_access(settings), model.strip()
    if not isinstance(access, RemoteModelAccess):
        return print(f"{format_state_message(access.get_model(model))} No coordinator is running.")
    for entry in access.list_models(model_name=model).models:
        if request_count := sum(deployment.active_requests for deployment in entry.deployments):
            print(f"Waiting for its requests to end. {request_count} running now.", file=sys.stderr)
    name = access.client.wait_for_result("/api/models/unload", {"model": model})["model"]
    for entry in access.list_models(model_name=name).models:
        print(format_state_message(entry))


def _parse_levels(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else sorted({click.IntRange(1, _MAX_CONCURRENCY)(part) for part in text.split(",")})


@group.command("bench")
@_model_argument
@click.option(
    "--concurrency",
    "levels",
    metavar="N,N",
    callback=_parse_levels,
    help="The numbers of concurrent requests. Default: 1,4,16, up to what the model can run at once.",
)
@click.option(
    "--seconds",
    metavar="N",
    type=click.IntRange(1, 600),
    default=10,
    show_default=True,
    help="The target duration of each measurement.",
)
@json_option
@_with_client_settings
def benchmark_model(
    settings: CoordinatorSettings, model: str, levels: list[int] | None, seconds: int, as_json: bool
) -> None:
    """Measure a model's prefill and decode rates, and name the bottleneck."""
    from coordinator.cli.bench import run_benchmark
    from coordinator.cli.bench_report import print_report
    from coordinator.cli.client import CoordinatorClient

    report = run_benchmark(CoordinatorClient.from_settings(settings), model.strip(), levels, seconds)
    _print_json(report) if as_json else print_report(report)


@group.command("rm")
@click.argument("models", nargs=-1, metavar="[MODEL]...", help="A model's name, or what it was pulled as.")
@click.option("--unused", is_flag=True, help="Delete the downloads that no model uses.")
@click.option("--dry-run", is_flag=True, help="Only show what would be deleted.")
@_with_directory_settings
def remove_models(settings: CoordinatorSettings, models: tuple[str, ...], unused: bool, dry_run: bool) -> None:
    """Unload models, and delete their files from the models directory and the cache."""
    from coordinator.cli.model_access import get_model_access
    from coordinator.cli.model_output import format_removal

    if not models and not unused:
        raise ClusterError("Name a model to remove, or give --unused.")
    removal = get_model_access(settings).remove_models(list(models), unused=unused, dry_run=dry_run)
    print(format_removal(removal, dry_run=dry_run))


@group.command("pull")
@click.argument("model", help=MODEL_HELP)
@click.option("--detach", is_flag=True, help="Leave the download to the running coordinator.")
@_with_directory_settings
def pull_model(settings: CoordinatorSettings, model: str, detach: bool) -> None:
    """Download a model into the models directory. The quantisation is Q4_K_M unless one is named."""
    logs.configure_logging("info", as_json=False)
    from coordinator.cli.model_access import RemoteModelAccess, get_model_access

    access = get_model_access(settings, downloads=True)
    if not detach:
        print(strip_control_characters("\n".join(access.pull_model(model))))
    elif isinstance(access, RemoteModelAccess):
        source = access.start_pull(model).source
        print(strip_control_characters(f"The coordinator is fetching {source}. `list` shows how far it is."))
    else:
        raise ClusterError("--detach needs a running coordinator that can do the download.")
