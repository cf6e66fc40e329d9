"""Lends a machine's devices to the cluster."""
