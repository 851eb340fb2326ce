"""Write a table, a frame or a column as Parquet, Feather, CSV or TSV."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from archiver import kinds
from archiver.errors import ArchiveError, UsageError, printable
from archiver.foreign import arrow_files
from archiver.foreign.output import Output
from archiver.foreign.text import csv_export
from archiver.inspection import tables
from archiver.inspection.sizes import can_repeat
from archiver.pickling.parse.graph import Call
from archiver.runtime.progress import Meter
from archiver.tree.frames import needs_pandas, pandas_of, table_of
from archiver.tree.node import Node
from archiver.tree.scanning import scan_node, spelled

_PANDAS = (f"{kinds.PREFIX}pandas_frame", f"{kinds.PREFIX}pandas_series")


def write(
    root: Node,
    output: Output,
    suffix: str,
    raw: bool,
    meter: Meter,
    check_disk: Callable[[int], None],
) -> None:
    as_text = suffix in (".csv", ".tsv")

    def metered() -> Iterator[pa.RecordBatch]:
        for batch in tables.checked(table, root.where) if root.contents.manifest else table:
            yield from tables.in_slices(batch) if as_text else [batch]
            meter.advance(batch.nbytes)

    try:
        if (table := _table(root, as_text=as_text)) is None:
            raise UsageError(
                f"{root.where} is a {printable(root.type)}, and {suffix} holds one table. Export "
                "an entry that is a table; arrays go to .safetensors, .pt, .npz or .npy."
            )
        if names := spelled(table.schema):
            raise UsageError(
                f"{root.where}: its {names[0]}s are not of one type that {suffix} can hold, or "
                "their class is not trusted. Load the Table, and map them to numbers, text, or "
                "lists and dicts of those."
            )
        if as_text and needs_pandas(root):  # It is in memory already.
            whole = table.read_all()
            check_disk(tables.text_size(whole.to_reader(), root.where))
            table = whole.to_reader()
        elif as_text and root.contents.manifest:
            check_disk(_least_text_size(root, table.schema))
        meter.expect(root.nbytes)
        batches = pa.RecordBatchReader.from_batches(table.schema, metered())
        with output as file:
            if suffix == ".parquet":
                arrow_files.write_parquet(batches, file)
            elif suffix in (".feather", ".arrow"):
                arrow_files.write_feather(batches, file)
            else:
                csv_export.write(batches, file, "," if suffix == ".csv" else "\t", raw=raw)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        if isinstance(error, ArchiveError | MemoryError):
            raise
        raise UsageError(
            f"{root.where} cannot be written as {suffix}: {printable(error, 300)}. Convert that "
            "column, or try another format."
        ) from error


def _least_text_size(root: Node, schema: pa.Schema) -> int:
    """Return the least size of a saved table as CSV. Only columns that can repeat are read."""
    names = {field.name: None for field in schema if can_repeat(field.type)}
    rows = scan_node(root, names, None) if names else None
    size = 0 if rows is None else tables.text_size(rows, root.where)
    count = root.shape[0] if root.shape and type(root.shape[0]) is int else 0
    return size + count * sum(name not in names for name in schema.names)


def _table(node: Node, *, as_text: bool) -> Any:
    if needs_pandas(node):
        # Otherwise an array in a cell would be rounded, and shortened with "...".
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            return tables.from_pandas(pandas_of(node), node.where, as_text=as_text).to_reader()
    table, raw = table_of(node), node.raw
    if table is None or type(raw) is not Call or raw.name not in _PANDAS:
        return table
    index = raw.args[3]
    if type(index) is Call and index.name == f"{kinds.PREFIX}pandas_range":
        start, _, step, name = index.args
        if name is None and (start, step) != (0, 1):
            return _with_range(table, start, step)
    return table


def _with_range(table: Any, start: int, step: int) -> Any:
    """Add a column for an unnamed RangeIndex, which is not stored but may identify the rows."""
    field = pa.field("__index_level_0__", pa.int64())

    def batches(first: int) -> Iterator[pa.RecordBatch]:
        for batch in table:
            labels = first + step * np.arange(batch.num_rows, dtype=np.int64)
            yield batch.append_column(field, pa.array(labels))
            first += step * batch.num_rows

    return pa.RecordBatchReader.from_batches(table.schema.append(field), batches(start))
