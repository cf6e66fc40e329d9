"""Runs a plan on its nodes, and sends requests to its engine."""
