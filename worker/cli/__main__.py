"""`python -m worker.cli` runs the localai-worker command."""

from worker.cli.app import main

main()
