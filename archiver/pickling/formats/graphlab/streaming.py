"""Stream a table as Arrow batches in bounded memory, to read it or to save it as a frame store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import pyarrow as pa

from archiver import kinds
from archiver.codecs.arrow.streams import save_stream
from archiver.codecs.core.saver import Saver
from archiver.pickling.formats.graphlab import blocks, cells, json_cells
from archiver.pickling.formats.graphlab.blocks import Cells
from archiver.pickling.formats.graphlab.files import Files
from archiver.pickling.formats.graphlab.indexes import Column, Table, Type, field_name
from archiver.pickling.formats.graphlab.objects import Image
from archiver.pickling.formats.graphlab.segments import Block, Segments

_IMAGE = pa.struct(
    [(name, pa.uint64()) for name in ("width", "height", "channels")]
    + [("format", pa.string()), ("data", pa.large_binary())]
)
_JSON = {b"archiver.encoding": b"json"}
"""Marks a field whose values Arrow has no type for."""

_BATCH_BYTES = 8 << 20
_OBJECT_OVERHEAD = 4
"""About how much larger a value is as Python objects or as JSON than as stored bytes."""


class UnloadedTable:
    """A table, or its first `rows`, not yet read. In an archive it becomes a pandas object."""

    def __init__(self, files: Files, table: Table, rows: int | None = None) -> None:
        self.table, self._files = table, files
        self._rows = table.rows if rows is None else min(rows, table.rows)
        segments = Segments(files)
        infos = [_inspect(segments, column, self._rows) for column in table.columns.values()]
        self.schema = pa.schema(
            pa.field(field_name(label), kind or pa.large_string(), metadata=None if kind else _JSON)
            for label, (kind, _) in zip(table.columns, infos)
        )
        row_bytes = sum(max(info.row_bytes, 8) for info in infos)
        self._batch_rows = max(int(_BATCH_BYTES / max(row_bytes, 1)), 1)

    def batches(self) -> Iterator[pa.RecordBatch]:
        segments = Segments(self._files)
        columns = [_Rows(segments, column) for column in self.table.columns.values()]
        for start in range(0, self._rows, self._batch_rows):
            count = min(self._batch_rows, self._rows - start)
            arrays = [
                pa.concat_arrays([_as_arrow(part, field) for part in column.take(count)])
                for column, field in zip(columns, self.schema)
            ]
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches())


class _Rows:
    """Reads a column's rows in order."""

    def __init__(self, segments: Segments, column: Column) -> None:
        self._pieces = map(segments.cells, segments.blocks(column))
        self._piece: Cells = []
        self._used = 0

    def take(self, count: int) -> Iterator[Cells]:
        while count:
            if self._used == len(self._piece):
                self._piece, self._used = next(self._pieces), 0
            part = self._piece[self._used : self._used + count]
            self._used, count = self._used + len(part), count - len(part)
            yield part


class _ColumnInfo(NamedTuple):
    type: pa.DataType | None
    row_bytes: float
    """The average size of a row, in the block where that is largest."""


def _inspect(segments: Segments, column: Column, rows: int) -> _ColumnInfo:
    """Find a column's Arrow type and row size.

    The schema is needed before the first batch, and this may take a pass over the values: only they
    tell whether text is all UTF-8.
    """
    found = list(_covering(segments.blocks(column), rows))
    is_mixed = any(block.flags & blocks.MIXED for block in found)
    if column.type in (Type.INT, Type.FLOAT) and not is_mixed:
        return _ColumnInfo(cells.ARROW_TYPES[column.type], 8)
    if column.type in (Type.LIST, Type.DICT, Type.IMAGE):
        kind = _IMAGE if column.type is Type.IMAGE and not is_mixed else None
        return _ColumnInfo(kind, max(map(_stored_row_bytes, found), default=0))
    types, row_bytes = set(), 0.0
    for block in found:
        piece = segments.cells(block)
        types.add(cells.type_of(piece))
        if isinstance(piece, list):
            size = _OBJECT_OVERHEAD * sum(map(_unpacked_bytes, piece)) / block.rows
            row_bytes = max(row_bytes, size, _stored_row_bytes(block))
        else:
            row_bytes = max(row_bytes, piece.nbytes / block.rows)
    return _ColumnInfo(cells.common_type(types, column.type), row_bytes)


def _covering(found: Iterable[Block], rows: int) -> Iterator[Block]:
    for block in found:
        if rows <= 0:
            return
        rows -= block.rows
        yield block


def _stored_row_bytes(block: Block) -> float:
    return _OBJECT_OVERHEAD * block.raw_bytes / block.rows


def _unpacked_bytes(value: Any) -> int:
    """Return the size of a string or an array, which can be far larger than its stored block."""
    return len(value) if type(value) in (str, bytes) else getattr(value, "nbytes", 0)


def _as_arrow(part: Cells, field: pa.Field) -> pa.Array:
    if field.type != _IMAGE and field.metadata != _JSON:
        return part.cast(field.type)
    convert: Callable[[Any], Any] = asdict if field.type == _IMAGE else json_cells.encoded
    return pa.array([v if v is None else convert(v) for v in cells.objects(part)], field.type)


def _from_arrow(column: pa.ChunkedArray, field: pa.Field) -> Cells:
    if field.metadata == _JSON:
        return [text and json_cells.decoded(text) for text in column.to_pylist()]
    if field.type == _IMAGE:
        return [fields and Image(**fields) for fields in column.to_pylist()]
    return column


def restored(table: pa.Table, labels: list[Any] | None) -> Any:
    """Turn a saved `UnloadedTable` into the pandas object that loading its files would give."""
    return cells.pandas_object(map(_from_arrow, table.columns, table.schema), labels)


def _reduce(unloaded: UnloadedTable, saver: Saver) -> Any:
    _, (number,) = save_stream(unloaded, unloaded.schema, unloaded.batches, saver)
    view, table = saver.views[number], unloaded.table
    del view["columns"]
    view.update(table.view())
    return kinds.graphlab_table, (number,) if table.is_array else (number, list(table.columns))


REDUCERS = {UnloadedTable: _reduce}
