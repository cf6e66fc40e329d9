"""Cluster membership, link measurements and available resources."""
