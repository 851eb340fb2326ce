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
from archiver.inspection.cells import cells, times_as_text

_FORMULA = r"^([\t\r\n]|[\s\pZ\pC]*[-=+@＝＋－＠])"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def write(table: pa.RecordBatchReader, file: IO[bytes], delimiter: str, *, raw: bool) -> None:
    marked = 0

    def escaped(texts: Any) -> Any:
        nonlocal marked
        if raw or texts.type != pa.string():
            return texts
        matches = (pc.match_substring_regex(texts, pattern) for pattern in (_FORMULA, _NUMBER))
        is_formula = pc.and_not(*matches)
        marked += is_formula.true_count
        return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)

    for name in _period_columns(table.schema):
        note(
            file.name,
            f"the column {shown(name)} has pandas periods, which are written as counts from "
            "1970. To get their dates, dump the DataFrame instead of an Arrow table.",
        )
    for field in table.schema:
        if _has_bytes(field.type):
            note(file.name, f"the bytes in the column {shown(field.name)} are written as hex.")
    names = escaped(pa.array(table.schema.names, pa.string())).to_pylist()

    def write_rows(columns: list[Any], *, is_header: bool = False) -> None:
        options = pyarrow.csv.WriteOptions(include_header=is_header, delimiter=delimiter)
        pyarrow.csv.write_csv(pa.RecordBatch.from_arrays(columns, names), file, options)

    write_rows([pa.array([], pa.string())] * len(names), is_header=True)
    for batch in table:
        write_rows([escaped(_writable(column)) for column in batch.columns])
    if marked:
        count, remedy = counted(marked, "cell"), f"To turn this off, pass {argument('raw', True)}."
        note(
            file.name, f"put a ' before {count} that a spreadsheet would run as a formula. {remedy}"
        )


def _period_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the period columns, from pandas metadata that may be malformed."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        columns = schema.pandas_metadata["columns"]
        names = [each["field_name"] for each in columns if "period[" in each["numpy_type"]]
        return [name for name in names if schema.field(name).type != pa.string()]
    return []


def _has_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _has_bytes(kind.value_type)
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return any(map(_has_bytes, inner)) if kind.num_fields else "binary" in str(kind)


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
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        texts = times_as_text(column)  # Text gets quotes, so it is used only where it differs.
        with suppress(pa.ArrowInvalid):
            return column if texts.equals(column.cast(pa.string())) else texts
        return texts
    if any(test(kind) for test in (*plain, types.is_decimal)):
        return column
    values = [
        cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
        for cell in cells(column)
    ]
    return pa.array(values, pa.string())
