"""Plan a frame store: encode the cells of its partitions, and cut them into chunks.

Cells are encoded only as the container asks for them, so the copies fit in the memory budget.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import encoding, layouts, schemas, tiling
from archiver.codecs.frames.layouts import Layout, layout_of
from archiver.codecs.frames.statistics import Measurer, Statistics
from archiver.codecs.frames.tiling import Band, Column, Rows
from archiver.container.format.records import View
from archiver.container.write.plans import Piece, StorePlan, cut

KIND = "frame"
SMALL_FRAME_BYTES = 16 << 10
"""A frame up to this size is written as one chunk, and a load reads it before it is decoded."""
_SMALL_BYTES = 32 << 10
_JOINED_BYTES = 256 << 10
_WIDE_COLUMNS = 256
"""With more columns, small cells share chunks. With fewer, a scan reads only its own columns."""
_RECENT_DICTIONARIES = 4


class OptionalPartitionMeta(TypedDict, total=False):
    statistics: list[Statistics]


class PartitionMeta(OptionalPartitionMeta):
    rows: int
    cells: list[list[int]]


class OptionalMeta(TypedDict, total=False):
    marked: list[int]
    objects: list[str]
    mixed: list[int]


class FrameMeta(OptionalMeta):
    """The metadata of a frame store. `docs/format.md` defines its keys."""

    schema: str
    partitions: list[PartitionMeta]
    dictionaries: list[list[int]]


def arrow_column(values: pa.Array | pa.ChunkedArray) -> Column:
    if isinstance(values, pa.ChunkedArray) and values.num_chunks == 1:
        values = values.chunk(0)
    rows = len(values)

    def take(start: int, stop: int) -> Any:
        return values if stop - start == rows else values.slice(start, stop - start)

    breaks: Sequence[int] = ()
    if isinstance(values, pa.ChunkedArray) and values.num_chunks > 1:
        ends = list(accumulate(map(len, values.iterchunks())))
        if not can_join(values.type):
            breaks = ends
        elif has_dictionary(values.type):
            # Joining chunks would merge their dictionaries, which can change them or overflow.
            pairs = pairwise(map(encoding.dictionaries, values.iterchunks()))
            same = (all(map(encoding.same_dictionary, *pair)) for pair in pairs)
            breaks = [end for end, is_same in zip(ends, same) if not is_same]
    return Column(take, lambda start, stop: encoding.weight(take(start, stop)), breaks)


def column_name(label: object) -> str:
    """Return the name in a store of a column's label, which pandas lets be any object."""
    return str(label).encode(errors="backslashreplace").decode()


def can_join(kind: pa.DataType) -> bool:
    """Whether Arrow concatenates a type correctly.

    It corrupts empty nested run-end arrays, and rewrites nested dictionaries that hold NaN.
    """
    _, *inner = schemas.walk(kind)
    values = (each.value_type for each in inner if isinstance(each, pa.DictionaryType))
    has_runs = any(isinstance(each, pa.RunEndEncodedType) for each in inner)
    return not has_runs and not any(map(pa.types.is_floating, values))


def has_dictionary(kind: pa.DataType) -> bool:
    return any(isinstance(each, pa.DictionaryType) for each in schemas.walk(kind))


def check(name: str, values: pa.Array | pa.ChunkedArray) -> None:
    """Refuse now what a load would refuse later."""
    if layouts.is_plain_number(values.type):
        return
    try:
        for chunk in values.chunks if isinstance(values, pa.ChunkedArray) else [values]:
            layouts.validate(chunk)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        raise ValueError(f"its column {name!r} is not valid Arrow data ({error})") from error


def save(
    saver: Saver,
    view: View,
    schema: pa.Schema,
    source: Rows | Iterable[Rows],
    extra: OptionalMeta,
) -> int:
    """Plan a store, and return a persistent id for it. `extra` goes into its metadata."""
    meta: FrameMeta = {"schema": schema_text(schema), "partitions": [], "dictionaries": [], **extra}
    size, is_single = None, False
    bands: Iterable[Band]
    if isinstance(source, Rows):
        # Even 0 rows can have a dictionary.
        partitions = tiling.partitions_of(source) or [
            tiling.Partition(source.columns, 0, 0, [0] * len(schema))
        ]
        size, is_single = tiling.size_of(partitions), len(partitions) == 1
        bands = [partitions] if is_single else tiling.bands_of(partitions)
    else:
        bands = chain.from_iterable(map(tiling.bands_of, map(tiling.partitions_of, source)))

    def add_dictionary(cell: list[int]) -> int:
        meta["dictionaries"].append(cell)
        return len(meta["dictionaries"]) - 1

    # A frame of one partition has nothing to skip, and there may be thousands of such frames.
    measurers = [] if is_single else measurers_of(schema, extra)
    is_small = size is not None and size <= SMALL_FRAME_BYTES
    cells = CellWriter(meta["partitions"], add_dictionary, len(schema), measurers, is_small)
    pieces = cells.pieces(bands)
    view["store"] = saver.add_store(StorePlan(KIND, meta, size, pieces, divisible=True))
    return saver.add_view(view)


