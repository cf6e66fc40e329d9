"""Model configuration and its YAML format."""
