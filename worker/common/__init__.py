"""Code shared by both commands: settings, YAML, logging, units and paths."""
