"""Look at and compare tables, as Arrow batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


def from_pandas(obj: Any, *, as_text: bool, rows: int | None = None) -> pa.Table:
    """Convert a DataFrame or a Series. `as_text` spells out what Arrow has no plain type for."""
    import pandas as pd
    import pyarrow as pa

    frame = pd.DataFrame(obj).iloc[:rows]
    index = frame.index
    is_range = isinstance(index, pd.RangeIndex)
    keeps_index = not is_range or (index.start, index.step, index.name) != (0, 1, None)
    if not as_text:
        frame = _without_odd_categories(frame)
        return pa.Table.from_pandas(frame, preserve_index=keeps_index)
    columns = [(str(name), column) for name, column in frame.items()]
    for level, name in enumerate(index.names if keeps_index else ()):
        columns.append((str(name or "index"), index.get_level_values(level).to_series()))

    def converted(column: Any) -> Any:
        dtype = getattr(column.dtype, "categories", column).dtype
        if not pd.api.types.is_object_dtype(dtype) and not isinstance(dtype, pd.PeriodDtype):
            return pa.array(column)
        texts = [None if missing else str(cell) for cell, missing in zip(column, column.isna())]
        return pa.array(texts, pa.string())

    return pa.table([converted(column) for _, column in columns], [name for name, _ in columns])


def _without_odd_categories(frame: Any) -> Any:
    """Arrow's files lose the type of categories that are periods, intervals or zoned times."""
    import pandas as pd

    def decoded(values: Any) -> Any:
        dtype = getattr(values.dtype, "categories", values).dtype
        is_odd = isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype | pd.DatetimeTZDtype)
        if not is_odd or not isinstance(values, pd.Categorical):
            return values
        return values.categories.array.take(values.codes, allow_fill=True)

    frame = frame.copy(deep=False)
    for number, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.CategoricalDtype):
            frame.isetitem(number, decoded(frame.iloc[:, number].array))
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    if any(isinstance(level, pd.CategoricalIndex) for level in levels):
        return frame.set_index([pd.Index(decoded(each.array), name=each.name) for each in levels])
    return frame


def first_rows(reader: pa.RecordBatchReader) -> dict[str, Any]:
    from archiver.inspection.cells import cells

    table = reader.read_all()
    columns = [cells(column) for column in table.columns]
    return {"header": table.column_names, "rows": [list(row) for row in zip(*columns)]}


def changed_columns(old: pa.RecordBatchReader, new: pa.RecordBatchReader) -> list[str]:
    """Name the columns that differ between tables with the same columns and number of rows."""
    changed = set()
    for before, after in _in_step(old, new):
        for number, (a, b) in enumerate(zip(before.columns, after.columns)):
            if number not in changed and not _same(a, b):
                changed.add(number)
    return [old.schema.names[number] for number in sorted(changed)]


def _same(a: Any, b: Any) -> bool:
    import pyarrow as pa

    if a.type != b.type:
        return False
    if pa.types.is_floating(a.type):  # By bits: to Arrow, a NaN differs from itself.
        bits = pa.type_for_alias(f"uint{a.type.bit_width}")
        return a.view(bits).equals(b.view(bits))
    is_nested = pa.types.is_nested(a.type)
    return a.equals(b) or (is_nested and repr(a.to_pylist()) == repr(b.to_pylist()))


def _in_step(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    """Cut two streams of batches at the same rows."""
    others, rest = iter(new), None
    for batch in old:
        while batch.num_rows:
            while rest is None or not rest.num_rows:
                rest = next(others)
            count = min(batch.num_rows, rest.num_rows)
            yield batch.slice(0, count), rest.slice(0, count)
            batch, rest = batch.slice(count), rest.slice(count)
