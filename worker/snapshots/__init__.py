"""Snapshots: the saved state of conversations, which each node keeps for its own layers on its own disk."""
