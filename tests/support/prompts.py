"""Prompts for benchmarks and tests. Settings were tuned on the first prompt of each kind, and on no other."""

import colorsys
import fnmatch
import inspect
import pydoc_data.topics
import random
import textwrap

PROSE = [
    "Write a short story about a lighthouse keeper who finds a strange map.",
    "Explain to a child why the seasons change.",
    "Describe a busy market in a mountain town, in vivid detail.",
    "What should someone think about before adopting an old dog?",
    "Write a letter that thanks a teacher after twenty years.",
    "How did the printing press change Europe?",
    "Tell me how bread rises, and what can go wrong.",
    "Argue that cities should plant more trees.",
    "Describe the first day of a long voyage under sail.",
    "Why do people find it hard to save money?",
    "Explain how bees tell each other where flowers are.",
    "Write a review of an imaginary restaurant on the moon.",
]

REWRITES = [
    f"Rename the function to `{name}`. Change nothing else, and give the whole code.\n\n"
    f"```python\n{inspect.getsource(function.__code__)}```"
    for function, name in [
        (colorsys.hsv_to_rgb, "convert"),
        (textwrap.indent, "add_prefix"),
        (fnmatch.filter, "select"),
    ]
]


def build_document(index: int, character_count: int) -> str:
    """Return a long prompt from Python's language reference. Each `index` gives a different one."""
    topic = ("compound", "specialnames", "types", "formatstrings", "string-methods", "debugger")[index % 6]
    text = " ".join(pydoc_data.topics.topics[topic].split())[:character_count]
    return f"Document {index}: {text}\n\nSum this up in one sentence."


def make_text(seed, length):
    """Return `length` random characters. Each is one token of the tiny models."""
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length - 1)) + "."
