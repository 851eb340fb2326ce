"""Check a frame store's metadata, and plan the reads of its cells."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from archiver.checks import require
from archiver.codecs.core import registry
from archiver.codecs.core.loader import Incoming, Loader
from archiver.codecs.frames import decoding, layouts, schemas
from archiver.codecs.frames.gather import Gather, InMemory, Span, allocate
from archiver.codecs.frames.layouts import Layout, layout_of
from archiver.codecs.frames.writing import KIND, SMALL_FRAME_BYTES, FrameMeta
from archiver.container.format.records import ALIGNMENT, Store, View
from archiver.container.read.reader import Read, reads_into

_CACHED_SCHEMA_BYTES = 16 << 10


class _Schema(NamedTuple):
    schema: pa.Schema
    fields: list[pa.Field]


def _schema(text: str) -> _Schema:
    schema = schemas.decode(base64.b64decode(text, validate=True))
    return _Schema(schema, list(schema))


_recent_schema = lru_cache(16)(_schema)
"""Many small frames often have one schema."""


class FrameStore:
    """A frame store's parsed metadata. Create it and use it under `malformed`."""

    def __init__(self, store: Store) -> None:
        self.meta, self.chunks = cast(FrameMeta, store.meta), store.chunks
        self.chunk_starts = [0, *accumulate([chunk.size for chunk in store.chunks])]
        self.row_counts: list[int] = []
        self.cells: list[list[list[int]]] = []
        for partition in self.meta["partitions"]:
            require(
                type(count := partition["rows"]) is int and count >= 0, "a row count is invalid"
            )
            self.row_counts.append(count)
            self.cells.append(partition["cells"])
        self.row_starts = [0, *accumulate(self.row_counts)]
        """Each partition's first row, and then the number of rows."""
        self.rows, self.partitions = self.row_starts[-1], range(len(self.cells))
        require(self.rows < 2**63, "a row count is invalid")
        self._parsed: _Schema | None = None

    @property
    def schema(self) -> pa.Schema:
        return (self._parsed or self._parse_schema()).schema

    @property
    def fields(self) -> list[pa.Field]:
        """The schema's fields. Do not change the list, which other stores share."""
        return (self._parsed or self._parse_schema()).fields

    def _parse_schema(self) -> _Schema:
        text = self.meta["schema"]
        parsed = _recent_schema(text) if len(text) <= _CACHED_SCHEMA_BYTES else _schema(text)
        require({*map(len, self.cells)} <= {len(parsed.fields)}, "a partition lacks columns")
        self._parsed = parsed
        return parsed

    def rows_of(self, partition: int) -> slice:
        return slice(self.row_starts[partition], self.row_starts[partition + 1])


Dictionaries = dict[int, pa.Array]