def measurers_of(schema: pa.Schema, extra: Mapping[str, Any]) -> list[Measurer]:
    marked = set(extra.get("marked", ()))
    return [Measurer(kind, number in marked) for number, kind in enumerate(schema.types)]


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schemas.encode(schema)).decode()


class CellWriter:
    """Lays cells end to end, tile after tile, and records where each begins."""

    def __init__(
        self,
        partitions: list[PartitionMeta],
        add_dictionary: Callable[[list[int]], int],
        columns: int,
        measurers: Sequence[Measurer],
        is_small: bool = False,
    ) -> None:
        """`add_dictionary` records a dictionary's cell, and returns its number.

        `is_small` says that the whole frame fits in one chunk.
        """
        self._partitions, self._add_dictionary = partitions, add_dictionary
        self._measurers = measurers
        self._is_small = is_small
        self._cells_share_chunks = is_small or columns > _WIDE_COLUMNS
        self._position = 0
        self._starts_part = False
        self._ready: list[Piece] = []
        self._small: list[memoryview] = []
        self._small_size = self._small_width = 0
        self._recent: dict[int, list[tuple[pa.Array, int]]] = {}

    def pieces(self, bands: Iterable[Band]) -> Iterator[Piece]:
        return chain.from_iterable(map(self._band, bands))  # This frees each band before the next.

    def _band(self, band: Band) -> Iterator[Piece]:
        records: list[PartitionMeta] = [{"rows": p.stop - p.start, "cells": []} for p in band]
        for tile in tiling.tiles_of(band):
            self._starts_part = not self._is_small
            for (columns, start, stop, _), record in zip(band, records):
                for number in tile:
                    self._add_cell(record, number, columns[number].take(start, stop))
                    if self._ready:
                        yield from self._take_ready()
            self._join_small()
            yield from self._take_ready()
        self._partitions += records

    def _take_ready(self) -> list[Piece]:
        ready, self._ready = self._ready, []
        if ready and self._starts_part:
            ready[0], self._starts_part = ready[0]._replace(starts_part=True), False
        return ready

    def _add_cell(self, partition: PartitionMeta, column: int, values: Any) -> None:
        is_private = False
        if self._measurers:
            values, found = self._measurers[column].measure(one_array(values))
            partition.setdefault("statistics", []).append(found)
            is_private = self._measurers[column].copies
        partition["cells"].append(self._cell(column, values, is_private))

    def _cell(self, column: int, values: Any, is_private: bool = False) -> list[int]:
        if isinstance(values, np.ndarray):
            numbers = [len(values), 0, values.nbytes]
            width = values.itemsize if values.itemsize in (2, 4, 8) else 0
            buffers = [(layouts.raw_bytes(values).data, width)]
        else:
            encoder = encoding.Encoder(partial(self._dictionary, column))
            encoder.add(one_array(values))
            numbers, buffers = encoder.numbers, encoder.buffers
        cell = [self._position, *numbers]
        for buffer, width in buffers:
            self._add(buffer, width, is_private)
        if not self._cells_share_chunks:
            self._join_small()
        return cell

    def _dictionary(self, column: int, values: pa.Array) -> int:
        recent = self._recent.setdefault(column, [])
        for known, number in recent:
            if encoding.same_dictionary(known, values):
                return number
        number = self._add_dictionary(self._cell(column, values))
        recent[:] = [(values, number), *recent[: _RECENT_DICTIONARIES - 1]]
        return number

    def _add(self, buffer: memoryview, width: int, is_private: bool) -> None:
        size = len(buffer)
        self._position += size
        if size >= _SMALL_BYTES:
            self._join_small()
            self._ready += cut(buffer, width, is_private=is_private)
            return
        self._small_width = width if not self._small or width == self._small_width else 0
        self._small.append(buffer)
        self._small_size += size
        if self._small_size >= _JOINED_BYTES:
            self._join_small()

    def _join_small(self) -> None:
        if self._small_size:
            small = self._small
            data = small[0] if len(small) == 1 else partial(b"".join, small)
            self._ready.append(Piece(self._small_size, data, self._small_width))
        self._small, self._small_size = [], 0


def one_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(values, pa.ChunkedArray):
        return values
    chunks = [chunk for chunk in values.chunks if len(chunk)] or values.chunks[:1]
    if len(chunks) == 1:
        return chunks[0]
    if not chunks:
        return pa.nulls(0, values.type)
    if layout_of(values.type) is Layout.DICTIONARY:  # A partition's chunks share one dictionary.
        indices = pa.concat_arrays([chunk.indices for chunk in chunks])
        dictionary = chunks[0].dictionary
        return pa.DictionaryArray.from_buffers(
            values.type, len(indices), indices.buffers(), dictionary
        )
    return pa.concat_arrays(chunks)
