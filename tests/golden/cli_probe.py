"""Prints the flags and settings of a checkout's commands as JSON. Its argument is the entry points, as JSON.

It runs as a script with that checkout on its path, and calls the entry points in one process because each start of
Python is slow. Both daemons are replaced by a stub that captures the settings which they would have received.
"""

import contextlib
import dataclasses
import io
import json
import os
import pkgutil
import re
import socket
import sys
import types
from pathlib import Path
from unittest import mock

TOKEN = "lac1_VYK4xpLZIDAxMjM0NTY3ODlhYmNkZWYwMTIzNDU2Nzg5YWJjZGVmkA"
SWITCH = "true"
SAMPLE_VALUES = {
    "token": TOKEN,
    "name": "attic",
    "memory": "512MiB",
    "threads": "3",
    "models_path": "~/weights",
    "data_dir": "~/state",
    "cache_size": "25%",
    "listen": "127.0.0.1:9000",
    "announce": "127.0.0.2,127.0.0.3:9001",
    "peer": "127.0.0.4,127.0.0.5:9002",
    "bootstrap": "127.0.0.6:9003",
    "no_mdns": SWITCH,
    "no_dht": SWITCH,
    "external_grpc_backends": "piper:127.0.0.1:9004",
    "drain_timeout": "1m",
    "log_level": "warn",
    "log_json": SWITCH,
    "address": "127.0.0.1:9005",
    "api_key": "first,second",
    "admin_key": "third",
    "context_size": "1024",
    "parallel": "2",
    "tensor_split": "2,1",
    "split_mode": "tensor",
    "no_worker": SWITCH,
    "no_forwarding": SWITCH,
    "no_speculation": SWITCH,
    "recovery_timeout": "3s",
    "max_queue": "5",
    "max_replicas": "6",
    "replica_idle_timeout": "7m",
    "max_active_backends": "8",
    "single_active_backend": SWITCH,
    "watchdog_idle": SWITCH,
    "watchdog_idle_timeout": "9m",
    "watchdog_busy": SWITCH,
    "watchdog_busy_timeout": "1h10m",
    "cors": SWITCH,
    "cors_allow_origins": "https://example.invalid",
}
"""A value other than the default for each setting."""


class DaemonStarted(SystemExit):
    """Carries the arguments of a call into a daemon's module."""


class DaemonStub(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def capture_arguments(*arguments, **keywords):
            raise DaemonStarted((*arguments, *keywords.values()))

        return capture_arguments


def read_help(main, *command):
    with mock.patch.object(sys, "argv", ["program", *command, "--help"]), contextlib.redirect_stdout(io.StringIO()):
        with contextlib.suppress(SystemExit):
            main()
        return sys.stdout.getvalue()


def parse_section(help_text, title):
    """Return the entries of a section of `help_text`, each as its first column and its unwrapped description."""
    section = help_text.partition(f"\n{title}:\n")[2].partition("\n\n")[0]
    entries = [re.split(r"\s{2,}", entry, maxsplit=1) for entry in re.findall(r"(?m)^  (\S.*(?:\n   .*)*)", section)]
    return [(entry[0], " ".join("".join(entry[1:]).split())) for entry in entries]


def describe_command(help_text):
    flags = {}
    for column, description in parse_section(help_text, "Options"):
        names, default = re.findall(r"(?<!\S)-[\w-]+", column), re.search(r"\[(default: .*)\]$", description)
        traits = [*names[:-1], *["takes a value"] * (not column.endswith(names[-1]))]
        flags[names[-1]] = "; ".join([*traits, *([default[1]] if default else [])])
    arguments = [
        "required" if "[required]" in description else "repeated" if "..." in column else "optional"
        for column, description in parse_section(help_text, "Arguments")
    ]
    return {"arguments": arguments, "flags": flags}


def normalize_value(value):
    """Return a setting's value as JSON that is the same on every machine."""
    if dataclasses.is_dataclass(value):
        value = dataclasses.astuple(value)
    if isinstance(value, tuple | list):
        return [normalize_value(item) for item in value]
    if isinstance(value, Path):
        return re.sub(r"\.local/share|Library/Application Support", "$DATA", str(value).replace(os.getcwd(), "~"))
    return "$HOSTNAME" if value == socket.gethostname()[:64] else value


def resolve_settings(main, names, argv, env):
    """Return the settings in `names` as the daemon would receive them, and the models if it takes any."""
    with mock.patch.object(sys, "argv", ["program", *argv]), mock.patch.dict(os.environ, env):
        try:
            main()
        except DaemonStarted as call:
            (settings,) = (argument for argument in call.code if hasattr(argument, "log_level"))
            models = [argument for argument in call.code if isinstance(argument, list | tuple)]
            values = {name: getattr(settings, name) for name in names} | ({"models": models[0]} if models else {})
            return {name: normalize_value(value) for name, value in values.items()}
    raise AssertionError(f"{argv} did not start a daemon")


def describe_settings(main, command, flags):
    """Return the settings that result from each source. `flags` are those of `command`."""
    flag_by_name = {name: f"--{name.replace('_', '-')}" for name in SAMPLE_VALUES}
    values = {name: value for name, value in SAMPLE_VALUES.items() if flag_by_name[name] in flags}
    argv = [flag_by_name[name] + ("" if value == SWITCH else f"={value}") for name, value in values.items()]
    is_worker = command == "start"
    models = {} if is_worker else {"models": "a.gguf"}
    Path("all.yaml").write_text("".join(f"{name}: {value}\n" for name, value in (values | models).items()))
    required = ["--token", TOKEN] * is_worker
    sources = {
        "default": (required, {}),
        "flag": ([*argv, *models.values()], {}),
        "variable": ([], {f"LOCALAI_{name.upper()}": value for name, value in (values | models).items()}),
        "unprefixed variable": ([], {name.upper(): value for name, value in (values | models).items()}),
        "--config": (["--config", "all.yaml"], {}),
        "LOCALAI_CONFIG": ([], {"LOCALAI_CONFIG": "all.yaml"}),
        "LOCALAI_P2P_TOKEN": ([], {"LOCALAI_P2P_TOKEN": TOKEN}),
        "P2P_TOKEN": ([], {"P2P_TOKEN": TOKEN}),
        "precedence": (["--config", "all.yaml", "--name", "flag"], {"LOCALAI_NAME": "variable", "THREADS": "4"}),
        "repeated flag": ([*required, "--peer", "127.0.0.7", "--peer", "127.0.0.8"], {}),
    }
    results = {name: resolve_settings(main, values, [command, *argv], env) for name, (argv, env) in sources.items()}
    defaults = results.pop("default")
    changes = {
        source: {name: value for name, value in settings.items() if value != defaults[name]}
        for source, settings in results.items()
    }
    return {"default": defaults} | changes


def describe_programs(entry_points):
    commands, settings = {}, {}
    for package, command in (("coordinator", "serve"), ("worker", "start")):
        program = f"localai-{package}"
        sys.modules[f"{package}.daemon"] = DaemonStub(f"{package}.daemon")
        main = pkgutil.resolve_name(entry_points[program])
        help_text = read_help(main)
        commands[program] = describe_command(help_text)
        for name, _ in parse_section(help_text, "Commands"):
            commands[f"{program} {name}"] = describe_command(read_help(main, name))
        settings[program] = describe_settings(main, command, commands[f"{program} {command}"]["flags"])
    return {"commands": commands, "settings": settings}


if __name__ == "__main__":
    print(json.dumps(describe_programs(json.loads(sys.argv[1]))))
