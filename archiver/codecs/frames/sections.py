"""A frame store that is made of sections, which are written in any order and read one by one.

A section holds one partition of a dask collection: the cells of its rows, and then a nested
archive, its *rest*, with everything else that the partition needs. It shares no chunk and no
dictionary with another section. To a scan, the sections are one table.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from archiver.checks import require
from archiver.codecs.frames import tiling, writing
from archiver.codecs.frames.reading import FrameStore
from archiver.codecs.frames.statistics import Measurer
from archiver.codecs.frames.tiling import Rows
from archiver.codecs.frames.writing import KIND, PartitionMeta
from archiver.container.format.records import Chunk, Store
from archiver.container.write.plans import StorePlan, cut
from archiver.container.write.unordered import UnorderedWriter


class Written(NamedTuple):
    """A section whose positions still count from its own start."""

    partitions: list[PartitionMeta]
    dictionaries: list[list[int]]
    chunks: Sequence[Chunk]
    rest: Sequence[Chunk]


class SectionWriter:
    """Any thread may write a section."""

    def __init__(self) -> None:
        self._dictionaries: list[list[int]] = []
        self._lock = threading.Lock()

    def write(
        self, writer: UnorderedWriter, rows: Rows | None, rest: bytes, measurers: Sequence[Measurer]
    ) -> Written:
        partitions: list[PartitionMeta] = []
        dictionaries: list[list[int]] = []

        def add_dictionary(cell: list[int]) -> int:
            dictionaries.append(cell)
            with self._lock:
                self._dictionaries.append(cell)
                return len(self._dictionaries) - 1

        chunks: Sequence[Chunk] = ()
        if rows:
            found = tiling.partitions_of(rows)
            cells = writing.CellWriter(partitions, add_dictionary, len(measurers), measurers)
            pieces = cells.pieces(tiling.bands_of(found))
            plan = StorePlan(KIND, {}, tiling.size_of(found), pieces, divisible=True)
            chunks = writer.write(plan, 0)
        # The rest differs from dump to dump, so `base=` could not reuse a part that held it.
        tail = writer.write(StorePlan(KIND, {}, len(rest), cut(rest)), 0)
        return Written(partitions, dictionaries, chunks, tail)

    def join(
        self, sections: Iterable[Written], schema: pa.Schema
    ) -> tuple[dict[str, Any], list[Chunk]]:
        """Return the metadata and the chunks of the store. The writer must have been flushed."""
        partitions: list[PartitionMeta] = []
        chunks: list[Chunk] = []
        counts, start = [], 0
        for section in sections:
            for cell in chain(section.dictionaries, *(p["cells"] for p in section.partitions)):
                cell[0] += start
            start += sum(chunk.size for chunk in (*section.chunks, *section.rest))
            partitions += section.partitions
            chunks += *section.chunks, *section.rest
            counts.append([len(section.partitions), len(section.chunks), len(section.rest)])
        meta = {"schema": writing.schema_text(schema), "partitions": partitions}
        return meta | {"dictionaries": self._dictionaries, "sections": counts}, chunks


class Section(NamedTuple):
    """All that is needed to read one section. It can be pickled."""

    cells: Store
    """A frame store of its own. Its `dictionaries` are a dict, which keeps their numbers."""
    rest: Sequence[Chunk]

    def columns(self, numbers: Sequence[int]) -> FrameStore:
        """Return the store of some of its columns. Use it under `malformed`."""
        whole = FrameStore(self.cells)
        schema = pa.schema([whole.schema.field(number) for number in numbers])
        partitions = [
            {"rows": each["rows"], "cells": [each["cells"][number] for number in numbers]}
            for each in whole.meta["partitions"]
        ]
        meta = {**whole.meta, "schema": writing.schema_text(schema), "partitions": partitions}
        return FrameStore(self.cells._replace(meta=meta))


def sections_of(frame: FrameStore) -> Iterator[Section]:
    """Yield the sections of a store. Use it under `malformed`."""
    meta: Any = frame.meta
    dictionaries = sorted((cell[0], number) for number, cell in enumerate(meta["dictionaries"]))
    partition = chunk = 0
    for counts in meta["sections"]:
        require(
            all(type(count) is int and count >= 0 for count in counts),
            "the list of sections is invalid",
        )
        partitions, cell_chunks, rest_chunks = counts
        require(rest_chunks, "a section has no rest")
        middle, end = chunk + cell_chunks, chunk + cell_chunks + rest_chunks
        start, stop = frame.chunk_starts[chunk], frame.chunk_starts[end]
        first, last = (bisect_left(dictionaries, (position,)) for position in (start, stop))
        own = {
            "schema": meta["schema"],
            "partitions": [
                {"rows": each["rows"], "cells": [_moved(cell, start) for cell in each["cells"]]}
                for each in meta["partitions"][partition : partition + partitions]
            ],
            "dictionaries": {
                number: _moved(meta["dictionaries"][number], start)
                for _, number in dictionaries[first:last]
            },
        }
        yield Section(Store(KIND, own, frame.chunks[chunk:middle]), frame.chunks[middle:end])
        partition, chunk = partition + partitions, end
    require(
        (partition, chunk) == (len(frame.partitions), len(frame.chunks)),
        "the list of sections is invalid",
    )


def _moved(cell: list[int], start: int) -> list[int]:
    return [cell[0] - start, *cell[1:]]
