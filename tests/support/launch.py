"""`python -m tests.support.launch MODULE ARGUMENT...`: runs a command of the product with overridden timeouts.

The timeouts are module constants, and the product has no setting for them. The environment variable that
`TIMEOUTS_VARIABLE` names holds a JSON object from a constant's qualified name to its new value.
"""

import importlib
import json
import os
import runpy
import sys
from collections.abc import Mapping
from types import ModuleType

COMMANDS = ("coordinator.cli", "worker.cli")
TIMEOUTS_VARIABLE = "LOCALAI_TEST_TIMEOUTS"
_PACKAGES = ("coordinator", "p2p", "rpc", "worker")


def find_bindings(qualified_name: str) -> list[tuple[ModuleType, str]]:
    """Return each loaded module that defines or imports the constant, with its name.

    Raises AttributeError if the constant does not exist, so that a rename cannot silently disable an override.
    """
    module_name, _, name = qualified_name.rpartition(".")
    default = getattr(importlib.import_module(module_name), name)
    modules = [module for key, module in sys.modules.items() if key.partition(".")[0] in _PACKAGES]
    return [(module, name) for module in modules if vars(module).get(name) is default]


def override_timeouts(timeouts: Mapping[str, object]) -> None:
    for qualified_name, value in timeouts.items():
        for module, name in find_bindings(qualified_name):
            setattr(module, name, value)


def run_command(module: str, arguments: list[str]) -> None:
    """Run `module` as `python -m` does, after applying the timeouts in the environment."""
    override_timeouts(json.loads(os.environ.pop(TIMEOUTS_VARIABLE, "{}")))
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    run_command(sys.argv[1], sys.argv[2:])
