"""Seeded chat clients that continue, retry, edit, branch, cancel and share prefixes, across unloads and restarts."""

import random
import string
from dataclasses import dataclass, replace

from tests.differential.configurations import CONTEXT_SIZE

CLIENT_COUNT = 5
OUTPUT_TOKEN_COUNT = 6
_MAX_PROMPT_LENGTH = CONTEXT_SIZE - 400  # each character is one token
_MIN_RESUMED_LENGTH = 512
_TEMPLATE_LENGTH = 35  # what the chat template adds to a message


@dataclass(frozen=True)
class WorkloadRequest:
    client_index: int
    action: str
    messages: tuple[tuple[str, str], ...]
    """The role and content of each message."""
    choice_count: int = 1
    cancel_delay: float | None = None
    """If set, the client first sends the request as a stream, and disconnects after this many seconds."""
    min_cached_count: int = 0


def generate_rounds(seed, request_count, get_completion, events=("unload",)):
    """Return at least `request_count` requests, grouped into rounds whose requests are sent concurrently.

    Each of `events` is a round of its own, after which the conversations must resume from snapshots.

    `get_completion(messages)` returns the reference server's completion, which the next turn includes.
    """
    generator = random.Random(seed)

    def generate_text(min_length, max_length):
        letters = generator.choices(string.ascii_lowercase + " ", k=generator.randint(min_length, max_length))
        text = "".join(letters).strip()
        return text if generator.random() < 0.7 else (text[:12] * max_length)[: len(text)]  # repeats trigger n-grams

    def generate_user_turn():
        return "user", generate_text(*generator.choice([(3, 20), (70, 200), (70, 200), (520, 640)]))

    system_turns = [("system", generate_text(*lengths)) for lengths in ((150, 250), (550, 600))]
    histories = {}

    def generate_messages(client_index, action):
        history = histories.get(client_index)
        if action == "branch":
            history = generator.choice(list(histories.values()))
            return (*history[: generator.randrange(1, len(history), 2)], generate_user_turn())
        if action == "fork":
            return system_turns[1], ("user", generate_text(3, 20))
        if action == "new":
            return system_turns[client_index % len(system_turns)], generate_user_turn()
        if action == "edit":
            index = generator.randrange(1, len(history), 2)
            kept_text = history[index][1][: generator.randrange(len(history[index][1]))]
            return (*history[:index], ("user", kept_text + generate_text(5, 80)))
        if action == "retry":
            return history
        if action == "rewrite":  # as a chat template does when it drops an earlier turn's reasoning
            return (*history, ("assistant", generate_text(10, 20)), ("user", generate_text(520, 640)))
        return (*history, ("assistant", get_completion(history)), generate_user_turn())

    def generate_request(client_index, action=None):
        actions = ["continue", "retry", "edit"] * 2 + ["rewrite", "branch", "cancel", "choices", "new"]
        action = (action or generator.choice(actions)) if client_index in histories or action == "fork" else "new"
        messages = generate_messages(client_index, action)
        if sum(len(content) + _TEMPLATE_LENGTH for _, content in messages) > _MAX_PROMPT_LENGTH:
            action, messages = "new", generate_messages(client_index, "new")
        histories[client_index] = messages
        cancel_delay = generator.choice([0.005, 0.03, 0.2]) if action == "cancel" else None
        return WorkloadRequest(client_index, action, messages, 2 if action == "choices" else 1, cancel_delay)

    # One conversation overwrites the KV cells behind another's sliding window, and the other then rolls back to them.
    rounds = [[generate_request(*step)] for step in ((0, "new"), (1, "new"), (0, "rewrite"), (1, "retry"))]
    while sum(map(len, rounds)) < request_count:
        client_indexes = generator.sample(range(CLIENT_COUNT), generator.choice([1, 3, CLIENT_COUNT]))
        rounds.append([generate_request(client_index) for client_index in client_indexes])
    rounds.append([generate_request(client_index, "fork") for client_index in (2, 3)])
    for event in events:
        resumed = [generate_request(2, "continue"), generate_request(3, "fork")]
        rounds += [event, [replace(request, min_cached_count=_MIN_RESUMED_LENGTH) for request in resumed]]
        rounds.append([generate_request(2, generator.choice(["retry", "edit"])), generate_request(1)])
        rounds.append([generate_request(2, "fork")])
    return rounds
