"""Starts and monitors llama.cpp's programs. All of their flags are built in this package."""
