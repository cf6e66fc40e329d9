"""Sockets and polling for the proxies."""
