"""The names and headers of snapshot entries.

A snapshot of N tokens is a chain of entries: a block for each BLOCK_TOKENS of them, and an end entry with the remaining
rows and the tail. An entry's name is a keyed hash of all the tokens up to its end, so conversations share the blocks of
their common prefix, and a lookup needs no index. Each node has its own file for each entry.
"""

import msgspec
from blake3 import blake3

from worker.protocol.snapshots import BLOCK_TOKENS, SnapshotKey
from worker.snapshots.slot_file import SectionLayout

TOKEN_BYTES = 4
BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
HEAD_SUFFIX = ".head"
_NAME_CONTEXT = "localai-cluster snapshot entry names, version 1"
_ROOT = "0" * 32


class StoredSection(msgspec.Struct, frozen=True):
    layout: SectionLayout
    cells: bytes
    """The metadata of the entry's cells, in order of position."""


class EntryHeader(msgspec.Struct, frozen=True):
    """The header of the head's file. Its parts are the rows of the head's tensors, and the chunks of the tails."""

    tokens: bytes
    sections: list[StoredSection]
    draft_sections: list[StoredSection]
    draft_prefix: bytes
    has_tail: bool
    """Whether the model can resume only from an end entry, and not from any shorter prefix."""
    version: bytes = b""
    """A random value for an end entry, because handles in a tail refer to the parts that were saved with it."""
    handle_secret: bytes = b""
    speculative_state: bytes = b""


class EntryChain:
    """The entry names for the prefixes of `tokens`. A name is its parent's hash and its own."""

    def __init__(self, key: SnapshotKey, tokens: bytes) -> None:
        self.tokens = tokens
        self._name_key = blake3(key.secret, derive_key_context=_NAME_CONTEXT).digest()
        self.hashes = [self._hash_child(_ROOT, b"root", b"")]
        """The hash of the first 0, 1, 2... blocks."""
        for start in range(0, len(tokens) - BLOCK_BYTES + 1, BLOCK_BYTES):
            self.hashes.append(self._hash_child(self.hashes[-1], b"full", tokens[start : start + BLOCK_BYTES]))
        self.block_names = [f"{parent}-{child}" for parent, child in zip(self.hashes, self.hashes[1:], strict=False)]

    def get_end_name(self, token_count: int) -> str:
        level = token_count // BLOCK_TOKENS
        tokens = self.tokens[level * BLOCK_BYTES : token_count * TOKEN_BYTES]
        return f"{self.hashes[level]}-{self._hash_child(self.hashes[level], b'last', tokens)}"

    def _hash_child(self, parent: str, kind: bytes, tokens: bytes) -> str:
        return blake3(parent.encode() + kind + tokens, key=self._name_key).hexdigest(16)


def get_rows_part(section_index: int, tensor_index: int, *, is_draft: bool) -> str:
    return f"{'draft' if is_draft else 'rows'}/{section_index}/{tensor_index}"
