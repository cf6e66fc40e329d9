"""Peer discovery, and diagnostics for unreachable nodes."""
