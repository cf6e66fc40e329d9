"""Decides which models are loaded, and which deployment serves each request."""
