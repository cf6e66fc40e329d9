"""Encrypted byte streams between nodes: opening, relaying, path migration and link probes."""
