"""Assembles the head's entries into a slot file that the engine can restore. The shards' tensors are holes in it."""

from collections.abc import Iterator, Sequence

import msgspec
import zstandard

from rpc.protocol.wire import U32, U64
from rpc.shard.paged_rows import transpose_elements
from worker.snapshots import slot_file
from worker.snapshots.entries import TOKEN_BYTES, EntryHeader, StoredSection, get_rows_part
from worker.snapshots.slot_file import SectionLayout, TensorLayout
from worker.snapshots.staging import StagingFile
from worker.snapshots.store import StoredEntry


class SlotAssembler:
    """The slot file for one chain of entries. Methods block, and raise SnapshotError for a damaged entry."""

    def __init__(self, entries: Sequence[StoredEntry], file: StagingFile, nonce: bytes) -> None:
        """`nonce` marks the data that the head proxy replaces, and must be new for each restore."""
        self._entries, self._file, self._nonce = entries, file, nonce
        self._headers = [msgspec.msgpack.decode(entry.header, type=EntryHeader) for entry in entries]
        self._tokens = b"".join(header.tokens for header in self._headers)
        self.token_count = len(self._tokens) // TOKEN_BYTES
        self._offset = 0

    def write_file(self) -> None:
        self._file.check_memory(sum(size for entry in self._entries for size in entry.part_sizes.values()))
        count, last = self.token_count, self._headers[-1]
        versions = (slot_file.FILE_MAGIC, slot_file.FILE_VERSION)
        # The packed values are the tokens, three values before them, and a count of media after them.
        header = slot_file.FILE_HEADER.pack(*versions, count + 4, slot_file.NULL_TOKEN, slot_file.TOKENS_VERSION, count)
        self._append(header + self._tokens + U32.pack(0))
        for index in range(len(last.sections)):
            self._write_section(index, [header.sections[index] for header in self._headers], is_draft=False)
        self._write_tail("tail")
        if last.draft_prefix or last.speculative_state:
            self._append(slot_file.DRAFT_MAGIC + U64.pack(0))
            start = self._offset
            if last.draft_prefix:
                self._write_draft()
            self._file.write(start - U64.size, U64.pack(self._offset - start))
            self._append(U64.pack(len(last.speculative_state)) + last.speculative_state)
        self._append(bytes(1))  # the file must not end with a hole, and the engine ignores an unknown appendix

    def _append(self, data: bytes) -> None:
        self._file.write(self._offset, data)
        self._offset += len(data)

    def _write_draft(self) -> None:
        """Write the draft's state. A section that stops short is left empty, because the engine rejects a gap."""
        last, empty = self._headers[-1], StoredSection(SectionLayout(), b"")
        self._append(last.draft_prefix)
        for index in range(len(last.draft_sections)):
            sections = [(header.draft_sections[index : index + 1] or [empty])[0] for header in self._headers]
            filled = next((section for section in reversed(sections) if section.cells), None)
            last_position = U32.unpack_from(filled.cells, -filled.layout.cell_bytes)[0] if filled else -1
            is_current = last_position >= self.token_count - 1 - bool(last.speculative_state)
            self._write_section(index, sections if is_current else [empty] * len(sections), is_draft=True)
        self._write_tail("draft-tail")

    def _write_section(self, section_index: int, sections: Sequence[StoredSection], *, is_draft: bool) -> None:
        entries = [entry for entry, section in zip(self._entries, sections, strict=True) if section.cells]
        cells = b"".join(section.cells for section in sections)
        layout = next((section.layout for section in sections if section.cells), SectionLayout())
        cell_count = len(cells) // layout.cell_bytes if cells else 0
        self._append(slot_file.SECTION_HEADER.pack(1, cell_count) + cells + layout.header)
        for index, tensor in enumerate(layout.tensors):
            self._append(tensor.header)
            self._write_tensor(tensor, cell_count, entries, get_rows_part(section_index, index, is_draft=is_draft))

    def _write_tensor(self, tensor: TensorLayout, cell_count: int, entries: Sequence[StoredEntry], part: str) -> None:
        if tensor.is_on_shards:
            self._file.write(self._offset, (self._nonce * tensor.row_bytes)[: tensor.row_bytes])
            self._offset += cell_count * tensor.row_bytes
        elif tensor.column_count:
            rows = b"".join(entry.read_part(part) for entry in entries)
            self._append(transpose_elements(rows, cell_count, tensor.column_count))
        else:
            for entry in entries:
                self._append(entry.read_part(part))

    def _write_tail(self, name: str) -> None:
        """Write a tail, with the nonce in place of its handles' secret. A handle may span two chunks."""
        secret, carry = self._headers[-1].handle_secret, b""
        for chunk in self._read_chunks(name):
            self._file.check_memory(len(chunk))
            data = (carry + chunk).replace(secret, self._nonce)
            self._append(data[: -len(secret)])
            carry = data[-len(secret) :]
        self._append(carry)

    def _read_chunks(self, name: str) -> Iterator[bytes]:
        last = self._entries[-1]
        return (zstandard.decompress(last.read_part(part)) for part in last.part_sizes if part.startswith(f"{name}/"))
