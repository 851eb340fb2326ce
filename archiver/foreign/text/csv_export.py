"""Write a table as CSV or TSV, and escape the cells that a spreadsheet would run as formulas."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from archiver.arguments import argument
from archiver.errors import shown
from archiver.foreign.notes import counted, note
from archiver.inspection import tables

_FORMULA = r"^([\t\r\n]|[\s\pZ\pC]*[-=+@＝＋－＠])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def write(table: pa.RecordBatchReader, file: IO[bytes], delimiter: str, *, raw: bool) -> None:
    marked = 0

    def escaped(cells: Any) -> Any:
        nonlocal marked
        if raw or cells.type != pa.string():
            return cells
        matches = (pc.match_substring_regex(cells, pattern) for pattern in (_FORMULA, _NUMBER))
        is_formula = pc.and_not(*matches)
        marked += is_formula.true_count
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)

    for name in _period_columns(table.schema):
        note(
            file.name,
            f"the column {shown(name)} has pandas' periods, which Arrow keeps as counts from "
            "1970. For their dates, dump the DataFrame itself.",
        )
    names = escaped(pa.array(table.schema.names, pa.string())).to_pylist()
    types = [_writable(pa.nulls(0, field.type)).type for field in table.schema]
    schema = pa.schema(zip(names, types))
    options = pyarrow.csv.WriteOptions(delimiter=delimiter)
    with pyarrow.csv.CSVWriter(file, schema, write_options=options) as writer:
        for batch in table:
            columns = [escaped(_writable(column)) for column in batch.columns]
            writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))
    if marked:
        cells, remedy = counted(marked, "cell"), f"{argument('raw', True)} leaves it out."
        note(file.name, f"put a ' before {cells} that a spreadsheet would run. {remedy}")


def _period_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the period columns, from pandas metadata that may be malformed."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        columns = schema.pandas_metadata["columns"]
        names = [each["field_name"] for each in columns if "period[" in each["numpy_type"]]
        return [name for name in names if schema.field(name).type != pa.string()]
    return []


def _writable(column: Any) -> Any:
    """Return numbers, dates and times as they are, and anything else as text."""
    kind, types = column.type, pa.types
    if types.is_dictionary(kind):
        return _writable(column.dictionary).take(column.indices)
    if types.is_float16(kind):
        return column.cast(pa.float32())
    if types.is_large_string(kind) or types.is_string_view(kind):
        return column.cast(pa.string())
    plain = [types.is_string, types.is_integer, types.is_floating, types.is_boolean]
    plain += [types.is_decimal, types.is_timestamp, types.is_date, types.is_time]
    if any(test(kind) for test in plain):
        return column
    texts = [
        cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
        for cell in tables.cells(column)
    ]
    return pa.array(texts, pa.string())
