"""Conversations whose prompts have exact token counts."""

import random
from dataclasses import dataclass

from benchmarks import client
from benchmarks.client import Message, TimedCompletion
from tests.support import random_model
from tests.support.harness import ServerProcess

TEMPERATURE = 0.7
_MAX_TEMPLATE_PREFIX_TOKENS = 16
"""An upper limit of the prefix that unrelated prompts share, which is the start of the chat template."""


def build_system_message(seed: str, token_count: int) -> Message:
    """Return a system message that ends after the first `token_count` tokens of a prompt."""
    empty_prompt_tokens = random_model.count_prompt_tokens([{"role": "system", "content": ""}])
    word_count = token_count - (empty_prompt_tokens - random_model.GENERATION_PROMPT_TOKENS)
    return {"role": "system", "content": random_model.generate_words(random.Random(seed), word_count)}


@dataclass
class Conversation:
    seed: str
    """Determines the user messages, so conversations with different seeds share only their `messages`."""
    messages: list[Message]

    def add_user_message(self, prompt_token_count: int) -> None:
        """Append a user message after which the whole prompt has `prompt_token_count` tokens."""
        message = {"role": "user", "content": ""}
        min_token_count = random_model.count_prompt_tokens([*self.messages, message]) + 1
        if prompt_token_count < min_token_count:
            raise ValueError(f"prompt_token_count must be at least {min_token_count}, not {prompt_token_count}")
        rng = random.Random(f"{self.seed}/{len(self.messages)}")
        message["content"] = random_model.generate_words(rng, prompt_token_count - min_token_count + 1)
        self.messages.append(message)

    def run_turn(self, server: ServerProcess, prompt_token_count: int, max_tokens: int) -> TimedCompletion:
        """Add a user message and the response. Raise RuntimeError if the server reports other token counts."""
        self.add_user_message(prompt_token_count)
        completion = client.time_messages(server, self.messages, max_tokens, TEMPERATURE)
        actual = (completion.prompt_token_count, completion.token_count, random_model.count_words(completion.text))
        if actual != (expected := (prompt_token_count, max_tokens, max_tokens)):
            raise RuntimeError(f"{self.seed}: expected (prompt tokens, output tokens, words) {expected}, got {actual}")
        self.messages.append({"role": "assistant", "content": completion.text})
        return completion


def require_cache_miss(completion: TimedCompletion) -> None:
    if completion.cached_token_count > _MAX_TEMPLATE_PREFIX_TOKENS:
        raise RuntimeError(f"expected an uncached prompt, but cached_tokens is {completion.cached_token_count}")
