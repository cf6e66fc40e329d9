"""Entry point of the localai-worker command."""

import shutil
import sys
import time
from pathlib import Path

import click

from worker.cli.service_commands import create_service_group
from worker.common import command
from worker.common.command import json_option, with_settings
from worker.common.errors import ClusterError
from worker.common.paths import require_data_dir
from worker.common.settings import HEARTBEAT_SECONDS, WorkerSettings, get_heartbeat_path, get_pause_path
from worker.protocol import version

app = command.create_app("Lends this machine's GPUs and RAM to a localai-cluster.", version.format_version)


@app.command("start")
@with_settings(WorkerSettings, is_daemon=True)
def start_worker(settings: WorkerSettings) -> None:
    """Join the cluster that has this token, or the last one joined, and serve until stopped."""
    from worker.stored_token import require_token

    token = require_token(settings)

    import trio

    from worker.common.local_nodes import register_local_node
    from worker.daemon import run_worker
    from worker.runtime import build

    with register_local_node(settings.data_dir, "worker") as registration:
        trio.run(run_worker, settings, token, build.build_initial_runtime(head=False), registration)


@app.command("status")
@json_option
@with_settings(WorkerSettings, only=("data_dir",))
def print_status(settings: WorkerSettings, as_json: bool) -> None:
    """Show the nodes that run on this machine: whom they have joined, and what they have reserved."""
    from worker.cli.output import show_status

    show_status(settings.data_dir, as_json=as_json)


@app.command("cache")
@click.option("--clear", is_flag=True, help="Delete saved conversations, and the weights that no loaded model uses.")
@with_settings(WorkerSettings, only=("data_dir",))
def manage_cache(settings: WorkerSettings, clear: bool) -> None:
    """Show how much disk the cached weights and conversations take, or free it. This is safe beside a running node."""
    from worker.cli.output import clear_cache, show_cache

    (clear_cache if clear else show_cache)(settings.data_dir)


@app.command("runtime")
@click.option(
    "--copy-to", type=Path, metavar="DIR", help="Also copy the programs and the GPU module to this new directory."
)
def build_runtime(copy_to: Path | None) -> None:
    """Download or build llama.cpp and its GPU module if needed, and print the directory of its programs."""
    from worker.runtime import build, options

    if copy_to and copy_to.exists():
        raise ClusterError(f"{copy_to} exists already. Give --copy-to a new directory.")
    directory = build.ensure_runtime()
    problems, module = build.get_current_runtime().problems, build.find_built_module()
    if problems and not module and any(map(options.get_backend_override, options.GPU_BACKENDS)):
        raise ClusterError(" ".join(problems))
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    if copy_to:
        shutil.copytree(directory, copy_to, symlinks=True)
        for library in (module, *module.parent.glob("libcu*")) if module else ():
            shutil.copy(library, copy_to)  # the programs load any module in their own directory
    print(copy_to or directory)


@app.command("pause")
@with_settings(WorkerSettings, only=("data_dir",))
def pause_worker(settings: WorkerSettings) -> None:
    """Give this machine back to its owner, once running requests finish."""
    require_data_dir(settings.data_dir)
    get_pause_path(settings.data_dir).touch()
    print("Paused. Running requests finish, then the memory is freed. `localai-worker resume` lends it again.")


@app.command("resume")
@with_settings(WorkerSettings, only=("data_dir",))
def resume_worker(settings: WorkerSettings) -> None:
    """Let the cluster use this machine again."""
    require_data_dir(settings.data_dir)
    get_pause_path(settings.data_dir).unlink(missing_ok=True)
    print("Resumed.")


@app.command("doctor")
@with_settings(WorkerSettings)
def run_doctor(settings: WorkerSettings) -> None:
    """Check this machine and its connection to the coordinator, and say how to fix each failure."""
    from worker.cli.doctor import diagnose_worker

    diagnose_worker(settings)


@app.command("healthcheck")
@with_settings(WorkerSettings, only=("data_dir",))
def check_health(settings: WorkerSettings) -> None:
    """Exit with 0 if a worker or coordinator with this data directory is running and responsive."""
    heartbeat_path = get_heartbeat_path(settings.data_dir)
    if not heartbeat_path.exists() or abs(time.time() - heartbeat_path.stat().st_mtime) > 3 * HEARTBEAT_SECONDS:
        raise ClusterError(f"No node with the data directory {settings.data_dir} is running.")


def _check_token(settings: WorkerSettings) -> None:
    from worker.stored_token import require_token

    require_token(settings)


app.add_command(create_service_group("worker", "start", WorkerSettings, _check_token))


def main() -> None:
    command.run_app(app)
