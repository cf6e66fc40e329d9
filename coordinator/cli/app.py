"""Entry point of the localai-coordinator command."""

import click

from coordinator.cli import key_commands, model_commands, node_commands
from coordinator.cli.model_commands import MODEL_HELP
from coordinator.settings import CLIENT_SETTINGS, CoordinatorSettings
from worker.cli.service_commands import create_service_group
from worker.common import command
from worker.common.command import json_option, with_settings
from worker.protocol import version

app = command.create_app(
    "Splits language models over your machines, and serves the OpenAI API.", version.format_version
)


@app.command("serve")
@click.argument("models", nargs=-1, metavar="[MODEL]...", help=MODEL_HELP)
@with_settings(CoordinatorSettings, is_daemon=True)
def serve_api(settings: CoordinatorSettings, models: tuple[str, ...]) -> None:
    """Serve the API. Models named here load at once; those in the models directory load on demand."""
    from coordinator import daemon

    daemon.run_coordinator(settings, list(models or settings.models))


@app.command("demo")
@click.option("--once", is_flag=True, help="Exit after one answer.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True, help=MODEL_HELP)
@with_settings(CoordinatorSettings, only=("address",))
def start_demo(settings: CoordinatorSettings, once: bool, model: str) -> None:
    """Split a small model over a coordinator and two workers on this machine, and ask it a question."""
    from coordinator.cli.demo import run_demo

    run_demo(settings.address, model, once=once)


@app.command("status")
@json_option
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def print_status(settings: CoordinatorSettings, as_json: bool) -> None:
    """Show the running cluster."""
    from coordinator.cli.client import CoordinatorClient
    from coordinator.cli.status import show_status

    show_status(CoordinatorClient.from_settings(settings), as_json=as_json)


@app.command("requests")
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(0, 1000),
    default=20,
    show_default=True,
    metavar="N",
    help="How many of the requests that have ended.",
)
@json_option
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def print_requests(settings: CoordinatorSettings, limit: int, as_json: bool) -> None:
    """Show the running and recent requests, and where their time goes."""
    from coordinator.cli.client import CoordinatorClient
    from coordinator.cli.request_list import show_requests

    show_requests(CoordinatorClient.from_settings(settings), limit, as_json=as_json)


@app.command("chat")
@click.argument("prompt", required=False, help="Ask this and exit.")
@click.option("--model", help="Default: the one that is loaded.")
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def start_chat(settings: CoordinatorSettings, prompt: str | None, model: str | None) -> None:
    """Talk to a model on the running cluster."""
    from coordinator.cli.chat import run_chat
    from coordinator.cli.client import CoordinatorClient

    run_chat(CoordinatorClient.from_settings(settings), model, prompt)


@app.command("doctor")
@with_settings(CoordinatorSettings)
def run_doctor(settings: CoordinatorSettings) -> None:
    """Check this machine and its connection to each node, and say how to fix each failure."""
    from coordinator.cli.doctor import diagnose_coordinator

    diagnose_coordinator(settings)


for subcommand in (*model_commands.group.commands.values(), *node_commands.group.commands.values()):
    app.add_command(subcommand)
app.add_command(key_commands.group)
app.add_command(create_service_group("coordinator", "serve", CoordinatorSettings))


def main() -> None:
    command.run_app(app)
