"""Read a table store directly, without a session, for `scan`, `show` and `diff`."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa

from archiver.checks import malformed
from archiver.codecs.frames.scanning import rows_without_columns
from archiver.container.format.records import Store
from archiver.container.read.reader import Read
from archiver.container.read.store_source import StoreSource
from archiver.errors import RebuildError, UnsupportedVersionError, UntrustedError, shown
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.options import LoadOptions
from archiver.pickling.load.trust import Trusted
from archiver.storage.base import Buffer
from archiver.tables.archive import store
from archiver.tables.archive.store import StoredBlock
from archiver.tables.encoding import merging
from archiver.tables.encoding.merging import Batch
from archiver.tables.encoding.values import BATCH_ROWS
from archiver.tree.loading import load_first
from archiver.tree.node import Node
from archiver.tree.outline import Outline
from archiver.tree.scanning import SPELLED

_CACHED_CHUNKS = 16
_AHEAD_BYTES = 96 << 20
"""What all partitions together may read ahead."""
_DEEPEST = 32
_MOST_ITEMS = 1 << 24
_MOST_BYTES = 1 << 28
_CONTAINERS = (list, tuple, dict, set, frozenset)
_ARROW_REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError)


class _Described(str):
    """Stands for a value that is not built, or is too large to spell."""

    def __repr__(self) -> str:
        return str(self)


class StoredRows:
    names = ("key", "value")

    def __init__(self, contents: Contents, found: Store, trusted: Trusted = ()) -> None:
        self._contents, self._trusted = contents, trusted
        with malformed(contents.url, "a table store"):
            self._partitions = store.partitions_of(found, contents.url)
        self.count = sum(record.rows for each in self._partitions for record in each.records)
        reader = contents.require_reader("be scanned")
        fetch = lru_cache(_CACHED_CHUNKS)(lambda chunk: memoryview(reader.read_bytes([chunk])))

        def read(reads: list[Read]) -> None:
            contents.check_open()
            for chunk, into, then in reads:
                if then:
                    then(fetch(chunk))
                elif into is not None:
                    into[:] = fetch(chunk)

        starts = accumulate((chunk.size for chunk in found.chunks), initial=0)
        self._source = StoreSource(zip(starts, found.chunks), found.nbytes, read)

    def _reading_ahead(self, partition: store.Partition) -> Callable[[int, int], Buffer]:
        """Partitions take turns. With more than the cache holds, each block would cost a chunk."""
        if partition.of <= _CACHED_CHUNKS:
            return self._source.read
        end = partition.offset + sum(each.key_size + each.value_size for each in partition.records)
        start, data = 0, b""

        def read(offset: int, size: int) -> Buffer:
            nonlocal start, data
            if offset + size > start + len(data):
                ahead = min(max(size, _AHEAD_BYTES // partition.of), end - offset)
                start, data = offset, bytes(self._source.read(offset, ahead))
            return memoryview(data)[offset - start :][:size]

        return read

    def _pairs(self, values_of: Callable[[StoredBlock], list[Any]]) -> Iterator[tuple[Any, Any]]:
        def stream(partition: store.Partition) -> Iterator[Batch]:
            with malformed(self._contents.url, "a table store"):
                for block in partition.blocks(self._reading_ahead(partition)):
                    yield block.keys(), values_of(block)

        return merging.pairs_in_order(map(stream, self._partitions))

    def inert(self) -> Iterator[tuple[Any, Node]]:
        """Yield each key in order, with the node of its value."""
        return self._pairs(self._nodes)

    def _nodes(self, block: StoredBlock) -> list[Node]:
        contents, nodes = self._contents, block.values()
        if nodes is None:
            contents = contents.nested(block.data)
            nodes = store.one_for_each(block.rows, next(contents.dumps(), (None,))[0])
        return [Node(raw, contents) for raw in nodes]

    def _values(self, block: StoredBlock) -> list[Any]:
        if (values := block.values()) is None:
            options = LoadOptions(trusted=self._trusted, device="cpu")
            try:
                loaded = load_first(self._contents.nested(block.data), options)
                values = store.one_for_each(block.rows, loaded)
            except (UntrustedError, RebuildError, UnsupportedVersionError):
                outlines = map(Outline, self._nodes(block))
                return [_Described(" ".join(repr(outline).split())) for outline in outlines]
        if _is_tame(values):
            return values
        return [_Described(f"<{type(value).__name__}>") for value in values]

    def batches(self, columns: Sequence[int], rows: range) -> pa.RecordBatchReader:
        """The rows are read twice: no type is stored, so the first pass finds the columns'."""

        def cells() -> Iterator[list[Any]]:
            pairs = self._pairs(self._values if 1 in columns else StoredBlock.keys)
            wanted = islice(pairs, rows.start, rows.stop, rows.step)
            while batch := list(islice(wanted, BATCH_ROWS)):
                yield batch

        found: dict[int, set[pa.DataType | None]] = {column: set() for column in columns}
        for batch in cells():
            for column, types in found.items():
                types.add(_type_of([pair[column] for pair in batch]))
        kinds = {column: _common(types) for column, types in found.items()}
        mixed = [column for column in found if len(found[column]) > 1 and kinds[column]]
        for batch in cells() if mixed else ():
            for column in mixed:
                try:
                    _array([pair[column] for pair in batch], kinds[column])
                except _ARROW_REFUSALS:
                    kinds[column] = None
        schema = pa.schema(_field(self.names[c], kinds[c], bool(found[c])) for c in columns)

        def converted(batch: list[Any]) -> pa.RecordBatch:
            if not columns:
                return rows_without_columns(len(batch))
            arrays = [_array([pair[column] for pair in batch], kinds[column]) for column in columns]
            return pa.RecordBatch.from_arrays(arrays, schema=schema)

        return pa.RecordBatchReader.from_batches(schema, map(converted, cells()))


def _is_tame(values: list[Any]) -> bool:
    """Whether values can be spelled out. A cycle cannot, nor what is shared over and over."""
    level, items, size = values, 0, 0
    for _ in range(_DEEPEST):
        containers = [each for each in level if isinstance(each, _CONTAINERS)]
        items += sum(map(len, containers))
        size += sum(len(each) for each in level if isinstance(each, str | bytes | bytearray))
        if items > _MOST_ITEMS or size > _MOST_BYTES:
            return False
        if not containers:
            return True
        level = gc.get_referents(*containers)
    return False


def _type_of(cells: list[Any]) -> pa.DataType | None:
    """Return None for cells that become text."""
    kinds = set(map(type, cells)) - {type(None)}
    if _Described in kinds or (len(kinds) > 1 and kinds != {int, float}):
        return None
    try:
        return pa.array(cells).type
    except _ARROW_REFUSALS:
        return None


def _common(types: set[pa.DataType | None]) -> pa.DataType | None:
    if None in types or not types:
        return None
    schemas = [pa.schema([("", kind)]) for kind in sorted(types, key=str)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except _ARROW_REFUSALS:
        return None


def _field(name: str, kind: pa.DataType | None, has_rows: bool) -> pa.Field:
    marks = SPELLED if has_rows and not kind else None
    return pa.field(name, kind or pa.large_string(), metadata=marks)


def _array(cells: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind is None:
        return pa.array(list(map(_text, cells)), pa.large_string())
    return pa.array(cells, kind)


def _text(cell: Any) -> str:
    try:
        return repr(cell).encode(errors="backslashreplace").decode()
    except (ValueError, RecursionError):
        return shown(cell)
