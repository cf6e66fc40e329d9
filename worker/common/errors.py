"""The exception for expected failures, which is shown to the user with no traceback."""


class ClusterError(Exception):
    """An expected failure. Its message states what happened, where, and how to fix it."""
