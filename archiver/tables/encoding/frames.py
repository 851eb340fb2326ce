"""Convert a pandas or Arrow table to rows, and rows to a pandas DataFrame."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from archiver.errors import (
    ArgumentTypeError,
    MissingLibraryError,
    SelectionError,
    UsageError,
    shown,
)
from archiver.tables.encoding.values import BATCH_ROWS
from archiver.tree.selection import nearest

_Columns = list[list[Any]]


def pairs_of(frame: Any, key: Any) -> Iterator[tuple[Any, dict[Any, Any]]]:
    wanted = key if isinstance(key, list) else [key]
    names, batches = _columns_of(frame, wanted)
    if not wanted:
        raise UsageError("key=[] names no column. Pass a column's name, or a list of names.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"the frame has several columns named {shown(repeated[0])}. Rename them.")
    for name in wanted:
        if name not in names:
            remedy = nearest(str(name), list(map(str, names)))
            raise SelectionError(f"the frame has no column {shown(name)}. {remedy}")
    others = [name for name in names if name not in wanted]
    for columns in batches:
        by_name = dict(zip(names, columns))
        keys = zip(*(by_name[name] for name in key)) if isinstance(key, list) else by_name[key]
        cells = zip(*(by_name[name] for name in others)) if others else repeat(())
        yield from zip(keys, (dict(zip(others, row)) for row in cells))


def _columns_of(frame: Any, wanted: list[Any]) -> tuple[list[Any], Iterator[_Columns]]:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        levels = [name for name in wanted if name in frame.index.names and name not in frame]
        frame = frame.reset_index(levels) if levels else frame
        parts = (frame.iloc[at : at + BATCH_ROWS] for at in range(0, len(frame), BATCH_ROWS))
        return list(frame.columns), ([c.tolist() for _, c in part.items()] for part in parts)
    if not hasattr(frame, "__arrow_c_stream__"):
        raise ArgumentTypeError(
            f"frame must be a pandas DataFrame or an Arrow table, not {type(frame).__name__}."
        )
    import pyarrow as pa

    reader = pa.RecordBatchReader.from_stream(frame)
    slices = (b.slice(at, BATCH_ROWS) for b in reader for at in range(0, len(b), BATCH_ROWS))
    return reader.schema.names, ([c.to_pylist() for c in part.columns] for part in slices)


def to_pandas(pairs: Iterable[tuple[Any, Any]]) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise MissingLibraryError("to_pandas needs pandas. Install the package pandas.") from error
    rows = list(pairs)
    keys, values = [key for key, _ in rows], [value for _, value in rows]

    def dtype_for(cells: list[Any]) -> Any:
        """Return `object` where pandas would round a large int: next to floats or None."""
        kinds = set(map(type, cells))
        is_large = (type(cell) is int and abs(cell) > 2**53 for cell in cells)
        return object if int in kinds and len(kinds) > 1 and any(is_large) else None

    index = pd.Index(keys, object if None in keys else dtype_for(keys), False, "key", False)
    columns = {"value": values}
    if values and all(isinstance(value, dict) for value in values):
        names = dict.fromkeys(name for value in values for name in value)
        columns = {name: [value.get(name) for value in values] for name in names}
    series = {name: pd.Series(cells, dtype=dtype_for(cells)) for name, cells in columns.items()}
    return pd.DataFrame(series, pd.RangeIndex(len(keys))).set_axis(index)
