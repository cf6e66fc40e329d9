"""Errors shared by the model commands and their routes."""

import difflib
from collections.abc import Collection

from coordinator.errors import ApiError


def build_not_found_error(name: str, names: Collection[str]) -> ApiError:
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    suggestions = [
        by_lower_case[candidate] for candidate in difflib.get_close_matches(name[:200].lower(), by_lower_case)
    ]
    advice = (
        f"Did you mean {' or '.join(suggestions)}?" if suggestions else "`localai-coordinator list` shows the models."
    )
    return ApiError(404, "model_not_found", f"There is no model {name[:200]!r}. {advice}", "model")
