"""Find a column's blocks in its segment files, and read them."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from archiver.checks import require
from archiver.errors import MissingLibraryError
from archiver.pickling.formats.graphlab import blocks, cells
from archiver.pickling.formats.graphlab.blocks import Cells
from archiver.pickling.formats.graphlab.cursor import Cursor
from archiver.pickling.formats.graphlab.files import Files
from archiver.pickling.formats.graphlab.indexes import Column, Run

_ENTRY = struct.Struct("<5Q8x")
_MOST_BLOCK_VALUES = 1 << 22
"""GraphLab writes at most 2**18. Missing values take no bytes, so nothing else limits the count."""
_MOST_VALUES_PER_BYTE = 1 << 10
"""The limit for a whole file. GraphLab pads each block to 4,096 bytes, so it stays under 64."""
_BEST_LZ4_RATIO = 255
_PAGE_BYTES, _PAGES = 2 << 20, 16


class Block(NamedTuple):
    run: Run
    offset: int
    stored_bytes: int
    raw_bytes: int
    rows: int
    flags: int


class _Footer(NamedTuple):
    file_bytes: int
    columns: list[list[tuple[int, ...]]]


class Segments:
    """Reads the columns of one table. It holds no file open."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._footers: dict[str, _Footer] = {}
        self._ids: dict[Column, Cells] = {}
        self._page = lru_cache(_PAGES)(lambda name, *span: _read(files, name, *span))

    def blocks(self, column: Column) -> Iterator[Block]:
        for run in column.runs:
            if run.file is None:
                yield Block(run, 0, 0, 0, run.rows, 0)
                continue
            with self._files.parsing(run.file):
                columns = self._footer(run.file).columns
                require(run.number < len(columns), f"it has no column {run.number}")
                found = [Block(run, *entry) for entry in columns[run.number]]
                rows = sum(block.rows for block in found)
                require(rows == run.rows, f"it has {rows} rows where its index has {run.rows}")
            yield from (block for block in found if block.rows)

    def cells(self, block: Block) -> Cells:
        run = block.run
        if run.file is None:
            return pa.nulls(block.rows)
        with self._files.parsing(run.file):
            data = self._bytes(run.file, block.offset, block.stored_bytes)
            if block.flags & blocks.COMPRESSED:
                data = self._inflated(data, block.raw_bytes)
            require(len(data) == block.raw_bytes, "a block has the wrong size")
            found = blocks.decode(data, block.rows, block.flags, run.type)
            return found if run.ids is None else self._vertex_ids(run.ids, found)

    def _vertex_ids(self, column: Column, rows: Cells) -> Cells:
        if column not in self._ids:
            self._ids[column] = cells.joined(map(self.cells, self.blocks(column)), column.type)
        ids = self._ids[column]
        require(isinstance(rows, pa.Array) and not rows.null_count, "an edge lacks an end")
        numbers = rows.to_numpy()
        require(numbers.min() >= 0 and numbers.max() < len(ids), "an edge ends at no vertex")
        if isinstance(ids, list):
            return [ids[number] for number in numbers.tolist()]
        if ids.num_chunks > 1:  # Combine the chunks once, or each `take` would do it again.
            ids = self._ids[column] = pa.chunked_array([ids.combine_chunks()])
        return ids.chunk(0).take(rows)

    def _footer(self, name: str) -> _Footer:
        if name not in self._footers:
            with self._files.open(name) as source:
                footer_bytes, size = Cursor(bytes(source.tail(8))).u64(), source.size()
            end = size - 8 - footer_bytes
            require(end >= 0 and footer_bytes >= 8, "it is cut short, or its footer is damaged")
            cursor = Cursor(_read(self._files, name, end, footer_bytes))
            columns = [
                [*_ENTRY.iter_unpack(cursor.take(cursor.u64() * _ENTRY.size))]
                for _ in range(cursor.count(8))
            ]
            cursor.finish()
            _check_entries([entry for column in columns for entry in column], end)
            self._footers[name] = _Footer(size, columns)
        return self._footers[name]

    def _bytes(self, name: str, offset: int, size: int) -> bytes:
        """Blocks are small, so a remote file is read in pages that hold many."""
        if not self._files.remote or size >= _PAGE_BYTES:
            return _read(self._files, name, offset, size)
        end, pieces = self._footers[name].file_bytes, []
        for start in range(offset - offset % _PAGE_BYTES, offset + size, _PAGE_BYTES):
            page = self._page(name, start, min(_PAGE_BYTES, end - start))
            pieces.append(page[max(offset - start, 0) : offset + size - start])
        return b"".join(pieces)

    def _inflated(self, data: bytes, size: int) -> bytes:
        try:
            import lz4.block
        except ImportError:
            raise missing_extra(self._files.url, "lz4") from None
        try:
            return lz4.block.decompress(data, uncompressed_size=size)
        except lz4.block.LZ4BlockError:
            raise ValueError("a block cannot be decompressed") from None


def missing_extra(url: str, package: str) -> MissingLibraryError:
    error = MissingLibraryError(
        f"{url}: reading GraphLab's tables needs the package {package}. Install "
        "object-archiver[graphlab], or select a part that has no table."
    )
    error.name = package
    return error


def _read(files: Files, name: str, offset: int, size: int) -> bytes:
    with files.open(name) as source:
        return bytes(source.read(offset, size))


def _check_entries(entries: list[tuple[int, ...]], end: int) -> None:
    reached = values = 0
    for offset, stored_bytes, raw_bytes, rows, _ in sorted(entries):
        require(reached <= offset <= end - stored_bytes, "a block is out of its place")
        require(raw_bytes <= stored_bytes * _BEST_LZ4_RATIO, "a block claims too many bytes")
        require(rows <= _MOST_BLOCK_VALUES, "a block claims too many values")
        reached, values = offset + stored_bytes, values + rows
    require(values <= _MOST_BLOCK_VALUES + end * _MOST_VALUES_PER_BYTE, "it claims too many values")
