"""Join a column's decoded blocks, and turn them into Python objects or a pandas column."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from archiver.pickling.formats.graphlab import values
from archiver.pickling.formats.graphlab.blocks import Cells
from archiver.pickling.formats.graphlab.indexes import Type
from archiver.pickling.parse.python2 import text_or_bytes

ARROW_TYPES = {
    Type.INT: pa.int64(),
    Type.FLOAT: pa.float64(),
    Type.STR: pa.large_string(),
    Type.VECTOR: pa.large_list(pa.float64()),
    Type.DATETIME: pa.timestamp("us"),
}
"""The default Arrow type for each column type. A column's values may call for another."""


def type_of(cells: Cells) -> pa.DataType | None:
    return None if isinstance(cells, list) else cells.type


def common_type(found: Collection[pa.DataType | None], kind: Type) -> pa.DataType | None:
    """Return the Arrow type that holds all of a column's blocks exactly, if there is one."""
    types = set(found) - {pa.null()}
    if kind not in ARROW_TYPES or None in types:
        return None
    if types == {pa.large_string(), pa.large_binary()}:
        return pa.large_binary()
    return None if len(types) > 1 else next(iter(types), ARROW_TYPES[kind])


def joined(blocks: Iterable[Cells], kind: Type) -> Cells:
    """Join a column's blocks into a chunked array, or into a list if no Arrow type fits."""
    pieces = list(blocks)
    common = common_type({type_of(piece) for piece in pieces}, kind)
    if common is None:
        return [value for piece in pieces for value in objects(piece)]
    return pa.chunked_array([p if p.type == common else p.cast(common) for p in pieces], common)


def objects(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    if isinstance(cells, pa.ChunkedArray):
        return [value for chunk in cells.chunks for value in objects(chunk)]
    if pa.types.is_large_binary(cells.type):
        return [None if data is None else text_or_bytes(data) for data in cells.to_pylist()]
    if pa.types.is_timestamp(cells.type):
        zone, counts = _zone(cells.type), cells.cast(pa.int64()).to_pylist()
        return [None if count is None else values.moment(count, zone) for count in counts]
    if pa.types.is_large_list(cells.type):
        items = cells.values.to_numpy().astype("<f8", copy=False)
        spans = zip(cells.is_null().to_pylist(), pairwise(cells.offsets.to_pylist()))
        return [None if null else values.vector(items[a:b].tobytes()) for null, (a, b) in spans]
    return cells.to_pylist()


def _zone(kind: pa.DataType) -> dt.timezone | None:
    return dt.timezone(dt.datetime.strptime(kind.tz, "%z").utcoffset()) if kind.tz else None  # type: ignore[arg-type]


def series(cells: Cells) -> Any:
    """Return a joined column as a Series whose dtype tells missing values from all others."""
    import pandas as pd

    kind = type_of(cells)
    if kind == pa.large_string():
        return pd.Series(pd.arrays.ArrowStringArray(cells), copy=False)
    if kind in (pa.int64(), pa.float64()):
        cls = pd.arrays.IntegerArray if kind == pa.int64() else pd.arrays.FloatingArray
        return pd.Series(cls(*_numbers(cells, np.dtype(kind.to_pandas_dtype()))), copy=False)
    if kind is not None and pa.types.is_timestamp(kind):
        times, missing = _numbers(cells, np.dtype("M8[us]"))
        times[missing] = np.datetime64("NaT", "us")
        naive, zone = pd.Series(times, copy=False), _zone(kind)
        return naive.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else naive
    return pd.Series(np.fromiter(objects(cells), object, len(cells)), dtype=object, copy=False)


def _numbers(cells: pa.ChunkedArray, dtype: Any) -> tuple[Any, Any]:
    """Return a copy of the values, and which are missing."""
    numbers, missing, start = np.empty(len(cells), dtype), np.zeros(len(cells), bool), 0
    for chunk in filter(len, cells.chunks):
        rows = slice(start, start := start + len(chunk))
        numbers[rows] = np.frombuffer(chunk.buffers()[1], dtype, len(chunk), 8 * chunk.offset)
        if chunk.null_count:
            missing[rows] = chunk.is_null().to_numpy(zero_copy_only=False)
    return numbers, missing


def pandas_object(columns: Iterable[Cells], labels: Iterable[Any] | None) -> Any:
    """Return a DataFrame or, with no labels, the only column as a Series."""
    import pandas as pd

    found = [*map(series, columns)]
    return found[0] if labels is None else pd.DataFrame(dict(zip(labels, found)), copy=False)
