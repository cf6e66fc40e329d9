"""Model discovery, download, configuration and metadata."""
