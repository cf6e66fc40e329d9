"""Slows down chosen nodes of a running cluster, with `graph_delay.c`."""

import subprocess
from pathlib import Path


class GraphDelays:
    def __init__(self, directory: Path) -> None:
        self._directory, self._library = directory, directory / "graph_delay.so"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", self._library, "-ldl"], check=True)

    def get_env(self, node: str) -> dict[str, str]:
        """Return the environment variables with which `node` must start."""
        return {"LD_PRELOAD": str(self._library), "GRAPH_DELAY_FILE": str(self._directory / f"{node}.delay")}

    def set_delays(self, **milliseconds: int) -> None:
        """Set the delay per graph of the named nodes, and remove that of all others."""
        for path in self._directory.glob("*.delay"):
            path.unlink()
        for node, delay in milliseconds.items():
            (self._directory / f"{node}.delay").write_text(str(delay))
