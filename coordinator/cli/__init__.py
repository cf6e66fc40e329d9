"""The localai-coordinator command and its subcommands."""
