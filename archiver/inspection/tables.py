"""Look at and compare tables, as Arrow batches."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from archiver import limits
from archiver.errors import RefusedError
from archiver.inspection import expansion

if TYPE_CHECKING:
    import pyarrow as pa

_CELLS_PER_BYTE = 64
_REPEATS_PER_CELL = 256
_TEXT_PER_CELL = 16 << 10
_SLICE_BYTES = 32 << 20
_PRINTED_CELL_COST = 32
"""A cell that becomes a Python object takes so many times as long as one that Arrow handles."""


def from_pandas(obj: Any, where: str, *, as_text: bool, rows: int | None = None) -> pa.Table:
    """Convert a DataFrame or a Series. `as_text` spells out what Arrow has no plain type for."""
    import pandas as pd
    import pyarrow as pa

    frame = pd.DataFrame(obj).iloc[:rows]
    _check_objects(frame, where, as_text)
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
        if isinstance(column.dtype, pd.CategoricalDtype):  # Its rows share their texts.
            codes = column.cat.codes.to_numpy()
            labels = converted(column.cat.categories.to_series())
            return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), labels)
        texts = [None if missing else str(cell) for cell, missing in zip(column, column.isna())]
        return pa.array(texts, pa.string())

    def shown(column: Any) -> Any:
        """A look at the first rows makes do with escaped text, where an export must refuse."""
        try:
            return converted(column)
        except (pa.ArrowException, UnicodeError):
            return pa.array([_encodable(str(cell)) for cell in column], pa.string())

    if rows is not None:
        return pa.table([shown(each) for _, each in columns], [_encodable(n) for n, _ in columns])
    return pa.table([converted(column) for _, column in columns], [name for name, _ in columns])


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _check_objects(frame: Any, where: str, as_text: bool) -> None:
    """Both `str` and Arrow write a shared list out each time, and Arrow recurses with no check."""
    labels = [getattr(axis, "levels", [axis]) for axis in frame.axes]
    for values in (*(column for _, column in frame.items()), *labels[0], *labels[1]):
        values = getattr(values.dtype, "categories", values)
        if values.dtype == object and not expansion.fits(
            values.to_numpy(), cycles=as_text, per_item=_REPEATS_PER_CELL
        ):
            raise RefusedError(expansion.limit().message(where))


def checked(reader: pa.RecordBatchReader, where: str, cells: bool = False) -> pa.RecordBatchReader:
    """Return the same rows, but refuse too many cells that take no bytes, such as nulls and runs.

    `cells` says that each will become a Python object.
    """
    import pyarrow as pa

    from archiver.inspection import sizes

    def batches() -> Iterator[pa.RecordBatch]:
        unstored = 0
        for batch in reader:
            count = max(sizes.total(batch.columns, text=False), batch.num_rows)
            unstored += count - _CELLS_PER_BYTE * batch.get_total_buffer_size()
            limits.UNSTORED_CELLS.check(unstored * (_PRINTED_CELL_COST if cells else 1), where)
            yield batch

    return pa.RecordBatchReader.from_batches(reader.schema, batches())


def text_size(reader: pa.RecordBatchReader, where: str) -> int:
    """Return the least size of some rows as text. Refuse them if they repeat too much text."""
    from archiver.inspection import sizes

    size = allowed = 0
    for batch in checked(reader, where):
        size += sizes.total(batch.columns, text=True)
        allowed += _TEXT_PER_CELL * batch.num_rows * batch.num_columns
        allowed += _CELLS_PER_BYTE * batch.get_total_buffer_size()
    doing = f"{where}: as text it would take at least {size:,} bytes"
    limits.REPEATED_TEXT.check(size - allowed, doing)
    return size


def in_slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch so that the text of each slice fits in memory."""
    import numpy as np

    from archiver.inspection import sizes

    columns = [column for column in batch.columns if sizes.can_repeat(column.type)]
    if sizes.total(columns, text=True) <= _SLICE_BYTES:
        yield batch
        return
    rows = sum((sizes.row_sizes(each, text=True) for each in columns), np.zeros(batch.num_rows))
    _, starts = np.unique(np.cumsum(rows) // _SLICE_BYTES, return_index=True)
    for start, stop in pairwise([*starts.tolist(), batch.num_rows]):
        yield batch.slice(start, stop - start)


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


def first_rows(reader: pa.RecordBatchReader, where: str) -> dict[str, Any]:
    from archiver.inspection.cells import cells

    table = checked(reader, where, cells=True).read_all()
    text_size(table.to_reader(), where)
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
                if (rest := next(others, None)) is None:
                    raise ValueError("a table has fewer rows than it says")
            count = min(batch.num_rows, rest.num_rows)
            yield batch.slice(0, count), rest.slice(0, count)
            batch, rest = batch.slice(count), rest.slice(count)
