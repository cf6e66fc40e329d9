"""The localai-worker command and its subcommands."""
