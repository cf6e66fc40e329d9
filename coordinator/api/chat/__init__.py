"""Translates chat requests into the engine's format. Every protocol adapter uses this package.

llama-server silently ignores unknown fields. So each field is either translated to one that the engine supports,
rejected with an error that names it, or listed in the response's `x-unused-parameters` header.
"""
