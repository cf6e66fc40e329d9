"""`python -m coordinator.cli` runs the localai-coordinator command."""

from coordinator.cli.app import main

main()
