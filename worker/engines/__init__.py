"""Launchers and bindings for the inference engines."""
