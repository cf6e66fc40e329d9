"""Forwards requests to engines, with slot management, prefix caching, chunked prefill and recovery."""
