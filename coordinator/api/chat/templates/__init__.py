"""Finds what a chat template accepts, and normalises each chat to that. Nothing here depends on a model's name."""
