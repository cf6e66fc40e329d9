"""Sanitization of text from nodes, clients and models, against log injection and terminal escape sequences."""


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with unprintable characters as escape sequences. Use this for names and reasons."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def strip_control_characters(text: str) -> str:
    """Return `text` without control characters, keeping newlines, tabs and zero-width joiners. Use this for prose."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
