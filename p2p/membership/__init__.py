"""Cluster membership: admitted peers, and failure detection by heartbeats."""
