"""The `service` subcommands, which both programs have."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from worker.common.command import CommandGroup, with_settings
from worker.common.options import get_options


def create_service_group(
    role: str, subcommand: str, settings_class: type[Any], check_settings: Callable[[Any], object] = lambda _: None
) -> CommandGroup:
    """Return the commands for a service that runs `subcommand`. `check_settings` raises if that could not start."""
    group = CommandGroup("service", help=f"Run the {role} in the background, with systemd or launchd.")

    @with_settings(settings_class)
    def install_service(settings: Any, models: tuple[str, ...] = ()) -> None:
        """Start the service with these settings, now and after every reboot."""
        from worker.cli.user_service import UserService
        from worker.common.settings_sources import collect_setting_texts

        check_settings(settings)
        parameters = click.get_current_context().params
        flags = {option: parameters[option.name] for option in get_options(settings_class)}
        texts, _ = collect_setting_texts(settings_class, flags, parameters["config"] and Path(parameters["config"]))
        values = {name: text for name, (_, text) in texts.items()} | {"data_dir": str(settings.data_dir)}
        if models := models or getattr(settings, "models", ()):
            values["models"] = list(models)
        print(UserService(role).install(subcommand, values))

    if hasattr(settings_class, "models"):
        models_argument = click.argument("models", nargs=-1, metavar="[MODEL]...", help="The models to keep loaded.")
        install_service = models_argument(install_service)
    group.command("install")(install_service)

    @group.command("uninstall")
    def uninstall_service() -> None:
        """Stop the service and remove it."""
        from worker.cli.user_service import UserService

        print(UserService(role).uninstall())

    return group
