"""Queries to the operating system and the GPU drivers."""
