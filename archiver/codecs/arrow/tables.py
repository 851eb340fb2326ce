"""Arrow's tables, batches and arrays.

A store's schema has no extension type that is defined in Python. Such types go in the stream,
where their classes need trust, and are put back on the columns when they load.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import schemas, writing
from archiver.codecs.frames.reading import Fetch
from archiver.codecs.frames.scanning import rows_without_columns
from archiver.codecs.frames.tiling import Rows
from archiver.codecs.frames.writing import arrow_column, one_array
from archiver.container.format.records import View

_ARRAY_COLUMN = "values"


class _Loaded(NamedTuple):
    schema: pa.Schema
    rows: int
    columns: list[list[pa.Array]]


def table_view(name: str, schema: pa.Schema, rows: int) -> View:
    columns = [(field.name, str(field.type)) for field in schema]
    return {"type": f"pyarrow.{name}", "shape": [rows, len(schema)], "columns": columns}


def rows_of(table: pa.Table | pa.RecordBatch) -> Rows:
    for name, column in zip(table.schema.names, table.columns):
        writing.check(name, column)
    whole = isinstance(table, pa.RecordBatch) and not all(map(writing.can_join, table.schema.types))
    return Rows(table.num_rows, [arrow_column(column) for column in table.columns], whole)


def save(
    saver: Saver, view: View, schema: pa.Schema, source: Rows | Iterable[Rows]
) -> tuple[Any, ...]:
    """Plan a store, and return the arguments of the kind that loads it."""
    classes = {n: kind for n, kind in enumerate(schema.types) if schemas.needs_class(kind)}
    if classes:
        schema = pa.schema(map(schemas.without_classes, schema), schema.metadata)
    view["library"] = "arrow"
    number = writing.save(saver, view, schema, source, {})
    return (number, classes) if classes else (number,)


def _reduce_table(table: pa.Table | pa.RecordBatch, saver: Saver) -> Any:
    view = table_view(type(table).__name__, table.schema, table.num_rows)
    kind = kinds.arrow_table if isinstance(table, pa.Table) else kinds.arrow_batch
    return kind, save(saver, view, table.schema, rows_of(table))


def _reduce_array(array: pa.Array | pa.ChunkedArray, saver: Saver) -> Any:
    chunked = isinstance(array, pa.ChunkedArray)
    table = (pa.Table if chunked else pa.RecordBatch).from_arrays([array], [_ARRAY_COLUMN])
    view = table_view("ChunkedArray" if chunked else "Array", table.schema, len(array))
    view["shape"], view["dtype"] = [len(array)], str(array.type)
    kind = kinds.arrow_chunked if chunked else kinds.arrow_array
    return kind, save(saver, view, table.schema, rows_of(table))


def read_frame(fetch: Fetch, view: View) -> _Loaded:
    schema = fetch.frame.schema
    read = (
        fetch.joined if view["type"] in ("pyarrow.Array", "pyarrow.RecordBatch") else fetch.arrays
    )
    columns = [read(column, kind) for column, kind in enumerate(schema.types)]
    return _Loaded(schema, fetch.frame.rows, columns)


def retyped(chunks: list[pa.Array], stored: pa.DataType, kind: Any) -> pa.ChunkedArray:
    """Return a column with the extension types that its store leaves out."""
    if instance(kind, pa.DataType) is stored or (not schemas.needs_class(kind) and kind == stored):
        return pa.chunked_array(chunks, stored)
    fits = schemas.without_classes(pa.field("", kind)).type == stored
    require(fits, "a column does not have its type")
    return pa.chunked_array([chunk.view(kind) for chunk in chunks], kind)


def _loaded(loader: Loader, number: Any) -> _Loaded:
    return expect(loader.fetched(loader.view(number), writing.KIND), _Loaded)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    """Join a column's chunks. There must be one: Arrow's empty arrays of some types are invalid."""
    require(column.num_chunks, "an array has no partition")
    return one_array(column)


def build_table(loader: Loader, number: Any, classes: Any = None) -> pa.Table:
    schema, _, cells = _loaded(loader, number)
    if not cells:
        return pa.Table.from_batches([_build_batch(loader, number)])
    classes, columns = expect(classes or {}, dict), []
    for column, (chunks, kind) in enumerate(zip(cells, schema.types)):
        columns.append(retyped(chunks, kind, classes.get(column, kind)))
        if column in classes:
            schema = schema.set(column, schema.field(column).with_type(classes[column]))
    return pa.Table.from_arrays(columns, schema=schema)


def _build_batch(loader: Loader, number: Any, classes: Any = None) -> pa.RecordBatch:
    schema, rows, cells = _loaded(loader, number)
    if not cells:
        return rows_without_columns(rows).replace_schema_metadata(schema.metadata)
    # In place, so that at most one column is in memory twice.
    for chunks, kind in zip(cells, schema.types):
        chunks[:] = [_whole(pa.chunked_array(chunks, kind))]
    table = build_table(loader, number, classes)
    return pa.RecordBatch.from_arrays([*map(_whole, table.columns)], schema=table.schema)


def _build_chunked(loader: Loader, *args: Any) -> pa.ChunkedArray:
    return build_table(loader, *args).column(0)


REDUCERS = {
    pa.Table: _reduce_table,
    pa.RecordBatch: _reduce_table,
    pa.Array: _reduce_array,
    pa.ChunkedArray: _reduce_array,
}
RULES = kind_rules(
    arrow_table=build_table,
    arrow_batch=_build_batch,
    arrow_chunked=_build_chunked,
    arrow_array=lambda loader, *args: _whole(_build_chunked(loader, *args)),
)
