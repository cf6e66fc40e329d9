"""Command-line setup shared by both commands. Slow imports are deferred until a subcommand runs."""

import codecs
import contextlib
import functools
import io
import json
import logging
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, override

import click

from p2p.errors import P2pError, get_primary_error
from worker.common import logs
from worker.common.errors import ClusterError
from worker.common.full_disk import explain_full_disk
from worker.common.options import get_options

log = logging.getLogger(__name__)


type CommandFunction = Callable[..., None]

_INTERRUPTED_STATUS = 130
json_option = click.option("--json", "as_json", is_flag=True, help="As JSON.")
_config_option = click.option(
    "--config",
    metavar="FILE",
    envvar="LOCALAI_CONFIG",
    help="A YAML file with any of these settings, as `name: value`.",
)


class _Subcommand(click.Command):
    @override
    def format_arguments(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the positional arguments, and mark the required ones as Click marks required options."""
        if arguments := [parameter for parameter in self.params if isinstance(parameter, click.Argument)]:
            rows = [(item.make_metavar(ctx), f"{item.help}{'  [required]' * item.required}") for item in arguments]
            with formatter.section("Arguments"):
                formatter.write_dl(rows)


class CommandGroup(click.Group):
    """A group that lists its subcommands in declaration order, and exits with status 130 on Ctrl-C."""

    command_class = _Subcommand

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would print "Aborted!" and exit with status 1
            ctx.exit(_INTERRUPTED_STATUS)


def create_app(help: str, get_version: Callable[[], str]) -> CommandGroup:
    def show_version(context: click.Context, _: click.Parameter, requested: bool) -> None:
        if requested:
            print(get_version())
            context.exit()

    version = click.Option(
        ["--version"], is_flag=True, expose_value=False, callback=show_version, help="Print the version and exit."
    )
    return CommandGroup(help=help, params=[version], context_settings={"help_option_names": ["-h", "--help"]})


def with_settings(
    settings_class: type[Any], only: tuple[str, ...] = (), *, is_daemon: bool = False
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds --config and a flag for each setting, or for `only` the named ones.

    The command receives an instance of `settings_class` as its first argument. With `is_daemon`, logging is configured
    from that instance first.
    """
    options = [option for option in get_options(settings_class) if not only or option.name in only]

    def add_settings(function: CommandFunction) -> CommandFunction:
        @functools.wraps(function)
        def run_command(config: str | None, **arguments: Any) -> None:
            from worker.common.settings_sources import read_settings

            flags = {option: arguments.pop(option.name) for option in options}
            settings, warnings = read_settings(settings_class, flags, Path(config) if config else None)
            if is_daemon:
                logs.configure_logging(settings.log_level, as_json=settings.log_json)
            for warning in warnings:
                if is_daemon:
                    log.warning("%s", warning)
                else:
                    print(f"warning: {warning}", file=sys.stderr)
            with explain_full_disk(settings.data_dir):
                function(settings, **arguments)

        command = _config_option(run_command)
        for option in reversed(options):  # decorators apply from the bottom up
            is_flag = True if option.type is bool else None  # with False, Click would make the value optional
            command = click.option(
                option.flag, is_flag=is_flag, multiple=option.is_repeatable, metavar=option.metavar, help=option.help
            )(command)
        return command

    return add_settings


def _escape_as_json(error: UnicodeError) -> tuple[str, int]:
    """Escape unencodable characters as JSON does. Unlike "backslashreplace", this keeps --json output valid."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


def _configure_encoding() -> None:
    """Configure encodings so that any name can be printed in any locale."""
    # Non-ASCII file names could not be decoded, and Python sets this encoding only at startup.
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    codecs.register_error("json_escape", _escape_as_json)
    for stream, errors in ((sys.stdin, "replace"), (sys.stdout, "json_escape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def _flush_output() -> None:
    """Flush standard output, and raise ClusterError if that fails. At exit Python would only print the exception."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the buffer still holds the unwritten data
        if not isinstance(error, BrokenPipeError):
            raise ClusterError(f"Cannot write to standard output: {error.strerror}.") from None


def run_app(app: CommandGroup) -> None:
    """Run `app`, and report an expected failure as one message with no traceback."""
    with contextlib.suppress(ValueError, OSError):  # macOS allows only 256 descriptors by default
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    _configure_encoding()
    try:
        try:
            with explain_full_disk():
                app()
        finally:
            _flush_output()
    except BaseException as raised:
        error = get_primary_error(raised)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(_INTERRUPTED_STATUS)
        if isinstance(error, ClusterError | P2pError | OSError):
            sys.exit(f"error: {error}")
        raise
