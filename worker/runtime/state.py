"""The build state of the runtime, as the rest of a node sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Runtime:
    """A snapshot of the llama.cpp build. A node starts with a partial one, and gets a new one after each stage."""

    directory: Path
    """The directory of the programs."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that make a child process load the GPU module. Empty if there is no module."""
    can_head: bool = True
    """Whether llama-server exists."""
    gpu_pending: bool = False
    """Whether a GPU module is still to be installed."""
    problems: tuple[str, ...] = ()
    """Messages that explain why a GPU is unused, and how to fix that."""

    @property
    def key(self) -> str:
        """An identifier that changes when the programs or the GPU module change."""
        return " ".join([self.directory.name, *(Path(module).parent.name for module in self.env.values())])
