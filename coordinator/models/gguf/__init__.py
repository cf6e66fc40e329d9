"""Parsers for GGUF headers."""
