"""Ollama's API, implemented as adapters over the shared inference pipeline."""
