"""Splits a request for several prompts or choices into engine requests, and merges their responses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from coordinator.serving.engine_request import SEED_COUNT, Body
from coordinator.serving.prompt import Prompt


@dataclass(frozen=True)
class Subrequest:
    body: Body
    prompt: Prompt
    first_choice_index: int
    repeats_prompt: bool = False
    """Whether an earlier subrequest has the same prompt, so that `usage` must not count it again."""


def split_request(body: Body, prompts: Sequence[Prompt], *, separate_choices: bool) -> list[Subrequest]:
    """Return one subrequest per prompt, or with `separate_choices` one per choice of each prompt.

    Given several prompts in one request, the engine would spread them over slots that cache other conversations.
    """
    subrequests = []
    for prompt_index, prompt in enumerate(prompts):
        prompt_body = body | {"prompt": body["prompt"][prompt_index]} if len(prompts) > 1 else body
        first_index = prompt_index * prompt.choice_count
        if not separate_choices or prompt.choice_count == 1:
            subrequests.append(Subrequest(prompt_body, prompt, first_index))
            continue
        for offset in range(prompt.choice_count):
            choice_body = prompt_body | {"n": 1}
            if isinstance(seed := body.get("seed"), int) and seed != -1:  # as the engine seeds its own choices
                choice_body["seed"] = (seed + offset) % SEED_COUNT
            subrequests.append(
                Subrequest(choice_body, replace(prompt, choice_count=1), first_index + offset, offset > 0)
            )
    return subrequests


def merge_responses(subrequests: Sequence[Subrequest], responses: Sequence[Body]) -> Body:
    """Merge `responses`, which are in the same order as `subrequests`, into one response."""
    choices = [choice for response in responses for choice in response["choices"]]
    counted = [
        response for subrequest, response in zip(subrequests, responses, strict=True) if not subrequest.repeats_prompt
    ]
    usage = {
        "prompt_tokens": sum(response["usage"]["prompt_tokens"] for response in counted),
        "completion_tokens": sum(response["usage"]["completion_tokens"] for response in responses),
    }
    return responses[0] | {
        "choices": [choice | {"index": index} for index, choice in enumerate(choices)],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }
