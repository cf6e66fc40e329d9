"""Finds the longest prefix of a prompt whose entries every node of a deployment has."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import trio

from worker.common.sequences import count_common_prefix
from worker.protocol.snapshots import BLOCK_TOKENS, SnapshotKey
from worker.snapshots.entries import BLOCK_BYTES, HEAD_SUFFIX, TOKEN_BYTES, EntryChain, EntryHeader
from worker.snapshots.shard_group import ShardGroup
from worker.snapshots.store import SnapshotError, SnapshotStore


class SnapshotMatch(NamedTuple):
    token_count: int = 0
    """The number of the prompt's tokens that a restore makes reusable. The last entry may have others after them."""
    names: list[str] = []  # noqa: RUF012
    last_version: bytes = b""


async def find_present(store: SnapshotStore, shards: ShardGroup, key: SnapshotKey, names: list[str]) -> list[bool]:
    """Mark the entries `names` as used on every node, and return whether all nodes have each."""
    file_names = [name + HEAD_SUFFIX for name in names]
    on_head = await trio.to_thread.run_sync(store.touch_entries, key, file_names, abandon_on_cancel=True)
    return list(map(min, on_head, (await shards.find_entries(key, names)).is_present, strict=True))


async def find_longest_match(
    store: SnapshotStore, shards: ShardGroup, key: SnapshotKey, tokens: bytes
) -> SnapshotMatch:
    chain, children = EntryChain(key, tokens), defaultdict[str, list[str]](list)
    for file_name in await trio.to_thread.run_sync(store.list_files, key, abandon_on_cancel=True):
        if file_name.endswith(HEAD_SUFFIX):
            children[file_name.partition("-")[0]].append(file_name.removesuffix(HEAD_SUFFIX))
    if not children[chain.hashes[0]]:
        return SnapshotMatch()
    depth = len(list(itertools.takewhile(bool, await find_present(store, shards, key, chain.block_names))))
    for level in reversed(range(depth + 1)):
        matches = await trio.to_thread.run_sync(
            _match_entries, store, key, chain, level, children[chain.hashes[level]], abandon_on_cancel=True
        )
        for match in sorted(matches, reverse=True):
            if all(await find_present(store, shards, key, match.names)):
                return match
    return SnapshotMatch()


def _match_entries(
    store: SnapshotStore, key: SnapshotKey, chain: EntryChain, level: int, names: Sequence[str]
) -> list[SnapshotMatch]:
    """Return a match for each usable entry in `names`, which all follow the first `level` blocks of `chain`."""
    remaining, matches = chain.tokens[level * BLOCK_BYTES :][: BLOCK_BYTES + TOKEN_BYTES], []
    for name in names:
        with contextlib.suppress(SnapshotError):
            header = msgspec.msgpack.decode(store.open_entry(key, name + HEAD_SUFFIX).header, type=EntryHeader)
            count = count_common_prefix(header.tokens, remaining) // TOKEN_BYTES
            # The engine cannot truncate a tail, and it must compute at least one token.
            is_exact = header.version and count * TOKEN_BYTES == len(header.tokens) < len(remaining)
            if is_exact if header.has_tail else count:
                names_in_order = [*chain.block_names[:level], name]
                matches.append(SnapshotMatch(level * BLOCK_TOKENS + count, names_in_order, header.version))
    return matches
