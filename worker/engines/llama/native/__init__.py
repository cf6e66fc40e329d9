"""Queries that need llama.cpp's libraries, which are loaded in a short-lived child process and never in a daemon."""
