"""Pure functions that give nodes unique display names, and match a user's query to nodes.

Nodes with equal names each get a tag from their ID, as in `pi@Kq7x`. A tag depends only on that ID, and is accepted in
a query whether or not it is displayed. A saved name therefore always refers to the same node.
"""

from collections import Counter
from collections.abc import Mapping

_ID_PREFIX = "12D3KooW"  # the prefix of every libp2p ID that is derived from an Ed25519 key
_MIN_TAG_LENGTH = 4
_MAX_TAG_LENGTH = 44


def _strip_id_prefix(id: str) -> str:
    return id.removeprefix(_ID_PREFIX)


def disambiguate_names(base_names: Mapping[str, str]) -> dict[str, str]:
    """Return a unique display name for each node ID. Names that differ only in letter case count as equal."""
    display_names = dict(base_names)
    for length in range(_MIN_TAG_LENGTH, _MAX_TAG_LENGTH + 1):
        counts = Counter(name.casefold() for name in display_names.values())
        if not (duplicate_ids := [id for id, name in display_names.items() if counts[name.casefold()] > 1]):
            break
        display_names |= {id: f"{base_names[id]}@{_strip_id_prefix(id)[:length]}" for id in duplicate_ids}
    return display_names


def _matches_id_prefix(id: str, text: str) -> bool:
    text = text.casefold().removeprefix(_ID_PREFIX.casefold())
    return len(text) >= _MIN_TAG_LENGTH and _strip_id_prefix(id).casefold().startswith(text)


def strip_tag(id: str, display_name: str) -> str:
    """Return `display_name` without its ID tag."""
    name, _, tag = display_name.rpartition("@")
    return name if name and _matches_id_prefix(id, tag) else display_name


def find_matching_ids(query: str, display_names: Mapping[str, str]) -> list[str]:
    """Return the IDs in `display_names` that match `query`.

    `query` is a tagged name, a base name, which matches every node with that name, or a prefix of an ID.
    """
    text = query.strip().casefold()
    name, _, tag = text.rpartition("@")
    base_names = {id: strip_tag(id, display_name).casefold() for id, display_name in display_names.items()}
    return (
        [id for id, display_name in display_names.items() if display_name.casefold() == text]
        or [
            id
            for id in display_names
            if base_names[id] == text or (base_names[id] == name and _matches_id_prefix(id, tag))
        ]
        or [id for id in display_names if _matches_id_prefix(id, text)]
    )