class Fetch:
    """Plans the reads for a batch of cells. Request every cell first, and then run `reads()`."""

    def __init__(
        self, frame: FrameStore, known: Dictionaries | None = None, data: memoryview | None = None
    ) -> None:
        """`known` are dictionaries that an earlier batch has read.

        With `data`, the bytes of the whole store, each request is served at once.
        """
        self.frame = frame
        self._in_memory = None if data is None else InMemory(data)
        self._gather = self._in_memory or Gather(frame.chunks, frame.chunk_starts)
        self.dictionaries: Dictionaries = {}
        self._known = known or {}
        self._kept: defaultdict[int, list[Span]] = defaultdict(list)
        """The spans that need memory. The key is a column, or `-1 - n` for dictionary n."""
        self._dictionary_types: dict[int, pa.DataType] = {}
        self._waiting: dict[int, list[Callable[[], None]]] = {}
        """For each dictionary that is not read yet, the callbacks of the cells that need it."""

    def array(
        self,
        partition: int,
        column: int,
        kind: pa.DataType,
        use: Callable[[pa.Array], object],
        *,
        transient: bool = False,
        marked: bool = False,
    ) -> None:
        """Request a cell. The callback `use` gets it once it is read, on any thread.

        Pass `transient` if `use` does not keep the cell: its memory is then allocated only when it
        is read. Pass `marked` to turn the values that pandas uses for missing data into nulls.
        """
        cell = self.frame.cells[partition][column]
        require(cell[1] == self.frame.row_counts[partition], "a column has the wrong length")
        if self._in_memory and not marked:
            array = decoding.build_flat(kind, cell, self._in_memory)
            if array is not None:
                use(array)
                return
        node = decoding.parse(kind, cell)
        self._want(node._replace(marked=marked), use, None if transient else self._kept[column])

    def arrays(self, column: int, kind: pa.DataType) -> list[Any]:
        """Return a list that will hold a column's cell of each partition."""
        found: list[Any] = [None] * len(self.frame.partitions)
        for partition in self.frame.partitions:
            self.array(partition, column, kind, partial(found.__setitem__, partition))
        return found

    def joined(self, column: int, kind: pa.DataType) -> list[Any]:
        """Like `arrays`, but as one array where that takes no copy: for numbers with no nulls."""
        frame = self.frame
        if not layouts.is_plain_number(kind) or any(cells[column][2] for cells in frame.cells):
            return self.arrays(column, kind)
        size = frame.rows * kind.byte_width
        require(size <= frame.chunk_starts[-1], "a column does not fit in its store")
        memory = allocate(size)
        self.values(column, kind.byte_width, memory)
        return [pa.Array.from_buffers(kind, frame.rows, [None, pa.py_buffer(memory)], 0)]

    def values(self, column: int, itemsize: int, memory: memoryview, at: int = 0) -> None:
        """Request a fixed-width column, read straight into `memory`. Its nulls are ignored."""
        for partition in self.frame.partitions:
            rows, position, bitmap, size = self._flat(partition, column)
            require(size == rows * itemsize, "a column has the wrong length")
            self._gather.copy(position + bitmap, size, memory, at)
            at += size

    def bits(self, column: int, out: Any) -> None:
        """Request a boolean column, unpacked into a NumPy array. Its nulls are ignored."""
        for partition in self.frame.partitions:
            _, position, bitmap, size = self._flat(partition, column)
            self._unpack(Span(position + bitmap, size), out[self.frame.rows_of(partition)], False)

    def nulls(self, column: int, out: Any) -> None:
        """Request a flat column's nulls, as True in `out`. `out` must start as all False."""
        for partition in self.frame.partitions:
            _, position, bitmap, _ = self._flat(partition, column)
            if bitmap:
                self._unpack(Span(position, bitmap), out[self.frame.rows_of(partition)], True)

    def reads(self) -> Iterator[Read]:
        # One block for each column: the allocator would round each of its buffers up by some 10%.
        while self._kept:
            _, spans = self._kept.popitem()
            places = [0, *accumulate(span.size + -span.size % ALIGNMENT for span in spans)]
            memory = allocate(places[-1])
            for span, at in zip(spans, places):
                span.memory, span.at = memory, at
        return self._gather.reads()

    def _flat(self, partition: int, column: int) -> tuple[int, int, int, int]:
        """Return a flat cell's rows, its position, and the sizes of its two buffers."""
        position, rows, bitmap, size = self.frame.cells[partition][column][:4]
        fits = rows == self.frame.row_counts[partition]
        require(fits and type(position + bitmap + size) is int, "a column has the wrong length")
        return rows, position, bitmap, size

    def _unpack(self, span: Span, out: Any, invert: bool) -> None:
        def unpack() -> None:
            np.not_equal(layouts.unpack_bits(span.release(), 0, len(out)), invert, out=out)

        require(span.size == (len(out) + 7) // 8, "a column has the wrong length")
        self._gather.add([span], unpack)

    def _want(
        self, node: decoding.Node, use: Callable[[pa.Array], object], kept: list[Span] | None
    ) -> None:
        nodes = list(node.walk())
        coded = {each.dictionary: each for each in nodes if each.dictionary is not None}
        steps = iter(range(len(coded), -1, -1))  # A countdown. `next` on it is atomic.

        def advance() -> None:
            if not next(steps):
                use(decoding.build(node, self.dictionaries.__getitem__))

        for each in nodes:
            if each.dictionary is not None:
                self._want_dictionary(each.dictionary, each.kind.value_type)
        for number in coded:
            if number in self.dictionaries:
                advance()
            else:
                self._waiting[number].append(advance)
        self._gather.add([span for each in nodes for span in each.spans], advance)
        for each in nodes:
            if kept is not None and layout_of(each.kind) is not Layout.VIEW:
                kept += [span for span in each.spans if span.size]

    def _want_dictionary(self, number: int, kind: pa.DataType) -> None:
        def arrive(values: pa.Array) -> None:
            self.dictionaries[number] = values
            for advance in self._waiting.pop(number):
                advance()

        if number not in self._dictionary_types:
            known = self._known.get(number)
            self._dictionary_types[number] = kind if known is None else known.type
            self._waiting[number] = []
            if known is None:
                self._want(
                    decoding.parse(kind, self.frame.meta["dictionaries"][number]),
                    arrive,
                    self._kept[-1 - number],
                )
            else:
                arrive(known)
        require(self._dictionary_types[number] == kind, "a dictionary has two types")


def _open(store: Store, views: list[View], loader: Loader) -> Incoming:
    view, frame = views[0], FrameStore(store)
    require(len({*map(id, views)}) == 1, "a frame store has two views")
    read_frame = registry.frame_reader(view["library"])
    if (size := frame.chunk_starts[-1]) <= SMALL_FRAME_BYTES and "sections" not in store.meta:
        data = memoryview(bytearray(size))
        reads = reads_into(store.chunks, data)
        return Incoming(data, reads, finish=lambda data: read_frame(Fetch(frame, None, data), view))
    fetch = Fetch(frame)
    return Incoming(read_frame(fetch, view), fetch.reads())


STORES = {KIND: _open}
